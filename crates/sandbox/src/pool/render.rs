//! The manifests of a pool's new pod and of its workspaces.

use drover_api::sandbox::{POOL_LABEL, REVISION_LABEL};
use drover_core::meta::MetaExt;
use drover_runtime::{Write, pvc, template::PodTemplate};
use serde_json::Value;

use super::observe::Observed;
use crate::model::{containers, pod_defaults, pool_pod::TEMPLATE_KEYS_ANNOTATION, workspace};

pub(super) fn new_pod(observed: &Observed, template: &PodTemplate, name: &str) -> Value {
    let own_annotations: Vec<_> = template.annotations.keys().map(String::as_str).collect();
    let mut template = pod_defaults::apply(template.clone(), &observed.keys).with_labels([
        (POOL_LABEL, observed.pool.name()),
        (REVISION_LABEL, &observed.revision),
    ]);
    let volumes = Vec::from_iter(observed.spec.claim_templates.iter().map(|it| &*it.volume));
    for volume in &volumes {
        pvc::mount(
            &mut template,
            volume,
            &workspace::name_in_pool(name, volume),
        );
    }
    for (key, list) in [
        (TEMPLATE_KEYS_ANNOTATION, own_annotations),
        (workspace::POD_ANNOTATION, volumes),
    ] {
        if !list.is_empty() {
            template.annotations.insert(key.into(), list.join(","));
        }
    }
    containers::record(&mut template);
    template.into_pod(&*observed.pool)
}

/// The writes that create the missing workspaces of idle pods. A pod comes first, because it controls them.
pub(super) fn missing_workspaces(observed: &Observed) -> impl Iterator<Item = Write> {
    let templates = &observed.spec.claim_templates;
    let pods = observed
        .idle
        .iter()
        .filter(|pod| !templates.is_empty() && observed.has_current_template(pod));
    pods.flat_map(move |pod| {
        templates.iter().filter_map(move |template| {
            let name = workspace::name_in_pool(pod.name(), &template.volume);
            let labels = [(POOL_LABEL, observed.pool.name())];
            (!observed.workspaces.contains_key(&name))
                .then(|| template.create(&name, &**pod, labels))
        })
    })
}

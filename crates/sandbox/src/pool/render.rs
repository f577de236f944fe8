//! The manifest of a pool's new pod.

use drover_api::sandbox::{POOL_LABEL, REVISION_LABEL};
use drover_core::meta::MetaExt;
use drover_runtime::template::PodTemplate;
use serde_json::Value;

use super::observe::Observed;
use crate::model::{containers, pod_defaults, pool_pod::TEMPLATE_KEYS_ANNOTATION};

pub(super) fn new_pod(observed: &Observed, template: &PodTemplate) -> Value {
    let own_annotations: Vec<_> = template.annotations.keys().map(String::as_str).collect();
    let mut template = pod_defaults::apply(template.clone(), &observed.keys).with_labels([
        (POOL_LABEL, observed.pool.name()),
        (REVISION_LABEL, &observed.revision),
    ]);
    if !own_annotations.is_empty() {
        let keys = own_annotations.join(",");
        template
            .annotations
            .insert(TEMPLATE_KEYS_ANNOTATION.into(), keys);
    }
    containers::record(&mut template);
    template.into_pod(&*observed.pool)
}

//! The edits that a pause and a resume make to a sandbox. Each edit is made on a copy first, so
//! that the pod which would result can be checked before the edit is stored.

use std::sync::Arc;

use drover_api::sandbox::{
    KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, POOL_FINALIZER, Pool, SandboxSnapshot,
};
use drover_core::{conditions::Cause, meta::MetaExt, status::replacing};
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::pool_template;
use crate::{
    model::{allocation::Allocation, template_record::TemplateRecord},
    sandbox::{field_checks, observe::Observed, render, restore::Restore, spec::ParsedSandbox},
};

/// A copy of a sandbox that no longer takes its pod from a Pool, and creates it from `template`. A
/// Pool's pods start from the Pool's images, so a paused sandbox cannot resume in one.
pub(in crate::sandbox) fn without_pool(
    sandbox: &ParsedSandbox,
    template: Option<Value>,
) -> ParsedSandbox {
    let mut edited = sandbox.clone();
    let object = Arc::make_mut(&mut edited.object);
    object.spec.pool_ref.clear();
    object.finalizers_mut().retain(|it| it != POOL_FINALIZER);
    let annotations = object.annotations_mut();
    annotations
        .retain(|key, _| !Allocation::ANNOTATIONS.contains(&&**key) && key != KEPT_POOL_ANNOTATION);
    annotations.insert(LEFT_POOL_ANNOTATION.into(), sandbox.uid_str().into());
    if let Some(template) = template {
        // `spec.shardPatches` had no effect on the Pool's pod, and must have none on the next pod.
        edited.templates.pod_patches = None;
        edited.templates.pod = Some(pool_template::for_sandbox(sandbox, template));
    }
    edited
}

/// A copy of the sandbox whose next pod starts from `snapshot`, or the reason why that pod could
/// not be created.
pub(in crate::sandbox) fn resumed(
    observed: &Observed,
    snapshot: &SandboxSnapshot,
    pool: Option<&Pool>,
) -> Result<ParsedSandbox, Cause> {
    let sandbox = &observed.sandbox;
    let mut edited = if sandbox.is_pooled() {
        without_pool(sandbox, pool_template::saved(snapshot, pool))
    } else {
        sandbox.clone()
    };
    let restore = Restore::from_snapshot(snapshot, &observed.inputs.options);
    let templates = &mut edited.templates;
    let first_patch = templates.pod_patches.as_mut().and_then(|it| it.get_mut(0));
    for template in templates.pod.iter_mut().chain(first_patch) {
        if let Some(Value::Array(containers)) = template.pointer_mut("/spec/containers") {
            let containers = containers.iter_mut().filter_map(Value::as_object_mut);
            for container in containers.filter(|it| !it.contains_key("$patch")) {
                restore.set_image(container);
            }
        }
    }
    if let Some(Value::Object(spec)) = templates.pod.as_mut().and_then(|it| it.get_mut("spec")) {
        restore.add_pull_secrets(spec);
    }
    let annotations = Arc::make_mut(&mut edited.object).annotations_mut();
    annotations.insert(Restore::ANNOTATION.into(), restore.to_text());
    if sandbox.is_pooled() || *templates != sandbox.templates {
        let record = field_checks::record_after_edit(sandbox, templates);
        annotations.insert(TemplateRecord::ANNOTATION.into(), json!(record).to_string());
    }
    render::full_template(&edited, 0)?;
    Ok(edited)
}

/// Whether `edited` has yet to be stored. The templates are compared after parsing, because the API
/// server escapes JSON text differently than this controller.
pub(in crate::sandbox) fn differ(sandbox: &ParsedSandbox, edited: &ParsedSandbox) -> bool {
    sandbox.metadata != edited.metadata
        || sandbox.spec.pool_ref != edited.spec.pool_ref
        || sandbox.templates != edited.templates
}

/// The patch that turns `sandbox` into `edited`.
pub(in crate::sandbox) fn patch(sandbox: &ParsedSandbox, edited: &ParsedSandbox) -> Write {
    let (old, new) = (sandbox.annotations(), edited.annotations());
    let keys = old.keys().chain(new.keys());
    let changed = keys.filter(|key| old.get(*key) != new.get(*key));
    let annotations = Map::from_iter(changed.map(|key| (key.clone(), json!(new.get(key)))));
    let spec = json!({
        "poolRef": Some(&edited.spec.pool_ref).filter(|pool| !pool.is_empty()),
        "template": replacing(&json!(sandbox.templates.pod), &json!(edited.templates.pod)),
        "shardPatches": edited.templates.pod_patches,
    });
    let metadata = json!({"annotations": annotations, "finalizers": edited.finalizers()});
    Write::patch(&**sandbox, json!({"metadata": metadata, "spec": spec})).tagged("pause")
}

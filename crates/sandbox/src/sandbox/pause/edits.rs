//! The edits that a pause and a resume make to a sandbox. Each edit is made on a copy first, so
//! that the resulting pod can be checked.

use drover_api::sandbox::{
    BatchSandbox, KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, POOL_FINALIZER, Pool, SandboxSnapshot,
};
use drover_core::{conditions::Cause, meta::MetaExt, status::replacing};
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::pool_template;
use crate::{
    model::{allocation::Allocation, template_record::TemplateRecord},
    options::SnapshotOptions,
    sandbox::{field_checks, render, restore::Restore, spec::ParsedSandbox},
};

/// A copy of a pooled sandbox that has left its pool for good, and has `template` as its own.
pub(in crate::sandbox) fn detached(
    sandbox: &ParsedSandbox,
    template: Option<Value>,
) -> ParsedSandbox {
    let (mut edited, mut templates) = (BatchSandbox::clone(sandbox), sandbox.templates.clone());
    edited
        .finalizers_mut()
        .retain(|held| held != POOL_FINALIZER);
    let annotations = edited.annotations_mut();
    annotations
        .retain(|key, _| !Allocation::ANNOTATIONS.contains(&&**key) && key != KEPT_POOL_ANNOTATION);
    annotations.insert(LEFT_POOL_ANNOTATION.into(), sandbox.uid_str().into());
    edited.spec.pool_ref.clear();
    if let Some(template) = template {
        // The shard patches had no effect on the pool's pod, and must have none on the resumed pod.
        templates.pod_patches = None;
        templates.pod = Some(pool_template::for_sandbox(sandbox, template));
    }
    ParsedSandbox::edited(edited, templates)
}

/// A copy of the sandbox whose next pod starts from `snapshot`, or the reason why that pod could
/// not be created.
pub(in crate::sandbox) fn resumed(
    sandbox: &ParsedSandbox,
    snapshot: &SandboxSnapshot,
    pool: Option<&Pool>,
    options: &SnapshotOptions,
) -> Result<ParsedSandbox, Cause> {
    let detached = sandbox
        .is_pooled()
        .then(|| detached(sandbox, pool_template::saved(snapshot, pool)));
    let base = detached.as_ref().unwrap_or(sandbox);
    let (mut edited, mut templates) = (BatchSandbox::clone(base), base.templates.clone());
    let restore = Restore::from_snapshot(snapshot, options);
    let first_shard = templates
        .pod_patches
        .as_mut()
        .and_then(|patches| patches.get_mut(0));
    for template in templates.pod.iter_mut().chain(first_shard) {
        let containers = template
            .pointer_mut("/spec/containers")
            .and_then(Value::as_array_mut);
        let containers = containers
            .into_iter()
            .flatten()
            .filter_map(Value::as_object_mut);
        containers
            .filter(|it| !it.contains_key("$patch"))
            .for_each(|it| restore.set_image(it));
    }
    if let Some(pod) = templates
        .pod
        .as_mut()
        .and_then(|template| template.get_mut("spec")?.as_object_mut())
    {
        restore.add_pull_secret(pod);
    }
    edited
        .annotations_mut()
        .insert(Restore::ANNOTATION.into(), restore.to_text());
    if detached.is_some() || templates != sandbox.templates {
        let record = field_checks::record_after_edit(sandbox, &templates);
        edited
            .annotations_mut()
            .insert(TemplateRecord::ANNOTATION.into(), json!(record).to_string());
    }
    let edited = ParsedSandbox::edited(edited, templates);
    render::full_template(&edited, 0)?;
    Ok(edited)
}

/// The templates are compared as trees, because the API server's JSON text has other escapes than
/// ours.
pub(in crate::sandbox) fn differ(sandbox: &ParsedSandbox, edited: &ParsedSandbox) -> bool {
    sandbox.metadata != edited.metadata
        || sandbox.spec.pool_ref != edited.spec.pool_ref
        || sandbox.templates != edited.templates
}

/// The patch that turns `sandbox` into `edited`.
pub(in crate::sandbox) fn patch(sandbox: &ParsedSandbox, edited: &ParsedSandbox) -> Write {
    let keys = sandbox
        .annotations()
        .keys()
        .chain(edited.annotations().keys());
    let changed = keys.filter(|key| sandbox.annotation(key) != edited.annotation(key));
    let annotations: Map<_, _> = changed
        .map(|key| (key.clone(), json!(edited.annotation(key))))
        .collect();
    let spec = json!({
        "poolRef": Some(&edited.spec.pool_ref).filter(|pool| !pool.is_empty()),
        "template": replacing(&json!(sandbox.templates.pod), &json!(edited.templates.pod)),
        "shardPatches": edited.templates.pod_patches,
    });
    let metadata = json!({"annotations": annotations, "finalizers": edited.finalizers()});
    Write::patch(&**sandbox, json!({"metadata": metadata, "spec": spec})).tagged("pause")
}

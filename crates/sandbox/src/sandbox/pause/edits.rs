//! The edits that pausing and resuming make to a sandbox. Each is made on a copy first, so that the pod which it
//! leads to can be checked.

use drover_core::{conditions::Cause, meta::MetaExt, status::replacing};
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{Restore, pool_template};
use crate::{
    api::{
        BatchSandbox, KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, POOL_FINALIZER, Pool,
        SandboxSnapshot,
    },
    grant::Allocation,
    options::SnapshotOptions,
    sandbox::{blueprint, field_checks},
    template_record::TemplateRecord,
};

/// A pooled sandbox as one that has `template` as its own, for good.
pub(super) fn detached(sandbox: &BatchSandbox, template: Option<Value>) -> BatchSandbox {
    let mut edited = sandbox.clone();
    edited
        .finalizers_mut()
        .retain(|held| held != POOL_FINALIZER);
    let annotations = edited.annotations_mut();
    annotations
        .retain(|key, _| !Allocation::ANNOTATIONS.contains(&&**key) && key != KEPT_POOL_ANNOTATION);
    annotations.insert(LEFT_POOL_ANNOTATION.into(), sandbox.uid_str().into());
    edited.spec.pool_ref.clear();
    if let Some(template) = template {
        // The shard patches were without effect, and must stay so.
        edited.spec.shard_patches = None;
        edited.spec.template = Some(pool_template::for_sandbox(sandbox, template));
    }
    edited
}

/// The sandbox as one whose next pod starts from `snapshot`, or why that pod could not.
pub(super) fn resumed(
    sandbox: &BatchSandbox,
    snapshot: &SandboxSnapshot,
    pool: Option<&Pool>,
    options: &SnapshotOptions,
) -> Result<BatchSandbox, Cause> {
    let mut edited = match sandbox.is_pooled() {
        true => detached(sandbox, pool_template::saved(snapshot, pool)),
        false => sandbox.clone(),
    };
    let (restore, spec) = (Restore::from_snapshot(snapshot, options), &mut edited.spec);
    let first_shard = spec
        .shard_patches
        .as_mut()
        .and_then(|patches| patches.get_mut(0));
    for template in spec.template.iter_mut().chain(first_shard) {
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
    if let Some(pod) = spec
        .template
        .as_mut()
        .and_then(|template| template.get_mut("spec")?.as_object_mut())
    {
        restore.add_pull_secret(pod);
    }
    edited
        .annotations_mut()
        .insert(Restore::ANNOTATION.into(), restore.to_text());
    if edited.spec != sandbox.spec {
        let record = field_checks::record_after_edit(sandbox, &edited.spec);
        edited
            .annotations_mut()
            .insert(TemplateRecord::ANNOTATION.into(), json!(record).to_string());
    }
    blueprint::full_template(&edited, 0)?;
    Ok(edited)
}

/// The patch that turns `sandbox` into `edited`; `None` if they are the same.
pub(super) fn patch(sandbox: &BatchSandbox, edited: &BatchSandbox) -> Option<Write> {
    if sandbox.metadata == edited.metadata && sandbox.spec == edited.spec {
        return None;
    }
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
        "template": replacing(&json!(sandbox.spec.template), &json!(edited.spec.template)),
        "shardPatches": edited.spec.shard_patches,
    });
    let metadata = json!({"annotations": annotations, "finalizers": edited.finalizers()});
    Some(Write::patch(
        sandbox,
        json!({"metadata": metadata, "spec": spec}),
    ))
}

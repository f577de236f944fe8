//! The two edits that pausing and resuming make to a sandbox's spec.

use drover_core::{conditions::Cause, meta::MetaExt, status::replacing};
use drover_runtime::{Write, template::PodTemplate};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    api::{
        BatchSandbox, EVICT_LABEL, INDEX_LABEL, LEFT_POOL_ANNOTATION, NAME_LABEL, POOL_FINALIZER, POOL_LABEL,
        Pool, REVISION_LABEL, SandboxSnapshot,
    },
    grant::{Allocation, PoolPod},
    options::SnapshotOptions,
    sandbox::{blueprint, field_checks},
    snapshot::pinned_image,
    template_record::TemplateRecord,
};

/// Makes a pooled sandbox one that has its own template, for good. Its pool then deletes the pod.
pub(super) fn detach(sandbox: &BatchSandbox, pod: Option<&PoolPod>, pool: Option<&Pool>) -> Write {
    let finalizers: Vec<_> = sandbox.finalizers().iter().filter(|held| *held != POOL_FINALIZER).collect();
    let mut annotations: Value = Allocation::ANNOTATIONS.into_iter().map(|key| (key, Value::Null)).collect();
    annotations[LEFT_POOL_ANNOTATION] = json!(sandbox.id());
    // The shard patches were without effect, and must stay so.
    let spec = json!({"poolRef": null, "shardPatches": null, "template": sandbox.spec.template});
    let mut patch = json!({"metadata": {"finalizers": finalizers, "annotations": annotations}, "spec": spec});
    match pod {
        Some(pod) => Write::patch(sandbox, patch).filled_from(pod, copy_into),
        // The pod was lost after it was saved, and the pool's template is the nearest thing to it.
        None => {
            pool.and_then(|pool| pool.spec.template.clone())
                .into_iter()
                .for_each(|template| copy_into(&mut patch, template));
            Write::patch(sandbox, patch)
        }
    }
}

/// Has `patch`, which holds the sandbox's present template, replace that with one made of `pod`.
fn copy_into(patch: &mut Value, pod: Value) {
    let Ok(mut template) = PodTemplate::parse(pod) else { return };
    PoolPod::strip_marks(&mut template);
    template.finalizers.clear();
    template.labels.retain(|key, _| {
        ![POOL_LABEL, REVISION_LABEL, EVICT_LABEL, NAME_LABEL, INDEX_LABEL].contains(&&**key)
    });
    template.spec.retain(|field, _| !["nodeName", "ephemeralContainers"].contains(&&**field));
    patch["spec"]["template"] = replacing(&patch["spec"]["template"], &template.into_json());
}

/// The patch that has the sandbox's next pod start from `snapshot`; `None` if it will as it is.
pub(super) fn pin(
    sandbox: &BatchSandbox,
    snapshot: &SandboxSnapshot,
    options: &SnapshotOptions,
) -> Result<Option<Write>, Cause> {
    let mut spec = sandbox.spec.clone();
    if sandbox.is_pooled() {
        spec.pool_ref.clear();
    }
    let first_shard = spec.shard_patches.as_mut().and_then(|patches| patches.get_mut(0));
    for template in spec.template.iter_mut().chain(first_shard) {
        let containers = template.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
        for container in
            containers.into_iter().flatten().filter(|container| container.get("$patch").is_none())
        {
            if let Some(saved) =
                snapshot.containers().iter().find(|saved| container["name"] == saved.container_name)
            {
                container["image"] = json!(pinned_image(snapshot, saved));
                if container["imagePullPolicy"] == "Never" {
                    container["imagePullPolicy"] = json!("IfNotPresent");
                }
            }
        }
    }
    let pod = spec.template.as_mut().and_then(|template| template.get_mut("spec")?.as_object_mut());
    if let Some(pod) = pod.filter(|_| !options.pull_secret.is_empty()) {
        let mut secrets = pod.get("imagePullSecrets").and_then(Value::as_array).cloned().unwrap_or_default();
        if secrets.iter().all(|secret| secret["name"] != options.pull_secret) {
            secrets.push(json!({"name": options.pull_secret}));
            pod.insert("imagePullSecrets".into(), secrets.into());
        }
    }

    // A pod without them would run, and the snapshot would then be deleted as used.
    let pod = blueprint::pod(&spec, 0)?;
    let is_restored = |saved| {
        pod.containers
            .iter()
            .any(|container| container.get("image") == Some(&json!(pinned_image(snapshot, saved))))
    };
    if let Some(saved) = snapshot.containers().iter().find(|saved| !is_restored(saved)) {
        let message = format!(
            "the template no longer has the container {:?}, whose files are saved",
            saved.container_name
        );
        return Err(Cause::new("ContainerNotFound", message));
    }
    let patch = || {
        let record = field_checks::record_after_edit(sandbox, &spec).as_annotation();
        let pool = Some(&spec.pool_ref).filter(|pool| !pool.is_empty());
        json!({
            "metadata": {"annotations": {TemplateRecord::ANNOTATION: record}},
            "spec": {"poolRef": pool, "template": spec.template, "shardPatches": spec.shard_patches},
        })
    };
    Ok((spec != sandbox.spec).then(|| Write::patch(sandbox, patch())))
}

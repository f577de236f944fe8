//! The patches that record a binding in a CNClaim's metadata and spec.

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::Write;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    model::{PoolPod, claim::FINALIZER},
    reasons,
};

/// Adds the finalizer, and a label with `spec.poolName` by which others can select a pool's pending claims.
/// Returns `None` if the claim has both.
pub(super) fn finalizer_and_pool_label(claim: &CNClaim) -> Option<Write> {
    let pool = &*claim.spec.pool_name;
    let mut metadata = json!({});
    if !claim.has_finalizer(FINALIZER) {
        let existing = claim.finalizers().iter().map(String::as_str);
        metadata["finalizers"] = existing.chain([FINALIZER]).collect();
    }
    if !pool.is_empty() && claim.label(keys::POOL_NAME_LABEL) != Some(pool) {
        metadata["labels"] = json!({keys::POOL_NAME_LABEL: pool});
    }
    if metadata == json!({}) {
        return None;
    }
    Some(Write::patch(claim, json!({"metadata": metadata})).tagged("metadata"))
}

/// Records the name, node and pool of the bound pod in the spec. Returns `None` if the spec has them.
pub(super) fn record_pod(claim: &CNClaim, pod: &PoolPod) -> Option<Write> {
    let (spec, node) = (&claim.spec, &pod.view.spec.node_name);
    let new_pool = pod
        .label(keys::POOL_NAME_LABEL)
        .filter(|pool| *pool != spec.pool_name);
    if spec.pod_name == pod.name() && spec.node_name == *node && new_pool.is_none() {
        return None;
    }
    let mut patch = json!({"spec": pod_fields(pod)});
    if let Some(pool) = new_pool {
        patch["spec"]["poolName"] = pool.into();
        patch["metadata"]["labels"] = json!({keys::POOL_NAME_LABEL: pool});
    }
    Some(Write::patch(claim, patch).tagged("pod"))
}

/// Starts a migration from `source` to `target`, both of which the claim holds.
pub(super) fn start_migration(claim: &CNClaim, source: &PoolPod, target: &PoolPod) -> Write {
    let mut spec = pod_fields(target);
    spec["sourcePod"] = pod_fields(source);
    let (source, target) = (source.name(), target.name());
    let message = format!("Moved from pod {source} to pod {target}, because of a node drain");
    Write::patch(claim, json!({"spec": spec}))
        .with_event(reasons::NODE_DRAIN, message)
        .tagged("move")
}

/// Takes back [`start_migration`].
pub(super) fn undo_migration(claim: &CNClaim, source: &PoolPod) -> Write {
    let mut spec = pod_fields(source);
    spec["sourcePod"] = Value::Null;
    Write::patch(claim, json!({"spec": spec})).tagged("undo")
}

fn pod_fields(pod: &PoolPod) -> Value {
    json!({"podName": pod.name(), "nodeName": pod.view.spec.node_name})
}

/// Ends a migration, by removing the name of the old pod from the spec.
pub(super) fn remove_source_pod(claim: &CNClaim) -> Write {
    Write::patch(claim, json!({"spec": {"sourcePod": null}})).tagged("source")
}

//! Keeps a sandbox with the pods and the snapshot that it has, when its `poolRef` is edited or the sandbox itself is recreated.

use std::sync::Arc;

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{View, Write, template::controlled_by};
use kube::ResourceExt;
use serde_json::json;

use super::{
    observe::{Member, index_of},
    pause::PAUSE_TAG,
};
use crate::api::{
    ANY_POOL, BatchSandbox, KEPT_POOL_ANNOTATION, LEFT_POOL_ANNOTATION, POOL_LABEL, SandboxSnapshot,
};

/// The writes that must come before the sandbox's pods can be counted.
///
/// `orphans` are the pods that have the sandbox's name in their label, and no controller. `snapshot` is whatever has
/// the name of the snapshot for its pause.
pub(super) fn writes(
    sandbox: &BatchSandbox,
    own_pods: &[Arc<PodView>],
    pool_pods: &[Member],
    orphans: &[Arc<PodView>],
    snapshot: Option<&SandboxSnapshot>,
) -> Vec<Write> {
    if sandbox.is_terminating() {
        return Vec::new();
    }
    if let Some(snapshot) = snapshot.filter(|snapshot| is_orphaned_pause(sandbox, snapshot)) {
        return vec![adopt(sandbox, snapshot, "SandboxSnapshot")];
    }
    // A pod beyond `replicas` is left alone, since the sandbox would delete it.
    let wanted = orphans
        .iter()
        .filter(|pod| !pod.is_terminating() && index_of(pod) < sandbox.replicas());
    match keep_source(sandbox, own_pods, pool_pods) {
        Some(write) => vec![write],
        None if sandbox.is_pooled() => Vec::new(),
        None => wanted.map(|pod| adopt(sandbox, &**pod, "pod")).collect(),
    }
}

/// A sandbox has pods from pools or pods of its own, and never both. This stores which, if `poolRef` disagrees.
fn keep_source(
    sandbox: &BatchSandbox,
    own_pods: &[Arc<PodView>],
    pool_pods: &[Member],
) -> Option<Write> {
    let annotate = |key: &str, value: &str| {
        Write::patch(sandbox, json!({"metadata": {"annotations": {key: value}}}))
    };
    if sandbox.has_left_pool() {
        return None;
    }
    let uses_own_pods = own_pods.iter().any(|pod| !pod.is_terminating())
        && !pool_pods.iter().any(|member| member.is_listed);
    if uses_own_pods {
        let message =
            "spec.poolRef is ignored, since the sandbox already has pods from its template";
        return (sandbox.is_pooled() || !pool_pods.is_empty()).then(|| {
            annotate(LEFT_POOL_ANNOTATION, sandbox.uid_str())
                .with_warning("PoolRefIgnored", message)
        });
    }
    if !["", ANY_POOL].contains(&sandbox.pool()) {
        return None;
    }
    let pool = pool_pods
        .iter()
        .find_map(|member| member.pod.label(POOL_LABEL).filter(|pool| !pool.is_empty()))?;
    let message = format!("The sandbox stays with pool {pool}, whose pods it has");
    Some(
        annotate(
            KEPT_POOL_ANNOTATION,
            &format!("{}/{pool}", sandbox.uid_str()),
        )
        .with_event("PoolKept", message),
    )
}

/// Whether a sandbox of this name has left `snapshot` behind, while it was paused or pausing.
fn is_orphaned_pause(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    sandbox.stored_phase().is_none()
        && (snapshot.controller().is_none() && !snapshot.is_terminating())
        && snapshot.spec.sandbox_name == sandbox.name()
        && snapshot
            .containers()
            .iter()
            .any(|container| container.image_uri.contains(PAUSE_TAG))
}

fn adopt(sandbox: &BatchSandbox, orphan: &impl View, kind: &str) -> Write {
    let owners: Vec<_> = orphan
        .owner_references()
        .iter()
        .cloned()
        .chain([controlled_by(sandbox)])
        .collect();
    let patch = Write::patch(orphan, json!({"metadata": {"ownerReferences": owners}}));
    patch
        .if_alive(sandbox)
        .with_event("Adopted", format!("Adopted {kind} {}", orphan.name()))
}

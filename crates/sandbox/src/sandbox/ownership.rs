//! Keeps a sandbox with the pods and the snapshot that it has, when its `poolRef` is edited or the
//! sandbox itself is recreated.

use std::sync::Arc;

use drover_api::sandbox::{ANY_POOL, BatchSandbox, POOL_LABEL, SandboxSnapshot};
use drover_core::{meta::MetaExt, pod::PodView};

use super::{observe::Observed, pods::index_of};
use crate::model::snapshots::is_pause_image;

/// A change that must be stored before the sandbox's pods can be counted.
pub(super) enum OwnershipChange<'a> {
    AdoptSnapshot(&'a SandboxSnapshot),
    AdoptPods(Vec<&'a PodView>),
    /// Ignore `poolRef`, because the sandbox has pods of its own.
    LeavePool,
    /// Stay with this pool, which `poolRef` no longer names.
    KeepPool(&'a str),
}

pub(super) fn change(observed: &Observed) -> Option<OwnershipChange<'_>> {
    let sandbox = &*observed.sandbox;
    if sandbox.is_terminating() {
        return None;
    }
    if let Some(snapshot) = observed
        .snapshot
        .as_deref()
        .filter(|snapshot| is_orphaned_pause(sandbox, snapshot))
    {
        return Some(OwnershipChange::AdoptSnapshot(snapshot));
    }
    keep_pod_source(observed).or_else(|| {
        // A pod beyond `replicas` is left alone, because the sandbox would delete it.
        let orphans = observed.orphans.iter().map(Arc::as_ref);
        let wanted: Vec<_> = orphans
            .filter(|pod| !pod.is_terminating() && index_of(pod) < sandbox.replicas())
            .collect();
        (!sandbox.is_pooled() && !wanted.is_empty()).then_some(OwnershipChange::AdoptPods(wanted))
    })
}

/// A sandbox has either pool pods or pods of its own, never both. If `poolRef` disagrees with the
/// pods that the sandbox has, the pods win.
fn keep_pod_source(observed: &Observed) -> Option<OwnershipChange<'_>> {
    let sandbox = &*observed.sandbox;
    if sandbox.has_left_pool() {
        return None;
    }
    let all = observed.pods.iter().chain(&observed.stray_pool_pods);
    let (pool_pods, own_pods): (Vec<_>, Vec<_>) = all.partition(|member| member.pool_pod.is_some());
    if own_pods.iter().any(|member| !member.pod.is_terminating())
        && !pool_pods.iter().any(|member| member.is_listed)
    {
        return (sandbox.is_pooled() || !pool_pods.is_empty())
            .then_some(OwnershipChange::LeavePool);
    }
    if !["", ANY_POOL].contains(&sandbox.pool()) {
        return None;
    }
    pool_pods
        .iter()
        .find_map(|member| member.pod.label(POOL_LABEL).filter(|pool| !pool.is_empty()))
        .map(OwnershipChange::KeepPool)
}

/// Whether an earlier sandbox of this name has left `snapshot` behind, while that sandbox was
/// paused or pausing.
fn is_orphaned_pause(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    sandbox.stored_phase().is_none()
        && (snapshot.controller().is_none() && !snapshot.is_terminating())
        && snapshot.spec.sandbox_name == sandbox.name()
        && snapshot
            .containers()
            .iter()
            .any(|container| is_pause_image(&container.image_uri))
}

//! Makes sure that a sandbox keeps its pods, its workspaces and its snapshot when its `poolRef` is edited, or when
//! the sandbox is deleted with `--cascade=orphan` and created again.

use std::sync::Arc;

use drover_api::sandbox::{ANY_POOL, BatchSandbox, POOL_LABEL, SandboxSnapshot};
use drover_core::{meta::MetaExt, pod::PodView};

use super::{
    observe::Observed, pause::edits, pods::index_of, pool_spec, spec::ParsedSandbox, workspaces,
};
use crate::model::{snapshots::is_image_saved_by_pause, workspace::Workspace};

/// A change that must be stored before the sandbox's pods can be counted.
pub(super) enum OwnershipChange<'a> {
    AdoptSnapshot(&'a SandboxSnapshot),
    AdoptPods(Vec<&'a PodView>),
    AdoptWorkspaces(Vec<&'a Workspace>),
    /// Edit the sandbox into this value, which creates its own pod with the workspaces of a lost pool pod.
    FollowWorkspaces(Box<ParsedSandbox>),
    /// Ignore `poolRef`, because the sandbox has already created pods itself. The value is what the sandbox keeps of
    /// the Pool's spec.
    LeavePool(Option<String>),
    /// Stay with this Pool, which `poolRef` no longer names.
    KeepPool(&'a str),
}

pub(super) fn change(observed: &Observed) -> Option<OwnershipChange<'_>> {
    let sandbox = &observed.sandbox;
    if sandbox.is_terminating() {
        return None;
    }
    if let Some(snapshot) = &observed.inputs.snapshot
        && is_orphaned_pause_snapshot(sandbox, snapshot)
    {
        return Some(OwnershipChange::AdoptSnapshot(snapshot));
    }
    let orphans = observed
        .inputs
        .related
        .orphaned_workspaces
        .iter()
        .map(Arc::as_ref);
    let orphans = Vec::from_iter(orphans.filter(|it| !it.is_terminating()));
    if !orphans.is_empty() {
        return Some(OwnershipChange::AdoptWorkspaces(orphans));
    }
    if workspaces::has_outlived_pool_pod(observed) {
        let edited = edits::without_pool(observed, None);
        if edited.templates.of_pool.is_some() {
            return Some(OwnershipChange::FollowWorkspaces(Box::new(edited)));
        }
    }
    override_pool_ref(observed).or_else(|| {
        // A pod beyond `replicas` is left alone, because the sandbox would delete it.
        let orphans = observed.inputs.orphans.iter().map(Arc::as_ref);
        let wanted: Vec<_> = orphans
            .filter(|pod| !pod.is_terminating() && index_of(pod) < sandbox.replicas())
            .collect();
        (!sandbox.is_pooled() && !wanted.is_empty()).then_some(OwnershipChange::AdoptPods(wanted))
    })
}

/// A sandbox either creates pods from its own template or takes them from a Pool, never both. If
/// `poolRef` disagrees with the pods that the sandbox has, the sandbox keeps the pods and overrides
/// `poolRef`.
fn override_pool_ref(observed: &Observed) -> Option<OwnershipChange<'_>> {
    let sandbox = &observed.sandbox;
    if sandbox.has_left_pool() {
        return None;
    }
    let all = observed.pods.iter().chain(&observed.pods_from_former_pool);
    let (pool_pods, own_pods): (Vec<_>, Vec<_>) = all.partition(|pod| pod.pool_pod.is_some());
    let has_own_pods = own_pods.iter().any(|pod| !pod.is_terminating());
    if has_own_pods && !pool_pods.iter().any(|pod| pod.is_published) {
        let uses_pool = sandbox.is_pooled() || !pool_pods.is_empty();
        return uses_pool.then(|| OwnershipChange::LeavePool(pool_spec::recovered(observed)));
    }
    if !["", ANY_POOL].contains(&sandbox.pool()) {
        return None;
    }
    let mut pools = pool_pods.iter().filter_map(|pod| pod.label(POOL_LABEL));
    let pool = pools.find(|pool| !pool.is_empty())?;
    Some(OwnershipChange::KeepPool(pool))
}

/// Whether an earlier sandbox of this name has left `snapshot` behind, while that sandbox was
/// paused or pausing.
fn is_orphaned_pause_snapshot(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    let mut containers = snapshot.containers().iter();
    sandbox.stored_phase().is_none()
        && (snapshot.controller().is_none() && !snapshot.is_terminating())
        && snapshot.spec.sandbox_name == sandbox.name()
        && containers.any(|container| is_image_saved_by_pause(&container.image_uri))
}

//! Queries about a Deployment that serves as a pool.
//!
//! The Deployment is known only through its ReplicaSets. They carry the labels of the pod template, so unlike
//! the Deployment they can be watched by label.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::Key;
use kube::Resource;

use super::{
    caches::Caches,
    pod::PoolPod,
    replica_set::{ReplicaSetView, TEMPLATE_HASH, is_apps_kind},
};

/// The newest ReplicaSet of the Deployment with this name, in the namespace of `neighbour`.
pub(crate) fn newest_replica_set(
    caches: &Caches,
    neighbour: &impl Resource,
    deployment: &str,
) -> Option<Arc<ReplicaSetView>> {
    let mut all = caches.replica_sets_by_deployment.get(neighbour, deployment);
    all.retain(|replica_set| !replica_set.is_terminating());
    // A deleted Deployment of the same name may have left ReplicaSets with higher revisions.
    let last_created = all
        .iter()
        .max_by_key(|replica_set| &replica_set.metadata.creation_timestamp)?;
    all.iter()
        .filter(|replica_set| replica_set.deployment() == last_created.deployment())
        .max_by_key(|replica_set| replica_set.revision())
        .cloned()
}

/// The ReplicaSet that controls `pod`.
pub(crate) fn replica_set_of(caches: &Caches, pod: &PoolPod) -> Option<Arc<ReplicaSetView>> {
    let owner = pod.controller()?;
    let replica_set = caches.replica_sets.get(&Key::beside(pod, &owner.name))?;
    (replica_set.uid_str() == owner.uid).then_some(replica_set)
}

/// Whether `pod` looks like a Deployment's pod. Nothing is decided for such a pod until its ReplicaSet is cached.
pub(crate) fn expects_replica_set(pod: &PoolPod) -> bool {
    pod.label(TEMPLATE_HASH).is_some()
        && pod
            .controller()
            .is_some_and(|owner| is_apps_kind(owner, "ReplicaSet"))
}

/// The number of ready pods with the template of `replica_set`, including those that claims hold.
pub(crate) fn ready_pod_count(caches: &Caches, replica_set: &ReplicaSetView) -> usize {
    let came_from_it = |pod: &&Arc<PoolPod>| match pod.origin() {
        Some(origin) => replica_set
            .deployment()
            .is_some_and(|deployment| deployment.uid == origin.uid),
        None => pod.is_controlled_by(replica_set),
    };
    let hash = replica_set.label(TEMPLATE_HASH).unwrap_or_default();
    let ready = caches.ready_pods_by_template.get(replica_set, hash);
    ready.iter().filter(came_from_it).count()
}

/// The newest ReplicaSet of the Deployment that a bound or draining pod came from.
fn newest_of_origin(caches: &Caches, pod: &PoolPod) -> Option<Arc<ReplicaSetView>> {
    newest_replica_set(caches, pod, &pod.origin()?.deployment)
}

/// Whether the Deployment that `pod` came from, or a later one of the same name, now has another template.
pub(crate) fn has_newer_template(caches: &Caches, pod: &PoolPod) -> bool {
    let newest = newest_of_origin(caches, pod).and_then(|replica_set| replica_set.origin());
    // While a Deployment is being deleted, an earlier revision can be the last one that is left.
    newest.zip(pod.origin()).is_some_and(|(newest, origin)| {
        newest.template_hash != origin.template_hash
            && (newest.uid != origin.uid || newest.revision > origin.revision)
    })
}

/// Why a pod of the newest template cannot start, in the Deployment that `pod` came from.
pub(crate) fn rollout_error(caches: &Caches, pod: &PoolPod) -> Option<String> {
    let newest = newest_of_origin(caches, pod)?;
    let failing = caches.failing_pods.all(pod);
    failing
        .iter()
        .find(|pod| pod.is_controlled_by(&newest))?
        .start_error()
}

/// The ReplicaSet that a bound or draining pod can return to: the newest one, if it has the pod's template.
pub(crate) fn replica_set_to_rejoin(caches: &Caches, pod: &PoolPod) -> Option<Arc<ReplicaSetView>> {
    let hash = &pod.origin()?.template_hash;
    newest_of_origin(caches, pod).filter(|newest| newest.label(TEMPLATE_HASH) == Some(hash))
}

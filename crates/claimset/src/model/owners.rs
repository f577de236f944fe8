//! The owner references of a pod that a CNClaim has taken from a Deployment or a CNPool by binding it.
//!
//! The pod no longer belongs to its ReplicaSet or CNPool, and has these owners instead:
//!
//! - The controller reference points to the claim's CNClaimSet, or to the claim if it has no set. `kubectl
//!   drain` refuses a pod without a controller. A PodDisruptionBudget adds up the `replicas` of the pods'
//!   controllers, so the set is preferred: its `replicas` does not drop when one of its claims loses its pod.
//! - The claim is an owner, so that the garbage collector keeps the pod if the set is deleted first.
//! - The Deployment or CNPool is an owner, so that the garbage collector keeps the pod if its claim is deleted by
//!   force or in the foreground. The pod can then finish its work.

use drover_api::claimset::{CNClaim, CNPool};
use drover_core::meta::MetaExt;
use drover_runtime::template::controlled_by;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};

use super::{
    pod::PoolPod,
    replica_set::{DeploymentRevision, TEMPLATE_HASH_LABEL},
};

/// The owners that `pod` needs while `claim` holds it. Returns `None` if the pod has exactly those, or if it stays
/// with its controller.
pub(super) fn changed(
    pod: &PoolPod,
    claim: &CNClaim,
    deployment: Option<&DeploymentRevision>,
) -> Option<Vec<OwnerReference>> {
    if deployment.is_none() && !pod.leaves_its_controller() {
        return None;
    }
    let mut owners = vec![controlled_by(claim)];
    if let Some(mut set) = claim.set().cloned() {
        set.block_owner_deletion = None;
        owners[0].controller = None;
        owners.insert(0, set);
    }
    owners.extend(origin(pod, deployment));
    owners.extend(unrelated(pod, deployment));
    let stored = pod.owner_references();
    let is_stored = stored.len() == owners.len() && owners.iter().all(|it| stored.contains(it));
    if is_stored { None } else { Some(owners) }
}

/// The owners of a pod that its claim has released. A CNPool controls the pod again, because `kubectl drain` refuses
/// a node that has a pod without a controller. A ReplicaSet would delete the pod as a surplus replica.
pub(super) fn after_release(pod: &PoolPod) -> Vec<OwnerReference> {
    let pool = origin(pod, None).map(|pool| OwnerReference {
        controller: Some(true),
        ..pool
    });
    pool.into_iter()
        .chain(unrelated(pod, pod.former_deployment()))
        .collect()
}

/// The reference to the pod's Deployment or CNPool. The garbage collector removes it if that owner is deleted, and it
/// must not be added again. So a Deployment is added only by the write that removes the label `pod-template-hash`.
fn origin(pod: &PoolPod, deployment: Option<&DeploymentRevision>) -> Option<OwnerReference> {
    if let Some(deployment) = deployment
        && pod.label(TEMPLATE_HASH_LABEL).is_some()
    {
        return Some(deployment.owner_reference());
    }
    let mut stored = pod.owner_references().iter();
    Some(OwnerReference {
        controller: None,
        block_owner_deletion: None,
        ..stored.find(|owner| is_origin(owner, deployment))?.clone()
    })
}

fn is_origin(owner: &OwnerReference, deployment: Option<&DeploymentRevision>) -> bool {
    owner.kind == CNPool::kind(&()) || deployment.is_some_and(|it| it.owner_reference() == *owner)
}

/// The pod's owners other than its controller, a CNClaim, a CNPool and `deployment`.
pub(super) fn unrelated(
    pod: &PoolPod,
    deployment: Option<&DeploymentRevision>,
) -> Vec<OwnerReference> {
    let mut owners = pod.owner_references().to_vec();
    owners.retain(|owner| {
        owner.controller != Some(true)
            && owner.kind != CNClaim::kind(&())
            && !is_origin(owner, deployment)
    });
    owners
}

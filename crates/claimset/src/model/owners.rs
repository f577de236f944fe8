//! The owner references of a pod that a CNClaim has taken from a Deployment by binding it.
//!
//! The pod no longer belongs to its ReplicaSet, and has these owners instead:
//!
//! - The controller reference points to the claim's CNClaimSet, or to the claim if it has no set. `kubectl
//!   drain` refuses a pod without a controller. A PodDisruptionBudget adds up the `replicas` of the pods'
//!   controllers, so the set is preferred: its `replicas` does not drop when one of its claims loses its pod.
//! - The claim is an owner, so that the garbage collector keeps the pod if the set is deleted first.
//! - The Deployment is an owner, so that the garbage collector keeps the pod if its claim is deleted by
//!   force or in the foreground. The pod can then finish its work.

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;
use drover_runtime::template::controlled_by;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};

use super::{
    pod::PoolPod,
    replica_set::{DeploymentRevision, TEMPLATE_HASH_LABEL},
};

/// The owners that `pod` needs while `claim` holds it. Returns `None` if the pod has exactly those.
pub(super) fn changed(
    pod: &PoolPod,
    claim: &CNClaim,
    deployment: &DeploymentRevision,
) -> Option<Vec<OwnerReference>> {
    let mut owners = vec![controlled_by(claim)];
    if let Some(mut set) = claim.set().cloned() {
        set.block_owner_deletion = None;
        owners[0].controller = None;
        owners.insert(0, set);
    }
    // The Deployment is added only when the pod is taken from its ReplicaSet, by the write that removes
    // the label `pod-template-hash`. The garbage collector removes the reference if the Deployment is
    // deleted, and it must not be added again.
    let (stored, reference) = (pod.owner_references(), deployment.owner_reference());
    if pod.label(TEMPLATE_HASH_LABEL).is_some() || stored.contains(&reference) {
        owners.push(reference);
    }
    owners.extend(unrelated(pod, Some(deployment)));
    let is_stored = stored.len() == owners.len() && owners.iter().all(|it| stored.contains(it));
    if is_stored { None } else { Some(owners) }
}

/// The pod's owners other than its controller, a CNClaim and `deployment`.
pub(super) fn unrelated(
    pod: &PoolPod,
    deployment: Option<&DeploymentRevision>,
) -> Vec<OwnerReference> {
    let deployment = deployment.map(DeploymentRevision::owner_reference);
    let mut owners = pod.owner_references().to_vec();
    owners.retain(|owner| {
        owner.controller != Some(true)
            && owner.kind != CNClaim::kind(&())
            && Some(owner) != deployment.as_ref()
    });
    owners
}

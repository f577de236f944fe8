//! The owner references of a pod that a binding has taken from a Deployment.
//!
//! | Owner | Purpose |
//! |---|---|
//! | The claim's set, or else the claim, as the controller | `kubectl drain` refuses a pod without a controller. A PodDisruptionBudget expects as many pods as the controller's scale subresource says, and only a set still expects a pod whose claim is being replaced |
//! | The claim | The garbage collector keeps the pod if the set is deleted first |
//! | The Deployment | The garbage collector keeps the pod for its drain if its claim is deleted by force or in the foreground |

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;
use drover_runtime::template::controlled_by;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};

use super::{
    pod::PoolPod,
    replica_set::{Origin, TEMPLATE_HASH},
};

/// The owners while `claim` holds the pod.
pub(super) fn while_held(pod: &PoolPod, claim: &CNClaim, origin: &Origin) -> Vec<OwnerReference> {
    let mut owners = match claim.set() {
        Some(set) => vec![
            OwnerReference {
                block_owner_deletion: None,
                ..set.clone()
            },
            OwnerReference {
                controller: None,
                ..controlled_by(claim)
            },
        ],
        None => vec![controlled_by(claim)],
    };
    // This reference is added only by the write that removes the hash label. The garbage collector removes
    // the reference if the Deployment is deleted, and it must not be added again.
    let deployment = origin.owner_reference();
    if pod.label(TEMPLATE_HASH).is_some() || pod.owner_references().contains(&deployment) {
        owners.push(deployment);
    }
    owners.extend(unrelated(pod, Some(origin)));
    owners
}

/// Whether the pod has exactly these owners, in any order.
pub(super) fn are_stored(pod: &PoolPod, owners: &[OwnerReference]) -> bool {
    let stored = pod.owner_references();
    stored.len() == owners.len() && owners.iter().all(|owner| stored.contains(owner))
}

/// The owners that have nothing to do with the pool or a binding.
pub(super) fn unrelated(pod: &PoolPod, origin: Option<&Origin>) -> Vec<OwnerReference> {
    let deployment = origin.map(Origin::owner_reference);
    let is_unrelated = |owner: &&OwnerReference| {
        owner.controller != Some(true)
            && owner.kind != CNClaim::kind(&())
            && Some(*owner) != deployment.as_ref()
    };
    pod.owner_references()
        .iter()
        .filter(is_unrelated)
        .cloned()
        .collect()
}

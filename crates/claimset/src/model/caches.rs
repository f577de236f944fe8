//! The caches and indexes that the reconcilers of CNClaims and of pool pods read.

use std::sync::Arc;

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Manager, Watch};

use super::{claim::requested_pod, pod::PoolPod, replica_set::ReplicaSetView};

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) claims: Cache<CNClaim>,
    /// Claims, by their [`requested_pod`].
    pub(crate) claims_by_pod: Index<CNClaim>,
    /// Claims, by the pod from which they are migrating.
    pub(crate) claims_by_source_pod: Index<CNClaim>,
    pub(crate) pods: Cache<PoolPod>,
    /// Bound pods, by the claim name in their label. An earlier claim of that name may have bound them.
    pub(crate) pods_by_claim: Index<PoolPod>,
    pub(crate) pods_by_controller: Index<PoolPod>,
    /// Pods, by the name of their [`PoolPod::former_deployment`].
    pub(crate) pods_by_deployment: Index<PoolPod>,
    /// The pods that have a [start error](PoolPod::start_error).
    pub(crate) failing_pods: Index<PoolPod>,
    /// Pods, by their [`PoolPod::ready_template_hash`].
    pub(crate) ready_pods_by_template: Index<PoolPod>,
    pub(crate) replica_sets: Cache<ReplicaSetView>,
    pub(crate) replica_sets_by_deployment: Index<ReplicaSetView>,
}

impl Caches {
    /// Indexes `claims` and `pods`, and starts to watch ReplicaSets.
    pub(crate) fn new(manager: &mut Manager, claims: Cache<CNClaim>, pods: Cache<PoolPod>) -> Self {
        // A Deployment gives its ReplicaSets the labels of its pod template.
        let replica_sets = manager.watch::<ReplicaSetView>(Watch::labelled(keys::PHASE_LABEL));
        Self {
            claims_by_pod: claims.index(requested_pod),
            claims_by_source_pod: claims
                .index(|claim| Some(&claim.spec.source_pod.as_ref()?.pod_name)),
            pods_by_claim: pods.index(PoolPod::claim_name),
            pods_by_controller: pods.index_by_controller(),
            pods_by_deployment: pods.index(|pod| Some(&pod.former_deployment()?.name)),
            failing_pods: pods.index_if(|pod| pod.start_error().is_some()),
            ready_pods_by_template: pods.index(PoolPod::ready_template_hash),
            replica_sets_by_deployment: replica_sets
                .index(|replica_set| Some(&replica_set.deployment()?.name)),
            claims,
            pods,
            replica_sets,
        }
    }

    /// The pods that are bound to `claim`, in order of name.
    pub(crate) fn pods_held_by(&self, claim: &CNClaim) -> Vec<Arc<PoolPod>> {
        let mut pods = self.pods_by_claim.get(claim, claim.name());
        pods.retain(|pod| pod.is_held_by(claim));
        pods
    }
}

//! The caches and indexes that the reconcilers of CNClaims, CNPools and pool pods read.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::claimset::{CNClaim, CNPool, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{
    AppliedView, Cache, Derived, Index, Key, Manager, Watch,
    drain::{DrainCaches, NodeView},
};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};

use super::{
    claim::{pool_name, requested_pod, wants_pod},
    cn_pool,
    pod::PoolPod,
    replica_set::ReplicaSetView,
};

/// The metadata of a claim's Lease.
pub(crate) type LeaseView = AppliedView<Lease>;
/// The metadata of a pod that has the label with a pool's name, but not the phase label.
pub(crate) type MislabelledPod = AppliedView<Pod>;

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) claims: Cache<CNClaim>,
    /// Claims, by their [`requested_pod`].
    pub(crate) claims_by_pod: Index<CNClaim>,
    /// Claims, by the pod from which they are migrating.
    pub(crate) claims_by_source_pod: Index<CNClaim>,
    /// The claims that [want a pod](wants_pod), by their [`pool_name`], which may be empty.
    pub(crate) waiting_claims: Index<CNClaim>,
    pub(crate) pools: Cache<CNPool>,
    /// The CNPools that [Drover manages](cn_pool::is_managed).
    pub(crate) managed_pools: Index<CNPool>,
    /// The [labels that the idle pods of each CNPool can have](cn_pool::idle_pod_labels).
    pub(crate) pool_labels: Derived<CNPool, Vec<BTreeMap<String, String>>>,
    pub(crate) pods: Cache<PoolPod>,
    /// Pods, by the pool name in their label.
    pub(crate) pods_by_pool: Index<PoolPod>,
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
    /// ReplicaSets, by the pool name in their label.
    pub(crate) replica_sets_by_pool: Index<ReplicaSetView>,
    /// This is `None` without `--watch-nodes`.
    pub(crate) drains: Option<DrainCaches>,
}

impl Caches {
    /// Indexes `claims` and `pods`, and starts to watch CNPools and ReplicaSets.
    pub(crate) fn new(
        manager: &mut Manager,
        claims: Cache<CNClaim>,
        pods: Cache<PoolPod>,
        drains: Option<DrainCaches>,
    ) -> Self {
        let pools = manager.watch::<CNPool>(Watch::all().if_installed());
        // A Deployment gives its ReplicaSets the labels of its pod template.
        let replica_sets = manager.watch::<ReplicaSetView>(Watch::labelled(keys::PHASE_LABEL));
        Self {
            claims_by_pod: claims.index(requested_pod),
            claims_by_source_pod: claims
                .index(|claim| Some(&claim.spec.source_pod.as_ref()?.pod_name)),
            waiting_claims: claims.index(|claim| wants_pod(claim).then(|| pool_name(claim))),
            pool_labels: pools.derive(cn_pool::idle_pod_labels),
            managed_pools: pools.index_if(cn_pool::is_managed),
            pods_by_pool: pods.index(|pod| pod.label(keys::POOL_NAME_LABEL)),
            replica_sets_by_pool: replica_sets.index(|it| it.label(keys::POOL_NAME_LABEL)),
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
            pools,
            drains,
        }
    }

    /// The node of `pod`, if Nodes are watched.
    pub(crate) fn node_of(&self, pod: &PoolPod) -> Option<Arc<NodeView>> {
        let nodes = &self.drains.as_ref()?.nodes;
        nodes.get(&Key::in_namespace_of(pod, &pod.view.spec.node_name))
    }

    /// The pods that are bound to `claim`, in order of name.
    pub(crate) fn pods_held_by(&self, claim: &CNClaim) -> Vec<Arc<PoolPod>> {
        let mut pods = self.pods_by_claim.get(claim, claim.name());
        pods.retain(|pod| pod.is_held_by(claim));
        pods
    }
}

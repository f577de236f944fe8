//! What the binder and the recycler read. Every lookup is by key or by index.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Key};
use kube::Resource;

use crate::{
    api::{CNClaim, ClaimPhase},
    deployment::ReplicaSetView,
    pod::PoolPod,
};

/// The objects of one namespace.
pub(crate) trait Neighbours {
    fn pod(&self, name: &str) -> Option<Arc<PoolPod>>;
    /// The bound pods whose label names this claim, or an earlier one of its name.
    fn pods_claimed_by(&self, claim: &str) -> Vec<Arc<PoolPod>>;
    /// The pods that have a [start error](PoolPod::start_error), in order of name.
    fn failing_pods(&self) -> Vec<Arc<PoolPod>>;
    /// The pods with this [ready template hash](PoolPod::ready_template_hash).
    fn ready_pods(&self, template_hash: &str) -> Vec<Arc<PoolPod>>;
    /// The claims that [ask for](wanted_pod) this pod.
    fn claims_wanting(&self, pod: &str) -> Vec<Arc<CNClaim>>;
    /// Also of a claim that cannot be read.
    fn claim_uid(&self, name: &str) -> Option<String>;
    fn replica_set(&self, name: &str) -> Option<Arc<ReplicaSetView>>;
    fn replica_sets_of(&self, deployment: &str) -> Vec<Arc<ReplicaSetView>>;
}

/// The pod that a claim names, unless it has no further use for it.
pub(crate) fn wanted_pod(claim: &CNClaim) -> Option<&str> {
    let is_over = claim.is_terminating() || claim.phase() == ClaimPhase::Lost;
    Some(&*claim.spec.pod_name).filter(|name| !name.is_empty() && !is_over)
}

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) claims: Cache<CNClaim>,
    pub(crate) claims_by_pod: Index<CNClaim>,
    pub(crate) pods: Cache<PoolPod>,
    pub(crate) pods_by_claim: Index<PoolPod>,
    pub(crate) pods_by_controller: Index<PoolPod>,
    pub(crate) failing_pods: Index<PoolPod>,
    ready_pods: Index<PoolPod>,
    pub(crate) replica_sets: Cache<ReplicaSetView>,
    pub(crate) replica_sets_by_deployment: Index<ReplicaSetView>,
}

impl Caches {
    pub(crate) fn new(
        claims: Cache<CNClaim>,
        pods: Cache<PoolPod>,
        replica_sets: Cache<ReplicaSetView>,
    ) -> Self {
        Self {
            claims_by_pod: claims.index(wanted_pod),
            pods_by_claim: pods.index(PoolPod::holder),
            pods_by_controller: pods.index_by_controller(),
            failing_pods: pods.index(|pod| pod.start_error().map(|_| "")),
            ready_pods: pods.index(PoolPod::ready_template_hash),
            replica_sets_by_deployment: replica_sets.index(|set| Some(&set.deployment()?.name)),
            claims,
            pods,
            replica_sets,
        }
    }

    /// The objects in the namespace of `object`.
    pub(crate) fn beside<'a>(&'a self, object: &'a impl Resource) -> impl Neighbours + 'a {
        Beside {
            caches: self,
            object,
        }
    }
}

struct Beside<'a, R> {
    caches: &'a Caches,
    object: &'a R,
}

impl<R: Resource> Neighbours for Beside<'_, R> {
    fn pod(&self, name: &str) -> Option<Arc<PoolPod>> {
        self.caches.pods.get(&Key::beside(self.object, name))
    }

    fn pods_claimed_by(&self, claim: &str) -> Vec<Arc<PoolPod>> {
        self.caches.pods_by_claim.get(self.object, claim)
    }

    fn failing_pods(&self) -> Vec<Arc<PoolPod>> {
        self.caches.failing_pods.all(self.object)
    }

    fn ready_pods(&self, template_hash: &str) -> Vec<Arc<PoolPod>> {
        self.caches.ready_pods.get(self.object, template_hash)
    }

    fn claims_wanting(&self, pod: &str) -> Vec<Arc<CNClaim>> {
        self.caches.claims_by_pod.get(self.object, pod)
    }

    fn claim_uid(&self, name: &str) -> Option<String> {
        Some(
            match self.caches.claims.lookup(&Key::beside(self.object, name))? {
                Ok(claim) => claim.uid_str().to_owned(),
                Err(unreadable) => unreadable.uid().to_owned(),
            },
        )
    }

    fn replica_set(&self, name: &str) -> Option<Arc<ReplicaSetView>> {
        self.caches
            .replica_sets
            .get(&Key::beside(self.object, name))
    }

    fn replica_sets_of(&self, deployment: &str) -> Vec<Arc<ReplicaSetView>> {
        self.caches
            .replica_sets_by_deployment
            .get(self.object, deployment)
    }
}

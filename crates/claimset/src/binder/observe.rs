//! Reads the pods that a CNClaim holds, names or may bind, and its other objects, from the caches and the
//! [`Reservations`].

use std::{collections::HashSet, sync::Arc, time::Duration};

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;
use drover_runtime::{
    Index, Key, Tasks,
    drain::{self, BudgetView},
    service::ServiceView,
};
use jiff::Timestamp;

use super::{
    idle_pods::IdlePod,
    lease::{LeaseTimer, Renewal},
    reservations::Reservations,
    shortage::Shortage,
};
use crate::model::{Caches, LeaseView, MislabelledPod, PoolPod, claim::wants_pod, cn_pool, phase};

/// What [`observe`] reads from.
pub(super) struct Sources {
    pub(super) caches: Caches,
    pub(super) reservations: Arc<Reservations>,
    /// By the pool name in their label.
    pub(super) mislabelled_pods: Index<MislabelledPod>,
    /// By the UID of their claim, as are the Leases.
    pub(super) services: Index<ServiceView>,
    pub(super) leases: Index<LeaseView>,
    pub(super) lease_timers: Arc<Tasks<LeaseTimer>>,
    pub(super) migration_delay: Duration,
}

pub(super) struct Observed {
    pub(super) claim: Arc<CNClaim>,
    /// Every pod that is bound to the claim, in order of name.
    pub(super) held: Vec<HeldPod>,
    /// The pod in `spec.podName`.
    pub(super) named: Option<Arc<PoolPod>>,
    /// The pod in `spec.sourcePod`, from which the claim is migrating.
    pub(super) source: Option<Arc<PoolPod>>,
    /// The pods that the claim may bind: the one reserved for it, or else the one that it names. If the API
    /// server refuses its binding, they are the unreserved pods that it selects.
    pub(super) candidates: Vec<IdlePod>,
    /// This is set if the claim wants an idle pod and has no candidate.
    pub(super) shortage: Option<Shortage>,
    /// When the claim's status first reported that the API server refuses its binding.
    pub(super) refused_at: Option<Timestamp>,
    pub(super) service: Option<Arc<ServiceView>>,
    pub(super) budget: Option<Arc<BudgetView>>,
    pub(super) lease: Option<Arc<LeaseView>>,
    /// This is set while the Lease has to be renewed.
    pub(super) renewal: Option<Renewal>,
    pub(super) has_lease_expired: bool,
    /// The nodes that are being drained. It is `None` unless the claim asks to be moved and Nodes are watched.
    pub(super) drained_nodes: Option<HashSet<String>>,
    pub(super) migration_delay: Duration,
}

impl Observed {
    /// The live pods that the claim holds, and the one that it still protects after a move.
    pub(super) fn own_pods(&self) -> impl Iterator<Item = &PoolPod> {
        let source = self.released_source().filter(|pod| self.is_protected(pod));
        let held = self.held.iter().map(|held| &*held.pod);
        held.chain(source).filter(|pod| pod.is_alive())
    }

    /// The pod in `spec.sourcePod`, if it has been released and is finishing its work.
    pub(super) fn released_source(&self) -> Option<&PoolPod> {
        let source = self.source.as_deref();
        source.filter(|pod| pod.phase() == phase::DRAINING)
    }

    /// Whether the claim's budget selects `pod`.
    pub(super) fn is_protected(&self, pod: &PoolPod) -> bool {
        pod.label(drain::LABEL) == Some(self.claim.uid_str())
    }

    pub(super) fn is_on_drained_node(&self, pod: &PoolPod) -> bool {
        let nodes = self.drained_nodes.as_ref();
        nodes.is_some_and(|nodes| nodes.contains(&pod.view.spec.node_name))
    }
}

/// A pod that is bound to the claim.
pub(super) struct HeldPod {
    pub(super) pod: Arc<PoolPod>,
    /// Whether the pod is labelled as outdated, or its Deployment or CNPool has a newer template.
    pub(super) is_outdated: bool,
    /// Why a pod of that newer template cannot start.
    pub(super) rollout_error: Option<String>,
    /// Whether the pod can return to a ReplicaSet once it is released. For that, the newest
    /// ReplicaSet of its Deployment must have the pod's template.
    pub(super) can_rejoin_replica_set: bool,
    /// The claims that have this pod in `spec.podName`.
    pub(super) named_by: Vec<Arc<CNClaim>>,
}

pub(super) fn observe(claim: Arc<CNClaim>, sources: &Sources) -> Observed {
    let (caches, reservations) = (&sources.caches, &sources.reservations);
    let pod = |name| caches.pods.get(&Key::in_namespace_of(&*claim, name));
    let named = pod(&claim.spec.pod_name);
    let source = claim.spec.source_pod.as_ref();
    let candidates = if wants_pod(&claim) {
        reservations.candidates(&claim)
    } else {
        Vec::from_iter(named.clone())
    };
    let candidates = Vec::from_iter(candidates.iter().filter_map(|pod| IdlePod::of(pod, caches)));
    let held = caches.pods_held_by(&claim).into_iter();
    let lease = sources.leases.first(&*claim, claim.uid_str());
    let renewal = lease.as_ref().and_then(|lease| Renewal::of(&claim, lease));
    let timer = sources.lease_timers.of(&Key::of(&*claim)).remove(&());
    let drains = caches.drains.as_ref();
    Observed {
        held: held.map(|pod| held_pod(pod, caches)).collect(),
        named,
        source: source.and_then(|source| pod(&source.pod_name)),
        shortage: (wants_pod(&claim) && candidates.is_empty())
            .then(|| Shortage::observe(&claim, caches, &sources.mislabelled_pods)),
        candidates,
        refused_at: reservations.refused_at(&claim),
        service: sources.services.first(&*claim, claim.uid_str()),
        budget: drains.and_then(|drains| drains.budget(&*claim)),
        has_lease_expired: timer.is_some_and(|it| {
            it.output == Some(true) && it.output_matches_input && Some(it.input) == renewal
        }),
        lease,
        renewal,
        drained_nodes: drains
            .filter(|_| claim.moves_on_node_drain())
            .map(|drains| drains.draining_nodes(&*claim)),
        migration_delay: sources.migration_delay,
        claim,
    }
}

fn held_pod(pod: Arc<PoolPod>, caches: &Caches) -> HeldPod {
    let (newer, pool) = (caches.newer_replica_set(&pod), caches.pool_of(&pod));
    HeldPod {
        is_outdated: newer.is_some()
            || pod.is_labelled_outdated()
            || pool.is_some_and(|pool| cn_pool::is_outdated(&pool, &pod)),
        rollout_error: newer.and_then(|replica_set| caches.start_error(&replica_set)),
        can_rejoin_replica_set: caches.replica_set_to_rejoin(&pod).is_some(),
        named_by: caches.claims_by_pod.get(&*pod, pod.name()),
        pod,
    }
}

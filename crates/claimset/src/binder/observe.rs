//! Reads the pods that a CNClaim holds, names or may bind, from the caches and the [`Reservations`].

use std::{sync::Arc, time::Duration};

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;
use drover_runtime::Key;
use jiff::Timestamp;

use super::{idle_pods::IdlePod, reservations::Reservations};
use crate::model::{Caches, PoolPod};

pub(super) struct Observed {
    pub(super) claim: Arc<CNClaim>,
    /// Every pod that is bound to the claim, in order of name.
    pub(super) held: Vec<HeldPod>,
    /// The pod in `spec.podName`.
    pub(super) named: Option<Arc<PoolPod>>,
    /// The pod in `spec.sourcePod`, from which the claim is migrating.
    pub(super) source: Option<Arc<PoolPod>>,
    /// The pods that the claim may bind: the one that it names, or else the one reserved for it. If the API
    /// server refuses its binding, they are the unreserved pods that it selects.
    pub(super) candidates: Vec<IdlePod>,
    /// The namespace's pods that cannot start. They are read only if the claim names no pod and has no
    /// candidate.
    pub(super) failing_pods: Vec<Arc<PoolPod>>,
    /// When the claim's status first reported that the API server refuses its binding.
    pub(super) refused_at: Option<Timestamp>,
    pub(super) migration_delay: Duration,
}

/// A pod that is bound to the claim.
pub(super) struct HeldPod {
    pub(super) pod: Arc<PoolPod>,
    /// Whether the pod is labelled as outdated, or its Deployment has a newer template.
    pub(super) is_outdated: bool,
    /// Why a pod of that newer template cannot start.
    pub(super) rollout_error: Option<String>,
    /// Whether the pod can return to a ReplicaSet once it is released. For that, the newest
    /// ReplicaSet of its Deployment must have the pod's template.
    pub(super) can_rejoin_replica_set: bool,
    /// The claims that have this pod in `spec.podName`.
    pub(super) named_by: Vec<Arc<CNClaim>>,
}

pub(super) fn observe(
    claim: Arc<CNClaim>,
    caches: &Caches,
    reservations: &Reservations,
    migration_delay: Duration,
) -> Observed {
    let pod = |name| caches.pods.get(&Key::in_namespace_of(&*claim, name));
    let named = pod(&claim.spec.pod_name);
    let source = claim.spec.source_pod.as_ref();
    let names_no_pod = claim.spec.pod_name.is_empty();
    let candidates = if names_no_pod {
        reservations.candidates(&claim)
    } else {
        Vec::from_iter(named.clone())
    };
    let candidates = Vec::from_iter(candidates.iter().filter_map(|pod| IdlePod::of(pod, caches)));
    let failing_pods = if names_no_pod && candidates.is_empty() {
        caches.failing_pods.all(&*claim)
    } else {
        Vec::new()
    };
    let held = caches.pods_held_by(&claim).into_iter();
    Observed {
        held: held.map(|pod| held_pod(pod, caches)).collect(),
        named,
        source: source.and_then(|source| pod(&source.pod_name)),
        candidates,
        failing_pods,
        refused_at: reservations.refused_at(&claim),
        migration_delay,
        claim,
    }
}

fn held_pod(pod: Arc<PoolPod>, caches: &Caches) -> HeldPod {
    let newer = caches.newer_replica_set(&pod);
    HeldPod {
        is_outdated: newer.is_some() || pod.is_labelled_outdated(),
        rollout_error: newer.and_then(|replica_set| caches.start_error(&replica_set)),
        can_rejoin_replica_set: caches.replica_set_to_rejoin(&pod).is_some(),
        named_by: caches.claims_by_pod.get(&*pod, pod.name()),
        pod,
    }
}

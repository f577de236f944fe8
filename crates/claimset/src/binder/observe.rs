//! Reads the pods that concern a claim from the caches and the matcher.

use std::{sync::Arc, time::Duration};

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;
use drover_runtime::Key;
use jiff::Timestamp;

use super::{idle_pods::IdlePod, matcher::Matcher};
use crate::model::{Caches, PoolPod, deployment};

pub(super) struct Observed {
    pub(super) claim: Arc<CNClaim>,
    /// Every pod that is bound to the claim, in order of name.
    pub(super) held: Vec<HeldPod>,
    /// The pod in `spec.podName`.
    pub(super) named: Option<Arc<PoolPod>>,
    /// The pod in `spec.sourcePod`.
    pub(super) source: Option<Arc<PoolPod>>,
    /// The pods that the claim may bind: the one that it names, or else those that the matcher has for it.
    pub(super) candidates: Vec<IdlePod>,
    /// The namespace's pods that cannot start. They are read only if the claim names no pod and has no candidate.
    pub(super) failing_pods: Vec<Arc<PoolPod>>,
    /// Since when the claim's status has reported a refused binding.
    pub(super) refused_at: Option<Timestamp>,
    pub(super) migration_delay: Duration,
}

pub(super) struct HeldPod {
    pub(super) pod: Arc<PoolPod>,
    /// Whether the pod's Deployment now has another template.
    pub(super) has_newer_template: bool,
    /// Why a pod of that newer template cannot start.
    pub(super) rollout_error: Option<String>,
    /// Whether the newest ReplicaSet of the pod's Deployment has the pod's template.
    pub(super) can_rejoin_replica_set: bool,
    /// The claims that ask for this pod by name.
    pub(super) requesters: Vec<Arc<CNClaim>>,
}

impl HeldPod {
    pub(super) fn is_outdated(&self) -> bool {
        self.has_newer_template || self.pod.is_labelled_outdated()
    }
}

pub(super) fn observe(
    claim: Arc<CNClaim>,
    caches: &Caches,
    matcher: &Matcher,
    migration_delay: Duration,
) -> Observed {
    let pod = |name| caches.pods.get(&Key::beside(&*claim, name));
    let named = pod(&claim.spec.pod_name);
    let source = claim
        .spec
        .source_pod
        .as_ref()
        .and_then(|source| pod(&source.pod_name));
    let names_no_pod = claim.spec.pod_name.is_empty();
    let candidates = if names_no_pod {
        matcher.candidates(&claim)
    } else {
        Vec::from_iter(named.clone())
    };
    let candidates: Vec<_> = candidates
        .iter()
        .filter_map(|pod| IdlePod::of(pod, caches))
        .collect();
    let failing_pods = if names_no_pod && candidates.is_empty() {
        caches.failing_pods.all(&*claim)
    } else {
        Vec::new()
    };
    let labelled = caches.pods_by_claim.get(&*claim, claim.name());
    let held = labelled.into_iter().filter(|pod| pod.is_held_by(&claim));
    Observed {
        held: held.map(|pod| held_pod(pod, caches)).collect(),
        named,
        source,
        candidates,
        failing_pods,
        refused_at: matcher.refused_at(&claim),
        migration_delay,
        claim,
    }
}

fn held_pod(pod: Arc<PoolPod>, caches: &Caches) -> HeldPod {
    let has_newer_template = deployment::has_newer_template(caches, &pod);
    HeldPod {
        has_newer_template,
        rollout_error: if has_newer_template {
            deployment::rollout_error(caches, &pod)
        } else {
            None
        },
        can_rejoin_replica_set: deployment::replica_set_to_rejoin(caches, &pod).is_some(),
        requesters: caches.claims_by_pod.get(&*pod, pod.name()),
        pod,
    }
}

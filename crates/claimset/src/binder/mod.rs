//! Binds each claim to an idle pod, and releases the pod when the claim goes.
//!
//! The lock is the write that labels the pod: it is guarded by the pod's `resourceVersion`, so of
//! two claims only one can win. The claim's own `podName` follows, and is rebuilt from that label.

mod decide;
mod observe;
mod pool_pod;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan};
use jiff::Timestamp;
use observe::Observed;

use crate::api::{CNClaim, CNClaimStatus, keys};

/// The value under which the pod index keeps idle pods, and the claim index waiting claims.
const NONE: &str = "";

pub(crate) fn register(manager: &mut Manager, claims: &Cache<CNClaim>, pods: &Cache<PodView>) {
    let binder = Binder {
        pods: pods.clone(),
        pods_by_claim: pods.index(|pod| {
            if pool_pod::is_bindable(pod) {
                Some(NONE)
            } else {
                pod.label(keys::CLAIMED_BY).filter(|name| *name != NONE)
            }
        }),
        claims_by_pod: claims.index(|claim| (!claim.is_terminating()).then_some(&claim.spec.pod_name)),
    };
    let claims_by_pod = binder.claims_by_pod.clone();
    let concerned = move |pod: &PodView| {
        let mut waiting = if pool_pod::is_bindable(pod) { claims_by_pod.get(pod, NONE) } else { Vec::new() };
        waiting.sort_by_key(|claim| claim.metadata.creation_timestamp.clone());
        let holder = pod.label(keys::CLAIMED_BY).map(|name| Key::beside(pod, name));
        claims_by_pod
            .get(pod, pod.name())
            .iter()
            .chain(&waiting)
            .map(|claim| Key::of(&**claim))
            .chain(holder)
            .collect()
    };
    // A pod that one claim names is barred to the others until that claim changes its mind or goes.
    let (named_pods, concerned_by_claim) = (pods.clone(), concerned.clone());
    manager.control(claims, binder).wake_on(pods, concerned).wake_on(claims, move |claim| {
        let named = named_pods
            .get(&Key::beside(claim, &claim.spec.pod_name))
            .filter(|pod| pool_pod::is_bindable(pod));
        named.map(|pod| concerned_by_claim(&pod)).unwrap_or_default()
    });
}

struct Binder {
    pods: Cache<PodView>,
    pods_by_claim: Index<PodView>,
    claims_by_pod: Index<CNClaim>,
}

impl Controller for Binder {
    type Object = CNClaim;
    type Observed = Observed;
    const NAME: &'static str = "cnclaim";
    /// All claims prefer the same pod, so several at once would mostly meet each other's conflicts.
    const MAX_WORKERS: usize = 1;

    fn observe(&self, claim: Arc<CNClaim>) -> Observed {
        let labelled = self.pods_by_claim.get(&*claim, claim.name());
        let named = self.pods.get(&Key::beside(&*claim, &claim.spec.pod_name));
        let free = || {
            let mut idle = self.pods_by_claim.get(&*claim, NONE);
            idle.retain(|pod| self.claims_by_pod.get(&**pod, pod.name()).is_empty());
            idle
        };
        Observed::new(claim.clone(), labelled, named, free)
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<CNClaimStatus> {
        status::status(observed, failures, now)
    }
}

//! Maintains the [`PendingQueue`] of each namespace, and enqueues a claim when a pod is reserved for it.
//!
//! Only cache handlers change this state, and `observe` reads it. A reservation just keeps this process's
//! claims from competing for one pod. It is not stored, because the patch of the pod is the lock.

use std::{collections::HashMap, sync::Arc};

use drover_api::claimset::{CNClaim, ClaimPhase};
use drover_core::meta::MetaExt;
use drover_runtime::{Key, Queue};
use jiff::Timestamp;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use parking_lot::Mutex;

use super::{
    idle_pods::IdlePod,
    pending_queue::{PendingClaim, PendingQueue},
    spec::ValidatedSpec,
};
use crate::{
    model::{Caches, PoolPod, claim::has_ready_reason},
    reasons,
};

pub(super) struct Matcher {
    caches: Caches,
    /// No pod is reserved for another shard's claim, because that shard might never bind it.
    shard: Selector,
    work_queue: Queue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    namespaces: HashMap<String, PendingQueue>,
    /// Pairing starts once the caches have synced. Before that, the oldest claim or the best pod may be missing.
    is_started: bool,
    /// When this process first saw that a claim's binding was refused.
    refused_at: HashMap<Key, Timestamp>,
}

impl Matcher {
    pub(super) fn new(caches: Caches, shard: Selector, work_queue: Queue) -> Self {
        Self {
            caches,
            shard,
            work_queue,
            state: Mutex::default(),
        }
    }

    /// Starts to pair claims with pods.
    pub(super) fn start(&self) {
        let mut state = self.state.lock();
        state.is_started = true;
        for (namespace, queue) in &mut state.namespaces {
            self.pair(namespace, queue);
        }
    }

    /// Updates a claim and a pod of `namespace` from the caches, and makes the reservations that are then possible.
    ///
    /// The caches are read under the lock, because their handlers can be called out of order.
    pub(super) fn refresh(&self, namespace: &str, claim: Option<&str>, pod_name: &str) {
        let state = &mut *self.state.lock();
        let queue = state.namespaces.entry(namespace.to_owned()).or_default();
        let pod = self.caches.pods.get(&Key::new(namespace, pod_name));
        // A claim that has just bound this pod must not get a reservation for another one.
        let bound_by = pod.as_deref().and_then(PoolPod::claim_name);
        for name in claim.into_iter().chain(bound_by) {
            let claim = self.caches.claims.get(&Key::new(namespace, name));
            queue.set_claim(name, claim.and_then(|claim| self.as_pending(&claim)));
        }
        queue.set_pod(pod_name, pod.and_then(|pod| self.as_idle(&pod)));
        if queue.is_empty() {
            state.namespaces.remove(namespace);
        } else if state.is_started {
            self.pair(namespace, queue);
        }
    }

    /// Records the time at which the status of a claim first reports a refused binding for its present spec.
    pub(super) fn track_refusal(
        &self,
        old: Option<&CNClaim>,
        new: Option<&CNClaim>,
        now: Timestamp,
    ) {
        let [old_refusal, new_refusal] = [old, new].map(|claim| {
            let claim = claim.filter(|claim| is_refused(claim))?;
            Some((claim.uid_str(), claim.status.as_ref()?.observed_generation))
        });
        if let Some(claim) = new.or(old)
            && old_refusal != new_refusal
        {
            let refused_at = &mut self.state.lock().refused_at;
            match new_refusal {
                Some(_) => refused_at.insert(Key::of(claim), now),
                None => refused_at.remove(&Key::of(claim)),
            };
        }
    }

    pub(super) fn refused_at(&self, claim: &CNClaim) -> Option<Timestamp> {
        self.state.lock().refused_at.get(&Key::of(claim)).copied()
    }

    /// The pod that is reserved for `claim`. For a refused claim, the pods that no other claim can use.
    pub(super) fn candidates(&self, claim: &CNClaim) -> Vec<Arc<PoolPod>> {
        self.read(&Key::of(claim), |queue| {
            if is_refused(claim) {
                ValidatedSpec::of(claim).map_or(Vec::new(), |spec| queue.unreserved_pods(&spec))
            } else {
                Vec::from_iter(queue.reserved_pod(claim.name()))
            }
        })
    }

    /// The claims that select `pod` and have no reservation.
    pub(super) fn claims_selecting(&self, pod: &PoolPod) -> Vec<Key> {
        self.read(&Key::of(pod), |queue| {
            let names = queue.claims_selecting(pod);
            names.map(|name| Key::beside(pod, name)).collect()
        })
    }

    /// Whether `pod` counted as idle when it was last refreshed.
    pub(super) fn has_pod(&self, pod: &PoolPod) -> bool {
        self.read(&Key::of(pod), |queue| queue.has_pod(pod.name()))
    }

    fn read<T: Default>(&self, object: &Key, read: impl FnOnce(&PendingQueue) -> T) -> T {
        let state = self.state.lock();
        state
            .namespaces
            .get(object.namespace())
            .map(read)
            .unwrap_or_default()
    }

    fn pair(&self, namespace: &str, queue: &mut PendingQueue) {
        for claim in queue.pair() {
            self.work_queue.enqueue(Key::new(namespace, &claim));
        }
    }

    /// Returns `None` if the claim does not belong in the queue.
    fn as_pending(&self, claim: &CNClaim) -> Option<PendingClaim> {
        let holds_pod = || {
            let labelled = self.caches.pods_by_claim.get(claim, claim.name());
            labelled.iter().any(|pod| pod.is_held_by(claim))
        };
        if !claim.spec.pod_name.is_empty()
            || claim.is_terminating()
            || claim.phase() == ClaimPhase::Lost
            || !self.shard.matches(claim.labels())
            || is_refused(claim)
            || holds_pod()
        {
            return None;
        }
        let metadata = &claim.metadata;
        let resource_version = metadata.resource_version.as_deref().unwrap_or_default();
        Some(PendingClaim {
            spec: ValidatedSpec::of(claim).ok()?,
            uid: claim.uid_str().to_owned(),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0),
            resource_version: resource_version.parse().unwrap_or(0),
            owner: claim.spec.owner_name.clone(),
        })
    }

    /// Returns `None` if the pod cannot be bound, or if a claim asks for it by name.
    fn as_idle(&self, pod: &Arc<PoolPod>) -> Option<IdlePod> {
        let idle = IdlePod::of(pod, &self.caches)?;
        let requesters = self.caches.claims_by_pod.get(&**pod, pod.name());
        requesters.is_empty().then_some(idle)
    }
}

/// Whether the API server has refused the claim's binding. Such a claim leaves the queue, because its
/// reservation would keep a pod from other claims for as long as the refusals last.
fn is_refused(claim: &CNClaim) -> bool {
    has_ready_reason(claim, reasons::BIND_REFUSED)
}

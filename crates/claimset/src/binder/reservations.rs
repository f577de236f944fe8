//! Reserves an idle pod for each pending CNClaim, and enqueues the claim so that it binds that pod. Each
//! namespace has its own [`PendingQueue`].
//!
//! Only cache handlers change this state, and `observe` reads it. A reservation just keeps this process's
//! claims from competing for one pod. It exists only in memory, because the `resourceVersion` precondition on
//! the pod's patch is what prevents a double binding.

use std::{collections::HashMap, sync::Arc};

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Key, Queue};
use jiff::Timestamp;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use parking_lot::Mutex;

use super::{
    idle_pods::{IdlePod, Preference},
    pending_queue::{PendingClaim, PendingQueue, Position},
    spec::ValidatedSpec,
};
use crate::{
    model::{Caches, PoolPod, claim},
    reasons,
};

pub(super) struct Reservations {
    caches: Caches,
    /// The claims that this replica reconciles, by `--watch-label-selector`. No pod is reserved for
    /// any other claim, because the replica that reconciles that claim might never bind the pod.
    shard: Selector,
    work_queue: Queue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    namespaces: HashMap<String, PendingQueue>,
    /// Pairing starts once the caches have synced. Before that, the oldest claim or the best pod may be
    /// missing.
    is_started: bool,
    /// When this process first saw that the API server refuses a claim's binding.
    refused_at: HashMap<Key, Timestamp>,
}

impl Reservations {
    pub(super) fn new(caches: &Caches, shard: Selector, work_queue: Queue) -> Self {
        Self {
            caches: caches.clone(),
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

    /// Updates a claim and a pod of `namespace` from the caches, and makes the reservations that are then
    /// possible.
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
        let Some(claim) = new.or(old) else { return };
        if old_refusal != new_refusal {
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

    /// The pod that is reserved for `claim`. A claim whose binding [was refused](is_refused) has no
    /// reservation, and gets the matching pods that no other claim can use.
    pub(super) fn candidates(&self, claim: &CNClaim) -> Vec<Arc<PoolPod>> {
        self.read(&Key::of(claim), |queue| {
            if is_refused(claim) {
                ValidatedSpec::of(claim).map_or(Vec::new(), |spec| queue.unreserved_pods(&spec))
            } else {
                Vec::from_iter(queue.reserved_pod(claim.name()))
            }
        })
    }

    /// Enqueues the claims that select `pod` and have no reservation.
    pub(super) fn enqueue_claims_selecting(&self, pod: &PoolPod) {
        self.read(&Key::of(pod), |queue| {
            for claim in queue.claims_selecting(pod) {
                self.work_queue.enqueue(Key::in_namespace_of(pod, claim));
            }
        });
    }

    /// Whether `pod` counted as idle when it was last refreshed.
    pub(super) fn has_pod(&self, pod: &PoolPod) -> bool {
        self.read(&Key::of(pod), |queue| queue.has_pod(pod.name()))
    }

    /// Calls `read` with the queue of the namespace of `object`, if there is one.
    fn read<T: Default>(&self, object: &Key, read: impl FnOnce(&PendingQueue) -> T) -> T {
        let state = self.state.lock();
        let queue = state.namespaces.get(object.namespace());
        queue.map(read).unwrap_or_default()
    }

    /// Makes every possible reservation, and enqueues the claims that got one.
    fn pair(&self, namespace: &str, queue: &mut PendingQueue) {
        for claim in queue.pair() {
            self.work_queue.enqueue(Key::new(namespace, &claim));
        }
    }

    /// Returns `None` if the claim does not belong in the queue.
    fn as_pending(&self, claim: &CNClaim) -> Option<PendingClaim> {
        let is_new = |pod: &Arc<PoolPod>| pod.name() != claim.spec.pod_name;
        if !claim::wants_pod(claim)
            || !self.shard.matches(claim.labels())
            || is_refused(claim)
            || self.caches.pods_held_by(claim).iter().any(is_new)
        {
            return None;
        }
        let resource_version = claim.resource_version().unwrap_or_default();
        let zone = claim.annotation(keys::PREFERRED_ZONE_ANNOTATION);
        let preferences = [
            zone.map(|zone| Preference::Zone(zone.to_owned())),
            claim.spec.owner_name.clone().map(Preference::LastOwner),
        ];
        Some(PendingClaim {
            spec: ValidatedSpec::of(claim).ok()?,
            uid: claim.uid_str().to_owned(),
            position: Position {
                created: claim.creation_timestamp().map(|time| time.0),
                resource_version: resource_version.parse().unwrap_or(0),
                name: claim.name().to_owned(),
            },
            preferences: preferences.into_iter().flatten().collect(),
        })
    }

    /// Returns `None` if the pod cannot be bound, or if a claim asks for it by name.
    fn as_idle(&self, pod: &Arc<PoolPod>) -> Option<IdlePod> {
        let idle = IdlePod::of(pod, &self.caches)?;
        let named_by = self.caches.claims_by_pod.get(&**pod, pod.name());
        named_by.is_empty().then_some(idle)
    }
}

/// Whether the API server has refused the claim's binding. Such a claim leaves the queue, because its
/// reservation would keep a pod from other claims for as long as the refusals last.
fn is_refused(claim: &CNClaim) -> bool {
    claim::has_ready_reason(claim, reasons::BIND_REFUSED)
}

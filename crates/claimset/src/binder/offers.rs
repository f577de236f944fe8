//! Keeps each namespace's [`Line`] in step with the caches, and wakes a claim when a pod is kept for it.
//!
//! An offer only keeps this process's claims from racing for one pod. It is not stored, since the lock
//! is the write to the pod.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use drover_core::meta::MetaExt;
use drover_runtime::{Key, Queue};
use jiff::{SignedDuration, Timestamp};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use parking_lot::Mutex;

use super::{
    line::Line,
    observe::{spare, waiter},
    status::BIND_REFUSED,
};
use crate::{api::CNClaim, caches::Caches, demand::Demand, pod::PoolPod};

const REST: SignedDuration = SignedDuration::from_secs(5);

pub(super) struct Offers {
    caches: Caches,
    /// A pod that is kept for another shard's claim might never be taken.
    shard: Selector,
    queue: OnceLock<Queue<CNClaim>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lines: HashMap<String, Line>,
    /// From the first pass on. Before it, the caches may lack the oldest claim or the best pod.
    is_open: bool,
    /// Until when each refused claim stays out of its line.
    rests: HashMap<Key, Timestamp>,
}

impl Offers {
    pub(super) fn new(caches: Caches, shard: Selector) -> Self {
        Self {
            caches,
            shard,
            queue: OnceLock::new(),
            state: Mutex::default(),
        }
    }

    pub(super) fn report_to(&self, queue: Queue<CNClaim>) {
        self.queue.get_or_init(|| queue);
    }

    /// Looks again at these claims and pods of `namespace`.
    pub(super) fn review(&self, namespace: &str, claims: &[&str], pods: &[&str]) {
        self.review_in(&mut self.state.lock(), namespace, claims, pods);
    }

    /// The pod that `claim`, which names none and holds none, is to take.
    pub(super) fn pod_for(&self, claim: &CNClaim, demand: &Demand) -> Option<Arc<PoolPod>> {
        let (key, state) = (Key::of(claim), &mut *self.state.lock());
        if !std::mem::replace(&mut state.is_open, true) {
            state
                .lines
                .iter_mut()
                .for_each(|(namespace, line)| self.pair(namespace, line));
        }
        // A pass can begin before the news that it acts on has reached the line.
        let offered = state
            .lines
            .get(key.namespace())
            .and_then(|line| line.offer(key.name()));
        let offered: Vec<_> = offered.iter().map(|pod| pod.name()).collect();
        self.review_in(state, key.namespace(), &[key.name()], &offered);

        let line = state.lines.get(key.namespace())?;
        // By chance, since the fault may be one pod's.
        if was_refused(claim) {
            fastrand::choice(line.spare(demand))
        } else {
            line.offer(key.name())
        }
    }

    /// The claims that wait for a pod such as this one.
    pub(super) fn waiting_for(&self, pod: &PoolPod) -> Vec<Key> {
        let state = self.state.lock();
        let line = state.lines.get(Key::of(pod).namespace());
        line.iter()
            .flat_map(|line| line.waiting_for(pod))
            .map(|claim| Key::beside(pod, claim))
            .collect()
    }

    /// When a refused claim that finds no pod to spare may join the line again, if not now. Without this,
    /// claims would hand a pod that none can bind round without a pause.
    pub(super) fn rest(&self, claim: &CNClaim, now: Timestamp) -> Option<Timestamp> {
        let (key, rests) = (Key::of(claim), &mut self.state.lock().rests);
        // An edit may have removed the cause.
        let is_edited = claim
            .status
            .as_ref()
            .is_some_and(|it| it.observed_generation != claim.metadata.generation);
        if !was_refused(claim) || is_edited {
            rests.remove(&key);
            return None;
        }
        Some(*rests.entry(key).or_insert(now + REST)).filter(|end| *end > now)
    }

    pub(super) fn forget(&self, claim: &Key) {
        self.state.lock().rests.remove(claim);
    }

    /// The caches are read under the lock, since their listeners can be called out of order.
    fn review_in(&self, state: &mut State, namespace: &str, claims: &[&str], pods: &[&str]) {
        let line = state.lines.entry(namespace.to_owned()).or_default();
        let pods: Vec<_> = pods
            .iter()
            .map(|name| (name, self.caches.pods.get(&Key::new(namespace, name))))
            .collect();
        // A claim that has just taken its pod must not be offered another in its place.
        let holders = pods.iter().filter_map(|(_, pod)| pod.as_ref()?.holder());
        for name in claims.iter().copied().chain(holders) {
            let claim = self.caches.claims.get(&Key::new(namespace, name));
            let claim =
                claim.filter(|claim| self.shard.matches(claim.labels()) && !was_refused(claim));
            line.set_claim(
                name,
                claim.and_then(|claim| waiter(&claim, &self.caches.beside(&*claim))),
            );
        }
        for (name, pod) in pods {
            line.set_pod(
                name,
                pod.and_then(|pod| spare(&pod, &self.caches.beside(&*pod))),
            );
        }
        if line.is_empty() {
            state.lines.remove(namespace);
        } else if state.is_open {
            self.pair(namespace, line);
        }
    }

    fn pair(&self, namespace: &str, line: &mut Line) {
        for claim in line.pair() {
            self.queue
                .get()
                .inspect(|queue| queue.wake(Key::new(namespace, &claim)));
        }
    }
}

/// Such a claim would keep a pod from the others for as long as the refusals last, so it only gets to
/// try those that they leave.
fn was_refused(claim: &CNClaim) -> bool {
    claim
        .ready_condition()
        .is_some_and(|ready| ready.reason == BIND_REFUSED)
}

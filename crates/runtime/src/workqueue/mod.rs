//! The work queue, which decides when each object is reconciled.
//!
//! As in client-go, an object has at most one request in the queue, and is never reconciled twice at once.

mod delay;
mod fair_queues;
mod noops;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc, time::Duration};

use delay::DelayQueue;
use fair_queues::{FairQueues, QueueId};
use noops::Debt;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{Key, clock::Clock, metrics::ControllerMetrics};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Priority {
    /// The object itself has changed, or it has asked to be requeued.
    Low,
    /// Something that the object waits for has changed. When many objects are created at once, this
    /// priority finishes the work that has begun before more is started.
    High,
}

/// A pending request to reconcile an object.
struct Request {
    priority: Priority,
    sequence: u64,
    since: Instant,
}

/// What the queue needs to know about a reconcile that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FinishedReconcile {
    pub(crate) requeue_at: Option<Instant>,
    /// Whether something has failed for the object, and has not been retried yet.
    pub(crate) is_failing: bool,
    /// The CPU time of the reconcile, if it wrote nothing.
    pub(crate) noop_cpu: Option<Duration>,
}

/// What the queue remembers of an object's earlier reconciles.
#[derive(Default)]
struct History {
    is_failing: bool,
    debt: Debt,
}

/// A reconcile that is running.
struct Running {
    queue_id: QueueId,
    lock: Option<Key>,
    /// The objects that wait for the same lock.
    blocked: Vec<Key>,
}

struct State {
    /// A request is also in `ready`, unless its object is running, blocked by a lock or rate-limited.
    requests: HashMap<Key, Request>,
    ready: FairQueues,
    running: HashMap<Key, Running>,
    delayed: DelayQueue,
    histories: HashMap<Key, History>,
    shared_debt: Debt,
    next_sequence: u64,
}

/// A handle to the work queue of one controller.
#[derive(Clone)]
pub struct Queue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Notify,
    clock: Clock,
    metrics: ControllerMetrics,
}

impl Queue {
    pub(crate) fn new(workers: usize, clock: Clock, metrics: ControllerMetrics) -> Self {
        let state = Mutex::new(State {
            requests: HashMap::new(),
            ready: FairQueues::new(workers),
            running: HashMap::new(),
            delayed: DelayQueue::default(),
            histories: HashMap::new(),
            shared_debt: Debt::default(),
            next_sequence: 0,
        });
        let queue = Self(Arc::new(Shared {
            state,
            changed: Notify::new(),
            clock,
            metrics,
        }));
        queue.set_workers(workers);
        queue
    }

    pub(crate) fn set_workers(&self, workers: usize) {
        self.0.state.lock().ready.set_workers(workers);
        self.0
            .metrics
            .max_workers
            .set(workers.try_into().unwrap_or(i64::MAX));
    }

    /// Asks for the object at `key` to be reconciled.
    pub fn enqueue(&self, key: Key) {
        self.add(key, Priority::High);
    }

    pub(crate) fn add(&self, key: Key, priority: Priority) {
        self.add_to(&mut self.0.state.lock(), key, priority);
        self.0.changed.notify_one();
    }

    fn add_to(&self, state: &mut State, key: Key, priority: Priority) {
        let request = state.requests.entry(key.clone()).or_insert_with(|| {
            self.0.metrics.depth.inc();
            self.0.metrics.adds.inc();
            state.next_sequence += 1;
            Request {
                priority,
                sequence: state.next_sequence,
                since: self.0.clock.instant(),
            }
        });
        request.priority = request.priority.max(priority);
        state.make_ready(key);
    }

    /// The next object to reconcile, if one is due and a worker is free for it. Call [`done`](Self::done)
    /// afterwards. Objects for which `lock_of` returns the same key are not reconciled at the same time.
    pub(crate) fn pop(&self, lock_of: impl Fn(&Key) -> Option<Key>) -> Option<Key> {
        let (now, state) = (self.0.clock.instant(), &mut *self.0.state.lock());
        while let Some(key) = state.delayed.pop_due(now) {
            self.add_to(state, key, Priority::Low);
        }
        loop {
            let (queue_id, key) = state.ready.pop()?;
            let history = state.histories.get(&key);
            let wait = history.map_or(Duration::ZERO, |history| history.debt.wait(now));
            let lock = lock_of(&key);
            let lock_owner = state
                .running
                .values_mut()
                .find(|other| lock.is_some() && other.lock == lock);
            if !wait.is_zero() {
                state.delayed.set(&key, Some(now + wait));
            } else if let Some(lock_owner) = lock_owner {
                lock_owner.blocked.push(key);
            } else {
                state.running.insert(
                    key.clone(),
                    Running {
                        queue_id,
                        lock,
                        blocked: Vec::new(),
                    },
                );
                self.0.metrics.active_workers.inc();
                self.remove_request(state, &key);
                return Some(key);
            }
            state.ready.release(&queue_id);
        }
    }

    /// Drops the pending request of an object that is being reconciled. Call this just before
    /// reading the caches. The running reconcile then sees the changes that caused the request, so no
    /// other reconcile is needed. Most such changes are the reconcile's own writes.
    pub(crate) fn drop_pending_request(&self, key: &Key) {
        self.remove_request(&mut self.0.state.lock(), key);
    }

    fn remove_request(&self, state: &mut State, key: &Key) {
        if let Some(request) = state.requests.remove(key) {
            let waited = self.0.clock.instant() - request.since;
            self.0.metrics.depth.dec();
            self.0.metrics.queue_duration.observe(waited.as_secs_f64());
        }
    }

    /// Frees the worker of `key`. `finished` is `None` if the object is gone.
    pub(crate) fn done(&self, key: &Key, finished: Option<FinishedReconcile>) {
        let state = &mut *self.0.state.lock();
        state
            .delayed
            .set(key, finished.and_then(|finished| finished.requeue_at));
        match finished {
            Some(FinishedReconcile {
                is_failing,
                noop_cpu,
                ..
            }) => {
                let history = state.histories.entry(key.clone()).or_default();
                history.is_failing = is_failing;
                if let Some(cpu) = noop_cpu {
                    history
                        .debt
                        .charge(&mut state.shared_debt, cpu, self.0.clock.instant());
                }
            }
            None => drop(state.histories.remove(key)),
        }
        if let Some(Running {
            queue_id, blocked, ..
        }) = state.running.remove(key)
        {
            for key in blocked.into_iter().chain([key.clone()]) {
                state.make_ready(key);
            }
            state.ready.release(&queue_id);
            self.0.metrics.active_workers.dec();
        }
        self.0.changed.notify_one();
    }

    /// Waits until [`pop`](Self::pop) may have another object.
    pub(crate) async fn changed(&self) {
        let earliest = self.0.state.lock().delayed.earliest();
        match earliest {
            Some(time) => drop(tokio::time::timeout_at(time, self.0.changed.notified()).await),
            None => self.0.changed.notified().await,
        }
    }
}

impl State {
    /// Puts the request of `key` into its namespace's queue, if it has one and is not running.
    fn make_ready(&mut self, key: Key) {
        if let Some(request) = self.requests.get(&key)
            && !self.running.contains_key(&key)
        {
            let is_failing = self
                .histories
                .get(&key)
                .is_some_and(|history| history.is_failing);
            let queue_id = QueueId {
                namespace: key.namespace.clone(),
                is_failing,
            };
            self.ready.insert(queue_id, key, request);
        }
    }
}

//! Runs passes: never two on one object, with back-off after a failure or a panic.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    future::pending,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt};
use kube::{ResourceExt, runtime::scheduler};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span};

use super::{
    Controller, Queue, Reconciler,
    pass::{Memory, Outcome},
};
use crate::{Key, backoff::Backoff};

/// Some cures wake nothing, such as a raised quota, so the delay stays within a user's patience.
const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(60) };

impl<C: Controller> Reconciler<C> {
    /// The queue to register wake-ups with, and the loop. Once `stop` is cancelled, the loop starts
    /// no pass and ends with the last running one.
    pub(crate) fn into_loop(
        self,
        workers: usize,
        stop: CancellationToken,
    ) -> (Queue<C::Object>, impl Future<Output = ()>) {
        let workers = workers.min(C::MAX_WORKERS);
        self.metrics.max_workers.set(workers.try_into().unwrap_or(i64::MAX));
        let (queue, requests) = Queue::new(&self.objects, self.metrics.clone());
        let reconciler = Arc::new(self);
        let handle = queue.clone();
        let run = async move {
            let mut schedule = pin!(scheduler(requests));
            let mut memories = HashMap::<Key, Memory>::new();
            let mut running = HashSet::new();
            let mut passes = JoinSet::new();
            loop {
                let next = async {
                    if running.len() >= workers {
                        return pending().await;
                    }
                    schedule.as_mut().hold_unless(|key| !running.contains(key)).next().await
                };
                tokio::select! {
                    biased;
                    () = stop.cancelled() => break,
                    Some(Ok((key, memory, outcome))) = passes.join_next() => {
                        running.remove(&key);
                        let memory = reconciler.follow_up(&queue, &key, memory, outcome);
                        memories.extend(memory.map(|memory| (key, memory)));
                        reconciler.metrics.active_workers.dec();
                    }
                    Some(key) = next => {
                        reconciler.metrics.active_workers.inc();
                        if queue.starting(&key)
                            && let Some(retry) = memories.get(&key).and_then(|memory| reconciler.still_backing_off(&key, memory))
                        {
                            queue.wake_at(key, retry);
                            reconciler.metrics.active_workers.dec();
                            continue;
                        }
                        running.insert(key.clone());
                        let memory = memories.remove(&key).unwrap_or_default();
                        let span = error_span!("reconcile", controller = C::NAME, object = %key);
                        passes.spawn(reconciler.clone().guarded_pass(key, memory).instrument(span));
                    }
                }
            }
            while passes.join_next().await.is_some() {}
        };
        (handle, run)
    }

    async fn guarded_pass(self: Arc<Self>, key: Key, mut memory: Memory) -> (Key, Memory, Outcome) {
        let _timer = self.metrics.reconcile_time.start_timer();
        let result = AssertUnwindSafe(self.pass(&key, &mut memory)).catch_unwind().await;
        let outcome = result.unwrap_or_else(|panic| {
            self.metrics.panics.inc();
            self.report_panic(&key, &mut memory, panic_message(&*panic));
            Outcome::Failed(None)
        });
        (key, memory, outcome)
    }

    /// When to retry, if the object's only news is our own report of its failure. That must not cut the
    /// back-off short, or a failure that is worded differently each time would be retried without pause.
    fn still_backing_off(&self, key: &Key, memory: &Memory) -> Option<Instant> {
        let version = self.objects.get(key)?.resource_version();
        memory.retry_at.filter(|_| version == memory.own_version)
    }

    /// Schedules the next pass, and returns what is to be remembered for it.
    fn follow_up(
        &self,
        queue: &Queue<C::Object>,
        key: &Key,
        mut memory: Memory,
        outcome: Outcome,
    ) -> Option<Memory> {
        let failures = std::mem::take(&mut memory.failures);
        memory.retry_at = None;
        match outcome {
            Outcome::Gone => {
                self.controller.forget(key);
                return None;
            }
            Outcome::Settled(None) => self.metrics.succeeded.inc(),
            Outcome::Settled(Some(deadline)) => {
                self.metrics.requeued_after.inc();
                queue.wake_at(key.clone(), deadline);
            }
            Outcome::Unfinished => {
                self.metrics.requeued.inc();
                queue.wake(key.clone());
            }
            Outcome::Failed(deadline) => {
                self.metrics.count_failure();
                memory.failures = failures.saturating_add(1);
                let retry = Instant::now() + RETRY.delay(failures);
                let retry = deadline.map_or(retry, |deadline| deadline.min(retry));
                memory.retry_at = Some(retry);
                queue.wake_at(key.clone(), retry);
            }
        }
        Some(memory)
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("no message")
}

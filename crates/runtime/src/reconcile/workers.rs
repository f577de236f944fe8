//! Runs passes: never two on one object, with back-off after a failure or a panic.

use std::{
    any::Any,
    collections::{BTreeSet, HashMap, HashSet},
    future::pending,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt};
use kube::ResourceExt;
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span};

use super::{
    Controller, Queue, Reconciler,
    pass::{Memory, Outcome},
    queue::Lane,
};
use crate::{Key, backoff::Backoff};

/// Some cures wake nothing, such as a raised quota, so the delay stays within a user's patience.
const RETRY: Backoff = Backoff {
    first: Duration::from_millis(50),
    longest: Duration::from_secs(60),
};

struct Workers<C: Controller> {
    reconciler: Arc<Reconciler<C>>,
    queue: Queue<C::Object>,
    passes: JoinSet<(Key, Memory, Outcome)>,
    running: HashSet<Key>,
    /// Of the objects that are not running.
    memories: HashMap<Key, Memory>,
    alarms: Alarms,
}

impl<C: Controller> Reconciler<C> {
    /// The queue to register wake-ups with, and the loop. Once `stop` is cancelled, the loop starts
    /// no pass and ends with the last running one.
    pub(crate) fn into_loop(
        self,
        stop: CancellationToken,
    ) -> (Queue<C::Object>, impl Future<Output = ()>) {
        let limit = self.workers;
        self.metrics
            .max_workers
            .set(limit.try_into().unwrap_or(i64::MAX));
        let (queue, mut turns) = Queue::new(&self.objects, self.metrics.clone());
        let mut workers = Workers {
            reconciler: Arc::new(self),
            queue: queue.clone(),
            passes: JoinSet::new(),
            running: HashSet::new(),
            memories: HashMap::new(),
            alarms: Alarms::default(),
        };
        let run = async move {
            loop {
                tokio::select! {
                    biased;
                    () = stop.cancelled() => break,
                    Some(Ok((key, memory, outcome))) = workers.passes.join_next() => workers.follow_up(key, memory, outcome),
                    key = workers.alarms.next() => {
                        workers.queue.line_up_again(&key);
                        workers.queue.wake(key);
                    }
                    Some(turn) = turns.next(), if workers.running.len() < limit => {
                        if workers.queue.leave_line(&turn) {
                            workers.take_turn(turn.1);
                        }
                    }
                }
            }
            while workers.passes.join_next().await.is_some() {}
        };
        (queue, run)
    }

    async fn guarded_pass(
        self: Arc<Self>,
        queue: Queue<C::Object>,
        key: Key,
        lane: Lane,
        mut memory: Memory,
    ) -> (Key, Memory, Outcome) {
        let _timer = self.metrics.reconcile_time.start_timer();
        let result = AssertUnwindSafe(self.pass(&queue, &key, lane, &mut memory))
            .catch_unwind()
            .await;
        let outcome = result.unwrap_or_else(|panic| {
            self.metrics.panics.inc();
            self.report_panic(&key, &mut memory, panic_message(&*panic));
            Outcome::Failed(None)
        });
        (key, memory, outcome)
    }
}

impl<C: Controller> Workers<C> {
    fn take_turn(&mut self, key: Key) {
        if self.running.contains(&key) {
            return;
        }
        let memory = self.memories.get(&key);
        if let Some(end) = memory
            .and_then(|memory| memory.rests_until)
            .filter(|end| *end > Instant::now())
        {
            return self.alarms.set(&key, Some(end));
        }
        let active = &self.reconciler.metrics.active_workers;
        active.inc();
        let news = self.queue.take(&key);
        if news.as_ref().is_some_and(|news| news.by_itself)
            && memory.is_some_and(|memory| self.is_backing_off(&key, memory))
        {
            return active.dec();
        }
        self.alarms.set(&key, None);
        self.running.insert(key.clone());
        let memory = self.memories.remove(&key).unwrap_or_default();
        let span = error_span!("reconcile", controller = C::NAME, object = %key);
        let lane = news.map_or(Lane::Slow, |news| news.lane);
        let pass = self
            .reconciler
            .clone()
            .guarded_pass(self.queue.clone(), key, lane, memory);
        self.passes.spawn(pass.instrument(span));
    }

    /// Whether the object is as our own report of its failure has left it. That must not cut the back-off
    /// short, or a failure that is worded differently each time would be retried without pause.
    fn is_backing_off(&self, key: &Key, memory: &Memory) -> bool {
        memory.failures > 0
            && self
                .reconciler
                .objects
                .get(key)
                .is_some_and(|it| it.resource_version() == memory.own_version)
    }

    /// Schedules the next pass.
    fn follow_up(&mut self, key: Key, mut memory: Memory, outcome: Outcome) {
        let (metrics, failures) = (
            &self.reconciler.metrics,
            std::mem::take(&mut memory.failures),
        );
        self.running.remove(&key);
        self.queue.line_up_again(&key);
        match outcome {
            Outcome::Gone => self.reconciler.controller.forget(&key),
            Outcome::Settled(None) => metrics.succeeded.inc(),
            Outcome::Settled(deadline) => {
                metrics.requeued_after.inc();
                self.alarms.set(&key, deadline);
            }
            Outcome::Unfinished => {
                metrics.requeued.inc();
                self.queue.wake(key.clone());
            }
            Outcome::Failed(deadline) => {
                metrics.count_failure();
                memory.failures = failures.saturating_add(1);
                let retry = Instant::now() + RETRY.delay(failures);
                self.alarms
                    .set(&key, deadline.into_iter().chain([retry]).min());
            }
        }
        if !matches!(outcome, Outcome::Gone) {
            self.memories.insert(key, memory);
        }
        metrics.active_workers.dec();
    }
}

/// At most one time for each object.
#[derive(Default)]
struct Alarms {
    by_key: HashMap<Key, Instant>,
    by_time: BTreeSet<(Instant, Key)>,
}

impl Alarms {
    fn set(&mut self, key: &Key, time: Option<Instant>) {
        if let Some(old) = self.by_key.remove(key) {
            self.by_time.remove(&(old, key.clone()));
        }
        if let Some(time) = time {
            self.by_key.insert(key.clone(), time);
            self.by_time.insert((time, key.clone()));
        }
    }

    async fn next(&mut self) -> Key {
        let Some((time, key)) = self.by_time.first().cloned() else {
            return pending().await;
        };
        tokio::time::sleep_until(time).await;
        self.set(&key, None);
        key
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic
        .downcast_ref::<&str>()
        .copied()
        .or_else(owned)
        .unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_alarm_replaces_the_one_before_it_and_rings_once() {
        let (mut alarms, now) = (Alarms::default(), Instant::now());
        let [a, b, c] = ["a", "b", "c"].map(|name| Key::new("ns", name));
        for (key, millis) in [
            (&a, Some(0)),
            (&b, Some(1)),
            (&c, Some(1)),
            (&a, Some(2)),
            (&c, None),
        ] {
            alarms.set(
                key,
                millis.map(|millis| now + Duration::from_millis(millis)),
            );
        }
        assert_eq!([alarms.next().await, alarms.next().await], [b, a]);
        assert!(alarms.by_key.is_empty() && alarms.by_time.is_empty());
    }
}

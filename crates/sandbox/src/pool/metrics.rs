//! The metrics of a pool's size and of its waiting sandboxes.

use std::{collections::HashMap, time::Instant};

use drover_core::meta::MetaExt;
use drover_runtime::Key;
use parking_lot::Mutex;
use prometheus::{
    HistogramOpts, HistogramVec, IntGaugeVec, Opts, Registry, core::Collector, exponential_buckets,
};

use super::{holders::HeldState, observe::Observed};

const STATES: [&str; 5] = [
    "available",
    "unready",
    "allocated",
    "recycling",
    "terminating",
];

pub(super) struct Metrics {
    pods: IntGaugeVec,
    waiting: IntGaugeVec,
    time_to_grant: HistogramVec,
    /// For each pool, the time at which each waiting sandbox began to wait, by its UID.
    waiting_since: Mutex<HashMap<Key, HashMap<String, Instant>>>,
}

impl Metrics {
    #[expect(
        clippy::expect_used,
        reason = "only their definitions, which are constant, could be at fault"
    )]
    pub(super) fn new(registry: &Registry) -> Self {
        let define = || {
            let time = HistogramOpts::new(
                "drover_pool_time_to_grant_seconds",
                "Time from a sandbox's need to its last grant",
            );
            let metrics = Self {
                pods: IntGaugeVec::new(
                    Opts::new("drover_pool_pods", "A pool's pods, by state"),
                    &["namespace", "pool", "state"],
                )?,
                waiting: IntGaugeVec::new(
                    Opts::new("drover_pool_waiting_sandboxes", "Sandboxes that lack pods"),
                    &["namespace", "pool"],
                )?,
                time_to_grant: HistogramVec::new(
                    time.buckets(exponential_buckets(0.005, 2.0, 17)?),
                    &["namespace", "pool"],
                )?,
                waiting_since: Mutex::default(),
            };
            let all: [Box<dyn Collector>; 3] = [
                Box::new(metrics.pods.clone()),
                Box::new(metrics.waiting.clone()),
                Box::new(metrics.time_to_grant.clone()),
            ];
            all.into_iter()
                .try_for_each(|collector| registry.register(collector))
                .map(|()| metrics)
        };
        define().expect("the pool metrics are well defined")
    }

    pub(super) fn record(&self, observed: &Observed) {
        let key = Key::of(&*observed.pool);
        let labels = [key.namespace(), key.name()];
        let available = observed.available().count();
        let in_use = observed
            .held
            .iter()
            .filter(|held| matches!(held.state, HeldState::Granted | HeldState::InUse))
            .count();
        let unready = observed.non_terminating().count() - observed.held.len() - available;
        let counts = [
            available,
            unready,
            in_use,
            observed.held.len() - in_use,
            observed.terminating.len(),
        ];
        let gauge = |count: usize| count.try_into().unwrap_or(i64::MAX);
        for (state, count) in STATES.into_iter().zip(counts) {
            self.pods
                .with_label_values(&[labels[0], labels[1], state])
                .set(gauge(count));
        }
        self.waiting
            .with_label_values(&labels)
            .set(gauge(observed.waiting.len()));

        let mut waiting_since = self.waiting_since.lock();
        let mut before = waiting_since.remove(&key).unwrap_or_default();
        let still = observed.waiting.iter().map(|waiter| {
            (
                waiter.sandbox.uid_str().to_owned(),
                before
                    .remove(waiter.sandbox.uid_str())
                    .unwrap_or_else(Instant::now),
            )
        });
        waiting_since.insert(key.clone(), still.collect());
        let histogram = self.time_to_grant.with_label_values(&labels);
        // A sandbox that has stopped waiting without a grant was deleted or edited.
        for (_, since) in before
            .iter()
            .filter(|(uid, _)| observed.ledger.entries.grants.contains_key(*uid))
        {
            histogram.observe(since.elapsed().as_secs_f64());
        }
    }

    pub(super) fn remove(&self, key: &Key) {
        self.waiting_since.lock().remove(key);
        let labels = [key.namespace(), key.name()];
        // The removal fails for a pool that was never reconciled, which has no series.
        let _ = (
            self.waiting.remove_label_values(&labels),
            self.time_to_grant.remove_label_values(&labels),
        );
        for state in STATES {
            let _ = self
                .pods
                .remove_label_values(&[labels[0], labels[1], state]);
        }
    }
}

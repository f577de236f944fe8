//! The metrics of a pool's size, and of the sandboxes that wait until it grants (assigns) them pods.

use std::{collections::HashMap, time::Instant};

use drover_core::meta::MetaExt;
use drover_runtime::{Key, Registry};
use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntGauge, IntGaugeVec, Opts, exponential_buckets};

use super::observe::Observed;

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
    #[expect(clippy::expect_used, reason = "the definitions are constant")]
    pub(super) fn new(registry: &Registry) -> Self {
        Self::register(registry).expect("the pool metrics are well defined")
    }

    fn register(registry: &Registry) -> prometheus::Result<Self> {
        let pods = Opts::new(
            "drover_pool_pods",
            "A Pool's pods, by state: available, unready, allocated, recycling or terminating",
        );
        let waiting = Opts::new(
            "drover_pool_waiting_sandboxes",
            "Sandboxes that wait for pods of a Pool",
        );
        let help =
            "Time from when a sandbox starts to wait for a Pool until it has all of its pods";
        let time = HistogramOpts::new("drover_pool_time_to_grant_seconds", help)
            .buckets(exponential_buckets(0.005, 2.0, 17)?);
        Ok(Self {
            pods: registry.add(IntGaugeVec::new(pods, &["namespace", "pool", "state"])?)?,
            waiting: registry.add(IntGaugeVec::new(waiting, &["namespace", "pool"])?)?,
            time_to_grant: registry.add(HistogramVec::new(time, &["namespace", "pool"])?)?,
            waiting_since: Mutex::default(),
        })
    }

    pub(super) fn record(&self, observed: &Observed) {
        let key = Key::of(&*observed.pool);
        let labels @ [namespace, pool] = [key.namespace(), key.name()];
        let available = observed.available().count();
        let unready = observed.non_terminating().count() - observed.held.len() - available;
        let allocated = observed.held.iter().filter(|held| held.is_needed()).count();
        let recycling = observed.held.len() - allocated;
        let terminating = observed.terminating.len();
        let counts = [available, unready, allocated, recycling, terminating];
        let set = |gauge: IntGauge, count: usize| gauge.set(count.try_into().unwrap_or(i64::MAX));
        for (state, count) in STATES.into_iter().zip(counts) {
            set(
                self.pods.with_label_values(&[namespace, pool, state]),
                count,
            );
        }
        set(
            self.waiting.with_label_values(&labels),
            observed.waiting.len(),
        );

        let mut waiting_since = self.waiting_since.lock();
        let mut before = waiting_since.remove(&key).unwrap_or_default();
        let still_waiting = observed.waiting.iter().map(|waiter| {
            let uid = waiter.sandbox.uid_str();
            let since = before.remove(uid).unwrap_or_else(Instant::now);
            (uid.to_owned(), since)
        });
        waiting_since.insert(key.clone(), still_waiting.collect());
        let histogram = self.time_to_grant.with_label_values(&labels);
        for (uid, since) in before {
            // A sandbox that has stopped waiting without a grant was deleted or edited.
            if observed.ledger.entries.grants.contains_key(&uid) {
                histogram.observe(since.elapsed().as_secs_f64());
            }
        }
    }

    pub(super) fn remove(&self, key: &Key) {
        self.waiting_since.lock().remove(key);
        let labels @ [namespace, pool] = [key.namespace(), key.name()];
        // The removal fails for a pool that was never reconciled, which has no series.
        let _ = self.waiting.remove_label_values(&labels);
        let _ = self.time_to_grant.remove_label_values(&labels);
        for state in STATES {
            let _ = self.pods.remove_label_values(&[namespace, pool, state]);
        }
    }
}

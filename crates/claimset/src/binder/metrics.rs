//! Metrics for the number of CNClaims in each phase, and for the time that a claim waits for its first pod.

use std::collections::HashMap;

use drover_api::claimset::{CNClaim, ClaimPhase};
use drover_core::meta::MetaExt;
use drover_runtime::{Key, Registry};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts, IntGauge, IntGaugeVec, Opts};

use crate::model::claim::first_bound_at;

const PHASES: [ClaimPhase; 4] = [
    ClaimPhase::Pending,
    ClaimPhase::Bound,
    ClaimPhase::Outdated,
    ClaimPhase::Lost,
];

pub(super) struct Metrics {
    claims: IntGaugeVec,
    time_to_bind: Histogram,
    recorded: Mutex<HashMap<Key, RecordedClaim>>,
}

/// What the metrics last recorded about a claim.
struct RecordedClaim {
    uid: String,
    phase: ClaimPhase,
    /// This is `None` after the claim's first binding.
    waiting_since: Option<Timestamp>,
}

impl Metrics {
    #[expect(clippy::expect_used, reason = "the definitions are constant")]
    pub(super) fn new(registry: &Registry) -> Self {
        Self::register(registry).expect("the claim metrics are well defined")
    }

    fn register(registry: &Registry) -> prometheus::Result<Self> {
        let help = "Time from a claim's creation to its first binding";
        let options = HistogramOpts::new("drover_claim_time_to_bind_seconds", help);
        let buckets = prometheus::exponential_buckets(0.005, 2.0, 17)?;
        let time_to_bind = registry.add(Histogram::with_opts(options.buckets(buckets))?)?;
        let options = Opts::new(
            "drover_claims",
            "Claims, by phase: Pending, Bound, Outdated or Lost",
        );
        let claims = registry.add(IntGaugeVec::new(options, &["namespace", "phase"])?)?;
        Ok(Self {
            claims,
            time_to_bind,
            recorded: Mutex::default(),
        })
    }

    pub(super) fn record(&self, claim: &CNClaim, has_pod: bool, now: Timestamp) {
        let (key, mut recorded) = (Key::of(claim), self.recorded.lock());
        let mut new = RecordedClaim {
            uid: claim.uid_str().to_owned(),
            phase: claim.phase(),
            waiting_since: start_of_wait(claim, now),
        };
        if let Some(old) = recorded.get(&key) {
            self.gauge(&key, old.phase).dec();
            if old.uid == new.uid {
                new.waiting_since = old.waiting_since;
            }
        }
        self.gauge(&key, new.phase).inc();
        if has_pod && let Some(since) = new.waiting_since.take() {
            let wait = now.duration_since(since);
            self.time_to_bind.observe(wait.as_secs_f64());
        }
        recorded.insert(key, new);
    }

    /// Stops counting a claim. A namespace's series are removed with its last claim.
    pub(super) fn remove(&self, key: &Key) {
        let mut recorded = self.recorded.lock();
        let Some(old) = recorded.remove(key) else {
            return;
        };
        self.gauge(key, old.phase).dec();
        if PHASES.map(|phase| self.gauge(key, phase).get()) == [0; PHASES.len()] {
            for phase in PHASES.map(|phase| format!("{phase:?}")) {
                // Each series has just been looked up, and so exists.
                let _ = self.claims.remove_label_values(&[key.namespace(), &phase]);
            }
        }
    }

    fn gauge(&self, claim: &Key, phase: ClaimPhase) -> IntGauge {
        self.claims
            .with_label_values(&[claim.namespace(), &format!("{phase:?}")])
    }
}

/// When the claim began to wait for its first pod, or `None` if it has had one. `creationTimestamp` is
/// truncated to whole seconds, so for a new claim the time of its first reconcile is more accurate.
fn start_of_wait(claim: &CNClaim, now: Timestamp) -> Option<Timestamp> {
    if first_bound_at(claim).is_some() {
        return None;
    }
    let created = claim.metadata.creation_timestamp.as_ref()?;
    let latest = created.0.checked_add(SignedDuration::from_secs(1)).ok()?;
    Some(latest.min(now))
}

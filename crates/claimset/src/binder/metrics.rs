//! Metrics for the number of claims in each phase, and for the time that a claim waits for its first pod.

use std::collections::HashMap;

use drover_api::claimset::{CNClaim, ClaimPhase};
use drover_core::meta::MetaExt;
use drover_runtime::Key;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, IntGauge, IntGaugeVec, Opts, Registry, exponential_buckets,
};

const PHASES: [ClaimPhase; 4] = [
    ClaimPhase::Pending,
    ClaimPhase::Bound,
    ClaimPhase::Outdated,
    ClaimPhase::Lost,
];

pub(super) struct Metrics {
    claims: IntGaugeVec,
    time_to_bind: Histogram,
    counted: Mutex<HashMap<Key, Counted>>,
}

struct Counted {
    uid: String,
    phase: ClaimPhase,
    /// This is `None` after the claim's first binding.
    waiting_since: Option<Timestamp>,
}

impl Metrics {
    #[expect(
        clippy::expect_used,
        reason = "only the definitions can be wrong, and they are constant"
    )]
    pub(super) fn new(registry: &Registry) -> Self {
        let define = || {
            let time = HistogramOpts::new(
                "drover_claim_time_to_bind_seconds",
                "Time from a claim's creation to its first binding",
            );
            let time_to_bind =
                Histogram::with_opts(time.buckets(exponential_buckets(0.005, 2.0, 17)?))?;
            let claims = IntGaugeVec::new(
                Opts::new("drover_claims", "Claims, by phase"),
                &["namespace", "phase"],
            )?;
            registry.register(Box::new(time_to_bind.clone()))?;
            registry.register(Box::new(claims.clone()))?;
            prometheus::Result::Ok(Self {
                claims,
                time_to_bind,
                counted: Mutex::default(),
            })
        };
        define().expect("the claim metrics are well defined")
    }

    pub(super) fn record(&self, claim: &CNClaim, has_pod: bool, now: Timestamp) {
        let (key, mut counted) = (Key::of(claim), self.counted.lock());
        let before = counted.remove(&key);
        if let Some(before) = &before {
            self.gauge(&key, before.phase).dec();
        }
        self.gauge(&key, claim.phase()).inc();

        let before = before.filter(|before| before.uid == claim.uid_str());
        let mut waiting_since =
            before.map_or_else(|| start_of_wait(claim, now), |before| before.waiting_since);
        if has_pod && let Some(since) = waiting_since.take() {
            self.time_to_bind
                .observe(now.duration_since(since).as_secs_f64());
        }
        counted.insert(
            key,
            Counted {
                uid: claim.uid_str().to_owned(),
                phase: claim.phase(),
                waiting_since,
            },
        );
    }

    pub(super) fn remove(&self, key: &Key) {
        let mut counted = self.counted.lock();
        let Some(gone) = counted.remove(key) else {
            return;
        };
        self.gauge(key, gone.phase).dec();
        if PHASES
            .iter()
            .all(|phase| self.gauge(key, *phase).get() == 0)
        {
            for phase in PHASES {
                // Each series has just been looked up, and so exists.
                let _ = self
                    .claims
                    .remove_label_values(&[key.namespace(), &format!("{phase:?}")]);
            }
        }
    }

    fn gauge(&self, claim: &Key, phase: ClaimPhase) -> IntGauge {
        self.claims
            .with_label_values(&[claim.namespace(), &format!("{phase:?}")])
    }
}

/// `creationTimestamp` is truncated to whole seconds, so for a new claim the time of its first reconcile is
/// more accurate.
fn start_of_wait(claim: &CNClaim, now: Timestamp) -> Option<Timestamp> {
    let was_bound = claim
        .status
        .as_ref()
        .is_some_and(|status| status.binding.bound_time.is_some());
    if was_bound {
        return None;
    }
    let created = claim.metadata.creation_timestamp.as_ref()?;
    Some(
        created
            .0
            .checked_add(SignedDuration::from_secs(1))
            .ok()?
            .min(now),
    )
}

//! How many claims are in each phase, and how long they have waited, as metrics.

use std::collections::HashMap;

use drover_core::meta::MetaExt;
use drover_runtime::Key;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, IntGauge, IntGaugeVec, Opts, Registry, exponential_buckets,
};

use super::observe::Observed;
use crate::api::{CNClaim, ClaimPhase};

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
    /// Until its first binding.
    waiting_since: Option<Timestamp>,
}

impl Metrics {
    #[expect(
        clippy::expect_used,
        reason = "only their definitions, which are constant, could be at fault"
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

    pub(super) fn record(&self, observed: &Observed) {
        let (claim, now) = (&*observed.claim, Timestamp::now());
        let (key, mut counted) = (Key::of(claim), self.counted.lock());
        let before = counted.remove(&key);
        before
            .iter()
            .for_each(|before| self.gauge(&key, before.phase).dec());
        self.gauge(&key, claim.phase()).inc();

        let before = before.filter(|before| before.uid == claim.uid_str());
        let mut waiting_since =
            before.map_or_else(|| start_of_wait(claim, now), |before| before.waiting_since);
        if let Some(since) = waiting_since.take_if(|_| observed.serving.is_some()) {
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

    pub(super) fn forget(&self, key: &Key) {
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

/// The stored time of creation is cut to a whole second, so for a new claim our first sight of it is nearer.
fn start_of_wait(claim: &CNClaim, now: Timestamp) -> Option<Timestamp> {
    let was_bound = claim
        .status
        .as_ref()
        .is_some_and(|status| status.binding.bound_time.is_some());
    let created = claim
        .metadata
        .creation_timestamp
        .as_ref()
        .filter(|_| !was_bound)?;
    Some(
        created
            .0
            .checked_add(SignedDuration::from_secs(1))
            .ok()?
            .min(now),
    )
}

//! Simulates a pool under seeded demand, with the estimator or with a fixed number of spare pods.

use std::{collections::VecDeque, f64::consts::TAU, ops::RangeInclusive};

use drover_api::demand::WaitTarget;
use drover_demand::Demand;
use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};

pub(super) const HOUR: f64 = 3600.0;
pub(super) const DAY: f64 = 24.0 * HOUR;
pub(super) const DAYS: f64 = 7.0;
pub(super) const TARGET: WaitTarget = WaitTarget {
    wait_seconds: 1,
    percentile: Some(PERCENTILE),
};
const PERCENTILE: f64 = 95.0;
const START_SECONDS: RangeInclusive<i32> = 15..=25;
const SCALE_DOWN_DELAY: f64 = 300.0;
/// The pool is reconciled for each claim, and also at this interval.
const TICK: f64 = 60.0;

/// A demand, in which claims arrive independently at a rate that depends on the time.
pub(super) struct Pattern {
    pub(super) name: &'static str,
    /// The claims per minute at a second.
    rate: fn(f64) -> f64,
    highest_rate: f64,
}

pub(super) const PATTERNS: [Pattern; 4] = [
    Pattern {
        name: "Steady: 6 claims a minute",
        rate: |_| 6.0,
        highest_rate: 6.0,
    },
    Pattern {
        name: "Bursty: 1 a minute, and 30 for 20 minutes in every 3 hours",
        rate: |time| {
            if time % (3.0 * HOUR) > 3.0 * HOUR - 1200.0 {
                30.0
            } else {
                1.0
            }
        },
        highest_rate: 30.0,
    },
    Pattern {
        name: "Daily: from 0.2 a minute at night to 30 at noon",
        rate: |time| 0.2 + 29.8 * (0.5 - 0.5 * (TAU * time / DAY).cos()).powi(3),
        highest_rate: 30.0,
    },
    Pattern {
        name: "Spikes: about 30 claims within 10 s, once an hour",
        rate: |time| {
            if time % HOUR > HOUR - 10.0 {
                180.0
            } else {
                0.0
            }
        },
        highest_rate: 180.0,
    },
];

impl Pattern {
    /// The second of each claim.
    fn claims(&self, seed: u64) -> Vec<f64> {
        let (mut rng, mut time, mut claims) = (Rng::with_seed(seed), 0.0, Vec::new());
        while time < DAYS * DAY {
            if rng.f64() * self.highest_rate < (self.rate)(time) {
                claims.push(time);
            }
            time -= (1.0 - rng.f64()).ln() * 60.0 / self.highest_rate;
        }
        claims
    }
}

pub(super) struct Outcome {
    /// The percentage of claims that waited no longer than the target.
    pub(super) in_time: f64,
    /// The time for which pods were ready and had no claim.
    pub(super) idle_pod_hours: f64,
    /// The wanted spare pods at each [`TICK`].
    pub(super) spares: Vec<usize>,
}

impl Outcome {
    pub(super) fn meets_target(&self) -> bool {
        self.in_time >= PERCENTILE
    }
}

pub(super) struct Comparison {
    pub(super) estimator: Outcome,
    /// The smallest fixed number of spare pods that meets the target.
    pub(super) fixed_spares: usize,
    pub(super) fixed: Outcome,
}

pub(super) fn compare(pattern: &Pattern, seed: u64) -> Comparison {
    let claims = pattern.claims(seed);
    let mut demand = Demand::default();
    let estimator = simulate(&claims, |time, is_claim, starts| {
        // A controller adds a second to each start time that it measures.
        starts.iter().for_each(|it| demand.record_start(it + 1));
        let now = Timestamp::UNIX_EPOCH + SignedDuration::from_secs_f64(time);
        if is_claim {
            demand.record_request(TARGET, 1, now);
        }
        demand.estimate(TARGET, now).spare_pods
    });
    let mut fixed_spares = 0;
    loop {
        let fixed = simulate(&claims, |_, _, _| fixed_spares);
        if fixed.meets_target() {
            return Comparison {
                estimator,
                fixed_spares,
                fixed,
            };
        }
        fixed_spares += 1;
    }
}

/// `spares` returns the wanted spare pods at a second, and is told whether a claim arrives then, and how long the
/// pods took to start that have become ready since its last call.
fn simulate(claims: &[f64], mut spares: impl FnMut(f64, bool, &[i32]) -> usize) -> Outcome {
    let ticks = (0..=(DAYS * DAY / TICK) as u32).map(|tick| (f64::from(tick) * TICK, false));
    let mut events = Vec::from_iter(claims.iter().map(|time| (*time, true)).chain(ticks));
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    // The time at which each pod without a claim is ready, the earliest first.
    let mut pods = VecDeque::<f64>::new();
    let (mut rng, mut starting) = (Rng::with_seed(0), Vec::<(f64, i32)>::new());
    let (mut in_time, mut idle_seconds, mut surplus_since, mut series) = (0, 0.0, None, Vec::new());
    for (now, is_claim) in events {
        let started = starting.extract_if(.., |(ready_at, _)| *ready_at <= now);
        let started = Vec::from_iter(started.map(|(_, seconds)| seconds));
        let wanted = spares(now, is_claim, &started);
        while pods.len() < wanted + usize::from(is_claim) {
            let seconds = rng.i32(START_SECONDS);
            let ready_at = now + f64::from(seconds);
            starting.push((ready_at, seconds));
            pods.insert(pods.partition_point(|it| *it <= ready_at), ready_at);
        }
        if is_claim && let Some(ready_at) = pods.pop_front() {
            in_time += u32::from(ready_at - now <= f64::from(TARGET.wait_seconds));
            idle_seconds += (now - ready_at).max(0.0);
        } else {
            series.push(wanted);
        }
        surplus_since = (pods.len() > wanted).then(|| surplus_since.unwrap_or(now));
        if surplus_since.is_some_and(|since| now - since >= SCALE_DOWN_DELAY) {
            let idle_times = pods
                .drain(wanted..)
                .map(|ready_at| (now - ready_at).max(0.0));
            idle_seconds += idle_times.sum::<f64>();
        }
    }
    idle_seconds += pods
        .iter()
        .map(|ready_at| (DAYS * DAY - ready_at).max(0.0))
        .sum::<f64>();
    Outcome {
        in_time: 100.0 * f64::from(in_time) / claims.len() as f64,
        idle_pod_hours: idle_seconds / HOUR,
        spares: series,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimator_meets_its_target_and_saves_idle_pods_where_the_demand_varies() {
        // The most idle pod-hours that each pattern may take, as a share of the best fixed number's.
        for (pattern, share) in PATTERNS.iter().zip([1.5, 0.8, 0.5, 1.2]) {
            for seed in 2..4 {
                let Comparison {
                    estimator, fixed, ..
                } = compare(pattern, seed);
                let found = estimator.idle_pod_hours / fixed.idle_pod_hours;
                let name = pattern.name;
                assert!(estimator.meets_target(), "{name}: {}", estimator.in_time);
                assert!(found < share, "{name}: {found}");
            }
        }
    }
}

//! Estimates how many spare pods a pool needs.
//!
//! A pool starts a new pod for each one that is requested. That pod can serve a later request in time if it was
//! started at least a *lead time* earlier, which is the start time of a pod less the allowed wait. A request
//! therefore meets the target if the pool's spare pods cover it and all other requests of the last lead time.
//!
//! The estimate is the greater of two numbers:
//!
//! - The *prediction* assumes that requests arrive independently, at the rate of the last few minutes. It follows a
//!   demand that rises and falls slowly, and catches up with a burst that lasts.
//! - The *reserve* comes from the requests of the last days for which the prediction was too low, as at the start of
//!   a burst. It is the smallest number with which the target would have been met.

use std::collections::{BTreeMap, VecDeque};

use drover_api::demand::{DemandStatus, WaitTarget};
use drover_core::conditions::stored_time;
use jiff::{SignedDuration, Timestamp};

const DEFAULT_PERCENTILE: f64 = 95.0;
/// The start time that is assumed until one has been measured.
const DEFAULT_START_SECONDS: i32 = 10;
const LONGEST_START_SECONDS: i32 = 3600;
const START_SAMPLES: usize = 16;
/// The time constant of the moving average of the rate.
const RATE_SECONDS: f64 = 300.0;
/// Requests are taken for the start of a burst if so many are this improbable at the present rate.
const BURST_PROBABILITY: f64 = 0.002;
const HISTORY_HALF_LIFE_SECONDS: f64 = 86_400.0;
/// After this long without a request, a pool needs no spare pod. It outlasts a weekend.
const MEMORY: SignedDuration = SignedDuration::from_hours(72);
/// How often a prediction is computed again while it can still fall.
const RECHECK_INTERVAL: SignedDuration = SignedDuration::from_secs(60);
/// The share of the allowed late requests that the estimate aims for. The rest is a margin for chance.
const MARGIN: f64 = 0.8;
/// No pool has more pods than this, so a greater number needs no exact estimate.
const MOST_PODS: usize = 10_000;

/// What a pool has seen of its demand.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// The requests of the last lead time and the one before them, oldest first.
    recent: VecDeque<Request>,
    start_seconds: VecDeque<i32>,
    /// The requested pods by the [rounded](round_up) number of spare pods that they needed, or under the key 0 if the
    /// prediction was enough. The counts have decayed until the latest request.
    history: BTreeMap<usize, f64>,
}

#[derive(Clone, Copy, Debug)]
struct Request {
    time: Timestamp,
    pods: usize,
    /// The pods of this request and of all earlier ones.
    total_pods: usize,
    /// The moving average just after this request.
    rate: Rate,
}

/// A moving average: some pods, and the seconds in which they were requested. Both lose weight as time passes.
#[derive(Clone, Copy, Debug)]
struct Rate {
    pods: f64,
    seconds: f64,
}

impl Rate {
    fn per_second(self) -> f64 {
        self.pods / self.seconds
    }

    /// The average after `seconds` without a request.
    fn after(self, seconds: f64) -> Self {
        let decay = (-seconds.max(0.0) / RATE_SECONDS).exp();
        Self {
            pods: self.pods * decay,
            seconds: self.seconds * decay + RATE_SECONDS * (1.0 - decay),
        }
    }
}

impl Default for Rate {
    fn default() -> Self {
        Self {
            pods: 0.0,
            seconds: RATE_SECONDS,
        }
    }
}

impl Request {
    fn rate_at(&self, time: Timestamp) -> Rate {
        self.rate.after(seconds_between(self.time, time))
    }
}

/// The number of spare pods with which a pool meets its target.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Estimate {
    /// The idle pods to keep, beyond those that requests are waiting for.
    pub spare_pods: usize,
    /// When the number may have fallen, if no request comes before.
    pub recheck_at: Option<Timestamp>,
}

impl Demand {
    /// Records that a pod took this long from its creation until it was ready.
    pub fn record_start(&mut self, seconds: i32) {
        if self.start_seconds.len() >= START_SAMPLES {
            self.start_seconds.pop_front();
        }
        let seconds = seconds.clamp(0, LONGEST_START_SECONDS);
        self.start_seconds.push_back(seconds);
    }

    /// Records a request for `pods` pods.
    pub fn record_request(&mut self, target: WaitTarget, pods: usize, now: Timestamp) {
        let (pods, lead_time) = (pods.min(MOST_PODS), self.lead_seconds(target));
        let is_before_lead_time = |it: &Request| seconds_between(it.time, now) >= lead_time;
        while self.recent.get(1).is_some_and(is_before_lead_time) {
            self.recent.pop_front();
        }
        let last = self.recent.back().copied();
        let total_pods = last.map_or(0, |it| it.total_pods) + pods;
        // The oldest request is within the lead time only if it is the first of all, or if the lead time has grown.
        let oldest = self.recent.front();
        let earlier_pods = oldest.map_or(0, |it| match is_before_lead_time(it) {
            true => it.total_pods,
            false => it.total_pods - it.pods,
        });
        let needed = total_pods - earlier_pods;
        // Only a pod that was started a lead time ago is ready in time, so the prediction of that time counts.
        let predicted = oldest.map_or(0, |it| {
            let rate = it.rate.after(seconds_between(it.time, now) - lead_time);
            prediction(rate.per_second() * lead_time, late_share(target))
        });
        let mut rate = last.map_or_else(Rate::default, |it| it.rate_at(now));
        // If the rate can hardly explain the last lead time, a burst has begun, and the average starts anew.
        if lead_time > 0.0
            && needed - pods >= prediction(rate.per_second() * lead_time, BURST_PROBABILITY)
        {
            (rate.pods, rate.seconds) = (needed as f64, lead_time);
        } else {
            rate.pods += pods as f64;
        }

        let elapsed = last.map_or(0.0, |it| seconds_between(it.time, now));
        let decay = 0.5_f64.powf(elapsed / HISTORY_HALF_LIFE_SECONDS);
        self.history.retain(|_, count| {
            *count *= decay;
            *count >= 0.01
        });
        let key = if needed > predicted {
            round_up(needed)
        } else {
            0
        };
        *self.history.entry(key).or_default() += pods as f64;
        self.recent.push_back(Request {
            time: now,
            pods,
            total_pods,
            rate,
        });
    }

    /// The spare pods that meet `target` now.
    pub fn estimate(&self, target: WaitTarget, now: Timestamp) -> Estimate {
        let (Some(last), lead_time) = (self.recent.back(), self.lead_seconds(target)) else {
            return Estimate::default();
        };
        let forgotten_at = last.time.checked_add(MEMORY).unwrap_or(Timestamp::MAX);
        if lead_time == 0.0 || forgotten_at <= now {
            return Estimate::default();
        }
        let predicted = prediction(
            last.rate_at(now).per_second() * lead_time,
            late_share(target),
        );
        let reserve = self.reserve(target).max(1);
        Estimate {
            spare_pods: predicted.max(reserve),
            recheck_at: if predicted > reserve {
                now.checked_add(RECHECK_INTERVAL).ok()
            } else {
                Some(forgotten_at)
            },
        }
    }

    fn reserve(&self, target: WaitTarget) -> usize {
        let mut allowed_late = self.history.values().sum::<f64>() * late_share(target);
        let first_to_cover = self.history.iter().rev().find(|(_, count)| {
            allowed_late -= **count;
            allowed_late < 0.0
        });
        first_to_cover.map_or(0, |(needed, _)| *needed)
    }

    /// The mean time by which the start of a pod exceeds the allowed wait.
    fn lead_seconds(&self, target: WaitTarget) -> f64 {
        let excess = |start: i32| f64::from(start.saturating_sub(target.wait_seconds).max(0));
        match self.start_seconds.len() {
            0 => excess(DEFAULT_START_SECONDS),
            count => self.start_seconds.iter().copied().map(excess).sum::<f64>() / count as f64,
        }
    }

    /// The summary for a pool's status. It changes only when something is recorded.
    pub fn to_status(&self) -> DemandStatus {
        let last = self.recent.back();
        let rounded =
            |(key, count): (&usize, &f64)| (key.to_string(), (count * 100.0).round() / 100.0);
        DemandStatus {
            last_request_time: last.map(|it| stored_time(it.time)),
            pods_per_hour: last.map_or(0, |it| (it.rate.per_second() * 3600.0).round() as i32),
            start_seconds: self.start_seconds.iter().copied().collect(),
            requests_by_idle_pods: self.history.iter().map(rounded).collect(),
        }
    }

    /// Continues from the summary in a pool's status.
    pub fn from_status(status: &DemandStatus) -> Self {
        let last = status.last_request_time.as_ref().map(|time| Request {
            time: time.0,
            pods: 0,
            total_pods: 0,
            rate: Rate {
                pods: f64::from(status.pods_per_hour.max(0)) / 3600.0 * RATE_SECONDS,
                seconds: RATE_SECONDS,
            },
        });
        let counts = status.requests_by_idle_pods.iter();
        let mut demand = Self {
            recent: last.into_iter().collect(),
            history: counts
                .filter_map(|(key, count)| Some((key.parse().ok()?, count.max(0.0))))
                .collect(),
            ..Self::default()
        };
        for seconds in &status.start_seconds {
            demand.record_start(*seconds);
        }
        demand
    }
}

/// The share of requests that may wait longer than the target.
fn late_share(target: WaitTarget) -> f64 {
    let percentile = target.percentile.unwrap_or(DEFAULT_PERCENTILE);
    (1.0 - percentile.clamp(50.0, 99.99) / 100.0) * MARGIN
}

/// The spare pods with which at most `late_share` of the requests are late, if the other requests of a lead time
/// have a Poisson distribution with this `mean`.
fn prediction(mean: f64, late_share: f64) -> usize {
    // The probability of a count is kept as a logarithm, because it underflows with a large mean.
    let (mut spare_pods, mut log_probability, mut late) = (0, -mean, 1.0);
    while late > late_share && spare_pods < MOST_PODS {
        late -= log_probability.exp();
        spare_pods += 1;
        log_probability += (mean / spare_pods as f64).ln();
    }
    spare_pods
}

/// Rounds up to four significant bits, which keeps the history short.
fn round_up(pods: usize) -> usize {
    let pods = pods.clamp(1, MOST_PODS);
    pods.next_multiple_of(1 << pods.ilog2().saturating_sub(3))
}

fn seconds_between(earlier: Timestamp, later: Timestamp) -> f64 {
    later.duration_since(earlier).as_secs_f64().max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: WaitTarget = WaitTarget {
        wait_seconds: 1,
        percentile: Some(99.0),
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// The demand after one request at each of `seconds`, for pods that start in 21 s.
    fn demand(seconds: impl IntoIterator<Item = i64>) -> Demand {
        let mut demand = Demand::default();
        demand.record_start(21);
        for second in seconds {
            demand.record_request(TARGET, 1, at(second));
        }
        demand
    }

    #[test]
    fn the_prediction_is_one_more_than_the_poisson_quantile() {
        // The 0.992 quantiles of these means are 0, 4, 18 and 1,077.
        let predictions = [0.0, 1.0, 10.0, 1000.0].map(|mean| prediction(mean, 0.008));
        assert_eq!(predictions, [1, 5, 19, 1078]);
    }

    #[test]
    fn the_estimate_falls_to_one_pod_after_a_steady_demand_and_to_none_after_three_days() {
        let end = 200_000;
        let demand = demand((0..=end).step_by(25));
        let spare_pods = |after| demand.estimate(TARGET, at(end + after)).spare_pods;
        assert_eq!([0, 3600, 72 * 3600].map(spare_pods), [5, 1, 0]);
        assert_eq!(
            demand.estimate(TARGET, at(end)).recheck_at,
            Some(at(end + 60))
        );
    }

    #[test]
    fn a_burst_that_the_rate_could_not_predict_is_expected_again() {
        assert_eq!(demand([0; 12]).estimate(TARGET, at(86_400)).spare_pods, 12);
    }

    #[test]
    fn a_slower_start_does_not_make_all_earlier_requests_one_burst() {
        let mut demand = demand(0..1000);
        demand.record_start(61);
        (1000..1100).for_each(|second| demand.record_request(TARGET, 1, at(second)));
        let spare_pods = demand.estimate(TARGET, at(9000)).spare_pods;
        assert!(spare_pods <= 44, "{spare_pods}");
    }

    #[test]
    fn pods_that_start_within_the_allowed_wait_need_no_spare() {
        let patient = WaitTarget {
            wait_seconds: 21,
            ..TARGET
        };
        assert_eq!(demand([0; 12]).estimate(patient, at(1)).spare_pods, 0);
    }

    #[test]
    fn the_status_is_small_and_gives_the_same_estimate() {
        let mut demand = demand([0; 10_000]);
        (0..100).for_each(|_| demand.record_start(1000));
        let status = demand.to_status();
        assert!(serde_json::to_string(&status).unwrap().len() < 2048);
        let restored = Demand::from_status(&status);
        assert_eq!(restored.to_status(), status);
        assert_eq!(
            restored.estimate(TARGET, at(900)),
            demand.estimate(TARGET, at(900))
        );
    }
}

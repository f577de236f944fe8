//! The workloads.
//!
//! The floor is a client that sends only the minimum writes, in place of a controller. Each
//! workload has the code that sends those writes. A peer is another controller of the same API.

mod agent_sandbox;
mod arrays;
mod batches;
mod claims;
mod rollout;
mod sandboxes;
mod start_up;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use drover_e2e::{Binary, TestEnv, fixtures};
use futures::future::{LocalBoxFuture, try_join_all};
use serde_json::{Value, json};

use crate::{Contender, Sample, trial::Trial};

/// The targets for memory, and for latency with many idle pods, apply from this size on.
pub(crate) const MANY_PODS: usize = 10_000;

/// A scenario that a controller is measured on.
pub struct Workload {
    /// The workload's name on the command line and in the results.
    pub name: &'static str,
    /// The Drover controller that runs the workload.
    pub binary: Binary,
    /// The usual size, and ten times that.
    pub sizes: [usize; 2],
    /// The target for Drover's request count, as a fraction of the peer's.
    pub(crate) max_requests_to_peer: f64,
    body: Body,
    /// The same work for a kind that is built into Kubernetes.
    built_in: Option<Body>,
}

type Body = for<'a> fn(&'a Trial, usize) -> LocalBoxFuture<'a, Result<Sample>>;

macro_rules! workload {
    ($name:literal, $binary:ident, $usual:literal, $requests:literal, $body:path) => {
        Workload {
            name: $name,
            binary: Binary::$binary,
            sizes: [$usual, 10 * $usual],
            max_requests_to_peer: $requests,
            body: |trial, size| Box::pin($body(trial, size)),
            built_in: None,
        }
    };
}

/// All workloads.
pub const WORKLOADS: [Workload; 12] = [
    workload!(
        "sandbox/one-pooled",
        Sandbox,
        100,
        1.0,
        sandboxes::one_pooled
    ),
    workload!(
        "sandbox/burst-pooled",
        Sandbox,
        200,
        1.0,
        sandboxes::burst_pooled
    ),
    workload!("sandbox/burst", Sandbox, 200, 1.0, sandboxes::burst),
    workload!("sandbox/start-up", Sandbox, 1000, 1.0, start_up::sandboxes),
    workload!("batch/complete", Batch, 500, 0.5, batches::complete),
    Workload {
        built_in: Some(|trial, size| Box::pin(arrays::indexed_job(trial, size))),
        ..workload!("batch/array", Batch, 2000, 1.0, arrays::indexes)
    },
    workload!("batch/array-end", Batch, 99_000, 1.0, arrays::last_jobs),
    workload!("batch/chunks", Batch, 100_000, 1.0, arrays::chunks),
    workload!("collaset/rollout", CollaSet, 500, 0.5, rollout::in_place),
    workload!(
        "collaset/start-up",
        CollaSet,
        1000,
        1.0,
        start_up::collasets
    ),
    workload!(
        "claimset/bind-and-roll",
        ClaimSet,
        200,
        0.5,
        claims::bind_and_roll
    ),
    workload!(
        "claimset/bind",
        ClaimSet,
        1000,
        1.0,
        claims::bind_at_a_steady_rate
    ),
];

impl Workload {
    /// Returns the sizes with which Drover's results at `size` are compared, to measure growth.
    pub(crate) fn baselines(&self, size: usize) -> Vec<usize> {
        let [usual, ten_times] = self.sizes;
        match size {
            _ if size != ten_times => vec![],
            _ if self.name.ends_with("/start-up") => vec![usual, 0],
            _ => vec![usual],
        }
    }

    /// Returns the contender that does the same work with a built-in kind, if there is one.
    pub fn built_in(&self) -> Option<Contender> {
        self.built_in.map(|_| Contender::BuiltIn)
    }

    /// Runs the workload in `env`, whose local cluster must have the CRDs and no other controller.
    /// Returns `None` if the run, including its untimed setup, takes longer than `limit`.
    pub async fn run(
        &self,
        env: TestEnv,
        contender: &Contender,
        size: usize,
        limit: Duration,
    ) -> Result<Option<Sample>> {
        let run = async {
            let trial = Trial::new(env.clone(), contender, self.binary).await?;
            trial.start_controller()?;
            let body = match contender {
                Contender::BuiltIn => self.built_in.context("no built-in kind does this work")?,
                _ => self.body,
            };
            tokio::select! {
                sample = tokio::time::timeout(limit, body(&trial, size)) => sample.ok().transpose(),
                error = trial.until_controller_exits() => Err(error),
            }
        };
        let description = format!("{} in {} at {size}", contender.name(), self.name);
        run.await
            .map_err(|error| anyhow!("{description}: {error:#}{}", env.controller_logs()))
    }
}

fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count)
        .map(|number| format!("{prefix}{number}"))
        .collect()
}

/// Runs `step` for all `names` concurrently. The writers limit the number of requests in flight.
async fn for_each_concurrently<T>(
    names: &[String],
    step: impl AsyncFn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    try_join_all(names.iter().map(|name| step(name))).await
}

/// Returns a pod, or a pod template, with the readiness gate `gate`.
fn pod_with_readiness_gate(gate: &str) -> Value {
    let mut pod = fixtures::idle_pod();
    pod["spec"]["readinessGates"] = json!([{"conditionType": gate}]);
    pod
}

/// The state that a workload gives a pod through its readiness gate.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Readiness {
    Ready,
    NotReady,
}

impl Readiness {
    /// Returns the pod status that sets the condition of the readiness gate `gate`.
    fn status(self, gate: &str) -> Value {
        let status = match self {
            Self::Ready => "True",
            Self::NotReady => "False",
        };
        json!({"conditions": [{"type": gate, "status": status}]})
    }

    fn is_reported_by(self, pod: &Value) -> bool {
        is_ready(pod) == (self == Self::Ready)
    }
}

fn is_ready(pod: &Value) -> bool {
    drover_e2e::Json::condition(pod, "Ready")["status"] == "True"
}

fn p99_ms(spans: impl IntoIterator<Item = (Instant, Instant)>) -> Option<f64> {
    percentile_ms(99, spans)
}

/// Returns a percentile, by nearest rank, of the durations between each pair of instants.
fn percentile_ms(
    percent: usize,
    spans: impl IntoIterator<Item = (Instant, Instant)>,
) -> Option<f64> {
    let mut times: Vec<_> = spans
        .into_iter()
        .map(|(cause, effect)| effect.saturating_duration_since(cause))
        .collect();
    times.sort();
    Some(
        times
            .get((times.len() * percent).div_ceil(100).checked_sub(1)?)?
            .as_secs_f64()
            * 1000.0,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentile_leaves_out_the_slowest_hundredth() {
        let start = Instant::now();
        let spans = |count| {
            (1..=count)
                .rev()
                .map(move |seconds| (start, start + Duration::from_secs(seconds)))
        };
        assert_eq!(
            [0, 1, 99, 200].map(|count| p99_ms(spans(count))),
            [None, Some(1e3), Some(99e3), Some(198e3)]
        );
    }
}

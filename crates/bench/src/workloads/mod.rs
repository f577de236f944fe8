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
mod serving;
mod start_up;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use drover_e2e::{Binary, TestEnv, fixtures};
use futures::future::{LocalBoxFuture, try_join_all};
use serde_json::{Value, json};

use crate::{Contender, Sample, trial::Trial};

/// A scenario that a controller is measured on.
pub struct Workload {
    /// The workload's name on the command line and in the results.
    pub name: &'static str,
    /// The Drover controller that runs the workload.
    pub binary: Binary,
    /// The usual number of pods, objects or items.
    pub size: usize,
    /// Whether the pods must really run. Such a workload has no floor, and runs only at the usual size.
    pub needs_real_node: bool,
    body: Body,
    /// The same work for a kind that is built into Kubernetes.
    built_in: Option<Body>,
}

type Body = for<'a> fn(&'a Trial, usize) -> LocalBoxFuture<'a, Result<Sample>>;

macro_rules! workload {
    ($name:literal, $binary:ident, $size:literal, $body:path $(, $built_in:path)?) => {
        Workload {
            name: $name,
            binary: Binary::$binary,
            size: $size,
            needs_real_node: false,
            body: |trial, size| Box::pin($body(trial, size)),
            built_in: workload!(@built_in $($built_in)?),
        }
    };
    (@built_in) => { None };
    (@built_in $body:path) => { Some(|trial, size| Box::pin($body(trial, size))) };
}

/// All workloads.
#[rustfmt::skip]
pub static WORKLOADS: [Workload; 13] = [
    workload!("sandbox/one-pooled", Sandbox, 100, sandboxes::one_pooled),
    workload!("sandbox/burst-pooled", Sandbox, 200, sandboxes::burst_pooled),
    workload!("sandbox/burst", Sandbox, 200, sandboxes::burst),
    workload!("sandbox/start-up", Sandbox, 1000, start_up::sandboxes),
    workload!("batch/complete", Batch, 500, batches::complete),
    workload!("batch/array", Batch, 500, arrays::indexes, arrays::indexed_job),
    workload!("batch/array-end", Batch, 99_000, arrays::last_jobs),
    workload!("batch/chunks", Batch, 100_000, arrays::chunks),
    workload!("collaset/rollout", CollaSet, 500, rollout::in_place, rollout::deployment),
    Workload {
        needs_real_node: true,
        ..workload!("collaset/serving", CollaSet, 30, serving::collaset, serving::deployment)
    },
    workload!("collaset/start-up", CollaSet, 1000, start_up::collasets),
    workload!("claimset/bind-and-roll", ClaimSet, 200, claims::bind_and_roll),
    workload!("claimset/bind", ClaimSet, 200, claims::bind_at_a_steady_rate),
];

impl Workload {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        WORKLOADS.iter().find(|it| it.name == name)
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

//! What users ask of each controller. Beside each step stands the least that a bare client must write for it.

mod agent_sandbox;
mod batches;
mod claims;
mod resting;
mod rollout;
mod sandboxes;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use drover_e2e::{Binary, Lab, fixtures};
use futures::future::{LocalBoxFuture, try_join_all};
use serde_json::{Value, json};

use crate::{Contender, Sample, trial::Trial};

/// The targets for memory, and for latency beside resting pods, hold from this size on.
pub(crate) const MANY_PODS: usize = 10_000;

/// One thing that users ask of a controller.
pub struct Workload {
    /// Its name on the command line and in the results.
    pub name: &'static str,
    /// Drover's controller for it.
    pub binary: Binary,
    /// The usual size, and ten times that.
    pub sizes: [usize; 2],
    /// The target for Drover's requests, as a share of the peer's.
    pub(crate) of_the_peers_requests: f64,
    body: for<'a> fn(&'a Trial, usize) -> LocalBoxFuture<'a, Result<Sample>>,
}

macro_rules! workload {
    ($name:literal, $binary:ident, $usual:literal, $requests:literal, $body:path) => {
        Workload {
            name: $name,
            binary: Binary::$binary,
            sizes: [$usual, 10 * $usual],
            of_the_peers_requests: $requests,
            body: |trial, size| Box::pin($body(trial, size)),
        }
    };
}

/// All workloads.
pub const WORKLOADS: [Workload; 8] = [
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
    workload!("sandbox/start-up", Sandbox, 1000, 1.0, resting::sandboxes),
    workload!("batch/complete", Batch, 500, 0.5, batches::complete),
    workload!("collaset/rollout", CollaSet, 500, 0.5, rollout::in_place),
    workload!("collaset/start-up", CollaSet, 1000, 1.0, resting::collasets),
    workload!(
        "claimset/bind-and-roll",
        ClaimSet,
        200,
        0.5,
        claims::bind_and_roll
    ),
];

impl Workload {
    /// The sizes by which Drover's growth to `size` is judged.
    pub(crate) fn baselines(&self, size: usize) -> Vec<usize> {
        let [usual, ten_times] = self.sizes;
        match size {
            _ if size != ten_times => vec![],
            MANY_PODS.. => vec![usual, 0],
            _ => vec![usual],
        }
    }

    /// Runs it in `lab`, whose local cluster has the CRDs and no other controller. `None` if it takes
    /// longer than `limit`, with what comes before the timed part.
    pub async fn run(
        &self,
        lab: Lab,
        contender: &Contender,
        size: usize,
        limit: Duration,
    ) -> Result<Option<Sample>> {
        let run = async {
            let trial = Trial::new(lab.clone(), contender, self.binary).await?;
            trial.start()?;
            tokio::select! {
                sample = tokio::time::timeout(limit, (self.body)(&trial, size)) => sample.ok().transpose(),
                error = trial.until_it_fails() => Err(error),
            }
        };
        let who = format!("{} in {} at {size}", contender.name(), self.name);
        run.await
            .map_err(|error| anyhow!("{who}: {error:#}{}", lab.controller_logs()))
    }
}

fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count)
        .map(|number| format!("{prefix}{number}"))
        .collect()
}

/// Runs `step` for all `names` at once. The writers limit what is in flight.
async fn each<T>(names: &[String], step: impl AsyncFn(&str) -> Result<T>) -> Result<Vec<T>> {
    try_join_all(names.iter().map(|name| step(name))).await
}

/// A pod, or a template, that is ready only while its condition `gate` is true.
fn gated(gate: &str) -> Value {
    let mut pod = fixtures::idle();
    pod["spec"]["readinessGates"] = json!([{"conditionType": gate}]);
    pod
}

fn condition(type_: &str, holds: bool) -> Value {
    json!({"conditions": [{"type": type_, "status": if holds { "True" } else { "False" }}]})
}

fn is_ready(pod: &Value) -> bool {
    drover_e2e::Json::condition(pod, "Ready")["status"] == "True"
}

/// The 99th percentile of the times from each cause to its effect, by nearest rank.
fn p99_ms(spans: impl IntoIterator<Item = (Instant, Instant)>) -> Option<f64> {
    let mut times: Vec<_> = spans
        .into_iter()
        .map(|(cause, effect)| effect.saturating_duration_since(cause))
        .collect();
    times.sort();
    Some(
        times
            .get((times.len() * 99).div_ceil(100).checked_sub(1)?)?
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

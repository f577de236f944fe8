//! Sandboxes, until each has its ready pods and their addresses.

use std::time::Instant;

use anyhow::Result;
use drover_e2e::{
    Json,
    fixtures::{idle, sandbox},
    kinds::{POD, POOL, SANDBOX},
    sandboxes::{ALLOC_STATUS, ENDPOINTS, POOL_NAME, endpoints, pool, pooled},
};
use serde_json::{Value, json};

use super::{agent_sandbox, each, is_ready, names, p99_ms};
use crate::{Sample, trial::Trial, writer::Writer};

pub(super) async fn one_pooled(trial: &Trial, size: usize) -> Result<Sample> {
    from_pool(trial, 1, size).await
}

pub(super) async fn burst_pooled(trial: &Trial, size: usize) -> Result<Sample> {
    from_pool(trial, size, 1).await
}

/// The pool is full and may not grow, so that no refill is measured.
async fn from_pool(trial: &Trial, sandboxes: usize, replicas: usize) -> Result<Sample> {
    if agent_sandbox::is_installed(trial).await? {
        return agent_sandbox::from_pool(trial, sandboxes * replicas).await;
    }
    let (board, pods) = (trial.board(SANDBOX).await?, sandboxes * replicas + 1);
    if trial.bare.is_none() {
        let pools = trial.board(POOL).await?;
        trial
            .user
            .create(POOL, POOL_NAME, pool(pods, pods, "Delete"))
            .await?;
        pools
            .until(POOL_NAME, |pool| pool.at("/status/available") == pods)
            .await?;
    }
    let take = async |name: &str, replicas: usize| {
        trial.user.create(SANDBOX, name, pooled(replicas)).await?;
        if let Some(bare) = &trial.bare {
            deliver(bare, name, replicas).await?;
        }
        board
            .until(name, |sandbox| is_served(sandbox, replicas))
            .await
    };
    take("warm-up", 1).await?;
    Ok(trial
        .measure(each(&names("s", sandboxes), async |name| {
            take(name, replicas).await
        }))
        .await?
        .0)
}

/// Each makes its own pod.
pub(super) async fn burst(trial: &Trial, size: usize) -> Result<Sample> {
    if agent_sandbox::is_installed(trial).await? {
        return agent_sandbox::burst(trial, size).await;
    }
    let (board, pods) = (trial.board(SANDBOX).await?, trial.board(POD).await?);
    let make = async |name: &str| {
        let pod = format!("{name}-0");
        trial.user.create(SANDBOX, name, sandbox(1)).await?;
        if let Some(bare) = &trial.bare {
            bare.create(POD, &pod, idle()).await?;
        }
        let (_, ready) = pods.until(&pod, is_ready).await?;
        // The floor's latency is one round trip, without the wait behind its own other writes.
        let start = match &trial.bare {
            Some(bare) => deliver(bare, name, 1).await?,
            None => ready,
        };
        Ok((
            start,
            board.until(name, |sandbox| is_served(sandbox, 1)).await?.1,
        ))
    };
    in_burst(trial, size, make).await
}

/// `make` returns when a sandbox's pod turned ready and when the sandbox did, which gives the latency.
pub(super) async fn in_burst(
    trial: &Trial,
    size: usize,
    make: impl AsyncFn(&str) -> Result<(Instant, Instant)>,
) -> Result<Sample> {
    make("warm-up").await?;
    let (sample, spans) = trial.measure(each(&names("s", size), make)).await?;
    Ok(Sample {
        latency_ms: p99_ms(spans),
        ..sample
    })
}

/// The addresses are in an annotation and the count in the status, so it takes two writes. Returns when the
/// second was sent.
async fn deliver(bare: &Writer, name: &str, replicas: usize) -> Result<Instant> {
    let addresses = json!(vec!["127.64.0.1"; replicas]).to_string();
    let pods = json!({"pods": names("pod-", replicas)}).to_string();
    bare.patch(
        SANDBOX,
        name,
        json!({"metadata": {"annotations": {ENDPOINTS: addresses, ALLOC_STATUS: pods}}}),
    )
    .await?;
    bare.timed_status(SANDBOX, name, counts(replicas)).await
}

pub(super) fn counts(ready: usize) -> Value {
    let tasks = [
        "taskRunning",
        "taskSucceed",
        "taskFailed",
        "taskPending",
        "taskUnknown",
    ]
    .map(|count| (count, 0));
    let pods = ["replicas", "allocated", "ready"].map(|count| (count, ready));
    tasks.into_iter().chain(pods).collect()
}

fn is_served(sandbox: &Value, replicas: usize) -> bool {
    sandbox.at("/status/ready") == replicas
        && endpoints(sandbox)
            .iter()
            .filter(|address| !address.is_empty())
            .count()
            == replicas
}

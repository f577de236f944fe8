//! Creates sandboxes, and waits until each has its ready pods and their addresses.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants them to sandboxes. The floor is a client that sends only the minimum
//! writes, in place of a controller.

use std::time::Instant;

use anyhow::Result;
use drover_e2e::{
    Json,
    fixtures::{idle_pod, sandbox},
    kinds::{POD, POOL, SANDBOX},
    sandboxes::{
        ALLOC_STATUS_ANNOTATION, ENDPOINTS_ANNOTATION, POOL_NAME, endpoints, pool, pooled_sandbox,
    },
};
use serde_json::{Value, json};

use super::{agent_sandbox, for_each_concurrently, is_ready, names, p99_ms};
use crate::{Sample, trial::Trial, writer::Writer};

pub(super) async fn one_pooled(trial: &Trial, size: usize) -> Result<Sample> {
    from_pool(trial, 1, size).await
}

pub(super) async fn burst_pooled(trial: &Trial, size: usize) -> Result<Sample> {
    from_pool(trial, size, 1).await
}

/// Creates sandboxes that get their pods from a pool. The pool is full and cannot grow, so that
/// refilling it is not measured.
async fn from_pool(trial: &Trial, sandboxes: usize, replicas: usize) -> Result<Sample> {
    if agent_sandbox::is_installed(trial).await? {
        return agent_sandbox::from_pool(trial, sandboxes * replicas).await;
    }
    let (sandbox_cache, pods) = (trial.cache(SANDBOX).await?, sandboxes * replicas + 1);
    if trial.floor.is_none() {
        let pools = trial.cache(POOL).await?;
        trial
            .user
            .create(POOL, POOL_NAME, pool(pods, pods, "Delete"))
            .await?;
        pools
            .until(POOL_NAME, |pool| pool.at("/status/available") == pods)
            .await?;
    }
    let create_sandbox = async |name: &str, replicas: usize| {
        trial
            .user
            .create(SANDBOX, name, pooled_sandbox(replicas))
            .await?;
        if let Some(floor) = &trial.floor {
            report_ready(floor, name, replicas).await?;
        }
        sandbox_cache
            .until(name, |sandbox| is_ready_with_addresses(sandbox, replicas))
            .await
    };
    create_sandbox("warm-up", 1).await?;
    Ok(trial
        .measure(for_each_concurrently(
            &names("s", sandboxes),
            async |name| create_sandbox(name, replicas).await,
        ))
        .await?
        .0)
}

/// Creates sandboxes without a pool, so each creates its own pod.
pub(super) async fn burst(trial: &Trial, size: usize) -> Result<Sample> {
    if agent_sandbox::is_installed(trial).await? {
        return agent_sandbox::burst(trial, size).await;
    }
    let (sandbox_cache, pods) = (trial.cache(SANDBOX).await?, trial.cache(POD).await?);
    let create_sandbox = async |name: &str| {
        let pod = format!("{name}-0");
        trial.user.create(SANDBOX, name, sandbox(1)).await?;
        if let Some(floor) = &trial.floor {
            floor.create(POD, &pod, idle_pod()).await?;
        }
        let (_, ready) = pods.until(&pod, is_ready).await?;
        // The floor's latency is one round trip, and excludes the wait behind its own other writes.
        let start = match &trial.floor {
            Some(floor) => report_ready(floor, name, 1).await?,
            None => ready,
        };
        Ok((
            start,
            sandbox_cache
                .until(name, |sandbox| is_ready_with_addresses(sandbox, 1))
                .await?
                .1,
        ))
    };
    measure_burst(trial, size, create_sandbox).await
}

/// Measures a burst of sandboxes. `create_sandbox` returns the times at which a sandbox's pod and
/// the sandbox became ready, which give the latency.
pub(super) async fn measure_burst(
    trial: &Trial,
    size: usize,
    create_sandbox: impl AsyncFn(&str) -> Result<(Instant, Instant)>,
) -> Result<Sample> {
    create_sandbox("warm-up").await?;
    let (sample, spans) = trial
        .measure(for_each_concurrently(&names("s", size), create_sandbox))
        .await?;
    Ok(Sample {
        latency_ms: p99_ms(spans),
        ..sample
    })
}

/// Reports a sandbox as ready, and returns the time at which the status was sent. This takes two
/// writes, because the addresses are in an annotation and the count is in the status.
async fn report_ready(floor: &Writer, name: &str, replicas: usize) -> Result<Instant> {
    let addresses = json!(vec!["127.64.0.1"; replicas]).to_string();
    let pods = json!({"pods": names("pod-", replicas)}).to_string();
    floor
        .patch(
            SANDBOX,
            name,
            json!({"metadata": {"annotations": {ENDPOINTS_ANNOTATION: addresses, ALLOC_STATUS_ANNOTATION: pods}}}),
        )
        .await?;
    floor
        .timed_patch_status(SANDBOX, name, sandbox_status(replicas))
        .await
}

/// Returns the status of a sandbox with `ready` ready pods and no tasks.
pub(super) fn sandbox_status(ready: usize) -> Value {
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

fn is_ready_with_addresses(sandbox: &Value, replicas: usize) -> bool {
    sandbox.at("/status/ready") == replicas
        && endpoints(sandbox)
            .iter()
            .filter(|address| !address.is_empty())
            .count()
            == replicas
}

//! Binds claims to warm pods: single claims at a steady rate, or those of a CNClaimSet, whose pods are then
//! marked as outdated so that the set moves to new ones.
//!
//! A claim is a CNClaim, MatrixOne's resource that is bound to one pod from a pool of labelled idle
//! pods. A claim set (CNClaimSet) keeps a number of claims. The floor is a client that sends only
//! the minimum writes, in place of a controller.

use std::time::{Duration, Instant};

use anyhow::Result;
use drover_e2e::{
    Json,
    fixtures::{claim, claim_set, idle_pool_pod, spec},
    kinds::{CLAIM, CLAIM_SET, POD},
};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::{for_each_concurrently, is_ready, names, percentile_ms};
use crate::{Sample, object_cache::ObjectCache, trial::Trial, writer::Writer};

const PHASE_LABEL: &str = "pool.matrixorigin.io/phase";
const SET_NAME: &str = "s";
/// The time between two claims, which gives 50 a second.
const CLAIM_INTERVAL: Duration = Duration::from_millis(20);

/// Measures the time from the request that creates each claim until a watch shows it as bound.
pub(super) async fn bind_at_a_steady_rate(trial: &Trial, size: usize) -> Result<Sample> {
    let (claims, pods) = (trial.cache(CLAIM).await?, trial.cache(POD).await?);
    let names = names("c", size);
    add_idle_pods(trial, &pods, &names, "a").await?;
    let work = async {
        let start = Instant::now();
        let spans = names.iter().zip(0..).map(async |(name, position)| {
            tokio::time::sleep_until((start + CLAIM_INTERVAL * position).into()).await;
            let requested = Instant::now();
            trial.user.create(CLAIM, name, claim()).await?;
            if let Some(floor) = &trial.floor {
                bind_existing(floor, name).await?;
            }
            let is_bound = |claim: &Value| claim.text("/status/phase") == "Bound";
            anyhow::Ok((requested, claims.until(name, is_bound).await?.1))
        });
        try_join_all(spans).await
    };
    let (sample, spans) = trial.measure(work).await?;
    Ok(Sample {
        median_latency_ms: percentile_ms(50, spans.clone()),
        latency_ms: percentile_ms(99, spans),
        ..sample
    })
}

/// Creates ready pods with the label `pool`.
async fn add_idle_pods(
    trial: &Trial,
    pods: &ObjectCache,
    names: &[String],
    pool: &str,
) -> Result<()> {
    let mut pod = idle_pool_pod();
    pod["metadata"]["labels"]["pool"] = pool.into();
    // MatrixOne's controller does not bind a pod without this label.
    pod["metadata"]["labels"]["lifecycle.apps.kruise.io/state"] = "Normal".into();
    for_each_concurrently(names, async |name| {
        trial.user.create(POD, name, pod.clone()).await
    })
    .await?;
    pods.until_each(names, is_ready).await
}

pub(super) async fn bind_and_roll(trial: &Trial, size: usize) -> Result<Sample> {
    let (sets, pods) = (trial.cache(CLAIM_SET).await?, trial.cache(POD).await?);
    let has_all_claims = |set: &Value| {
        ["replicas", "readyReplicas"]
            .iter()
            .all(|count| set["status"][count] == size)
    };
    // All pods exist from the start, but the new pods join the pool only when the rollout begins.
    let (old, new) = (names("old", size), names("new", size));
    add_idle_pods(trial, &pods, &old, "a").await?;
    add_idle_pods(trial, &pods, &new, "next").await?;
    trial
        .user
        .create(CLAIM_SET, "warm-up", set("warm-up", 0))
        .await?;
    if trial.floor.is_none() {
        sets.until("warm-up", |set| set.at("/status/labelSelector").is_string())
            .await?;
    }

    let work = async {
        trial
            .user
            .create(CLAIM_SET, SET_NAME, set(SET_NAME, size))
            .await?;
        if let Some(floor) = &trial.floor {
            for_each_concurrently(&old, async |pod| bind(floor, pod).await).await?;
            floor
                .patch_status(
                    CLAIM_SET,
                    SET_NAME,
                    json!({"replicas": size, "readyReplicas": size}),
                )
                .await?;
        }
        sets.until(SET_NAME, has_all_claims).await?;

        for_each_concurrently(&new, async |pod| {
            trial
                .user
                .patch(POD, pod, labels(json!({"pool": "a"})))
                .await
        })
        .await?;
        let outdated = labels(json!({"matrixorigin.io/outdated": "y"}));
        for_each_concurrently(&old, async |pod| {
            trial.user.patch(POD, pod, outdated.clone()).await
        })
        .await?;
        if let Some(floor) = &trial.floor {
            // The API allows a set only one claim beyond its replicas, so the claims move one at a
            // time.
            let mut released = None;
            for (old, new) in old.iter().zip(&new) {
                futures::try_join!(bind(floor, new), drain(floor, released.replace(old)))?;
                floor.delete(CLAIM, old).await?;
            }
            drain(floor, released).await?;
        }
        pods.until_each(&old, |pod| pod.label(PHASE_LABEL) != "Bound")
            .await?;
        pods.until_each(&new, |pod| pod.label(PHASE_LABEL) == "Bound")
            .await?;
        sets.until(SET_NAME, has_all_claims).await
    };
    Ok(trial.measure(work).await?.0)
}

/// Returns a CNClaimSet with a selector and labels, which MatrixOne's controller requires.
fn set(name: &str, replicas: usize) -> Value {
    let mut set = claim_set(replicas);
    set["spec"]["selector"] = json!({"matchLabels": {"tenant": name}});
    set["spec"]["template"]["metadata"] = json!({"labels": {"tenant": name}});
    set
}

/// Sends the minimum writes of a binding: it creates the claim, locks the pod, and records the pod
/// in the claim's spec and status.
async fn bind(floor: &Writer, pod: &str) -> Result<()> {
    floor.create(CLAIM, pod, claim()).await?;
    bind_existing(floor, pod).await
}

/// The writes of [`bind`] after the creation of the claim, which has the pod's name.
async fn bind_existing(floor: &Writer, pod: &str) -> Result<()> {
    floor
        .patch(
            POD,
            pod,
            labels(json!({PHASE_LABEL: "Bound", "pool.matrixorigin.io/claimed-by": pod})),
        )
        .await?;
    floor
        .patch(CLAIM, pod, spec(json!({"podName": pod})))
        .await?;
    floor
        .patch_status(CLAIM, pod, json!({"phase": "Bound"}))
        .await
}

async fn drain(floor: &Writer, pod: Option<&String>) -> Result<()> {
    let Some(pod) = pod else { return Ok(()) };
    floor
        .patch(POD, pod, labels(json!({PHASE_LABEL: "Draining"})))
        .await
}

fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

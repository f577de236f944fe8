//! Binds the claims of a CNClaimSet to warm pods, and then marks those pods as outdated so that the
//! set moves to new ones.

use anyhow::Result;
use drover_e2e::{
    Json,
    fixtures::{claim, claim_set, idle_pool_pod, spec},
    kinds::{CLAIM, CLAIM_SET, POD},
};
use serde_json::{Value, json};

use super::{each, is_ready, names};
use crate::{Sample, trial::Trial, writer::Writer};

const PHASE: &str = "pool.matrixorigin.io/phase";
const SET: &str = "s";

pub(super) async fn bind_and_roll(trial: &Trial, size: usize) -> Result<Sample> {
    let (sets, pods) = (trial.cache(CLAIM_SET).await?, trial.cache(POD).await?);
    let is_full = |set: &Value| {
        ["replicas", "readyReplicas"]
            .iter()
            .all(|count| set["status"][count] == size)
    };
    // All pods exist from the start, but the new pods join the pool only when the rollout begins.
    let (old, new) = (names("old", size), names("new", size));
    for (names, pool) in [(&old, "a"), (&new, "next")] {
        let mut pod = idle_pool_pod();
        pod["metadata"]["labels"]["pool"] = pool.into();
        // MatrixOne's controller does not bind a pod without this label.
        pod["metadata"]["labels"]["lifecycle.apps.kruise.io/state"] = "Normal".into();
        each(names, async |name| {
            trial.user.create(POD, name, pod.clone()).await
        })
        .await?;
        pods.until_each(names, is_ready).await?;
    }
    trial
        .user
        .create(CLAIM_SET, "warm-up", set("warm-up", 0))
        .await?;
    if trial.floor.is_none() {
        sets.until("warm-up", |set| set.at("/status/labelSelector").is_string())
            .await?;
    }

    let work = async {
        trial.user.create(CLAIM_SET, SET, set(SET, size)).await?;
        if let Some(floor) = &trial.floor {
            each(&old, async |pod| bind(floor, pod).await).await?;
            floor
                .status(
                    CLAIM_SET,
                    SET,
                    json!({"replicas": size, "readyReplicas": size}),
                )
                .await?;
        }
        sets.until(SET, is_full).await?;

        each(&new, async |pod| {
            trial
                .user
                .patch(POD, pod, labels(json!({"pool": "a"})))
                .await
        })
        .await?;
        let outdated = labels(json!({"matrixorigin.io/outdated": "y"}));
        each(&old, async |pod| {
            trial.user.patch(POD, pod, outdated.clone()).await
        })
        .await?;
        if let Some(floor) = &trial.floor {
            // The API allows a set only one claim beyond its replicas, so the claims move one at a
            // time.
            let mut leaving = None;
            for (old, new) in old.iter().zip(&new) {
                futures::try_join!(bind(floor, new), drain(floor, leaving.replace(old)))?;
                floor.delete(CLAIM, old).await?;
            }
            drain(floor, leaving).await?;
        }
        pods.until_each(&old, |pod| pod.label(PHASE) != "Bound")
            .await?;
        pods.until_each(&new, |pod| pod.label(PHASE) == "Bound")
            .await?;
        sets.until(SET, is_full).await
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
    floor
        .patch(
            POD,
            pod,
            labels(json!({PHASE: "Bound", "pool.matrixorigin.io/claimed-by": pod})),
        )
        .await?;
    floor
        .patch(CLAIM, pod, spec(json!({"podName": pod})))
        .await?;
    floor.status(CLAIM, pod, json!({"phase": "Bound"})).await
}

async fn drain(floor: &Writer, pod: Option<&String>) -> Result<()> {
    let Some(pod) = pod else { return Ok(()) };
    floor
        .patch(POD, pod, labels(json!({PHASE: "Draining"})))
        .await
}

fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

//! A set's claims are bound to warm pods. Those are then marked as outdated, and the set moves to others.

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
    let (sets, pods) = (trial.board(CLAIM_SET).await?, trial.board(POD).await?);
    let is_full = |set: &Value| {
        ["replicas", "readyReplicas"]
            .iter()
            .all(|count| set["status"][count] == size)
    };
    // The pods are all there from the start, but the new ones join the pool only with the rollout.
    let (old, new) = (names("old", size), names("new", size));
    for (names, pool) in [(&old, "a"), (&new, "next")] {
        let mut pod = idle_pool_pod();
        pod["metadata"]["labels"]["pool"] = pool.into();
        // MatrixOne's controller binds no pod without it.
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
    if trial.bare.is_none() {
        sets.until("warm-up", |set| set.at("/status/labelSelector").is_string())
            .await?;
    }

    let work = async {
        trial.user.create(CLAIM_SET, SET, set(SET, size)).await?;
        if let Some(bare) = &trial.bare {
            each(&old, async |pod| bind(bare, pod).await).await?;
            bare.status(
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
        if let Some(bare) = &trial.bare {
            // The API allows a set one claim beyond its replicas, so they move one at a time.
            let mut leaving = None;
            for (old, new) in old.iter().zip(&new) {
                futures::try_join!(bind(bare, new), drain(bare, leaving.replace(old)))?;
                bare.delete(CLAIM, old).await?;
            }
            drain(bare, leaving).await?;
        }
        pods.until_each(&old, |pod| pod.label(PHASE) != "Bound")
            .await?;
        pods.until_each(&new, |pod| pod.label(PHASE) == "Bound")
            .await?;
        sets.until(SET, is_full).await
    };
    Ok(trial.measure(work).await?.0)
}

/// MatrixOne's controller needs the selector and the labels.
fn set(name: &str, replicas: usize) -> Value {
    let mut set = claim_set(replicas);
    set["spec"]["selector"] = json!({"matchLabels": {"tenant": name}});
    set["spec"]["template"]["metadata"] = json!({"labels": {"tenant": name}});
    set
}

/// The claim, the lock on the pod, and the claim's record of it in its spec and its status.
async fn bind(bare: &Writer, pod: &str) -> Result<()> {
    bare.create(CLAIM, pod, claim()).await?;
    bare.patch(
        POD,
        pod,
        labels(json!({PHASE: "Bound", "pool.matrixorigin.io/claimed-by": pod})),
    )
    .await?;
    bare.patch(CLAIM, pod, spec(json!({"podName": pod})))
        .await?;
    bare.status(CLAIM, pod, json!({"phase": "Bound"})).await
}

async fn drain(bare: &Writer, pod: Option<&String>) -> Result<()> {
    let Some(pod) = pod else { return Ok(()) };
    bare.patch(POD, pod, labels(json!({PHASE: "Draining"})))
        .await
}

fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

//! The upgrade scenario of a batch that is partly done.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Json, TestEnv,
    fixtures::*,
    kinds::*,
    sandboxes::with_spec,
    upgrade::driver::{Driver, has_real_node},
};

/// Leaves a batch that runs one job at a time. Three jobs have finished, one runs and two are
/// queued. The first job's Job has expired.
pub(super) async fn leave_mid_run(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    let mut with_payload = job("queued-2", "grep -q input /mnt/payload/payload");
    with_payload["payload"] = "input".into();
    let jobs = json!([
        job("expired", "exit 0"),
        job("succeeded", "exit 0"),
        job("failed", "exit 3"),
        job("running", "trap 'exit 0' USR1; sleep inf & wait"),
        job("queued-1", "exit 0"),
        with_payload,
    ]);
    env.api(BATCH)
        .create("b", with_spec(batch(jobs), json!({"maxParallel": 1})))
        .await?;
    let is_midway = |b: &Value| {
        phases(b)
            == [
                "Succeeded",
                "Succeeded",
                "Failed",
                "Running",
                "Waiting",
                "Waiting",
            ]
    };
    env.api(BATCH)
        .until("b", "runs its fourth job", is_midway)
        .await?;
    env.api(JOB).delete("b-expired").await?;
    let is_of_expired_job = |pod: &Value| pod.name().starts_with("b-expired-");
    env.api(POD)
        .until_all("the expired Job's pod is gone", |all| {
            !all.iter().any(is_of_expired_job)
        })
        .await
        .map(drop)
}

pub(super) async fn runs_each_job_once(driver: &mut Driver) -> Result<()> {
    let env = &driver.env;
    let mut jobs = env.api(JOB).history().await?;
    driver.check_undisturbed().await?;
    let running = env
        .api(POD)
        .until_any("the running job has a pod", |pod| {
            pod.name().starts_with("b-running-")
        })
        .await?;
    make_pod_succeed(env, &running).await?;
    let finished = env.api(BATCH).until_is("b", "Finished").await?;
    let results = phases(&finished);
    let expected = [
        "Succeeded",
        "Succeeded",
        "Failed",
        "Succeeded",
        "Succeeded",
        "Succeeded",
    ];
    ensure!(
        results == expected && finished.is("Failed"),
        "the batch ended as {}",
        finished["status"]
    );

    // The history would also show a Job that was created and deleted again.
    let last_is_done = |all: &[Value]| {
        all.iter()
            .any(|job| job.name() == "b-queued-2" && job.is("Complete"))
    };
    let states = jobs.until("the last Job is complete", last_is_done).await?;
    let seen: BTreeSet<_> = states
        .iter()
        .flatten()
        .map(|job| (job.name(), job.uid()))
        .collect();
    let seen: Vec<_> = seen.into_iter().map(|(name, _)| name).collect();
    let expected = [
        "b-failed",
        "b-queued-1",
        "b-queued-2",
        "b-running",
        "b-succeeded",
    ];
    ensure!(
        seen == expected,
        "a job ran again: the Jobs since the upgrade are {seen:?}"
    );
    let pods = env.api(POD).all().await?;
    let runs: Vec<_> = pods
        .iter()
        .map(|pod| pod.label("radix-batch-job-name"))
        .collect();
    ensure!(
        runs == ["failed", "queued-1", "queued-2", "running", "succeeded"],
        "expected one pod for each Job, but the pods belong to the jobs {runs:?}"
    );
    Ok(())
}

fn phases(batch: &Value) -> Vec<&str> {
    batch
        .list("/status/jobStatuses")
        .iter()
        .map(|entry| entry.text("/phase"))
        .collect()
}

/// Makes the only container of a pod exit with 0.
async fn make_pod_succeed(env: &TestEnv, pod: &Value) -> Result<()> {
    if has_real_node(env) {
        return env.exec(pod.name(), "c", "kill -USR1 1").await.map(drop);
    }
    let mut container = pod.at("/status/containerStatuses/0").clone();
    container["ready"] = false.into();
    container["state"] = json!({"terminated": {"exitCode": 0, "reason": "Completed"}});
    let unready = json!({"type": "Ready", "status": "False"});
    let status =
        json!({"phase": "Succeeded", "conditions": [unready], "containerStatuses": [container]});
    env.api(POD)
        .patch_subresource(pod.name(), "status", json!({"status": status}))
        .await
        .map(drop)
}

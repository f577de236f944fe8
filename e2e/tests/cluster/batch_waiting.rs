//! Tests of what a pending job reports, and of which waits count towards its timeouts.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. A slot is one unit of
//! `maxParallel`.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Batch, Json, TestEnv, cases, fixtures::*, kinds::*};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [
        a_job_reports_the_sidecar_that_keeps_it_from_finishing,
        a_suspended_job_is_not_running_and_runs_again_when_resumed,
        the_start_timeout_excludes_time_spent_suspended,
        the_start_timeout_excludes_time_spent_waiting_for_quota,
        a_foreign_pod_with_the_batchs_labels_takes_no_slot,
        a_batch_with_a_stopped_job_is_finished_but_not_complete,
    ],
}

fn first_job(batch: &Value) -> &Value {
    batch.at("/status/jobStatuses/0")
}

async fn forbid_pods(env: &TestEnv) -> Result<()> {
    env.api(QUOTA)
        .create("q", spec(json!({"hard": {"pods": "0"}})))
        .await?;
    env.api(QUOTA)
        .until("q", "is enforced", |quota| {
            quota.at("/status/hard").is_object()
        })
        .await
        .map(drop)
}

/// Waits until the controller's clock has advanced, by creating a batch that can run no job and
/// ends at its deadline.
async fn until_seconds_have_passed(env: &TestEnv, seconds: u32) -> Result<()> {
    let mut timer = batch(json!([{"name": "x"}]));
    timer["spec"]["maxParallel"] = json!(0);
    timer["spec"]["activeDeadlineSeconds"] = json!(seconds);
    env.api(BATCH).create("timer", timer).await?;
    env.api(BATCH).until_is("timer", "Failed").await.map(drop)
}

async fn a_job_reports_the_sidecar_that_keeps_it_from_finishing(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut with_proxy = batch(json!([{"name": "x"}]));
    let containers = with_proxy["spec"]["template"]["spec"]["containers"]
        .as_array_mut()
        .unwrap();
    containers.push(container("proxy", images::NEW, IDLE_SCRIPT));
    env.api(BATCH).create("b", with_proxy).await?;
    let has_ended = |b: &Value| first_job(b).text("/podStatuses/0/phase") == "Succeeded";
    let active = env
        .api(BATCH)
        .until("b", "reports that the main container has exited", has_ended)
        .await?;
    assert_eq!(
        (phases(&active), first_job(&active).text("/reason")),
        (vec!["Active"], "ContainersStillRunning")
    );
    assert!(
        first_job(&active).text("/message").contains("proxy"),
        "{active}"
    );
    Ok(())
}

async fn a_suspended_job_is_not_running_and_runs_again_when_resumed(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    let mut history = env.api(BATCH).history().await?;
    env.api(BATCH)
        .create(
            "b",
            batch(json!([job("x", "trap 'exit 0' TERM; sleep inf & wait")])),
        )
        .await?;
    env.api(BATCH)
        .until("b", "runs", |b| {
            first_job(b).text("/podStatuses/0/phase") == "Running"
        })
        .await?;
    env.api(JOB)
        .patch("b-x", spec(json!({"suspend": true})))
        .await?;
    env.api(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await?;
    let has_ended = |b: &Value| first_job(b).text("/podStatuses/0/phase") != "Running";
    let suspended = env
        .api(BATCH)
        .until("b", "reports that the pod has ended", has_ended)
        .await?;
    assert_eq!(
        (phases(&suspended), first_job(&suspended).text("/reason")),
        (vec!["Active"], "Suspended")
    );
    assert_eq!(suspended.at("/status/counts/running"), 0);
    assert_eq!(first_job(&suspended).text("/podStatuses/0/phase"), "Failed");

    env.api(JOB)
        .patch("b-x", spec(json!({"suspend": false})))
        .await?;
    let runs_again =
        |b: &Value| phases(b) == ["Running"] && first_job(b).list("/podStatuses").len() == 2;
    for batch in history
        .until("it runs again", |all| all.iter().any(runs_again))
        .await?
        .concat()
    {
        let is_waiting = ["Waiting", "Active"].contains(&first_job(&batch).text("/phase"));
        assert_eq!(
            first_job(&batch)["reason"].is_string(),
            is_waiting,
            "{batch}"
        );
    }
    Ok(())
}

async fn the_start_timeout_excludes_time_spent_suspended(env: TestEnv) -> Result<()> {
    const TIMEOUT: u32 = 10;
    let _controller = env.start(Batch).await?;
    // The test suspends the Job, as a queueing system's webhook would. The quota keeps the Job from
    // getting a pod before that.
    forbid_pods(&env).await?;
    let mut queued = batch(json!([{"name": "x", "image": images::MISSING}]));
    queued["spec"]["startTimeoutSeconds"] = json!(TIMEOUT);
    env.api(BATCH).create("b", queued).await?;
    env.api(JOB).until("b-x", "exists", |_| true).await?;
    env.api(JOB)
        .patch("b-x", spec(json!({"suspend": true})))
        .await?;
    env.api(JOB).until_is("b-x", "Suspended").await?;
    env.api(QUOTA).delete("q").await?;
    until_seconds_have_passed(&env, TIMEOUT + 1).await?;
    let suspended = env.api(BATCH).get("b").await?;
    assert_eq!(
        (phases(&suspended), first_job(&suspended).text("/reason")),
        (vec!["Waiting"], "Suspended")
    );

    // The job's pod never starts, so the time of the failure shows when the timeout began to count.
    let resumed = Timestamp::now().as_second();
    env.api(JOB)
        .patch("b-x", spec(json!({"suspend": false})))
        .await?;
    let failed = env.api(BATCH).until_is("b", "Failed").await?;
    let waited = first_job(&failed)
        .text("/endTime")
        .parse::<Timestamp>()?
        .as_second()
        - resumed;
    assert!(
        first_job(&failed)["reason"] == "StartTimeout" && waited >= TIMEOUT.into(),
        "{failed}"
    );
    Ok(())
}

async fn the_start_timeout_excludes_time_spent_waiting_for_quota(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    forbid_pods(&env).await?;
    let mut queued = batch(json!([{"name": "x"}]));
    queued["spec"]["startTimeoutSeconds"] = json!(1);
    env.api(BATCH).create("b", queued).await?;
    let has_reason = |b: &Value| b.is("Finished") || first_job(b)["reason"] == "NoPod";
    let waiting = env
        .api(BATCH)
        .until("b", "reports that it has no pod", has_reason)
        .await?;
    assert_eq!(phases(&waiting), ["Waiting"]);
    assert!(
        first_job(&waiting).text("/message").contains("quota"),
        "{waiting}"
    );
    // A busy node may take longer than the timeout to start the pod.
    env.api(BATCH)
        .patch("b", spec(json!({"startTimeoutSeconds": null})))
        .await?;
    env.api(QUOTA).delete("q").await?;
    assert_eq!(
        phases(&env.api(BATCH).until_is("b", "Finished").await?),
        ["Succeeded"]
    );
    Ok(())
}

async fn a_foreign_pod_with_the_batchs_labels_takes_no_slot(env: TestEnv) -> Result<()> {
    let mut copy = idle_pod();
    copy["metadata"] = json!({"labels": {"radix-batch-name": "b", "radix-batch-job-name": "x"}});
    copy["spec"]["restartPolicy"] = json!("Never");
    env.api(POD).create("by-hand", copy.clone()).await?;
    env.api(JOB)
        .create("debug", spec(json!({"template": copy})))
        .await?;
    env.api(POD)
        .until_all("both exist", |all| all.len() == 2)
        .await?;

    let _controller = env.start(Batch).await?;
    let mut serial = batch(json!([{"name": "x"}, {"name": "y"}]));
    serial["spec"]["maxParallel"] = json!(1);
    env.api(BATCH).create("b", serial).await?;
    let begun = env
        .api(BATCH)
        .until("b", "has a status", |b| !phases(b).is_empty())
        .await?;
    assert!(
        !["Queued", "PreviousRunEnding"].contains(&first_job(&begun).text("/reason")),
        "{begun}"
    );
    env.api(BATCH).until_is("b", "Complete").await.map(drop)
}

async fn a_batch_with_a_stopped_job_is_finished_but_not_complete(env: TestEnv) -> Result<()> {
    let _controller = env.start(Batch).await?;
    env.api(BATCH)
        .create(
            "b",
            batch(json!([{"name": "x"}, {"name": "y", "stop": true}])),
        )
        .await?;
    let done = env.api(BATCH).until_is("b", "Finished").await?;
    assert_eq!(
        ["Complete", "Failed", "Ready", "Stalled"].map(|type_| done.is(type_)),
        [false, false, false, true]
    );
    assert_eq!(done.condition("Stalled")["reason"], "JobsStopped");
    // Radix's scheduler reads this condition, which means only that no job is left.
    assert_eq!(done.text("/status/condition/type"), "Completed");
    Ok(())
}

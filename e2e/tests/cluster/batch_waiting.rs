//! Tests of what a pending job reports, and of which waits count towards its timeouts.

use anyhow::Result;
use drover_cluster::images;
use drover_e2e::{Binary::Batch, Json, Lab, cases, fixtures::*, kinds::*};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    Namespace: [
        a_job_names_the_sidecar_that_keeps_it_open,
        a_suspended_job_is_not_running_and_runs_again_when_resumed,
        time_spent_suspended_is_no_start_timeout,
        time_spent_waiting_for_quota_is_no_start_timeout,
        a_foreign_pod_with_the_batchs_labels_takes_no_slot,
        a_batch_with_a_stopped_job_is_finished_but_not_complete,
    ],
}

fn first(batch: &Value) -> &Value {
    batch.at("/status/jobStatuses/0")
}

async fn forbid_pods(lab: &Lab) -> Result<()> {
    lab.of(QUOTA)
        .create("q", spec(json!({"hard": {"pods": "0"}})))
        .await?;
    lab.of(QUOTA)
        .until("q", "applies", |quota| quota.at("/status/hard").is_object())
        .await
        .map(drop)
}

/// Waits until the controller's clock has advanced, by creating a batch that can run no job and
/// ends at its deadline.
async fn until_seconds_have_passed(lab: &Lab, seconds: u32) -> Result<()> {
    let mut timer = batch(json!([{"name": "x"}]));
    timer["spec"]["maxParallel"] = json!(0);
    timer["spec"]["activeDeadlineSeconds"] = json!(seconds);
    lab.of(BATCH).create("timer", timer).await?;
    lab.of(BATCH).until_is("timer", "Failed").await.map(drop)
}

async fn a_job_names_the_sidecar_that_keeps_it_open(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let mut with_proxy = batch(json!([{"name": "x"}]));
    let containers = with_proxy["spec"]["template"]["spec"]["containers"]
        .as_array_mut()
        .unwrap();
    containers.push(container("proxy", images::NEW, IDLE));
    lab.of(BATCH).create("b", with_proxy).await?;
    let has_ended = |b: &Value| first(b).text("/podStatuses/0/phase") == "Succeeded";
    let open = lab
        .of(BATCH)
        .until("b", "has seen the work end", has_ended)
        .await?;
    assert_eq!(
        (phases(&open), first(&open).text("/reason")),
        (vec!["Active"], "ContainersStillRunning")
    );
    assert!(first(&open).text("/message").contains("proxy"), "{open}");
    Ok(())
}

async fn a_suspended_job_is_not_running_and_runs_again_when_resumed(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    let mut history = lab.of(BATCH).history().await?;
    lab.of(BATCH)
        .create(
            "b",
            batch(json!([job("x", "trap 'exit 0' TERM; sleep inf & wait")])),
        )
        .await?;
    lab.of(BATCH)
        .until("b", "runs", |b| {
            first(b).text("/podStatuses/0/phase") == "Running"
        })
        .await?;
    lab.of(JOB)
        .patch("b-x", spec(json!({"suspend": true})))
        .await?;
    lab.of(POD)
        .until_all("none is left", <[Value]>::is_empty)
        .await?;
    let has_ended = |b: &Value| first(b).text("/podStatuses/0/phase") != "Running";
    let suspended = lab
        .of(BATCH)
        .until("b", "has seen the pod end", has_ended)
        .await?;
    assert_eq!(
        (phases(&suspended), first(&suspended).text("/reason")),
        (vec!["Active"], "Suspended")
    );
    assert_eq!(suspended.at("/status/counts/running"), 0);
    assert_eq!(first(&suspended).text("/podStatuses/0/phase"), "Failed");

    lab.of(JOB)
        .patch("b-x", spec(json!({"suspend": false})))
        .await?;
    let runs_again =
        |b: &Value| phases(b) == ["Running"] && first(b).list("/podStatuses").len() == 2;
    for batch in history
        .until("it runs again", |all| all.iter().any(runs_again))
        .await?
        .concat()
    {
        let is_waiting = ["Waiting", "Active"].contains(&first(&batch).text("/phase"));
        assert_eq!(first(&batch)["reason"].is_string(), is_waiting, "{batch}");
    }
    Ok(())
}

async fn time_spent_suspended_is_no_start_timeout(lab: Lab) -> Result<()> {
    const TIMEOUT: u32 = 10;
    let _controller = lab.start(Batch).await?;
    // The quota keeps the pod back until the Job is suspended, as a queue's webhook would.
    forbid_pods(&lab).await?;
    let mut queued = batch(json!([{"name": "x", "image": images::MISSING}]));
    queued["spec"]["startTimeoutSeconds"] = json!(TIMEOUT);
    lab.of(BATCH).create("b", queued).await?;
    lab.of(JOB).until("b-x", "exists", |_| true).await?;
    lab.of(JOB)
        .patch("b-x", spec(json!({"suspend": true})))
        .await?;
    lab.of(JOB).until_is("b-x", "Suspended").await?;
    lab.of(QUOTA).delete("q").await?;
    until_seconds_have_passed(&lab, TIMEOUT + 1).await?;
    let suspended = lab.of(BATCH).get("b").await?;
    assert_eq!(
        (phases(&suspended), first(&suspended).text("/reason")),
        (vec!["Waiting"], "Suspended")
    );

    // The job's pod never starts, so the time of the failure shows when the timeout began to count.
    let resumed = Timestamp::now().as_second();
    lab.of(JOB)
        .patch("b-x", spec(json!({"suspend": false})))
        .await?;
    let failed = lab.of(BATCH).until_is("b", "Failed").await?;
    let waited = first(&failed)
        .text("/endTime")
        .parse::<Timestamp>()?
        .as_second()
        - resumed;
    assert!(
        first(&failed)["reason"] == "StartTimeout" && waited >= TIMEOUT.into(),
        "{failed}"
    );
    Ok(())
}

async fn time_spent_waiting_for_quota_is_no_start_timeout(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    forbid_pods(&lab).await?;
    let mut queued = batch(json!([{"name": "x"}]));
    queued["spec"]["startTimeoutSeconds"] = json!(1);
    lab.of(BATCH).create("b", queued).await?;
    let says_why = |b: &Value| b.is("Finished") || first(b)["reason"] == "NoPod";
    let waiting = lab
        .of(BATCH)
        .until("b", "says why it has no pod", says_why)
        .await?;
    assert_eq!(phases(&waiting), ["Waiting"]);
    assert!(
        first(&waiting).text("/message").contains("quota"),
        "{waiting}"
    );
    // A busy node may take longer than the timeout to start the pod.
    lab.of(BATCH)
        .patch("b", spec(json!({"startTimeoutSeconds": null})))
        .await?;
    lab.of(QUOTA).delete("q").await?;
    assert_eq!(
        phases(&lab.of(BATCH).until_is("b", "Finished").await?),
        ["Succeeded"]
    );
    Ok(())
}

async fn a_foreign_pod_with_the_batchs_labels_takes_no_slot(lab: Lab) -> Result<()> {
    let mut copy = idle();
    copy["metadata"] = json!({"labels": {"radix-batch-name": "b", "radix-batch-job-name": "x"}});
    copy["spec"]["restartPolicy"] = json!("Never");
    lab.of(POD).create("by-hand", copy.clone()).await?;
    lab.of(JOB)
        .create("debug", spec(json!({"template": copy})))
        .await?;
    lab.of(POD)
        .until_all("both exist", |all| all.len() == 2)
        .await?;

    let _controller = lab.start(Batch).await?;
    let mut serial = batch(json!([{"name": "x"}, {"name": "y"}]));
    serial["spec"]["maxParallel"] = json!(1);
    lab.of(BATCH).create("b", serial).await?;
    let begun = lab
        .of(BATCH)
        .until("b", "has a status", |b| !phases(b).is_empty())
        .await?;
    assert!(
        !["Queued", "PreviousRunEnding"].contains(&first(&begun).text("/reason")),
        "{begun}"
    );
    lab.of(BATCH).until_is("b", "Complete").await.map(drop)
}

async fn a_batch_with_a_stopped_job_is_finished_but_not_complete(lab: Lab) -> Result<()> {
    let _controller = lab.start(Batch).await?;
    lab.of(BATCH)
        .create(
            "b",
            batch(json!([{"name": "x"}, {"name": "y", "stop": true}])),
        )
        .await?;
    let done = lab.of(BATCH).until_is("b", "Finished").await?;
    assert_eq!(
        ["Complete", "Failed", "Ready", "Stalled"].map(|type_| done.is(type_)),
        [false, false, false, true]
    );
    assert_eq!(done.condition("Stalled")["reason"], "JobsStopped");
    // Radix's scheduler reads this condition, which means only that no job is left.
    assert_eq!(done.text("/status/condition/type"), "Completed");
    Ok(())
}

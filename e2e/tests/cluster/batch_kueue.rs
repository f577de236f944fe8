//! Tests a batch against a stand-in for Kueue, which makes the writes that Kueue 0.17 makes.

use anyhow::Result;
use drover_e2e::{
    Binary::Batch, Json, TestEnv, admission::Webhook, cases, fixtures::*, kinds::*, manifests, root,
};
use serde_json::{Value, json};

use crate::batch::phases;

cases! {
    LocalKubelet: [jobs_wait_for_admission_and_run_again_after_a_preemption],
}

const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

/// Kueue's webhook suspends each new Job that names a queue.
fn suspend_if_queued(job: &mut Value) {
    job["spec"]["suspend"] = json!(!job.label(QUEUE_LABEL).is_empty());
}

/// Kueue resumes the Job, and adds its flavor's node labels to the pod template.
async fn admit(env: &TestEnv, job: &str) -> Result<()> {
    let template = spec(json!({"nodeSelector": {"kubernetes.io/os": "linux"}}));
    let patch = spec(json!({"suspend": false, "template": template}));
    env.api(JOB).patch(job, patch).await.map(drop)
}

/// Kueue suspends the Job and clears its start time, which lets it restore the pod template.
async fn preempt(env: &TestEnv, job: &str) -> Result<()> {
    let jobs = env.api(JOB);
    jobs.patch(job, spec(json!({"suspend": true}))).await?;
    jobs.until_is(job, "Suspended").await?;
    jobs.patch_subresource(job, "status", json!({"status": {"startTime": null}}))
        .await?;
    let template = spec(json!({"nodeSelector": null}));
    jobs.patch(job, spec(json!({"template": template})))
        .await
        .map(drop)
}

async fn jobs_wait_for_admission_and_run_again_after_a_preemption(env: TestEnv) -> Result<()> {
    let _kueue = Webhook::mutating(&env, JOB, suspend_if_queued).await?;
    let _controller = env.start(Batch).await?;
    let mut example = manifests::read(&root().join("examples/batch-kueue.yaml"))?;
    // This job exits with 0 when it is preempted, and allows no retry.
    let script = "trap 'exit 0' TERM; echo started; until [ -e /tmp/end ]; do sleep 0.2; done";
    example[0]["spec"]["jobs"][0] = job("first", script);
    env.apply(example).await?;
    let batches = env.api(BATCH);
    let is_queued = |entry: &&Value| {
        entry["reason"] == "Suspended" && entry.text("/message").contains("queue research")
    };
    let queued = |batch: &Value| {
        batch
            .list("/status/jobStatuses")
            .iter()
            .filter(is_queued)
            .count()
    };
    batches
        .until("queued", "has three queued jobs", |batch| {
            queued(batch) == 3
        })
        .await?;
    let running_pod = async |attempt: usize| {
        let pod = format!("/status/jobStatuses/0/podStatuses/{attempt}");
        let runs = |batch: &Value| batch.at(&pod)["phase"] == "Running";
        let batch = batches.until("queued", "runs its first job", runs).await?;
        let name = batch.at(&pod).text("/name").to_owned();
        env.first_line(&name).await.map(|_| name)
    };

    admit(&env, "queued-first").await?;
    let preempted_pod = running_pod(0).await?;
    preempt(&env, "queued-first").await?;
    env.api(POD).until_gone(&preempted_pod).await?;
    for job in ["queued-second", "queued-third"] {
        admit(&env, job).await?;
    }
    let has_one_left =
        |batch: &Value| phases(batch) == ["Active", "Succeeded", "Succeeded"] && queued(batch) == 1;
    batches
        .until("queued", "has only the preempted job left", has_one_left)
        .await?;

    admit(&env, "queued-first").await?;
    env.exec(&running_pod(1).await?, "work", "touch /tmp/end")
        .await?;
    let done = batches.until_is("queued", "Complete").await?;
    let entry = done.at("/status/jobStatuses/0");
    assert_eq!(
        (entry.text("/podStatuses/0/reason"), &entry["failed"]),
        ("Suspended", &Value::Null)
    );
    Ok(())
}

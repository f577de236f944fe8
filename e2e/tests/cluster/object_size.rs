//! Tests of objects that grow close to the size that etcd can store.
//!
//! A batch is a RadixBatch, the Radix platform's resource for a list of jobs. Each job runs as a
//! Kubernetes Job, and has an entry in the batch's `status.jobStatuses`. A CollaSet is
//! KusionStack's resource for a set of replicated pods that can be updated in place. Each replica
//! has an instance ID, which outlives its pods and has an entry in the set's ResourceContext.

use anyhow::Result;
use drover_cluster::images::NEW;
use drover_e2e::{Binary, Json, TestEnv, cases, collasets, fixtures::*, kinds::*, manifests};
use serde_json::{Value, json};

use crate::{batch::phases, snapshot_freeze::set_quota};

cases! {
    OwnControlPlane: [
        a_batch_with_no_room_for_its_full_status_reports_the_end_of_every_job_that_ran,
    ],
    Local: [a_collaset_reports_an_oversized_resource_context_and_still_replaces_a_lost_pod],
}

/// The default of etcd's `--max-request-bytes`.
const ETCD_LIMIT: usize = 1536 * 1024;

fn exceeds_a_limit(object: &Value) -> bool {
    object.is("Stalled") && object.condition("Stalled")["reason"] == "LimitExceeded"
}

async fn a_batch_with_no_room_for_its_full_status_reports_the_end_of_every_job_that_ran(
    env: TestEnv,
) -> Result<()> {
    const JOBS: usize = 100;
    // The full entry of a finished job takes over 500 bytes of the status.
    const ROOM_PER_JOB: usize = 380;
    manifests::install_all_crds(&env.cluster.client()).await?;
    let controller = env.start(Binary::Batch).await?;
    let batches = env.api(BATCH);
    let mut jobs = vec![job("first", IDLE_SCRIPT)];
    batches.create("b", batch(json!(jobs))).await?;
    let pod = env
        .api(POD)
        .until_any("the first job runs", |pod| pod.is("Ready"))
        .await?;

    let payload = "x".repeat(ETCD_LIMIT / JOBS - ROOM_PER_JOB);
    jobs.extend((0..JOBS).map(|number| json!({"name": format!("j{number}"), "payload": payload})));
    batches.patch("b", spec(json!({"jobs": jobs}))).await?;
    batches
        .until("b", "has observed the new jobs", |b| {
            b.at("/status/observedGeneration") == 2
        })
        .await?;

    let mut container = pod.at("/status/containerStatuses/0").clone();
    container["ready"] = json!(false);
    container["state"] = json!({"terminated": {"exitCode": 0, "reason": "Completed"}});
    let status = json!({"phase": "Succeeded", "conditions": [], "containerStatuses": [container]});
    env.api(POD)
        .patch_subresource(pod.name(), "status", json!({"status": status}))
        .await?;

    // The controller may run the new jobs or refuse them, but must report each job that it has run.
    batches
        .until("b", "is complete or past a limit", |b| {
            b.is("Complete") || exceeds_a_limit(b)
        })
        .await?;
    controller.until_idle_after_reconciles(1.0).await?;
    let started = env.api(JOB).all().await?.len();
    let reports_started_jobs = |b: &Value| {
        let succeeded = phases(b).into_iter().filter(|phase| *phase == "Succeeded");
        if started == jobs.len() {
            b.is("Complete")
        } else {
            succeeded.count() >= started
        }
    };
    batches
        .until(
            "b",
            &format!("reports the end of {started} jobs"),
            reports_started_jobs,
        )
        .await
        .map(drop)
}

async fn a_collaset_reports_an_oversized_resource_context_and_still_replaces_a_lost_pod(
    env: TestEnv,
) -> Result<()> {
    // Each entry of the ResourceContext repeats the set's name.
    const NAME: &str = "a-set-with-a-name-that-is-unusually-long";
    // The quota protects the node from a controller that does scale out.
    set_quota(&env, json!({"pods": 4})).await?;
    let _controller = env.start(Binary::CollaSet).await?;
    let (sets, pods) = (env.api(COLLASET), env.api(POD));
    sets.create(NAME, collaset(2, collasets::idle_containers(NEW)))
        .await?;
    sets.until_is(NAME, "Ready").await?;
    let before = pods.all().await?;

    sets.patch(NAME, spec(json!({"replicas": 10_000}))).await?;
    sets.until(NAME, "is past a limit", exceeds_a_limit).await?;

    pods.delete(before[0].name()).await?;
    let is_replacement = |pod: &Value| {
        pod.label(collasets::INSTANCE_ID_LABEL) == before[0].label(collasets::INSTANCE_ID_LABEL)
            && pod.uid() != before[0].uid()
            && pod.is("Ready")
    };
    pods.until_any("the deleted pod is replaced", is_replacement)
        .await?;
    assert_eq!(pods.get(before[1].name()).await?.uid(), before[1].uid());
    sets.until(NAME, "is still past a limit", exceeds_a_limit)
        .await
        .map(drop)
}

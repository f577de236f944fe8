//! A lower-case *job* is an item of `spec.jobs`, and a *Job* is the Kubernetes object that runs it. The job's
//! *entry* is its item in `status.jobStatuses`.
//!
//! The tests run the controller against an in-memory API server, through [`World`].

mod arrays;
mod attempts;
mod disruptions;
mod failures;
mod finalizer;
mod inputs;
mod lifecycle;
mod pods;
mod policies;
mod refusals;
mod rendering;
mod reruns;
mod restarts;
mod size;
mod slots;
mod takeover;
mod templates;
mod timeouts;
mod waiting;
mod world;

use std::time::Duration;

use drover_api::batch::{
    BATCH_LABEL, BatchPhase, JOB_LABEL, JobPhase, JobStatus, POD_FINALIZER, RadixBatchStatus,
};
use drover_runtime::{
    Verb,
    testing::{Cluster, START, refusal},
};
use jiff::SignedDuration;
use serde_json::{Value, json};
use world::{World, controlled_by, deleted_at, kept};

const NONE: [&str; 0] = [];
const EVICTED: &str = "EvictionByEvictionAPI";
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// The time at `second` after the start of a test.
fn time(second: i64) -> String {
    (START + SignedDuration::from_secs(second)).to_string()
}

/// `object` with one field set.
fn with(mut object: Value, field: &str, value: Value) -> Value {
    object[field] = value;
    object
}

fn inline_spec(jobs: Value) -> Value {
    let containers = json!([{"name": "c", "image": "app:1"}, {"name": "side"}]);
    json!({"template": {"spec": {"containers": containers}}, "jobs": jobs})
}

fn referring_spec(jobs: Value) -> Value {
    json!({"radixDeploymentJobRef": {"name": "d", "job": "Compute"}, "jobs": jobs})
}

fn one_job() -> World {
    World::inline(json!([{"name": "x"}]))
}

/// The job `x` of a component, which is a job definition in a RadixDeployment.
fn of_component(flags: &[&str], component: Value, job: Value) -> World {
    let spec = referring_spec(json!([with(job, "name", json!("x"))]));
    World::new(flags, spec).with_component(with(component, "name", json!("compute")))
}

fn state(entry: &JobStatus) -> (JobPhase, &str) {
    (entry.phase, &entry.reason)
}

fn stored_status(cluster: &Cluster) -> RadixBatchStatus {
    serde_json::from_value(cluster.get("RadixBatch", "b")["status"].take()).unwrap()
}

/// The jobs `j0`, `j1` and so on.
fn numbered_jobs(count: usize) -> Value {
    (0..count)
        .map(|number| json!({"name": format!("j{number}")}))
        .collect()
}

/// The status of a Job that has the condition `type_`.
fn ended(type_: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": "True", "reason": "Why"}]})
}

/// The status of a Job that has reached its `backoffLimit`.
fn out_of_attempts(failed: i32) -> Value {
    json!({"failed": failed, "conditions": [{"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}]})
}

/// The status of a ready pod whose container runs.
fn running() -> Value {
    json!({
        "phase": "Running",
        "conditions": [{"type": "Ready", "status": "True"}],
        "containerStatuses": [{"name": "c", "state": {"running": {}}}],
    })
}

/// The status of a pod whose container exited with `code` at second 10.
fn exited(code: i32) -> Value {
    let (phase, reason) = if code == 0 {
        ("Succeeded", "Completed")
    } else {
        ("Failed", "Error")
    };
    let exit = json!({"exitCode": code, "reason": reason, "finishedAt": time(10)});
    json!({"phase": phase, "containerStatuses": [{"name": "c", "state": {"terminated": exit}}]})
}

fn with_disruption_target(mut status: Value, reason: &str) -> Value {
    let target = json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time(9)});
    status["conditions"] = json!([target]);
    status
}

/// The pod of the job `x` was evicted and has exited with `code`, and its Job has ended.
fn evicted(world: World, code: i32) -> World {
    let end = if code == 0 {
        ended("Complete")
    } else {
        out_of_attempts(1)
    };
    world
        .with_pod_having(
            0,
            with_disruption_target(exited(code), EVICTED),
            deleted_at(11),
        )
        .with_job("x", end)
        .at(11)
}

//! Tests of how jobs and batches start and end.

use super::*;

#[test]
fn a_batch_never_falls_back_to_waiting_and_keeps_its_times() {
    let waiting = one_job().settle();
    assert_eq!(waiting.status().condition.type_, Some(BatchPhase::Waiting));
    let running = waiting
        .at(1)
        .with_job("x", json!({"active": 1, "ready": 1}))
        .settle();
    let between = running.at(2).with_job("x", json!({"failed": 1})).settle();
    assert_eq!(between.phases(), [JobPhase::Active]);
    let done = between
        .at(3)
        .with_job("x", ended("SuccessCriteriaMet"))
        .settle();
    let status = done.status();
    assert_eq!(status.condition.type_, Some(BatchPhase::Completed));
    assert_eq!(json!(status.condition.active_time), time(1));
    assert_eq!(json!(done.reconcile_again().status()), json!(status));
}

#[test]
fn complete_and_failed_exclude_each_other() {
    let half_done = || {
        World::inline(json!([{"name": "x"}, {"name": "y"}]))
            .with_job("x", ended("Complete"))
            .settle()
    };
    assert_eq!(half_done().true_conditions(), ["Reconciling"]);
    let complete = half_done().with_job("y", ended("Complete")).settle();
    assert_eq!(
        complete.true_conditions(),
        ["Complete", "Finished", "Ready"]
    );
    let stopped = half_done().set("jobs/1/stop", json!(true)).settle();
    assert_eq!(stopped.true_conditions(), ["Finished", "Stalled"]);
    let failed = half_done().with_job("y", ended("Failed")).settle();
    assert_eq!(failed.true_conditions(), ["Failed", "Finished", "Stalled"]);
}

#[test]
fn a_job_expires_only_after_its_result_is_stored_and_then_never_runs_again() {
    let world = one_job()
        .settle()
        .with_job("x", ended("Complete"))
        .settle_without_status();
    assert_eq!(world.writes(), NONE);
    let mut spec = world.job("x")["spec"].take();
    spec["ttlSecondsAfterFinished"] = json!(86400);
    let stored = world.settle();
    assert_eq!(stored.job("x")["spec"], spec);
    assert_eq!(stored.remove_all("Job").settle().writes(), NONE);
}

#[test]
fn a_job_is_stopped_once_its_job_is_deleted_and_stays_so() {
    let world = one_job()
        .settle()
        .with_job("x", json!({"active": 1}))
        .set("jobs/0/stop", json!(true));
    let refused = world.refusing(Verb::Delete, "Job", 403, "no").settle();
    assert_eq!(refused.phases(), [JobPhase::Active]);
    let stopped = refused.admitting_all().settle();
    assert_eq!(stopped.writes(), ["delete Job b-x"]);
    let cleared = stopped.set("jobs/0/stop", json!(false)).settle();
    assert_eq!(
        (cleared.writes(), cleared.phases()),
        (vec![], vec![JobPhase::Stopped])
    );
}

#[test]
fn a_stop_that_comes_too_late_does_not_hide_the_result() {
    let world = World::inline(json!([{"name": "x"}, {"name": "y"}]))
        .settle()
        .with_job("x", ended("Failed"))
        .set("jobs/0/stop", json!(true))
        .settle_without_status();
    assert_eq!(world.writes(), NONE);
    let stored = world.settle();
    assert_eq!(stored.writes(), ["delete Job b-x"]);
    assert_eq!(stored.entry().phase, JobPhase::Failed);
}

#[test]
fn a_stop_waits_until_a_failed_pod_is_counted() {
    let finalizers = json!({"finalizers": ["batch.kubernetes.io/job-tracking"]});
    let world = one_job()
        .settle()
        .with_job("x", json!({"active": 1}))
        .with_pod_having(0, json!({"phase": "Failed"}), finalizers)
        .set("jobs/0/stop", json!(true))
        .settle();
    assert_eq!(
        (world.writes(), world.phases()),
        (vec![], vec![JobPhase::Active])
    );
    let counted = world.patch("Pod", "p99", json!({"metadata": {"finalizers": []}}));
    assert_eq!(counted.settle().writes(), ["delete Job b-x"]);
}

#[test]
fn an_invalid_reference_is_reported_beside_the_true_state_until_all_jobs_are_done() {
    let world = World::referring(json!([{"name": "x"}]))
        .with_job("x", json!({"active": 1}))
        .settle();
    let condition = world.status().condition;
    assert_eq!(
        (condition.type_, &*condition.reason),
        (Some(BatchPhase::Active), "InvalidDeploymentReference")
    );
    assert_eq!(condition.message, "radixdeployment 'd' not found");

    let other = world.with_component(json!({"name": "other"})).settle();
    assert_eq!(
        other.status().condition.message,
        "radixdeployment 'd' does not contain a job with name 'Compute'"
    );

    let stopped = other
        .remove_all("RadixDeployment")
        .set("jobs/0/stop", json!(true))
        .settle()
        .status();
    assert_eq!(
        (stopped.condition.type_, &*stopped.condition.reason),
        (Some(BatchPhase::Completed), "")
    );
    assert_eq!(stopped.reconcile_status, "Succeeded");
}

#[test]
fn a_job_that_is_removed_from_the_spec_has_its_job_deleted() {
    let world = World::inline(json!([{"name": "x"}, {"name": "old"}])).settle();
    let world = world.set("jobs", json!([{"name": "x"}])).settle();
    assert_eq!(world.writes(), ["delete Job b-old"]);
}

#[test]
fn an_illegal_name_fails_its_job_without_a_request() {
    let world = World::inline(
        json!([{"name": "Bad_Name"}, {"name": "a/../b"}, {"name": "n".repeat(62)}, {"name": "good"}])).settle();
    assert_eq!(world.requested("POST jobs"), ["b-good"]);
    assert_eq!(world.writes(), ["create Job b-good"]);
    assert_eq!(
        world.phases(),
        [
            JobPhase::Failed,
            JobPhase::Failed,
            JobPhase::Failed,
            JobPhase::Waiting
        ]
    );
    assert!(world.entry().message.contains("b-Bad_Name"));
}

#[test]
fn a_service_comes_before_its_job_and_is_deleted_when_the_job_is_done() {
    let ports = json!([{"containerPort": 53, "protocol": "UDP"}]);
    let queued = one_job()
        .set("template/spec/containers/0/ports", ports)
        .set("maxParallel", json!(0))
        .settle();
    assert_eq!(queued.writes(), NONE);
    let refused = queued
        .set("maxParallel", json!(1))
        .refusing(Verb::Create, "Service", 403, "no")
        .settle();
    assert_eq!(refused.writes(), NONE);
    let started = refused.admitting_all().settle();
    assert_eq!(started.writes(), ["create Service b-x", "create Job b-x"]);
    assert_eq!(
        started.cluster.get("Service", "b-x")["spec"]["ports"],
        json!([{"name": "udp-53", "port": 53, "targetPort": 53, "protocol": "UDP"}])
    );
    let tidied = started.with_service("removed").settle();
    assert_eq!(tidied.writes(), ["delete Service b-removed"]);
    let done = tidied.with_job("x", ended("Complete")).settle();
    assert_eq!(done.writes(), ["delete Service b-x", "update Job b-x"]);
}

#[test]
fn a_batch_with_no_jobs_is_completed() {
    assert_eq!(
        World::inline(json!([])).settle().status().condition.type_,
        Some(BatchPhase::Completed)
    );
}

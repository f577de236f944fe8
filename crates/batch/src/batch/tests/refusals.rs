//! Tests of Jobs that the API server refuses.

use std::collections::HashSet;

use super::*;

#[test]
fn a_refused_job_fails_only_if_it_can_never_work() {
    for (code, phase) in [(422, JobPhase::Failed), (500, JobPhase::Waiting)] {
        let world = one_job()
            .set("jobs/0/resources", json!({"limits": {"cpu": "lots"}}))
            .refusing_name("b-x", code, &"bad quantity".repeat(99));
        let entry = world.settle().entry();
        assert_eq!(state(&entry), (phase, "FailedCreate"));
        assert_eq!(entry.message.len(), 400);
    }
}

#[test]
fn refused_jobs_leave_their_slot_to_the_next() {
    let foreign = json!({"metadata": {"labels": {BATCH_LABEL: "other"}}});
    let world = World::inline(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]))
        .set("maxParallel", json!(1))
        .create("Job", "b-x", foreign)
        .refusing_name("b-y", 403, "no")
        .settle();
    assert_eq!(world.writes(), ["create Job b-z"]);
    let freed = world
        .remove("Job", "b-x")
        .admitting_all()
        .with_job("z", ended("Complete"));
    assert_eq!(freed.settle().created_jobs(), ["b-x"]);
}

#[test]
fn jobs_that_a_policy_denies_wait_and_are_retried_a_few_at_a_time() {
    let denial = "admission webhook \"w\" denied the request";
    let mut world = World::inline(numbered_jobs(20))
        .refusing(Verb::Create, "Job", 400, denial)
        .settle();
    let status = world.status();
    let states: Vec<_> = status.job_statuses.iter().map(state).collect();
    assert_eq!(states, [(JobPhase::Waiting, "JobRefused"); 20]);
    assert_eq!(status.reconcile_status, "Failed");
    let mut retried = HashSet::new();
    for _ in 0..5 {
        world = world.wait(60).settle();
        let names = world.requested("POST jobs");
        assert_eq!(names.len(), 4);
        retried.extend(names.into_iter().map(str::to_owned));
    }
    assert_eq!(retried.len(), 20);
}

#[test]
fn a_missing_permission_fails_no_job() {
    let answer = "jobs.batch is forbidden: User \"drover\" cannot create resource";
    let world = one_job().refusing_name("b-x", 403, answer).settle();
    assert_eq!(state(&world.entry()), (JobPhase::Waiting, "FailedCreate"));
}

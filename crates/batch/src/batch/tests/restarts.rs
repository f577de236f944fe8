//! Tests of a job's `restart` field. A *run* is a job's execution for one value of the field.

use drover_api::batch::RUN_ANNOTATION;

use super::*;
use crate::batch::status::is_urgent;

fn failed() -> World {
    let pod = json!({"phase": "Failed"});
    one_job()
        .with_job("x", ended("Failed"))
        .with_pod(0, pod)
        .settle()
}

#[test]
fn each_step_of_a_restart_is_stored_before_the_next() {
    let asked = failed()
        .set("jobs/0/restart", json!("t1"))
        .refusing(Verb::Delete, "Job", 403, "no")
        .settle();
    assert_eq!(asked.true_conditions(), ["Reconciling"]);
    assert_eq!(
        asked.entry().restart,
        "",
        "the entry must keep its old run while the old Job, which names no run, exists"
    );
    let deleted = asked.admitting_all().settle_without_status();
    assert_eq!(deleted.writes(), ["delete Job b-x"]);
    let reset = deleted.settle();
    assert_eq!(
        json!(reset.entry_before(Verb::Create)),
        json!({"name": "x", "phase": "Waiting", "restart": "t1", "reason": "Starting", "message": "waiting for its Job to be created"})
    );
    assert_eq!(
        reset.job("x")["metadata"]["annotations"][RUN_ANNOTATION],
        "t1"
    );

    let done = reset
        .with_pod(70, exited(0))
        .with_job("x", ended("Complete"))
        .settle()
        .remove_all("Job")
        .settle();
    assert_eq!(done.writes(), NONE);
    let cleared = done.set("jobs/0/restart", json!("")).settle();
    assert_eq!(
        (cleared.writes(), cleared.phases()),
        (vec![], vec![JobPhase::Succeeded])
    );
}

#[test]
fn nothing_of_the_old_run_reaches_the_new_one_or_runs_beside_it() {
    let lingering = failed()
        .with_pod(0, json!({"phase": "Running"}))
        .set("jobs/0/restart", json!("t1"))
        .settle();
    assert_eq!(lingering.writes(), ["delete Job b-x"]);
    assert_eq!(lingering.entry().reason, "PreviousRunEnding");
    assert_eq!(lingering.entry().pod_statuses, []);

    let old = lingering
        .remove_all("Pod")
        .with_job("x", ended("Failed"))
        .patch(
            "Job",
            "b-x",
            json!({"metadata": {"annotations": {RUN_ANNOTATION: ""}}}),
        )
        .settle();
    assert_eq!(old.writes(), ["delete Job b-x", "create Job b-x"]);
    assert_eq!(old.phases(), [JobPhase::Waiting]);
}

/// The job `x` has a pending restart. The job `y` comes after it in the list, and has not run.
fn restarted_ahead_of_another(slots: u32, old_job: Value) -> World {
    one_job()
        .set("maxParallel", json!(slots))
        .with_job("x", old_job)
        .settle()
        .set(
            "jobs",
            json!([{"name": "x", "restart": "t1"}, {"name": "y"}]),
        )
}

fn with_job_finalizer(world: World, finalizer: &str) -> World {
    world.patch(
        "Job",
        "b-x",
        json!({"metadata": {"finalizers": [finalizer]}}),
    )
}

/// Stops a restart at each step before its new Job: the old Job cannot be deleted, it is terminating
/// before and after the entry is reset, and it is gone before the entry is reset.
fn at_each_step(slots: u32, old_job: &Value) -> [World; 4] {
    let asked = || restarted_ahead_of_another(slots, old_job.clone());
    let lingering = || with_job_finalizer(asked(), "foregroundDeletion");
    [
        asked().refusing(Verb::Delete, "Job", 403, "no").settle(),
        lingering().settle_without_status(),
        lingering().settle(),
        asked().settle_without_status(),
    ]
}

#[test]
fn a_restarted_job_keeps_its_place_in_the_queue_at_every_step() {
    for old_job in [json!({"active": 1}), ended("Failed")] {
        for (step, world) in at_each_step(1, &old_job).into_iter().enumerate() {
            assert_eq!(world.created_jobs(), NONE, "step {step} of {old_job}");
            assert_eq!(
                world.remove_all("Job").settle().writes(),
                ["create Job b-x"]
            );
        }
    }
}

#[test]
fn a_restarted_job_takes_one_slot_and_not_two() {
    for old_job in [json!({"active": 1}), ended("Failed")] {
        for (step, world) in at_each_step(2, &old_job).iter().enumerate() {
            assert_eq!(world.created_jobs(), ["b-y"], "step {step} of {old_job}");
        }
    }
}

#[test]
fn no_slot_is_kept_for_a_restart_that_waits_on_a_finalizer() {
    let asked = restarted_ahead_of_another(1, ended("Failed"));
    let held = with_job_finalizer(asked, "example.com/archive").settle();
    assert_eq!(held.created_jobs(), ["b-y"]);
    assert_eq!(held.entry().reason, "PreviousRunEnding");
}

#[test]
fn the_start_of_a_new_run_is_stored_at_once() {
    let asked = restarted_ahead_of_another(2, ended("Failed"))
        .with_job("y", json!({"active": 1}))
        .refusing(Verb::Delete, "Job", 403, "no")
        .settle();
    let before = asked.status();
    let deleted = asked.admitting_all().settle();
    assert_eq!(deleted.entry().restart, "t1");
    assert!(is_urgent(&before, &deleted.status()));
}

#[test]
fn a_stop_wins_and_leaves_the_restart_pending() {
    for world in [failed().remove_all("Job"), one_job()] {
        let both = world
            .set("jobs/0/restart", json!("t1"))
            .set("jobs/0/stop", json!(true))
            .settle();
        assert!(both.writes().is_empty() && both.entry().phase.is_done());
        assert_eq!(
            both.set("jobs/0/stop", json!(false)).settle().writes(),
            ["create Job b-x"]
        );
    }
}

#[test]
fn a_value_that_the_status_cannot_hold_is_refused_and_restarts_nothing() {
    let world = failed()
        .remove_all("Job")
        .set("jobs/0/restart", json!("r".repeat(129)))
        .settle();
    assert_eq!(
        (world.writes(), world.phases()),
        (vec![], vec![JobPhase::Failed])
    );
    assert_eq!(
        world.status().message,
        "the length of restart in job x is 129, and the limit is 128"
    );
}

#[test]
fn a_restart_destroys_nothing_while_no_new_job_could_be_made() {
    let running = || {
        World::referring(json!([{"name": "x"}]))
            .with_job("x", json!({"active": 1}))
            .settle()
    };
    let asked = running().set("jobs/0/restart", json!("t1")).settle();
    assert_eq!(
        (asked.writes(), asked.phases()),
        (vec![], vec![JobPhase::Active])
    );
    let expired = running()
        .with_job("x", ended("Failed"))
        .settle()
        .remove_all("Job");
    let asked = expired.set("jobs/0/restart", json!("t1")).settle();
    assert_eq!(asked.phases(), [JobPhase::Failed]);
}

#[test]
fn a_new_run_gets_a_new_service() {
    let world = one_job()
        .set(
            "template/spec/containers/0/ports",
            json!([{"containerPort": 80}]),
        )
        .settle()
        .with_job("x", json!({"active": 1}))
        .settle();
    let mut writes = world.set("jobs/0/restart", json!("t1")).settle().writes();
    writes[..2].sort();
    assert_eq!(
        writes,
        [
            "delete Job b-x",
            "delete Service b-x",
            "create Service b-x",
            "create Job b-x"
        ]
    );
}

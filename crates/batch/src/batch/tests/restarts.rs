//! Tests of a job's `restart` field. Some restarts were begun by the operator of the Radix platform, which
//! Drover has replaced. A *run* is a job's execution for one value of the field.

use super::*;
use drover_api::batch::RUN_ANNOTATION;

fn failed() -> Scenario {
    let pod = json!({"phase": "Failed"});
    Scenario::inline(json!([{"name": "x"}]))
        .with_job("x", ended("Failed"))
        .with_pod(0, pod)
        .stored()
}

#[test]
fn each_step_of_a_restart_is_stored_before_the_next() {
    let asked = failed().set("jobs/0/restart", json!("t1"));
    assert_eq!(
        (asked.writes(), asked.true_conditions()),
        (vec!["delete Job b-x".into()], vec!["Reconciling".into()])
    );
    assert_eq!(
        asked.entry().restart,
        "",
        "the entry must keep its old run while the old Job, which names no run, exists"
    );
    let deleted = asked.without_jobs();
    assert_eq!(deleted.writes(), NO_WRITES);
    let reset = deleted.stored();
    assert_eq!(
        json!(reset.entry()),
        json!({"name": "x", "phase": "Waiting", "restart": "t1", "reason": "Starting", "message": "waiting for its Job to be created"})
    );
    assert_eq!(
        reset.first_write_body()["metadata"]["annotations"][RUN_ANNOTATION],
        "t1"
    );

    let done = reset
        .with_pod(0, exited(0))
        .with_job("x", ended("Complete"))
        .stored()
        .without_jobs();
    assert_eq!(
        (
            done.writes(),
            done.clone().set("jobs/0/restart", json!("")).phases()
        ),
        (vec![], vec![JobPhase::Succeeded])
    );
}

#[test]
fn nothing_of_the_old_run_reaches_the_new_one_or_runs_beside_it() {
    let mut old = failed()
        .set("jobs/0/restart", json!("t1"))
        .without_jobs()
        .stored()
        .with_job("x", ended("Failed"));
    old.jobs[0]["metadata"]["annotations"] = json!({RUN_ANNOTATION: ""});
    assert_eq!(
        (old.writes(), old.phases()),
        (vec!["delete Job b-x".into()], vec![JobPhase::Waiting])
    );

    let lingering = old.without_jobs().with_pod(0, json!({"phase": "Running"}));
    assert_eq!(
        (
            lingering.writes(),
            &*lingering.entry().reason,
            lingering.entry().pod_statuses
        ),
        (vec![], "PreviousRunEnding", vec![])
    );
}

/// The job `x` has a pending restart. The job `y` comes after it in the list, and has not run.
fn restarted_ahead_of_another(slots: u32, old_job: Value) -> Scenario {
    Scenario::inline(json!([{"name": "x"}, {"name": "y"}]))
        .set("maxParallel", json!(slots))
        .with_job("x", old_job)
        .stored()
        .set("jobs/0/restart", json!("t1"))
}

/// The states between the request for a restart and its new Job that a reconcile may see after a crash or a
/// failed write.
fn states_of(asked: Scenario) -> [Scenario; 4] {
    let mut deleting = asked.clone();
    deleting.jobs[0]["metadata"]["deletionTimestamp"] = json!(time(0));
    deleting.jobs[0]["metadata"]["finalizers"] = json!(["foregroundDeletion"]);
    [
        asked.clone(),
        deleting.clone(),
        deleting.stored(),
        asked.without_jobs(),
    ]
}

fn creates(scenario: &Scenario) -> Vec<String> {
    scenario
        .writes()
        .into_iter()
        .filter(|write| write.starts_with("create"))
        .collect()
}

#[test]
fn a_restarted_job_keeps_its_place_in_the_queue_at_every_step() {
    for old_job in [json!({"active": 1}), ended("Failed")] {
        for (step, scenario) in states_of(restarted_ahead_of_another(1, old_job.clone()))
            .iter()
            .enumerate()
        {
            assert_eq!(creates(scenario), NO_WRITES, "step {step} of {old_job}");
            assert_eq!(
                scenario.clone().without_jobs().stored().writes(),
                ["create Job b-x"]
            );
        }
    }
}

#[test]
fn a_restarted_job_takes_one_slot_and_not_two() {
    for old_job in [json!({"active": 1}), ended("Failed")] {
        for (step, scenario) in states_of(restarted_ahead_of_another(2, old_job.clone()))
            .iter()
            .enumerate()
        {
            assert_eq!(
                creates(scenario),
                ["create Job b-y"],
                "step {step} of {old_job}"
            );
        }
    }
}

#[test]
fn no_slot_is_kept_for_a_restart_that_waits_on_a_finalizer() {
    let [_, _, mut held, _] = states_of(restarted_ahead_of_another(1, ended("Failed")));
    held.jobs[0]["metadata"]["finalizers"] = json!(["example.com/archive"]);
    assert_eq!(
        (creates(&held), &*held.entry().reason),
        (vec!["create Job b-y".into()], "PreviousRunEnding")
    );
}

#[test]
fn the_start_of_a_new_run_is_stored_at_once() {
    let asked = restarted_ahead_of_another(2, ended("Failed"))
        .with_job("y", json!({"active": 1}))
        .stored();
    let mut deleted = asked.clone();
    deleted.jobs.remove(0);
    assert_eq!(deleted.entry().restart, "t1");
    assert!(status::is_urgent(&asked.status(), &deleted.status()));
}

#[test]
fn a_stop_wins_and_leaves_the_restart_pending() {
    for scenario in [
        failed().without_jobs(),
        Scenario::inline(json!([{"name": "x"}])),
    ] {
        let both = scenario
            .set("jobs/0/restart", json!("t1"))
            .set("jobs/0/stop", json!(true))
            .stored();
        assert!(both.writes().is_empty() && both.entry().phase.is_done());
        assert_eq!(
            both.set("jobs/0/stop", json!(false)).stored().writes(),
            ["create Job b-x"]
        );
    }
}

#[test]
fn a_value_that_the_status_cannot_hold_is_refused_and_restarts_nothing() {
    let scenario = failed()
        .without_jobs()
        .set("jobs/0/restart", json!("r".repeat(129)))
        .stored();
    assert_eq!(
        (scenario.writes(), scenario.phases()),
        (vec![], vec![JobPhase::Failed])
    );
    assert_eq!(
        scenario.status().message,
        "the length of restart in job x is 129, and the limit is 128"
    );
}

#[test]
fn a_restart_destroys_nothing_while_no_new_job_could_be_made() {
    let running = Scenario::referring(json!([{"name": "x"}]), None)
        .with_job("x", json!({"active": 1}))
        .stored();
    let asked = running.clone().set("jobs/0/restart", json!("t1"));
    assert_eq!(
        (asked.writes(), asked.phases()),
        (vec![], vec![JobPhase::Active])
    );
    let expired = running
        .with_job("x", ended("Failed"))
        .stored()
        .without_jobs();
    assert_eq!(
        expired.set("jobs/0/restart", json!("t1")).phases(),
        [JobPhase::Failed]
    );
}

#[test]
fn a_new_run_gets_a_new_service() {
    let mut scenario = Scenario::inline(json!([{"name": "x"}]))
        .with_job("x", json!({"active": 1}))
        .stored();
    scenario.services.push(json!({"metadata": {"name": "b-x"}}));
    assert_eq!(
        scenario.set("jobs/0/restart", json!("t1")).writes(),
        ["delete Job b-x", "delete Service b-x"]
    );
}

/// A running Job that Radix made at second 10 for the restart `t1`, and the entry that Radix wrote.
fn restarted_by_radix(entry: Value) -> Scenario {
    let mut scenario = Scenario::inline(json!([{"name": "x", "restart": "t1"}]))
        .with_job("x", json!({"active": 1}))
        .with_pod(10, json!({"phase": "Running"}));
    scenario.jobs[0]["metadata"]["creationTimestamp"] = json!(time(10));
    scenario.batch["status"] = json!({"jobStatuses": [entry]});
    scenario.at(20)
}

#[test]
fn a_result_that_radix_took_from_the_run_before_does_not_end_the_present_one() {
    let ended = |phase, created| {
        restarted_by_radix(
            json!({"name": "x", "phase": phase, "restart": "t1", "creationTime": time(created), "endTime": time(15)}),
        )
    };
    for phase in ["Failed", "Succeeded"] {
        let (scenario, entry) = (ended(phase, 0), ended(phase, 0).entry());
        assert_eq!(
            (
                scenario.writes(),
                entry.phase,
                &*entry.restart,
                entry.end_time
            ),
            (vec![], JobPhase::Active, "t1", None)
        );
        assert_eq!(scenario.stored().writes(), NO_WRITES);
    }
    for scenario in [ended("Failed", 10), ended("Stopped", 0)] {
        assert_eq!(
            scenario.writes(),
            ["delete Job b-x"],
            "a result of the current run must lead to the deletion of its Job"
        );
    }
}

#[test]
fn pods_that_radix_listed_from_the_run_before_are_no_attempts() {
    let pod = |name, created, index| json!({"name": name, "phase": "Running", "creationTime": time(created), "podIndex": index, "exitCode": 0, "restartCount": 0});
    let pods = [pod("earlier", 0, 0), pod("p89", 10, 1)];
    let scenario = restarted_by_radix(
        json!({"name": "x", "phase": "Active", "restart": "t1", "podStatuses": pods}),
    );
    let attempts: Vec<_> = scenario
        .entry()
        .pod_statuses
        .into_iter()
        .map(|pod| (pod.name, pod.pod_index))
        .collect();
    assert_eq!(attempts, [("p89".into(), 0)]);
}

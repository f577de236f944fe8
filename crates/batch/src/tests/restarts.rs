use super::*;
use crate::api::RUN_ANNOTATION;

fn failed() -> World {
    let pod = json!({"phase": "Failed"});
    World::inline(json!([{"name": "x"}])).with_job("x", ended("Failed")).with_pod(0, pod).recorded()
}

#[test]
fn each_step_of_a_restart_is_stored_before_the_next() {
    let asked = failed().set("jobs/0/restart", json!("t1"));
    assert_eq!(
        (asked.writes(), asked.true_conditions()),
        (vec!["delete Job b-x".into()], vec!["Reconciling".into()])
    );
    assert_eq!(asked.entry().restart, "", "the old Job names no run, and would pass for the new one's");
    let deleted = asked.without_jobs();
    assert_eq!(deleted.writes(), NO_WRITES);
    let reset = deleted.recorded();
    assert_eq!(json!(reset.entry()), json!({"name": "x", "phase": "Waiting", "restart": "t1"}));
    assert_eq!(reset.first_job()["metadata"]["annotations"][RUN_ANNOTATION], "t1");

    let done = reset.with_job("x", ended("Complete")).recorded().without_jobs();
    assert_eq!(
        (done.writes(), done.clone().set("jobs/0/restart", json!("")).phases()),
        (vec![], vec![JobPhase::Succeeded])
    );
}

#[test]
fn nothing_of_the_old_run_reaches_the_new_one_or_runs_beside_it() {
    let mut old =
        failed().set("jobs/0/restart", json!("t1")).without_jobs().recorded().with_job("x", ended("Failed"));
    old.jobs[0]["metadata"]["annotations"] = json!({RUN_ANNOTATION: ""});
    assert_eq!((old.writes(), old.phases()), (vec!["delete Job b-x".into()], vec![JobPhase::Waiting]));

    let lingering = old.without_jobs().with_pod(0, json!({"phase": "Running"}));
    assert_eq!(
        (lingering.writes(), &*lingering.entry().reason, lingering.entry().pod_statuses),
        (vec![], "PreviousRunEnding", vec![])
    );
}

#[test]
fn a_stop_wins_and_leaves_the_restart_open() {
    for world in [failed().without_jobs(), World::inline(json!([{"name": "x"}]))] {
        let both = world.set("jobs/0/restart", json!("t1")).set("jobs/0/stop", json!(true)).recorded();
        assert!(both.writes().is_empty() && both.entry().phase.is_done());
        assert_eq!(both.set("jobs/0/stop", json!(false)).recorded().writes(), ["create Job b-x"]);
    }
}

#[test]
fn a_value_that_the_status_cannot_hold_is_refused_and_restarts_nothing() {
    let world = failed().without_jobs().set("jobs/0/restart", json!("r".repeat(129))).recorded();
    assert_eq!((world.writes(), world.phases()), (vec![], vec![JobPhase::Failed]));
    assert_eq!(world.status().message, "the length of restart in job x is 129, and the limit is 128");
}

#[test]
fn a_restart_destroys_nothing_while_no_new_job_could_be_made() {
    let running =
        World::referring(json!([{"name": "x"}]), None).with_job("x", json!({"active": 1})).recorded();
    let asked = running.clone().set("jobs/0/restart", json!("t1"));
    assert_eq!((asked.writes(), asked.phases()), (vec![], vec![JobPhase::Active]));
    let expired = running.with_job("x", ended("Failed")).recorded().without_jobs();
    assert_eq!(expired.set("jobs/0/restart", json!("t1")).phases(), [JobPhase::Failed]);
}

#[test]
fn a_new_run_gets_a_new_service() {
    let mut world = World::inline(json!([{"name": "x"}])).with_job("x", json!({"active": 1})).recorded();
    world.services.push(json!({"metadata": {"name": "b-x"}}));
    assert_eq!(world.set("jobs/0/restart", json!("t1")).writes(), ["delete Job b-x", "delete Service b-x"]);
}

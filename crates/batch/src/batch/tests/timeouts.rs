//! Tests of deadlines, start timeouts and the expiry of a batch.

use super::*;
use crate::batch::status::is_urgent;

#[test]
fn a_new_job_reopens_the_batch_and_its_deadline_counts_anew() {
    let running = || {
        let done = one_job()
            .set("activeDeadlineSeconds", json!(10))
            .with_job("x", ended("Complete"))
            .settle()
            .remove_all("Job");
        let reopened = done
            .at(100)
            .set("jobs", json!([{"name": "x"}, {"name": "y"}]))
            .settle();
        assert_eq!(reopened.writes(), ["create Job b-y"]);
        assert_eq!(reopened.status().condition.completion_time, None);
        reopened
            .with_job("y", json!({"active": 1, "ready": 1}))
            .at(109)
            .settle()
    };
    assert_eq!(running().phases()[1], JobPhase::Running);
    assert_eq!(running().at(110).settle().phases()[1], JobPhase::Failed);

    let late = running()
        .at(110)
        .set("jobs", json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]))
        .settle_without_status();
    assert_eq!(late.writes(), NONE);
    let stored = late.settle();
    assert_eq!(stored.writes(), ["delete Job b-y"]);
    assert_eq!(
        stored.phases(),
        [JobPhase::Succeeded, JobPhase::Failed, JobPhase::Failed]
    );
}

#[test]
fn a_pod_that_never_starts_times_out_but_not_during_its_init_containers() {
    let world = || {
        one_job()
            .set("startTimeoutSeconds", json!(60))
            .with_job("x", json!({"active": 1}))
    };
    let pulling = json!([{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    let after = |init: Value, second| {
        let status = json!({"containerStatuses": pulling, "initContainerStatuses": [{"name": "i", "ready": true, "state": init}]});
        world()
            .with_pod(5, status)
            .settle()
            .at(second)
            .settle()
            .entry()
    };
    assert_eq!(after(json!({"running": {}}), 999).phase, JobPhase::Active);
    let set_up = json!({"terminated": {"finishedAt": time(100)}});
    assert_eq!(after(set_up.clone(), 159).phase, JobPhase::Active);
    let timed_out = after(set_up, 160);
    assert_eq!(
        (timed_out.phase, &*timed_out.reason),
        (JobPhase::Failed, "StartTimeout")
    );
    assert!(
        timed_out.message.ends_with("ImagePullBackOff"),
        "{}",
        timed_out.message
    );
    assert_eq!(
        one_job()
            .with_job("x", json!({}))
            .settle()
            .at(30)
            .settle()
            .entry()
            .reason,
        "NoPod"
    );
}

#[test]
fn a_start_timeout_is_stored_at_once_and_a_result_may_wait() {
    let pulling = json!([{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    let pending = || {
        World::inline(json!([{"name": "x"}, {"name": "y"}]))
            .set("startTimeoutSeconds", json!(60))
            .with_job("y", json!({"active": 1, "ready": 1}))
            .with_job("x", json!({"active": 1}))
            .with_pod(5, json!({"containerStatuses": pulling}))
            .settle()
    };
    let change = |later: World| {
        let before = later.status();
        let later = later.settle();
        (later.phases(), is_urgent(&before, &later.status()))
    };
    assert_eq!(
        change(pending().at(99)),
        (vec![JobPhase::Failed, JobPhase::Running], true)
    );
    let succeeded = pending()
        .with_pod(5, exited(0))
        .with_job("x", ended("Complete"));
    assert_eq!(
        change(succeeded),
        (vec![JobPhase::Succeeded, JobPhase::Running], false)
    );
}

#[test]
fn a_finished_batch_is_deleted_in_time_unless_it_is_asked_for_more() {
    let done = || {
        one_job()
            .set("ttlSecondsAfterFinished", json!(9))
            .with_job("x", ended("Failed"))
            .settle()
            .remove_all("Job")
            .at(8)
            .settle()
    };
    assert_eq!(done().writes(), NONE);
    assert_eq!(done().at(9).settle().writes(), ["delete RadixBatch b"]);
    let restarted = done().at(9).set("jobs/0/restart", json!("1")).settle();
    assert_eq!(restarted.writes(), ["create Job b-x"]);
}

#[test]
fn a_job_with_no_pod_never_times_out() {
    let world = |status| {
        one_job()
            .set("startTimeoutSeconds", json!(60))
            .with_job("x", status)
            .at(9999)
            .settle()
    };
    assert_eq!(
        state(&world(json!({})).entry()),
        (JobPhase::Waiting, "NoPod")
    );
    assert_eq!(
        world(json!({"startTime": time(9998)})).entry().reason,
        "Starting"
    );
}

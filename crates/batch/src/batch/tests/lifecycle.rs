//! Tests of how jobs and batches start and end. A *slot* is one unit of `spec.maxParallel`.

use super::*;
use drover_api::batch::RESTORED_STATUS_ANNOTATION;

#[test]
fn a_batch_never_falls_back_to_waiting_and_keeps_its_times() {
    let scenario = Scenario::inline(json!([{"name": "x"}])).stored();
    assert_eq!(scenario.status().condition.type_, Some(BatchPhase::Waiting));
    let running = scenario
        .with_job("x", json!({"active": 1, "ready": 1}))
        .stored();
    let between = running.clone().with_job("x", json!({"failed": 1})).stored();
    assert_eq!(between.phases(), [JobPhase::Active]);
    let done = between.with_job("x", ended("SuccessCriteriaMet")).stored();
    assert_eq!(done.status().condition.type_, Some(BatchPhase::Completed));
    assert_eq!(
        done.status().condition.active_time,
        running.status().condition.active_time
    );
    assert_eq!(json!(done.status()), done.batch["status"]);
}

#[test]
fn complete_and_failed_exclude_each_other() {
    let scenario =
        Scenario::inline(json!([{"name": "x"}, {"name": "y"}])).with_job("x", ended("Complete"));
    assert_eq!(scenario.true_conditions(), ["Reconciling"]);
    assert_eq!(
        scenario
            .clone()
            .with_job("y", ended("Complete"))
            .true_conditions(),
        ["Complete", "Finished", "Ready"]
    );
    assert_eq!(
        scenario
            .clone()
            .set("jobs/1/stop", json!(true))
            .true_conditions(),
        ["Finished", "Stalled"]
    );
    assert_eq!(
        scenario.with_job("y", ended("Failed")).true_conditions(),
        ["Failed", "Finished", "Stalled"]
    );
}

#[test]
fn a_job_expires_only_after_its_result_is_stored_and_then_never_runs_again() {
    let scenario = Scenario::inline(json!([{"name": "x"}])).with_job("x", ended("Complete"));
    assert!(scenario.writes().is_empty());
    let stored = scenario.stored();
    assert_eq!(
        stored.first_write_body()["spec"],
        json!({"ttlSecondsAfterFinished": 86400})
    );
    assert!(stored.without_jobs().writes().is_empty());
}

#[test]
fn a_job_is_stopped_once_its_job_is_deleted_and_stays_so() {
    let scenario =
        Scenario::inline(json!([{"name": "x", "stop": true}])).with_job("x", json!({"active": 1}));
    assert_eq!(
        (scenario.writes(), scenario.phases()),
        (vec!["delete Job b-x".to_owned()], vec![JobPhase::Active])
    );
    let mut stopped = scenario.without_jobs().stored();
    stopped.batch["spec"]["jobs"][0]["stop"] = json!(false);
    assert_eq!(
        (stopped.writes(), stopped.phases()),
        (vec![], vec![JobPhase::Stopped])
    );
}

#[test]
fn a_stop_that_comes_too_late_does_not_hide_the_result() {
    let scenario = Scenario::inline(json!([{"name": "x", "stop": true}, {"name": "y"}]));
    let scenario = scenario
        .with_job("x", ended("Failed"))
        .with_job("y", json!({}));
    assert_eq!(
        (scenario.writes(), scenario.phases()[0]),
        (vec![], JobPhase::Failed)
    );
    assert_eq!(scenario.stored().writes(), ["delete Job b-x"]);
}

#[test]
fn an_invalid_reference_is_reported_beside_the_true_state_until_all_jobs_are_done() {
    let scenario =
        Scenario::referring(json!([{"name": "x"}]), None).with_job("x", json!({"active": 1}));
    let condition = scenario.status().condition;
    assert_eq!(
        (condition.type_, &*condition.reason),
        (Some(BatchPhase::Active), "InvalidDeploymentReference")
    );
    assert_eq!(condition.message, "radixdeployment 'd' not found");

    let other = Scenario::referring(json!([{"name": "x"}]), Some(json!({"name": "other"})));
    assert_eq!(
        other.status().condition.message,
        "radixdeployment 'd' does not contain a job with name 'Compute'"
    );

    let stopped = Scenario::referring(json!([{"name": "x", "stop": true}]), None).status();
    assert_eq!(
        (stopped.condition.type_, &*stopped.condition.reason),
        (Some(BatchPhase::Completed), "")
    );
    assert_eq!(stopped.reconcile_status, "Succeeded");
}

#[test]
fn a_restored_status_keeps_done_jobs_from_running_and_a_bad_one_stops_everything() {
    let restoring = |annotation: &str| {
        let mut scenario = Scenario::inline(json!([{"name": "x"}, {"name": "y"}]));
        scenario.batch["metadata"]["annotations"] = json!({RESTORED_STATUS_ANNOTATION: annotation});
        scenario.batch["status"] = json!({"observedGeneration": -1});
        scenario
    };
    let good = restoring(r#"{"jobStatuses": [{"name": "x", "phase": "Succeeded"}]}"#);
    assert_eq!(good.writes(), ["create Job b-y"]);
    assert_eq!(good.phases(), [JobPhase::Succeeded, JobPhase::Waiting]);

    let mut bad = restoring("{");
    assert_eq!((bad.writes(), bad.status_after(&[])), (vec![], None));
    assert_eq!(bad.plan().warnings()[0].reason, "InvalidRestoredStatus");
    bad.batch["status"] = json!(good.status());
    assert_eq!(bad.writes(), ["create Job b-y"]);
}

#[test]
fn jobs_beyond_max_parallel_are_queued_in_order() {
    let mut scenario = Scenario::inline(json!([{"name": "z"}, {"name": "y"}, {"name": "x"}]));
    scenario.batch["spec"]["maxParallel"] = json!(1);
    assert_eq!(scenario.writes(), ["create Job b-z"]);
    let full = scenario.with_job("z", json!({"active": 1}));
    assert_eq!(
        (full.writes(), &*full.status().job_statuses[2].reason),
        (vec![], "Queued")
    );
    assert_eq!(
        full.with_job("z", ended("Failed")).writes(),
        ["create Job b-y"]
    );
}

#[test]
fn a_refused_job_fails_only_if_it_can_never_work() {
    let scenario =
        Scenario::inline(json!([{"name": "x", "resources": {"limits": {"cpu": "lots"}}}]));
    for (refusal, phase) in [
        (FailureReason::Invalid, JobPhase::Failed),
        (FailureReason::Unavailable, JobPhase::Waiting),
    ] {
        let failure = Failure::new(
            scenario.plan().writes().next().unwrap(),
            &"bad quantity".repeat(99),
            refusal,
        );
        let entry = scenario
            .status_after(&[failure])
            .unwrap()
            .job_statuses
            .remove(0);
        assert_eq!(
            (entry.phase, &*entry.reason, entry.message.len()),
            (phase, "FailedCreate", 400)
        );
    }
}

#[test]
fn refused_jobs_leave_their_slot_to_the_next() {
    let mut scenario = Scenario::inline(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]));
    scenario.batch["spec"]["maxParallel"] = json!(1);
    for refusal in [FailureReason::NameTaken, FailureReason::Forbidden] {
        let failure = Failure::new(scenario.plan().writes().next().unwrap(), "no", refusal);
        scenario.batch["status"] = json!(scenario.status_after(&[failure]));
    }
    assert_eq!(scenario.writes(), ["create Job b-z"]);
    assert_eq!(
        scenario.with_job("z", ended("Complete")).writes(),
        ["create Job b-x"]
    );
}

#[test]
fn jobs_that_a_policy_denies_wait_and_are_retried_a_few_at_a_time() {
    let mut scenario = Scenario::inline(numbered_jobs(20));
    let deny = |write| Failure::new(write, "no", FailureReason::Denied);
    let failures: Vec<_> = scenario.plan().writes().map(deny).collect();
    let status = scenario.status_after(&failures).unwrap();
    assert!(
        status
            .job_statuses
            .iter()
            .all(|entry| entry.phase == JobPhase::Waiting && entry.reason == "JobRefused")
    );
    assert_eq!(status.reconcile_status, "Failed");
    scenario.batch["status"] = json!(status);
    let retried = |minute: i64| scenario.clone().at(minute * 60).writes();
    assert_eq!(retried(0).len(), 4);
    assert_eq!((0..5).flat_map(retried).collect::<HashSet<_>>().len(), 20);
}

#[test]
fn a_stop_waits_until_a_failed_pod_is_counted() {
    let mut scenario = Scenario::inline(json!([{"name": "x", "stop": true}]))
        .with_job("x", json!({"active": 1}))
        .with_pod(0, json!({"phase": "Failed"}));
    assert_eq!(scenario.writes(), ["delete Job b-x"]);
    scenario.pods[0]["metadata"]["finalizers"] = json!(["batch.kubernetes.io/job-tracking"]);
    assert_eq!(
        (scenario.writes(), scenario.phases()),
        (vec![], vec![JobPhase::Active])
    );
}

#[test]
fn a_pod_that_has_lost_its_job_still_holds_the_name_and_the_slot() {
    let mut scenario = Scenario::inline(json!([{"name": "x"}, {"name": "y"}]))
        .with_pod(0, json!({"phase": "Running"}));
    scenario.pods[0]["metadata"] = json!({"name": "b-x-abcde", "labels": {JOB_LABEL: "x"}});
    assert_eq!(scenario.writes(), ["create Job b-y"]);
    assert_eq!(scenario.set("maxParallel", json!(1)).writes(), NO_WRITES);
}

#[test]
fn a_foreign_pod_with_the_batchs_labels_takes_no_slot() {
    let mut of_a_job_of_the_same_name = Scenario::inline(json!([{"name": "y"}, {"name": "x"}]))
        .set("maxParallel", json!(1))
        .with_pod(0, running());
    let [mut of_another_job, mut by_hand] = [(); 2].map(|()| of_a_job_of_the_same_name.clone());
    of_a_job_of_the_same_name
        .foreign_job_uids
        .insert("x".into());
    of_another_job.pods[0]["metadata"]["ownerReferences"][0]["name"] = json!("debug");
    by_hand.pods[0]["metadata"] = json!({"name": "b-x-abcde-copy", "labels": {JOB_LABEL: "x"}});
    for scenario in [of_a_job_of_the_same_name, of_another_job, by_hand] {
        assert_eq!(scenario.writes(), ["create Job b-y"]);
    }
}

#[test]
fn a_job_that_is_removed_from_the_spec_has_its_job_deleted() {
    let scenario = Scenario::inline(json!([{"name": "x"}]))
        .with_job("x", json!({}))
        .with_job("old", json!({}));
    assert_eq!(scenario.writes(), ["delete Job b-old"]);
}

#[test]
fn an_illegal_name_fails_its_job_without_a_request() {
    let scenario = Scenario::inline(
        json!([{"name": "Bad_Name"}, {"name": "a/../b"}, {"name": "n".repeat(62)}, {"name": "good"}]),
    );
    assert_eq!(scenario.writes(), ["create Job b-good"]);
    assert_eq!(
        scenario.phases(),
        [
            JobPhase::Failed,
            JobPhase::Failed,
            JobPhase::Failed,
            JobPhase::Waiting
        ]
    );
    assert!(scenario.entry().message.contains("b-Bad_Name"));
}

#[test]
fn a_slot_is_held_until_no_pod_runs_and_the_spec_overrides_the_default() {
    let mut scenario =
        Scenario::inline(json!([{"name": "x", "stop": true}, {"name": "y"}, {"name": "z"}]))
            .with_pod(0, json!({"phase": "Running"}));
    scenario.flags = vec!["--default-max-parallel=1"];
    assert_eq!(scenario.writes(), NO_WRITES);
    assert_eq!(
        scenario.clone().set("maxParallel", json!(2)).writes(),
        ["create Job b-y"]
    );
    assert_eq!(
        scenario.with_pod(0, json!({"phase": "Failed"})).writes(),
        ["create Job b-y"]
    );
}

#[test]
fn a_service_comes_before_its_job_and_is_deleted_when_the_job_is_done() {
    let mut scenario = Scenario::inline(json!([{"name": "x"}])).set(
        "template/spec/containers/0/ports",
        json!([{"containerPort": 53, "protocol": "UDP"}]),
    );
    assert_eq!(scenario.writes(), ["create Service b-x"]);
    assert_eq!(
        scenario.first_write_body()["spec"]["ports"],
        json!([{"name": "udp-53", "port": 53, "targetPort": 53, "protocol": "UDP"}])
    );
    assert_eq!(
        scenario.clone().set("maxParallel", json!(0)).writes(),
        NO_WRITES
    );
    scenario.services = vec![
        json!({"metadata": {"name": "b-x"}}),
        json!({"metadata": {"name": "b-removed"}}),
    ];
    assert_eq!(
        scenario.writes(),
        ["create Job b-x", "delete Service b-removed"]
    );
    scenario.services.pop();
    assert_eq!(
        scenario.with_job("x", ended("Complete")).stored().writes(),
        ["delete Service b-x", "update Job b-x"]
    );
}

#[test]
fn a_new_job_reopens_the_batch_and_its_deadline_counts_anew() {
    let done = Scenario::inline(json!([{"name": "x"}]))
        .set("activeDeadlineSeconds", json!(10))
        .with_job("x", ended("Complete"))
        .stored()
        .without_jobs();
    let reopened = done
        .set("jobs", json!([{"name": "x"}, {"name": "y"}]))
        .at(100);
    assert_eq!(
        (
            reopened.writes(),
            reopened.status().condition.completion_time
        ),
        (vec!["create Job b-y".into()], None)
    );
    let running = reopened
        .with_job("y", json!({"active": 1, "ready": 1}))
        .stored();
    assert_eq!(running.plan().deadline(), Timestamp::from_second(110).ok());

    let late = running
        .set("jobs", json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]))
        .at(110);
    assert_eq!(
        (late.writes(), late.phases()),
        (
            vec![],
            vec![JobPhase::Succeeded, JobPhase::Failed, JobPhase::Failed]
        )
    );
    assert_eq!(late.stored().writes(), ["delete Job b-y"]);
}

#[test]
fn a_pod_that_never_starts_times_out_but_not_during_its_init_containers() {
    let scenario = Scenario::inline(json!([{"name": "x"}]))
        .set("startTimeoutSeconds", json!(60))
        .with_job("x", json!({"active": 1}));
    let pulling = json!([{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    let after = |init: Value, second| {
        let status = json!({"containerStatuses": pulling, "initContainerStatuses": [{"name": "i", "ready": true, "state": init}]});
        scenario.clone().with_pod(5, status).at(second).entry()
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
        Scenario::inline(json!([{"name": "x"}]))
            .with_job("x", json!({}))
            .at(30)
            .entry()
            .reason,
        "NoPod"
    );
}

#[test]
fn a_start_timeout_is_stored_at_once_and_a_result_may_wait() {
    let pulling = json!([{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    let scenario = Scenario::inline(json!([{"name": "x"}, {"name": "y"}]))
        .set("startTimeoutSeconds", json!(60))
        .with_job("y", json!({"active": 1, "ready": 1}))
        .with_job("x", json!({"active": 1}))
        .with_pod(5, json!({"containerStatuses": pulling}))
        .stored();
    let change = |later: Scenario| {
        (
            later.phases(),
            status::is_urgent(&scenario.status(), &later.status()),
        )
    };
    assert_eq!(
        change(scenario.clone().at(99)),
        (vec![JobPhase::Failed, JobPhase::Running], true)
    );
    let succeeded = scenario
        .clone()
        .with_pod(5, exited(0))
        .with_job("x", ended("Complete"));
    assert_eq!(
        change(succeeded),
        (vec![JobPhase::Succeeded, JobPhase::Running], false)
    );
}

#[test]
fn a_finished_batch_is_deleted_in_time_unless_it_is_asked_for_more() {
    let done = Scenario::inline(json!([{"name": "x"}]))
        .set("ttlSecondsAfterFinished", json!(9))
        .with_job("x", ended("Failed"))
        .stored()
        .without_jobs();
    assert_eq!(
        (done.writes(), done.plan().deadline()),
        (vec![], Timestamp::from_second(9).ok())
    );
    assert_eq!(done.clone().at(9).writes(), ["delete RadixBatch b"]);
    assert_eq!(
        done.at(9).set("jobs/0/restart", json!("1")).writes(),
        NO_WRITES
    );
}

#[test]
fn a_batch_with_no_jobs_is_completed() {
    assert_eq!(
        Scenario::inline(json!([])).status().condition.type_,
        Some(BatchPhase::Completed)
    );
}

#[test]
fn reconciled_is_renewed_only_with_a_field_that_radixs_crd_keeps() {
    let mut scenario = Scenario::inline(json!([{"name": "x"}]))
        .with_job("x", json!({"active": 1}))
        .stored();
    let stored = scenario.batch["status"].as_object_mut().unwrap();
    stored.retain(|field, _| !["conditions", "counts"].contains(&&**field));
    stored.insert("reconciled".into(), json!(time(0)));
    assert_eq!(json!(scenario.status().reconciled), time(0));
    assert_eq!(
        json!(
            scenario
                .with_job("x", ended("Complete"))
                .status()
                .reconciled
        ),
        time(1)
    );
}

//! From a job's start to its end, and the batch's.

use super::*;
use crate::api::RESTORED_STATUS_ANNOTATION;

#[test]
fn a_batch_never_falls_back_to_waiting_and_keeps_its_times() {
    let world = World::inline(json!([{"name": "x"}])).recorded();
    assert_eq!(world.status().condition.type_, Some(BatchPhase::Waiting));
    let running = world
        .with_job("x", json!({"active": 1, "ready": 1}))
        .recorded();
    let between = running
        .clone()
        .with_job("x", json!({"failed": 1}))
        .recorded();
    assert_eq!(between.phases(), [JobPhase::Active]);
    let done = between
        .with_job("x", ended("SuccessCriteriaMet"))
        .recorded();
    assert_eq!(done.status().condition.type_, Some(BatchPhase::Completed));
    assert_eq!(
        done.status().condition.active_time,
        running.status().condition.active_time
    );
    assert_eq!(json!(done.status()), done.batch["status"]);
}

#[test]
fn complete_and_failed_exclude_each_other() {
    let world =
        World::inline(json!([{"name": "x"}, {"name": "y"}])).with_job("x", ended("Complete"));
    assert_eq!(world.true_conditions(), ["Reconciling"]);
    assert_eq!(
        world
            .clone()
            .with_job("y", ended("Complete"))
            .true_conditions(),
        ["Complete", "Finished", "Ready"]
    );
    assert_eq!(
        world
            .clone()
            .set("jobs/1/stop", json!(true))
            .true_conditions(),
        ["Finished", "Stalled"]
    );
    assert_eq!(
        world.with_job("y", ended("Failed")).true_conditions(),
        ["Failed", "Finished", "Stalled"]
    );
}

#[test]
fn a_job_expires_only_after_its_result_is_recorded_and_then_never_runs_again() {
    let world = World::inline(json!([{"name": "x"}])).with_job("x", ended("Complete"));
    assert!(world.writes().is_empty());
    let recorded = world.recorded();
    assert_eq!(
        recorded.first_job()["spec"],
        json!({"ttlSecondsAfterFinished": 86400})
    );
    assert!(recorded.without_jobs().writes().is_empty());
}

#[test]
fn a_job_is_stopped_once_its_job_is_deleted_and_stays_so() {
    let world =
        World::inline(json!([{"name": "x", "stop": true}])).with_job("x", json!({"active": 1}));
    assert_eq!(
        (world.writes(), world.phases()),
        (vec!["delete Job b-x".to_owned()], vec![JobPhase::Active])
    );
    let mut stopped = world.without_jobs().recorded();
    stopped.batch["spec"]["jobs"][0]["stop"] = json!(false);
    assert_eq!(
        (stopped.writes(), stopped.phases()),
        (vec![], vec![JobPhase::Stopped])
    );
}

#[test]
fn a_stop_that_comes_too_late_does_not_hide_the_result() {
    let world = World::inline(json!([{"name": "x", "stop": true}, {"name": "y"}]));
    let world = world
        .with_job("x", ended("Failed"))
        .with_job("y", json!({}));
    assert_eq!(
        (world.writes(), world.phases()[0]),
        (vec![], JobPhase::Failed)
    );
    assert_eq!(world.recorded().writes(), ["delete Job b-x"]);
}

#[test]
fn an_invalid_reference_is_reported_beside_the_true_state_until_all_jobs_are_done() {
    let world = World::referring(json!([{"name": "x"}]), None).with_job("x", json!({"active": 1}));
    let condition = world.status().condition;
    assert_eq!(
        (condition.type_, &*condition.reason),
        (Some(BatchPhase::Active), "InvalidDeploymentReference")
    );
    assert_eq!(condition.message, "radixdeployment 'd' not found");

    let other = World::referring(json!([{"name": "x"}]), Some(json!({"name": "other"})));
    assert_eq!(
        other.status().condition.message,
        "radixdeployment 'd' does not contain a job with name 'Compute'"
    );

    let stopped = World::referring(json!([{"name": "x", "stop": true}]), None).status();
    assert_eq!(
        (stopped.condition.type_, &*stopped.condition.reason),
        (Some(BatchPhase::Completed), "")
    );
    assert_eq!(stopped.reconcile_status, "Succeeded");
}

#[test]
fn a_restored_status_keeps_done_jobs_from_running_and_a_bad_one_stops_everything() {
    let restoring = |annotation: &str| {
        let mut world = World::inline(json!([{"name": "x"}, {"name": "y"}]));
        world.batch["metadata"]["annotations"] = json!({RESTORED_STATUS_ANNOTATION: annotation});
        world.batch["status"] = json!({"observedGeneration": -1});
        world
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
    let mut world = World::inline(json!([{"name": "z"}, {"name": "y"}, {"name": "x"}]));
    world.batch["spec"]["maxParallel"] = json!(1);
    assert_eq!(world.writes(), ["create Job b-z"]);
    let full = world.with_job("z", json!({"active": 1}));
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
    let world = World::inline(json!([{"name": "x", "resources": {"limits": {"cpu": "lots"}}}]));
    for (refusal, phase) in [
        (Refusal::Invalid, JobPhase::Failed),
        (Refusal::Transient, JobPhase::Waiting),
    ] {
        let failure = Failure::new(
            world.plan().writes().next().unwrap(),
            &"bad quantity".repeat(99),
            refusal,
        );
        let entry = world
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
    let mut world = World::inline(json!([{"name": "x"}, {"name": "y"}, {"name": "z"}]));
    world.batch["spec"]["maxParallel"] = json!(1);
    for refusal in [Refusal::NameTaken, Refusal::Forbidden] {
        let failure = Failure::new(world.plan().writes().next().unwrap(), "no", refusal);
        world.batch["status"] = json!(world.status_after(&[failure]));
    }
    assert_eq!(world.writes(), ["create Job b-z"]);
    let world = world.with_job("z", ended("Complete"));
    assert_eq!(
        [0, 1].map(|lot| world.clone().at(lot).writes()),
        [["create Job b-x"], ["create Job b-y"]]
    );
}

#[test]
fn jobs_that_a_policy_denies_wait_and_are_retried_a_few_at_a_time() {
    let denials = [
        "admission webhook \"w\" denied the request: no",
        "ValidatingAdmissionPolicy 'p' denied request",
    ];
    let mut world = World::inline((0..20).map(|n| json!({"name": format!("j{n}")})).collect());
    let plan = world.plan();
    let deny = |(write, denial): (_, &&str)| Failure::new(write, denial, Refusal::Invalid);
    let failures: Vec<_> = plan
        .writes()
        .zip(denials.iter().cycle())
        .map(deny)
        .collect();
    let status = world.status_after(&failures).unwrap();
    assert!(
        status
            .job_statuses
            .iter()
            .all(|entry| entry.phase == JobPhase::Waiting && entry.reason == "JobRefused")
    );
    assert_eq!(status.reconcile_status, "Failed");
    world.batch["status"] = json!(status);
    assert_eq!(world.writes().len(), 4);
}

#[test]
fn a_stop_waits_until_a_failed_pod_is_counted() {
    let mut world = World::inline(json!([{"name": "x", "stop": true}]))
        .with_job("x", json!({"active": 1}))
        .with_pod(0, json!({"phase": "Failed"}));
    assert_eq!(world.writes(), ["delete Job b-x"]);
    world.pods[0]["metadata"]["finalizers"] = json!(["batch.kubernetes.io/job-tracking"]);
    assert_eq!(
        (world.writes(), world.phases()),
        (vec![], vec![JobPhase::Active])
    );
}

#[test]
fn a_pod_that_has_lost_its_job_still_holds_the_name_and_the_slot() {
    let mut world = World::inline(json!([{"name": "x"}, {"name": "y"}]))
        .with_pod(0, json!({"phase": "Running"}));
    world.pods[0]["metadata"] = json!({"name": "b-x-abcde", "labels": {JOB_LABEL: "x"}});
    assert_eq!(world.writes(), ["create Job b-y"]);
    assert_eq!(world.set("maxParallel", json!(1)).writes(), NO_WRITES);
}

#[test]
fn a_strangers_pod_with_the_batchs_labels_takes_no_slot() {
    let mut of_a_job_of_the_same_name = World::inline(json!([{"name": "y"}, {"name": "x"}]))
        .set("maxParallel", json!(1))
        .with_pod(0, running());
    let [mut of_another_job, mut by_hand] = [(); 2].map(|()| of_a_job_of_the_same_name.clone());
    of_a_job_of_the_same_name.foreign_jobs.insert("x".into());
    of_another_job.pods[0]["metadata"]["ownerReferences"][0]["name"] = json!("debug");
    by_hand.pods[0]["metadata"] = json!({"name": "b-x-abcde-copy", "labels": {JOB_LABEL: "x"}});
    for world in [of_a_job_of_the_same_name, of_another_job, by_hand] {
        assert_eq!(world.writes(), ["create Job b-y"]);
    }
}

#[test]
fn the_job_of_a_removed_entry_is_deleted() {
    let world = World::inline(json!([{"name": "x"}]))
        .with_job("x", json!({}))
        .with_job("old", json!({}));
    assert_eq!(world.writes(), ["delete Job b-old"]);
}

#[test]
fn an_illegal_name_fails_its_job_without_a_request() {
    let world = World::inline(
        json!([{"name": "Bad_Name"}, {"name": "a/../b"}, {"name": "n".repeat(62)}, {"name": "good"}]),
    );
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
fn a_slot_is_held_until_no_pod_runs_and_the_default_gives_way_to_the_spec() {
    let mut world =
        World::inline(json!([{"name": "x", "stop": true}, {"name": "y"}, {"name": "z"}]))
            .with_pod(0, json!({"phase": "Running"}));
    world.flags = vec!["--default-max-parallel=1"];
    assert_eq!(world.writes(), NO_WRITES);
    assert_eq!(
        world.clone().set("maxParallel", json!(2)).writes(),
        ["create Job b-y"]
    );
    assert_eq!(
        world.with_pod(0, json!({"phase": "Failed"})).writes(),
        ["create Job b-y"]
    );
}

#[test]
fn a_service_comes_before_its_job_and_goes_when_that_is_done() {
    let mut world = World::inline(json!([{"name": "x"}])).set(
        "template/spec/containers/0/ports",
        json!([{"containerPort": 53, "protocol": "UDP"}]),
    );
    assert_eq!(world.writes(), ["create Service b-x"]);
    assert_eq!(
        world.first_job()["spec"]["ports"],
        json!([{"name": "udp-53", "port": 53, "targetPort": 53, "protocol": "UDP"}])
    );
    assert_eq!(
        world.clone().set("maxParallel", json!(0)).writes(),
        NO_WRITES
    );
    world.services = vec![
        json!({"metadata": {"name": "b-x"}}),
        json!({"metadata": {"name": "b-removed"}}),
    ];
    assert_eq!(
        world.writes(),
        ["create Job b-x", "delete Service b-removed"]
    );
    world.services.pop();
    assert_eq!(
        world.with_job("x", ended("Complete")).recorded().writes(),
        ["delete Service b-x", "update Job b-x"]
    );
}

#[test]
fn a_new_job_reopens_the_batch_and_its_deadline_counts_anew() {
    let done = World::inline(json!([{"name": "x"}]))
        .set("activeDeadlineSeconds", json!(10))
        .with_job("x", ended("Complete"))
        .recorded()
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
        .recorded();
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
    assert_eq!(late.recorded().writes(), ["delete Job b-y"]);
}

#[test]
fn a_pod_that_never_starts_is_given_up_but_not_one_that_is_setting_up() {
    let world = World::inline(json!([{"name": "x"}]))
        .set("startTimeoutSeconds", json!(60))
        .with_job("x", json!({"active": 1}));
    let pulling = json!([{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    let after = |init: Value, second| {
        let status = json!({"containerStatuses": pulling, "initContainerStatuses": [{"name": "i", "ready": true, "state": init}]});
        world.clone().with_pod(5, status).at(second).entry()
    };
    assert_eq!(after(json!({"running": {}}), 999).phase, JobPhase::Active);
    let set_up = json!({"terminated": {"finishedAt": time(100)}});
    assert_eq!(after(set_up.clone(), 159).phase, JobPhase::Active);
    let given_up = after(set_up, 160);
    assert_eq!(
        (given_up.phase, &*given_up.reason),
        (JobPhase::Failed, "StartTimeout")
    );
    assert!(
        given_up.message.ends_with("ImagePullBackOff"),
        "{}",
        given_up.message
    );
    assert_eq!(
        World::inline(json!([{"name": "x"}]))
            .with_job("x", json!({}))
            .at(30)
            .entry()
            .reason,
        "NoPod"
    );
}

#[test]
fn a_start_timeout_is_stored_at_once_and_a_result_may_wait() {
    use drover_runtime::Controller;
    let pulling = json!([{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    let world = World::inline(json!([{"name": "x"}, {"name": "y"}]))
        .set("startTimeoutSeconds", json!(60))
        .with_job("y", json!({"active": 1, "ready": 1}))
        .with_job("x", json!({"active": 1}))
        .with_pod(5, json!({"containerStatuses": pulling}))
        .recorded();
    let change = |later: World| {
        (
            later.phases(),
            crate::Batches::is_milestone(&world.status(), &later.status()),
        )
    };
    assert_eq!(
        change(world.clone().at(99)),
        (vec![JobPhase::Failed, JobPhase::Running], true)
    );
    let succeeded = world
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
    let done = World::inline(json!([{"name": "x"}]))
        .set("ttlSecondsAfterFinished", json!(9))
        .with_job("x", ended("Failed"))
        .recorded()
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
        World::inline(json!([])).status().condition.type_,
        Some(BatchPhase::Completed)
    );
}

#[test]
fn reconciled_is_renewed_only_with_a_field_that_radixs_crd_keeps() {
    let mut world = World::inline(json!([{"name": "x"}]))
        .with_job("x", json!({"active": 1}))
        .recorded();
    let stored = world.batch["status"].as_object_mut().unwrap();
    stored.retain(|field, _| !["conditions", "counts"].contains(&&**field));
    stored.insert("reconciled".into(), json!(time(0)));
    assert_eq!(json!(world.status().reconciled), time(0));
    assert_eq!(
        world.with_job("x", ended("Complete")).status().reconciled,
        None
    );
}

//! Pods that something else has ended, and the finalizer that keeps them.

use super::*;
use crate::api::{
    BATCH_UID_ANNOTATION, EARLIER_FAILURES_ANNOTATION, POD_FINALIZER, PodPhase, RUN_ANNOTATION,
};

const EVICTED: &str = "EvictionByEvictionAPI";

fn one_job() -> World {
    World::inline(json!([{"name": "x"}]))
}

fn announced(mut status: Value, reason: &str) -> Value {
    let target = json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time(9)});
    status["conditions"] = json!([target]);
    status
}

fn out_of_attempts(failed: i32) -> Value {
    json!({"failed": failed, "conditions": [{"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}]})
}

impl World {
    /// Sets a field of the latest pod's metadata.
    fn pod_has(mut self, field: &str, value: Value) -> Self {
        self.pods.last_mut().unwrap()["metadata"][field] = value;
        self
    }

    /// A pod as the controller's Jobs make them.
    fn with_held_pod(self, second: i64, status: Value) -> Self {
        self.with_pod(second, status)
            .pod_has("finalizers", json!([POD_FINALIZER]))
            .pod_has("annotations", json!({BATCH_UID_ANNOTATION: "u", RUN_ANNOTATION: ""}))
    }

    fn deleted_at(self, second: i64) -> Self {
        self.pod_has("deletionTimestamp", json!(time(second)))
    }

    fn without_pods(self) -> Self {
        Self { pods: Vec::new(), ..self }
    }

    fn verdict(&self) -> (JobPhase, String) {
        (self.entry().phase, self.entry().reason)
    }
}

fn evicted(world: World, code: i32) -> World {
    let end = if code == 0 { ended("Complete") } else { out_of_attempts(1) };
    world.with_held_pod(0, announced(exited(code), EVICTED)).deleted_at(11).with_job("x", end)
}

#[test]
fn every_kind_of_disruption_fails_the_job_by_name_whatever_the_exit_code() {
    let cases = [
        (Some(EVICTED), true, EVICTED),
        (Some("PreemptionByScheduler"), true, "PreemptionByScheduler"),
        (Some("DeletionByTaintManager"), true, "DeletionByTaintManager"),
        (Some("DeletionByPodGC"), true, "DeletionByPodGC"),
        (Some("TerminationByKubelet"), false, "TerminationByKubelet"),
        (Some("SomethingNew"), true, "Disrupted"),
        (None, true, "PodDeleted"),
    ];
    for (condition, is_deleted, reason) in cases {
        for (code, end) in [(0, ended("Complete")), (143, out_of_attempts(1))] {
            let status = condition.map_or(exited(code), |condition| announced(exited(code), condition));
            let world = one_job().with_held_pod(0, status).with_job("x", end);
            let world = if is_deleted { world.deleted_at(11) } else { world };
            assert_eq!(world.verdict(), (JobPhase::Failed, reason.into()));
            let attempt = world.entry().pod_statuses.remove(0);
            assert_eq!(
                (attempt.phase, &*attempt.reason, attempt.exit_code),
                (PodPhase::Failed, reason, code)
            );
        }
    }
}

#[test]
fn a_pod_that_provably_ended_before_its_deletion_has_succeeded() {
    let done = one_job().with_held_pod(0, exited(0)).with_job("x", ended("Complete"));
    let mut seen = done.clone().deleted_at(11);
    let mut reported = seen.clone().pod_has("generation", json!(2));
    seen.clean_ends.insert("p99".into());
    reported.pods[0]["status"]["observedGeneration"] = json!(2);
    assert_eq!(reported.phases(), [JobPhase::Failed]);
    reported.pods[0]["status"]["observedGeneration"] = json!(1);
    let never_deleted = done.clone().with_held_pod(0, announced(exited(0), EVICTED));
    for world in [seen, reported, done.clone().deleted_at(71), never_deleted] {
        assert_eq!(world.phases(), [JobPhase::Succeeded]);
    }
    let with_long_grace = done.deleted_at(600).pod_has("deletionGracePeriodSeconds", json!(595));
    assert_eq!(with_long_grace.phases(), [JobPhase::Failed]);
}

#[test]
fn the_pod_of_a_lost_node_was_disrupted_though_its_status_is_older_than_its_deletion() {
    for reason in ["DeletionByPodGC", "DeletionByTaintManager"] {
        let mut status = announced(running(), reason);
        (status["phase"], status["observedGeneration"]) = (json!("Failed"), json!(1));
        let world = one_job().with_held_pod(0, status).deleted_at(11).pod_has("generation", json!(2));
        assert_eq!(world.with_job("x", out_of_attempts(1)).verdict(), (JobPhase::Failed, reason.into()));
    }
}

#[test]
fn a_pod_that_is_deleted_by_force_is_let_go_once_that_is_recorded() {
    let deleted = one_job().with_job("x", json!({})).with_held_pod(0, running()).deleted_at(11);
    assert!(deleted.clone().recorded().finalizer_writes().is_empty());
    let forced = deleted.pod_has("deletionGracePeriodSeconds", json!(0));
    assert!(forced.finalizer_writes().is_empty());
    assert_eq!(forced.recorded().finalizer_writes(), [json!([])]);
}

#[test]
fn a_disruption_that_was_recorded_is_not_forgotten() {
    let ending = one_job().with_job("x", json!({})).with_held_pod(0, running()).deleted_at(39).recorded();
    assert_eq!(ending.verdict(), (JobPhase::Active, "PodDeleted".into()));
    let complete = ending.with_job("x", ended("Complete"));
    for world in [complete.clone().without_pods(), complete.with_held_pod(0, exited(0)).deleted_at(999)] {
        assert_eq!(world.verdict(), (JobPhase::Failed, "PodDeleted".into()));
    }
}

#[test]
fn a_complete_job_whose_pod_was_never_seen_to_end_neither_succeeds_nor_runs_again() {
    let world =
        one_job().set("jobs/0/safeToRestart", json!(true)).with_job("x", ended("Complete")).without_pods();
    assert_eq!(world.verdict(), (JobPhase::Failed, "ResultUnknown".into()));

    let mut cache_lags = world.clone();
    cache_lags.inputs.push((Kind::Pod, json!({"metadata": {"name": "unseen"}})));
    assert_eq!(cache_lags.verdict(), (JobPhase::Waiting, "Finishing".into()));

    let mut runs_elsewhere = world;
    runs_elsewhere.jobs[0]["spec"]["managedBy"] = json!("kueue.x-k8s.io/multikueue");
    assert_eq!(runs_elsewhere.phases(), [JobPhase::Succeeded]);
}

#[test]
fn each_step_of_a_rerun_is_stored_before_the_next_and_the_slot_is_kept() {
    for (field, value) in [("safeToRestart", json!(true)), ("backoffLimit", json!(1))] {
        for code in [0, 143] {
            let two = World::inline(json!([{"name": "x", field: value}, {"name": "y"}]))
                .set("maxParallel", json!(1));
            let world = evicted(two, code);
            assert_eq!(world.verdict(), (JobPhase::Active, EVICTED.into()));
            assert_eq!((world.writes(), world.finalizer_writes()), (vec![], vec![]));
            let recorded = world.recorded();
            assert_eq!(recorded.writes(), ["delete Job b-x"]);
            assert_eq!(recorded.finalizer_writes(), [json!([])]);
            let deleted = recorded.without_jobs().without_pods();
            assert_eq!((deleted.writes(), deleted.entry().failed), (vec!["create Job b-x".into()], 0));
        }
    }
}

#[test]
fn a_stop_or_a_deadline_wins_over_a_rerun() {
    let world = evicted(one_job().set("jobs/0/safeToRestart", json!(true)), 0);
    let stopped = world.clone().set("jobs/0/stop", json!(true));
    assert_eq!(stopped.writes(), ["delete Job b-x"]);
    assert_eq!(stopped.without_jobs().phases(), [JobPhase::Stopped]);
    let late = world.set("activeDeadlineSeconds", json!(20)).at(20);
    assert_eq!(late.verdict(), (JobPhase::Failed, "DeadlineExceeded".into()));
}

#[test]
fn a_disruption_that_the_job_has_counted_is_given_back() {
    let world = one_job()
        .set("jobs/0/backoffLimit", json!(1))
        .with_held_pod(0, exited(143))
        .deleted_at(11)
        .with_held_pod(20, exited(1))
        .with_job("x", out_of_attempts(2))
        .recorded();
    assert_eq!((world.writes(), world.entry().failed), (vec!["delete Job b-x".into()], 1));
    let deleted = world.without_jobs().without_pods();
    let next = deleted.first_job();
    assert_eq!(next["spec"]["backoffLimit"], 0);

    let mut last = deleted.with_job("x", out_of_attempts(1)).with_held_pod(40, exited(1));
    last.jobs[0]["metadata"]["creationTimestamp"] = json!(time(40));
    last.jobs[0]["metadata"]["annotations"] = next["metadata"]["annotations"].clone();
    assert_eq!(last.jobs[0]["metadata"]["annotations"][EARLIER_FAILURES_ANNOTATION], "1");
    assert_eq!((last.verdict(), last.entry().failed), ((JobPhase::Failed, "BackoffLimitExceeded".into()), 2));
}

#[test]
fn a_pod_that_exceeds_its_own_storage_limit_is_not_run_again() {
    let mut status = exited(137);
    status["reason"] = json!("Evicted");
    let world = one_job().set("jobs/0/safeToRestart", json!(true)).with_held_pod(0, status);
    assert_eq!(world.with_job("x", out_of_attempts(1)).verdict(), (JobPhase::Failed, "Evicted".into()));
}

#[test]
fn the_rule_for_disruptions_comes_first_if_the_job_may_run_again_and_there_is_room() {
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}});
    let actions = |is_safe: bool, rules: usize| {
        let job =
            json!({"name": "x", "safeToRestart": is_safe, "failurePolicy": {"rules": vec![&rule; rules]}});
        let rules = World::inline(json!([job])).first_job()["spec"]["podFailurePolicy"]["rules"].take();
        (rules[0]["action"].clone(), rules.as_array().unwrap().len())
    };
    assert_eq!(actions(true, 1), (json!("Ignore"), 2));
    assert_eq!(actions(false, 1), (json!("FailJob"), 1));
    assert_eq!(actions(true, 20), (json!("FailJob"), 20));
}

#[test]
fn a_pod_is_kept_from_its_start_until_the_result_is_stored() {
    let active = one_job().with_job("x", json!({"active": 1}));
    assert_eq!(active.clone().with_pod(0, running()).finalizer_writes(), [json!([POD_FINALIZER])]);
    let ended_first = active.with_held_pod(0, exited(0)).recorded();
    let complete = ended_first.clone().with_job("x", ended("Complete"));
    assert!(ended_first.finalizer_writes().is_empty() && complete.finalizer_writes().is_empty());
    assert_eq!(complete.recorded().finalizer_writes(), [json!([])]);
}

#[test]
fn a_pod_that_no_job_needs_is_let_go() {
    let held = one_job().with_job("x", json!({"active": 1})).with_held_pod(0, running()).recorded();
    let stopped = held.clone().set("jobs/0/stop", json!(true)).without_jobs().deleted_at(30);
    let removed = held.clone().set("jobs/0/name", json!("y"));
    let mut copied = held;
    copied.pods[0]["metadata"]["ownerReferences"][0]["name"] = json!("debug");
    for world in [stopped, removed, copied] {
        assert_eq!(world.finalizer_writes(), [json!([])]);
    }
}

#[test]
fn the_pod_of_a_deleted_job_gives_the_result_of_its_own_run_only() {
    for (code, phase) in [(0, JobPhase::Succeeded), (1, JobPhase::Failed)] {
        let world = one_job().recorded().with_held_pod(0, exited(code)).deleted_at(100);
        assert_eq!((world.verdict(), world.writes()), ((phase, "JobDeleted".into()), vec![]));
        for (batch, run) in [("an earlier batch", ""), ("u", "another run")] {
            let names = json!({BATCH_UID_ANNOTATION: batch, RUN_ANNOTATION: run});
            assert_eq!(world.clone().pod_has("annotations", names).writes(), ["create Job b-x"]);
        }
    }
}

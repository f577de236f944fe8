//! Tests of pods that are evicted or otherwise ended from outside, and of the finalizer that keeps such pods.

use drover_runtime::{FieldValidation, Write};

use super::*;
use drover_api::batch::{
    BATCH_UID_ANNOTATION, EARLIER_FAILURES_ANNOTATION, POD_FINALIZER, PodPhase, RUN_ANNOTATION,
};

const EVICTED: &str = "EvictionByEvictionAPI";

fn one_job() -> Scenario {
    Scenario::inline(json!([{"name": "x"}]))
}

fn with_disruption_target(mut status: Value, reason: &str) -> Value {
    let target = json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time(9)});
    status["conditions"] = json!([target]);
    status
}

fn out_of_attempts(failed: i32) -> Value {
    json!({"failed": failed, "conditions": [{"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}]})
}

impl Scenario {
    /// Sets a field of the latest pod's metadata.
    fn pod_has(mut self, field: &str, value: Value) -> Self {
        self.pods.last_mut().unwrap()["metadata"][field] = value;
        self
    }

    /// Adds a pod with the finalizer and the annotations that the controller's Jobs give it.
    fn with_finalizer_pod(self, second: i64, status: Value) -> Self {
        self.with_pod(second, status)
            .pod_has("finalizers", json!([POD_FINALIZER]))
            .pod_has(
                "annotations",
                json!({BATCH_UID_ANNOTATION: "u", RUN_ANNOTATION: ""}),
            )
    }

    fn deleted_at(self, second: i64) -> Self {
        self.pod_has("deletionTimestamp", json!(time(second)))
    }

    fn without_pods(self) -> Self {
        Self {
            pods: Vec::new(),
            ..self
        }
    }

    fn phase_and_reason(&self) -> (JobPhase, String) {
        (self.entry().phase, self.entry().reason)
    }
}

fn evicted(scenario: Scenario, code: i32) -> Scenario {
    let end = if code == 0 {
        ended("Complete")
    } else {
        out_of_attempts(1)
    };
    scenario
        .with_finalizer_pod(0, with_disruption_target(exited(code), EVICTED))
        .deleted_at(11)
        .with_job("x", end)
}

#[test]
fn every_kind_of_disruption_fails_the_job_by_name_whatever_the_exit_code() {
    let cases = [
        (Some(EVICTED), true, EVICTED),
        (Some("PreemptionByScheduler"), true, "PreemptionByScheduler"),
        (
            Some("DeletionByTaintManager"),
            true,
            "DeletionByTaintManager",
        ),
        (Some("DeletionByPodGC"), true, "DeletionByPodGC"),
        (Some("TerminationByKubelet"), false, "TerminationByKubelet"),
        (Some("SomethingNew"), true, "Disrupted"),
        (None, true, "PodDeleted"),
    ];
    for (condition, is_deleted, reason) in cases {
        for (code, end) in [(0, ended("Complete")), (143, out_of_attempts(1))] {
            let status = condition.map_or(exited(code), |condition| {
                with_disruption_target(exited(code), condition)
            });
            let scenario = one_job().with_finalizer_pod(0, status).with_job("x", end);
            let scenario = if is_deleted {
                scenario.deleted_at(11)
            } else {
                scenario
            };
            assert_eq!(
                scenario.phase_and_reason(),
                (JobPhase::Failed, reason.into())
            );
            let attempt = scenario.entry().pod_statuses.remove(0);
            assert_eq!(
                (attempt.phase, &*attempt.reason, attempt.exit_code),
                (PodPhase::Failed, reason, code)
            );
        }
    }
}

#[test]
fn a_pod_that_provably_ended_before_its_deletion_has_succeeded() {
    let done = one_job()
        .with_finalizer_pod(0, exited(0))
        .with_job("x", ended("Complete"));
    let mut seen = done.clone().deleted_at(11);
    let mut reported = seen.clone().pod_has("generation", json!(2));
    seen.undisrupted_pods.insert("p99".into());
    reported.pods[0]["status"]["observedGeneration"] = json!(2);
    assert_eq!(reported.phases(), [JobPhase::Failed]);
    reported.pods[0]["status"]["observedGeneration"] = json!(1);
    let never_deleted = done
        .clone()
        .with_finalizer_pod(0, with_disruption_target(exited(0), EVICTED));
    for scenario in [seen, reported, done.clone().deleted_at(71), never_deleted] {
        assert_eq!(scenario.phases(), [JobPhase::Succeeded]);
    }
    let with_long_grace = done
        .deleted_at(600)
        .pod_has("deletionGracePeriodSeconds", json!(595));
    assert_eq!(with_long_grace.phases(), [JobPhase::Failed]);
}

#[test]
fn the_pod_of_a_lost_node_was_disrupted_though_its_status_is_older_than_its_deletion() {
    for reason in ["DeletionByPodGC", "DeletionByTaintManager"] {
        let mut status = with_disruption_target(running(), reason);
        (status["phase"], status["observedGeneration"]) = (json!("Failed"), json!(1));
        let scenario = one_job()
            .with_finalizer_pod(0, status)
            .deleted_at(11)
            .pod_has("generation", json!(2));
        assert_eq!(
            scenario
                .with_job("x", out_of_attempts(1))
                .phase_and_reason(),
            (JobPhase::Failed, reason.into())
        );
    }
}

#[test]
fn a_running_pod_that_is_deleted_loses_the_finalizer_once_that_is_stored() {
    let running = one_job()
        .with_job("x", json!({}))
        .with_finalizer_pod(0, running())
        .stored();
    for grace in [0, 30] {
        let deleted = running
            .clone()
            .deleted_at(41)
            .pod_has("deletionGracePeriodSeconds", json!(grace));
        assert!(deleted.finalizer_writes().is_empty());
        assert_eq!(deleted.stored().finalizer_writes(), [json!([])]);
    }
}

#[test]
fn a_disruption_that_was_stored_is_not_forgotten() {
    let ending = one_job()
        .with_job("x", json!({}))
        .with_finalizer_pod(0, running())
        .deleted_at(39)
        .stored();
    assert_eq!(
        ending.phase_and_reason(),
        (JobPhase::Active, "PodDeleted".into())
    );
    let complete = ending.with_job("x", ended("Complete"));
    for scenario in [
        complete.clone().without_pods(),
        complete.with_finalizer_pod(0, exited(0)).deleted_at(999),
    ] {
        assert_eq!(
            scenario.phase_and_reason(),
            (JobPhase::Failed, "PodDeleted".into())
        );
    }
}

#[test]
fn a_complete_job_whose_pod_was_never_seen_to_end_neither_succeeds_nor_runs_again() {
    let scenario = one_job()
        .set("jobs/0/safeToRestart", json!(true))
        .with_job("x", ended("Complete"))
        .without_pods();
    assert_eq!(
        scenario.phase_and_reason(),
        (JobPhase::Failed, "ResultUnknown".into())
    );

    let mut cache_lags = scenario.clone();
    cache_lags
        .inputs
        .push((Kind::POD, json!({"metadata": {"name": "unseen"}})));
    assert_eq!(
        cache_lags.phase_and_reason(),
        (JobPhase::Waiting, "Finishing".into())
    );

    let mut runs_elsewhere = scenario;
    runs_elsewhere.jobs[0]["spec"]["managedBy"] = json!("kueue.x-k8s.io/multikueue");
    assert_eq!(runs_elsewhere.phases(), [JobPhase::Succeeded]);
}

#[test]
fn each_step_of_a_rerun_is_stored_before_the_next_and_the_slot_is_kept() {
    for (field, value) in [("safeToRestart", json!(true)), ("backoffLimit", json!(1))] {
        for code in [0, 143] {
            let two = Scenario::inline(json!([{"name": "x", field: value}, {"name": "y"}]))
                .set("maxParallel", json!(1));
            let scenario = evicted(two, code);
            assert_eq!(
                scenario.phase_and_reason(),
                (JobPhase::Active, EVICTED.into())
            );
            assert_eq!(
                (scenario.writes(), scenario.finalizer_writes()),
                (vec![], vec![])
            );
            let stored = scenario.stored();
            assert_eq!(stored.writes(), ["delete Job b-x"]);
            assert_eq!(stored.finalizer_writes(), [json!([])]);
            let deleted = stored.without_jobs().without_pods();
            assert_eq!(
                (deleted.writes(), deleted.entry().failed),
                (vec!["create Job b-x".into()], 0)
            );
        }
    }
}

#[test]
fn a_stop_or_a_deadline_wins_over_a_rerun() {
    let scenario = evicted(one_job().set("jobs/0/safeToRestart", json!(true)), 0);
    let stopped = scenario.clone().set("jobs/0/stop", json!(true));
    assert_eq!(stopped.writes(), ["delete Job b-x"]);
    assert_eq!(stopped.without_jobs().phases(), [JobPhase::Stopped]);
    let late = scenario.set("activeDeadlineSeconds", json!(20)).at(20);
    assert_eq!(
        late.phase_and_reason(),
        (JobPhase::Failed, "DeadlineExceeded".into())
    );
}

#[test]
fn a_disruption_that_the_job_has_counted_does_not_use_up_a_retry() {
    let scenario = one_job()
        .set("jobs/0/backoffLimit", json!(1))
        .with_finalizer_pod(0, exited(143))
        .deleted_at(11)
        .with_finalizer_pod(20, exited(1))
        .with_job("x", out_of_attempts(2))
        .stored();
    assert_eq!(
        (scenario.writes(), scenario.entry().failed),
        (vec!["delete Job b-x".into()], 1)
    );
    let deleted = scenario.without_jobs().without_pods();
    let next = deleted.first_write_body();
    assert_eq!(next["spec"]["backoffLimit"], 0);

    let mut last = deleted
        .with_job("x", out_of_attempts(1))
        .with_finalizer_pod(40, exited(1));
    last.jobs[0]["metadata"]["creationTimestamp"] = json!(time(40));
    last.jobs[0]["metadata"]["annotations"] = next["metadata"]["annotations"].clone();
    assert_eq!(
        last.jobs[0]["metadata"]["annotations"][EARLIER_FAILURES_ANNOTATION],
        "1"
    );
    assert_eq!(
        (last.phase_and_reason(), last.entry().failed),
        ((JobPhase::Failed, "BackoffLimitExceeded".into()), 2)
    );
}

#[test]
fn a_pod_that_exceeds_its_own_storage_limit_is_not_run_again() {
    let mut status = exited(137);
    status["reason"] = json!("Evicted");
    let scenario = one_job()
        .set("jobs/0/safeToRestart", json!(true))
        .with_finalizer_pod(0, status);
    assert_eq!(
        scenario
            .with_job("x", out_of_attempts(1))
            .phase_and_reason(),
        (JobPhase::Failed, "Evicted".into())
    );
}

#[test]
fn the_rule_for_disruptions_comes_first_if_the_job_may_run_again_and_there_is_room() {
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}});
    let actions = |is_safe: bool, rules: usize| {
        let job = json!({"name": "x", "safeToRestart": is_safe, "failurePolicy": {"rules": vec![&rule; rules]}});
        let rules =
            Scenario::inline(json!([job])).first_write_body()["spec"]["podFailurePolicy"]["rules"]
                .take();
        (rules[0]["action"].clone(), rules.as_array().unwrap().len())
    };
    assert_eq!(actions(true, 1), (json!("Ignore"), 2));
    assert_eq!(actions(false, 1), (json!("FailJob"), 1));
    assert_eq!(actions(true, 20), (json!("FailJob"), 20));
}

#[test]
fn a_pod_is_kept_from_its_start_until_the_result_is_stored() {
    let active = one_job().with_job("x", json!({"active": 1}));
    assert_eq!(
        active.clone().with_pod(0, running()).finalizer_writes(),
        [json!([POD_FINALIZER])]
    );
    let ended_first = active.with_finalizer_pod(0, exited(0)).stored();
    let complete = ended_first.clone().with_job("x", ended("Complete"));
    assert!(ended_first.finalizer_writes().is_empty() && complete.finalizer_writes().is_empty());
    assert_eq!(complete.stored().finalizer_writes(), [json!([])]);
}

#[test]
fn a_pod_that_no_job_needs_loses_the_finalizer() {
    let held = one_job()
        .with_job("x", json!({"active": 1}))
        .with_finalizer_pod(0, running())
        .stored();
    let stopped = held
        .clone()
        .set("jobs/0/stop", json!(true))
        .without_jobs()
        .deleted_at(30);
    let removed = held.clone().set("jobs/0/name", json!("y"));
    let mut copied = held;
    copied.pods[0]["metadata"]["ownerReferences"][0]["name"] = json!("debug");
    for scenario in [stopped, removed, copied] {
        assert_eq!(scenario.finalizer_writes(), [json!([])]);
    }
}

#[test]
fn the_pod_of_a_deleted_job_gives_the_result_of_its_own_run_only() {
    for (code, phase) in [(0, JobPhase::Succeeded), (1, JobPhase::Failed)] {
        let scenario = one_job()
            .stored()
            .with_finalizer_pod(0, exited(code))
            .deleted_at(100);
        assert_eq!(
            (scenario.phase_and_reason(), scenario.writes()),
            ((phase, "JobDeleted".into()), vec![])
        );
        for (batch, run) in [("an earlier batch", ""), ("u", "another run")] {
            let names = json!({BATCH_UID_ANNOTATION: batch, RUN_ANNOTATION: run});
            assert_eq!(
                scenario.clone().pod_has("annotations", names).writes(),
                ["create Job b-x"]
            );
        }
    }
}

#[test]
fn a_failure_that_a_rule_ignores_does_not_count_after_a_disruption() {
    for (operator, code) in [("In", 42), ("NotIn", 1)] {
        let rule =
            json!({"action": "Ignore", "onExitCodes": {"operator": operator, "values": [code]}});
        let scenario = Scenario::inline(
            json!([{"name": "x", "safeToRestart": true, "failurePolicy": {"rules": [rule]}}]),
        )
        .with_finalizer_pod(0, exited(42))
        .with_finalizer_pod(20, exited(143))
        .deleted_at(21)
        .with_job("x", out_of_attempts(1));
        assert_eq!(
            (scenario.phase_and_reason(), scenario.entry().failed),
            ((JobPhase::Active, "PodDeleted".into()), 0)
        );
    }
}

#[test]
fn a_dropped_attempt_counts_only_if_it_was_counted_before() {
    let mut scenario = one_job()
        .set("jobs/0/backoffLimit", json!(1))
        .with_finalizer_pod(0, exited(1));
    for second in 1..14 {
        scenario =
            scenario.with_finalizer_pod(second, with_disruption_target(exited(143), EVICTED));
        scenario = scenario.with_job("x", json!({"failed": 1})).stored();
    }
    assert_eq!(
        (
            scenario.entry().pod_statuses[0].pod_index,
            scenario.entry().failed
        ),
        (4, 1)
    );
    let scenario = scenario
        .with_finalizer_pod(20, exited(143))
        .deleted_at(21)
        .with_job("x", out_of_attempts(2));
    assert_eq!(
        (scenario.phase_and_reason(), scenario.entry().failed),
        ((JobPhase::Active, "PodDeleted".into()), 1)
    );
}

#[test]
fn only_a_job_that_allows_no_rerun_is_advised_to_allow_one() {
    assert!(
        evicted(one_job(), 0)
            .entry()
            .message
            .contains("give restart a new value")
    );
    let spent = one_job()
        .set("jobs/0/safeToRestart", json!(true))
        .with_finalizer_pod(0, exited(1));
    let entry = spent
        .with_finalizer_pod(20, exited(143))
        .deleted_at(21)
        .with_job("x", out_of_attempts(2))
        .entry();
    assert!(
        entry.phase == JobPhase::Failed && !entry.message.contains("safeToRestart"),
        "{entry:?}"
    );
}

#[test]
fn a_replacement_tolerates_unknown_fields_until_the_template_is_edited() {
    let first_is = |scenario: &Scenario, validation| {
        let write: Write = scenario.plan().writes().next().unwrap().clone();
        write.to_string() == "create Job b-x"
            && write.clone().with_field_validation(validation) == write
    };
    let new = one_job().set("jobs/0/safeToRestart", json!(true));
    assert!(first_is(&new.clone().stored(), FieldValidation::Strict));
    let lost = evicted(new, 0).stored().without_jobs().without_pods();
    assert!(first_is(&lost, FieldValidation::Warn));
    assert!(first_is(
        &lost.clone().set("jobs/0/restart", json!("1")).stored(),
        FieldValidation::Strict
    ));

    let edited = lost
        .clone()
        .set("template/spec/containers/0/comand", json!([]));
    let reverted = edited
        .clone()
        .stored()
        .set("template", lost.batch["spec"]["template"].clone());
    assert!(
        first_is(&edited, FieldValidation::Strict) && first_is(&reverted, FieldValidation::Strict)
    );

    let mut stalled = lost.set("jobs", json!([{"name": "v"}, {"name": "w"}, {"name": "x"}]));
    stalled.batch["status"]["condition"]["reason"] = json!("UnknownField");
    assert_eq!(stalled.writes(), ["create Job b-v", "create Job b-x"]);
}

#[test]
fn a_pod_that_its_node_rejects_is_disrupted_unless_the_pod_is_at_fault() {
    let rejected = |reason: &str| {
        let status =
            json!({"phase": "Failed", "reason": reason, "message": "Pod was rejected: no"});
        let scenario = one_job()
            .set("jobs/0/safeToRestart", json!(true))
            .with_finalizer_pod(0, status);
        scenario.with_job("x", out_of_attempts(1))
    };
    for reason in ["Evicted", "NodeShutdown", "OutOfcpu"] {
        assert_eq!(
            rejected(reason).phase_and_reason(),
            (JobPhase::Active, "RejectedByKubelet".into())
        );
        assert_eq!(rejected(reason).stored().at(29).writes(), NO_WRITES);
        assert_eq!(
            rejected(reason).stored().at(30).writes(),
            ["delete Job b-x"]
        );
    }
    assert_eq!(rejected("SysctlForbidden").phases(), [JobPhase::Failed]);
}

#[test]
fn a_disrupted_job_waits_for_its_missing_deployment_and_can_be_stopped() {
    let with = |component| Scenario::referring(json!([{"name": "x"}]), component);
    let held = evicted(with(None), 0).stored();
    assert_eq!(
        held.phase_and_reason(),
        (JobPhase::Active, "InvalidDeploymentReference".into())
    );
    assert_eq!(held.writes(), NO_WRITES);
    assert_eq!(
        held.clone().set("jobs/0/stop", json!(true)).writes(),
        ["delete Job b-x"]
    );
    for (is_safe, phase) in [(true, JobPhase::Active), (false, JobPhase::Failed)] {
        let deployment =
            with(Some(json!({"name": "compute", "safeToRestart": is_safe}))).deployment;
        assert_eq!(
            Scenario {
                deployment,
                ..held.clone().without_pods()
            }
            .phase_and_reason(),
            (phase, EVICTED.into())
        );
    }
    let job_deleted = with(None)
        .stored()
        .with_finalizer_pod(0, exited(1))
        .deleted_at(100)
        .stored();
    assert_eq!(
        (job_deleted.entry().reason, job_deleted.finalizer_writes()),
        (held.entry().reason, vec![])
    );
}

#[test]
fn a_pod_that_gets_the_finalizer_late_also_gets_the_uid_of_its_batch() {
    let taken_over = one_job()
        .with_job("x", json!({"active": 1}))
        .with_pod(0, running());
    assert_eq!(
        taken_over.first_write_body()["metadata"]["annotations"][BATCH_UID_ANNOTATION],
        "u"
    );
}

#[test]
fn a_drain_does_not_change_an_attempt_that_is_stored_as_ended() {
    for (code, reason) in [(1, "Error"), (0, "Completed")] {
        let stored = one_job()
            .with_finalizer_pod(0, exited(code))
            .with_job("x", json!({}))
            .stored();
        let targeted = stored.with_finalizer_pod(0, with_disruption_target(exited(code), EVICTED));
        for scenario in [targeted.clone(), targeted.deleted_at(11)] {
            assert_eq!(scenario.entry().pod_statuses[0].reason, reason);
        }
    }
}

#[test]
fn a_stored_exit_does_not_hide_a_disruption_of_a_pod_that_still_ran() {
    let stored = |mut status: Value| {
        status["phase"] = json!("Running");
        one_job()
            .with_finalizer_pod(0, status)
            .with_job("x", json!({}))
            .stored()
    };
    let killed = stored(exited(137)).with_finalizer_pod(
        0,
        with_disruption_target(exited(137), "TerminationByKubelet"),
    );
    assert_eq!(
        killed.entry().pod_statuses[0].reason,
        "TerminationByKubelet"
    );

    let mut both = with_disruption_target(exited(0), EVICTED);
    let side =
        json!({"name": "side", "state": {"terminated": {"exitCode": 0, "finishedAt": time(20)}}});
    both["containerStatuses"].as_array_mut().unwrap().push(side);
    let cut_short = stored(exited(0))
        .with_finalizer_pod(0, both)
        .deleted_at(20)
        .with_job("x", ended("Complete"));
    assert_eq!(
        cut_short.phase_and_reason(),
        (JobPhase::Failed, EVICTED.into())
    );
}

#[test]
fn a_pod_that_seems_older_than_its_job_gives_the_result() {
    let mut scenario = one_job()
        .with_finalizer_pod(0, exited(0))
        .with_job("x", ended("Complete"));
    scenario.jobs[0]["metadata"]["creationTimestamp"] = json!(time(1));
    assert_eq!(scenario.phases(), [JobPhase::Succeeded]);
}

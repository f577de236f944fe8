//! Tests of how a job ends when its pod is evicted or otherwise ended from outside.

use drover_api::batch::{BATCH_UID_ANNOTATION, PodPhase, RUN_ANNOTATION};

use super::*;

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
            let metadata = if is_deleted { deleted_at(11) } else { kept() };
            let world = one_job()
                .settle()
                .with_pod_having(0, status, metadata)
                .with_job("x", end)
                .settle();
            assert_eq!(state(&world.entry()), (JobPhase::Failed, reason));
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
    let with_pod = |status, metadata| one_job().settle().with_pod_having(0, status, metadata);
    let phase = |world: World| {
        world
            .with_job("x", ended("Complete"))
            .settle()
            .entry()
            .phase
    };
    let reported_for = |generation: i64| {
        let status = with(exited(0), "observedGeneration", json!(generation));
        with_pod(status, with(deleted_at(11), "generation", json!(2)))
    };
    let seen = with_pod(exited(0), kept()).with_pod_having(0, exited(0), deleted_at(11));
    let long_before = with_pod(exited(0), deleted_at(71));
    let never_deleted = with_pod(with_disruption_target(exited(0), EVICTED), kept());
    for world in [seen, reported_for(1), long_before, never_deleted] {
        assert_eq!(phase(world), JobPhase::Succeeded);
    }
    let long_grace = with(deleted_at(600), "deletionGracePeriodSeconds", json!(595));
    for world in [reported_for(2), with_pod(exited(0), long_grace)] {
        assert_eq!(phase(world), JobPhase::Failed);
    }
}

#[test]
fn the_pod_of_a_lost_node_was_disrupted_though_its_status_is_older_than_its_deletion() {
    for reason in ["DeletionByPodGC", "DeletionByTaintManager"] {
        let mut status = with_disruption_target(running(), reason);
        (status["phase"], status["observedGeneration"]) = (json!("Failed"), json!(1));
        let world = one_job()
            .settle()
            .with_pod_having(0, status, with(deleted_at(11), "generation", json!(2)))
            .with_job("x", out_of_attempts(1))
            .settle();
        assert_eq!(state(&world.entry()), (JobPhase::Failed, reason));
    }
}

#[test]
fn a_disruption_that_was_stored_is_not_forgotten() {
    let complete = || {
        // The second finalizer stands for the grace period, which the in-memory API server lacks.
        let finalizers = json!([POD_FINALIZER, "example.com/keep"]);
        let ending = one_job()
            .settle()
            .with_job("x", json!({}))
            .with_pod_having(0, running(), with(deleted_at(39), "finalizers", finalizers))
            .settle();
        assert_eq!(state(&ending.entry()), (JobPhase::Active, "PodDeleted"));
        ending.with_job("x", ended("Complete"))
    };
    for world in [
        complete().remove_all("Pod"),
        complete().with_pod_having(0, exited(0), deleted_at(999)),
    ] {
        assert_eq!(
            state(&world.settle().entry()),
            (JobPhase::Failed, "PodDeleted")
        );
    }
}

#[test]
fn a_complete_job_whose_pod_was_never_seen_to_end_neither_succeeds_nor_runs_again() {
    let complete = || {
        one_job()
            .set("jobs/0/safeToRestart", json!(true))
            .settle()
            .with_job("x", ended("Complete"))
            .remove_all("Pod")
    };
    let unknown = complete().settle();
    assert_eq!(state(&unknown.entry()), (JobPhase::Failed, "ResultUnknown"));
    assert_eq!(unknown.created_jobs(), NONE);

    let mut cache_lags = complete();
    cache_lags.cluster.hold_watches(true);
    let cache_lags = cache_lags.with_kept_pod(0, exited(0)).settle();
    assert_eq!(state(&cache_lags.entry()), (JobPhase::Waiting, "Finishing"));

    let managed = json!({"spec": {"managedBy": "kueue.x-k8s.io/multikueue"}});
    let runs_elsewhere = complete().patch("Job", "b-x", managed).settle();
    assert_eq!(runs_elsewhere.phases(), [JobPhase::Succeeded]);
}

#[test]
fn the_pod_of_a_deleted_job_gives_the_result_of_its_own_run_only() {
    for (code, phase) in [(0, JobPhase::Succeeded), (1, JobPhase::Failed)] {
        let job_deleted = |metadata| {
            one_job()
                .settle()
                .with_pod_having(0, exited(code), metadata)
                .remove_all("Job")
                .settle()
        };
        let world = job_deleted(deleted_at(100));
        assert_eq!(state(&world.entry()), (phase, "JobDeleted"));
        assert_eq!(world.writes(), NONE);
        for (batch, run) in [("an earlier batch", ""), ("u", "another run")] {
            let names = json!({BATCH_UID_ANNOTATION: batch, RUN_ANNOTATION: run});
            let world = job_deleted(with(deleted_at(100), "annotations", names));
            assert_eq!(world.writes(), ["create Job b-x"]);
        }
    }
}

#[test]
fn a_drain_does_not_change_an_attempt_that_is_stored_as_ended() {
    for (code, reason) in [(1, "Error"), (0, "Completed")] {
        let active = || one_job().with_job("x", json!({}));
        let stored = active().with_kept_pod(0, exited(code)).settle().status();
        for metadata in [kept(), deleted_at(11)] {
            // This process has not seen the pod end, and has only the status to go by.
            let world = active()
                .with_status(json!(stored))
                .with_pod_having(0, with_disruption_target(exited(code), EVICTED), metadata)
                .settle();
            assert_eq!(world.entry().pod_statuses[0].reason, reason);
        }
    }
}

#[test]
fn a_stored_exit_does_not_hide_a_disruption_of_a_pod_that_still_ran() {
    let stored = |mut status: Value| {
        status["phase"] = json!("Running");
        one_job()
            .with_kept_pod(0, status)
            .with_job("x", json!({}))
            .settle()
    };
    let killed = stored(exited(137)).with_kept_pod(
        0,
        with_disruption_target(exited(137), "TerminationByKubelet"),
    );
    assert_eq!(
        killed.settle().entry().pod_statuses[0].reason,
        "TerminationByKubelet"
    );

    let mut both = with_disruption_target(exited(0), EVICTED);
    let side =
        json!({"name": "side", "state": {"terminated": {"exitCode": 0, "finishedAt": time(20)}}});
    both["containerStatuses"].as_array_mut().unwrap().push(side);
    let cut_short = stored(exited(0))
        .with_pod_having(0, both, deleted_at(20))
        .with_job("x", ended("Complete"));
    assert_eq!(
        state(&cut_short.settle().entry()),
        (JobPhase::Failed, EVICTED)
    );
}

#[test]
fn a_pod_that_seems_older_than_its_job_gives_the_result() {
    let world = one_job()
        .at(1)
        .settle()
        .with_kept_pod(0, exited(0))
        .with_job("x", ended("Complete"))
        .settle();
    assert_eq!(world.job("x")["metadata"]["creationTimestamp"], time(1));
    assert_eq!(world.phases(), [JobPhase::Succeeded]);
}

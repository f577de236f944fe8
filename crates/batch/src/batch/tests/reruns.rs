//! Tests of when a job runs again after a disruption, and of which failures count against `backoffLimit`.

use drover_api::batch::EARLIER_FAILURES_ANNOTATION;

use super::*;

const REPLACED: [&str; 2] = ["delete Job b-x", "create Job b-x"];

/// A job that has its Job, and may run again.
fn safe_to_restart() -> World {
    one_job().set("jobs/0/safeToRestart", json!(true)).settle()
}

#[test]
fn each_step_of_a_rerun_is_stored_before_the_next_and_the_slot_is_kept() {
    for (field, value) in [("safeToRestart", json!(true)), ("backoffLimit", json!(1))] {
        for code in [0, 143] {
            let two = World::inline(json!([{"name": "x", field: value}, {"name": "y"}]))
                .set("maxParallel", json!(1))
                .settle();
            let world = evicted(two, code).settle_without_status();
            assert_eq!((world.writes(), world.pod_finalizers()), (vec![], vec![]));
            let stored = world.settle();
            assert_eq!(
                state(&stored.entry_before(Verb::Delete)),
                (JobPhase::Active, EVICTED)
            );
            assert_eq!(stored.writes(), REPLACED);
            assert_eq!(stored.pod_finalizers(), [json!([])]);
            assert_eq!(stored.entry().failed, 0);
        }
    }
}

#[test]
fn a_stop_or_a_deadline_wins_over_a_rerun() {
    let stopped = evicted(safe_to_restart(), 0)
        .set("jobs/0/stop", json!(true))
        .settle();
    assert_eq!(stopped.writes(), ["delete Job b-x"]);
    assert_eq!(stopped.phases(), [JobPhase::Stopped]);
    let late = evicted(safe_to_restart(), 0)
        .set("activeDeadlineSeconds", json!(20))
        .at(20)
        .settle();
    assert_eq!(state(&late.entry()), (JobPhase::Failed, "DeadlineExceeded"));
}

#[test]
fn a_disruption_that_the_job_has_counted_does_not_use_up_a_retry() {
    let world = one_job()
        .set("jobs/0/backoffLimit", json!(1))
        .settle()
        .with_pod_having(0, exited(143), deleted_at(11))
        .with_kept_pod(20, exited(1))
        .with_job("x", out_of_attempts(2))
        .at(40)
        .settle();
    assert_eq!(world.writes(), REPLACED);
    assert_eq!(world.entry_before(Verb::Delete).failed, 1);
    let next = world.job("x");
    assert_eq!(next["spec"]["backoffLimit"], 0);
    assert_eq!(
        next["metadata"]["annotations"][EARLIER_FAILURES_ANNOTATION],
        "1"
    );

    let last = world
        .with_kept_pod(40, exited(1))
        .with_job("x", out_of_attempts(1))
        .settle()
        .entry();
    assert_eq!(state(&last), (JobPhase::Failed, "BackoffLimitExceeded"));
    assert_eq!(last.failed, 2);
}

#[test]
fn a_pod_that_exceeds_its_own_storage_limit_is_not_run_again() {
    let world = safe_to_restart()
        .with_kept_pod(0, with(exited(137), "reason", json!("Evicted")))
        .with_job("x", out_of_attempts(1))
        .settle();
    assert_eq!(state(&world.entry()), (JobPhase::Failed, "Evicted"));
}

#[test]
fn the_rule_for_disruptions_comes_first_if_the_job_may_run_again_and_there_is_room() {
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}});
    let actions = |is_safe: bool, rules: usize| {
        let job = json!({"name": "x", "safeToRestart": is_safe, "failurePolicy": {"rules": vec![&rule; rules]}});
        let rules =
            World::inline(json!([job])).settle().job("x")["spec"]["podFailurePolicy"]["rules"]
                .take();
        (rules[0]["action"].clone(), rules.as_array().unwrap().len())
    };
    // The template has two containers, and each gets a copy of the rule.
    assert_eq!(actions(true, 1), (json!("Ignore"), 3));
    assert_eq!(actions(false, 1), (json!("FailJob"), 2));
    assert_eq!(actions(true, 20), (json!("FailJob"), 20));
}

#[test]
fn a_failure_that_a_rule_ignores_does_not_count_after_a_disruption() {
    for (operator, code) in [("In", 42), ("NotIn", 1)] {
        let rule =
            json!({"action": "Ignore", "onExitCodes": {"operator": operator, "values": [code]}});
        let world = World::inline(
            json!([{"name": "x", "safeToRestart": true, "failurePolicy": {"rules": [rule]}}]),
        )
        .settle()
        .with_kept_pod(0, exited(42))
        .with_pod_having(20, exited(143), deleted_at(21))
        .with_job("x", out_of_attempts(1))
        .at(21)
        .settle();
        let entry = world.entry_before(Verb::Delete);
        assert_eq!(
            (state(&entry), entry.failed),
            ((JobPhase::Active, "PodDeleted"), 0)
        );
    }
}

#[test]
fn a_dropped_attempt_counts_only_if_it_was_counted_before() {
    let mut world = one_job()
        .set("jobs/0/backoffLimit", json!(1))
        .settle()
        .with_kept_pod(0, exited(1));
    for second in 1..14 {
        world = world.with_kept_pod(second, with_disruption_target(exited(143), EVICTED));
        world = world.with_job("x", json!({"failed": 1})).settle();
    }
    assert_eq!(
        (
            world.entry().pod_statuses[0].pod_index,
            world.entry().failed
        ),
        (4, 1)
    );
    let world = world
        .with_pod_having(20, exited(143), deleted_at(21))
        .with_job("x", out_of_attempts(2))
        .at(21)
        .settle();
    let entry = world.entry_before(Verb::Delete);
    assert_eq!(
        (state(&entry), entry.failed),
        ((JobPhase::Active, "PodDeleted"), 1)
    );
}

#[test]
fn only_a_job_that_allows_no_rerun_is_advised_to_allow_one() {
    let entry = evicted(one_job().settle(), 0).settle().entry();
    assert!(entry.message.contains("give restart a new value"));
    let entry = safe_to_restart()
        .with_kept_pod(0, exited(1))
        .with_pod_having(20, exited(143), deleted_at(21))
        .with_job("x", out_of_attempts(2))
        .settle()
        .entry();
    assert!(
        entry.phase == JobPhase::Failed && !entry.message.contains("safeToRestart"),
        "{entry:?}"
    );
}

#[test]
fn a_pod_that_its_node_rejects_is_disrupted_unless_the_pod_is_at_fault() {
    let rejected = |reason: &str| {
        let status =
            json!({"phase": "Failed", "reason": reason, "message": "Pod was rejected: no"});
        safe_to_restart()
            .with_kept_pod(0, status)
            .with_job("x", out_of_attempts(1))
            .settle()
    };
    for reason in ["Evicted", "NodeShutdown", "OutOfcpu"] {
        let world = rejected(reason);
        assert_eq!(
            state(&world.entry()),
            (JobPhase::Active, "RejectedByKubelet")
        );
        let early = world.at(28).reconcile_again();
        assert_eq!(early.writes(), NONE);
        assert_eq!(early.at(30).settle().writes(), REPLACED);
    }
    assert_eq!(rejected("SysctlForbidden").phases(), [JobPhase::Failed]);
}

#[test]
fn a_disrupted_job_waits_for_its_missing_deployment_and_can_be_stopped() {
    let referring = || World::referring(json!([{"name": "x"}]));
    let held = || evicted(referring(), 0).settle();
    assert_eq!(
        state(&held().entry()),
        (JobPhase::Active, "InvalidDeploymentReference")
    );
    assert_eq!(held().writes(), NONE);
    let stopped = held().set("jobs/0/stop", json!(true)).settle();
    assert_eq!(stopped.writes(), ["delete Job b-x"]);

    let deployed = |is_safe: bool| {
        held()
            .remove_all("Pod")
            .with_component(json!({"name": "compute", "safeToRestart": is_safe}))
            .settle()
    };
    assert_eq!(
        state(&deployed(true).entry_before(Verb::Delete)),
        (JobPhase::Active, EVICTED)
    );
    assert_eq!(state(&deployed(false).entry()), (JobPhase::Failed, EVICTED));

    let job_deleted = referring()
        .settle()
        .with_pod_having(0, exited(1), deleted_at(100))
        .settle();
    assert_eq!(job_deleted.entry().reason, "InvalidDeploymentReference");
    assert!(job_deleted.pod_finalizers().is_empty());
}

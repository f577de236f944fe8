//! Starting a task in each pod through the pod's executor, and storing how the task has ended.

use super::*;
use crate::sandbox::executors::report::ExecutorRequest;

/// A sandbox whose task runs in its own pod, which is not ready.
fn with_own_pod() -> World {
    let pod = pod(0, json!({"phase": "Running", "podIP": "10.0.0.1"}));
    let mut world = World::new(with_task(sandbox(1)), &[pod]);
    world.report("s-0", TaskState::Running(0)).run();
    world
}

#[test]
fn no_executor_gets_a_request_before_the_finalizer_is_stored() {
    let mut world = World::pooled(with_task(pooled("s", 1)), &[held_pod("a", "s")]);
    world
        .cluster
        .refuse(Verb::Update, "BatchSandbox", 500, "no");
    world.run();
    assert_eq!(world.desired(), NONE);
    world.cluster.admit_all().advance(MINUTE);
    assert_eq!(world.settled().desired(), ["Poll"]);
}

#[test]
fn an_unknown_field_fails_a_task_unless_the_template_is_from_before_the_check() {
    let misspelt =
        json!({"spec": {"process": {"command": ["true"], "env": [{"name": "A", "vaule": "1"}]}}});
    let new = merged(pooled("s", 1), json!({"spec": {"taskTemplate": misspelt}}));
    let message = holding(new.clone(), &["a"]).message("Stalled");
    assert!(message.ends_with(r#"unknown field "spec.process.env[0].vaule""#));

    let status = BatchSandboxStatus {
        observed_generation: Some(1),
        ..Default::default()
    };
    let stored = merged(
        annotated(new, ENDPOINTS_ANNOTATION, json!([])),
        json!({"status": status}),
    );
    let mut world = holding(stored, &["a"]);
    assert_eq!(world.status().task_failed, 0);
    assert!(
        world
            .cluster
            .events()
            .iter()
            .any(|it| it.starts_with("Warning UnknownField"))
    );
    world
        .patch(json!({"spec": {"taskTemplate": {"spec": {"timeoutSeconds": 1}}}}))
        .run();
    assert_eq!(world.status().task_failed, 1);
}

#[test]
fn a_shard_patch_is_applied_whole_and_harms_only_its_own_task() {
    let mut world = with_tasks(3, "Retain");
    let mut patches = json!([
        {"spec": {"timeoutSeconds": 7, "process": {"env": [{"name": "A", "$patch": "delete"}]}}},
        {"spec": {"process": null}},
        {"spec": {"process": {"env": [{"name": "B", "valueFrom": {}}]}}},
    ]);
    world.patch(json!({"spec": {"shardTaskPatches": patches}}));
    world.patch_pod("a", json!({"status": {"podIP": "fd00::1"}}));
    for pod in ["a", "b", "c"] {
        world.report(pod, TaskState::NoTask);
    }
    world.run();
    assert_eq!(world.desired(), ["Run 0", "Idle", "Idle"]);
    assert_eq!(world.counts(), [0, 0, 2, 1, 0]);
    let (executor, ExecutorRequest::Run(_, process)) = world.executors.requests().remove(0) else {
        panic!()
    };
    assert_eq!(executor.address.to_string(), "[fd00::1]:5758");
    assert_eq!(
        json!(*process),
        json!({"command": ["run"], "timeoutSeconds": 7})
    );

    patches[1] = Value::Null;
    world
        .patch(json!({"spec": {"shardTaskPatches": patches}}))
        .run();
    assert!(
        world
            .message("TaskFailed")
            .contains(r#"the variable "B" has valueFrom"#)
    );
}

#[test]
fn tasks_that_another_controller_placed_differently_each_run_once() {
    let mut world = with_tasks(3, "Retain");
    world
        .report("a", TaskState::NoTask)
        .report("b", TaskState::Running(0))
        .run();
    assert_eq!(world.desired(), ["Poll"; 3]);
    world.report("c", ended(1, 0)).run();
    assert_eq!(world.desired(), ["Run 2", "Poll"]);
}

#[test]
fn one_missed_answer_at_a_takeover_starts_nothing() {
    let mut world = with_tasks(2, "Retain");
    world.patch(json!({"status": {"taskRunning": 1}}));
    world
        .report("a", TaskState::NoTask)
        .report("b", TaskState::NeverAnswered)
        .run();
    assert_eq!(world.desired(), ["Poll"; 2]);
}

#[test]
fn an_outcome_ends_the_polling_and_outlasts_its_pod() {
    let mut world = with_tasks(1, "Retain");
    world.report("a", ended(0, 3)).run();
    assert_eq!((world.desired(), world.counts()), (vec![], [0, 0, 1, 0, 0]));
    assert_eq!(
        world.message("Stalled"),
        "1 of 1 tasks failed; task s-0 ended with code 3 (Failed)"
    );
    world
        .remove_pod("a")
        .add_pool_pod(held_pod("b", "s"))
        .report("b", TaskState::NoTask)
        .run();
    assert_eq!((world.desired(), world.counts()), (vec![], [0, 0, 1, 0, 0]));
}

#[test]
fn a_task_that_its_executor_has_forgotten_is_not_sent_again() {
    let missing = || {
        let mut world = with_tasks(1, "Retain");
        world.report("a", TaskState::Missing(0)).run();
        assert_eq!(world.desired(), ["Poll"]);
        assert_eq!(world.counts(), [1, 0, 0, 0, 0]);
        world
    };
    let mut unexplained = missing();
    unexplained.report("a", TaskState::Lost(0)).run();
    assert_eq!(unexplained.reason("TaskFailed"), "TaskLost");

    let after_restart = |state| {
        let last = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
        let container =
            json!({"name": "c", "restartCount": 1, "state": {"running": {}}, "lastState": last});
        let mut world = missing();
        world.patch_pod("a", json!({"status": {"containerStatuses": [container]}}));
        world.report("a", state).run();
        world
    };
    // A controller that has just started has never seen the task, and finds `NoTask`.
    for world in [TaskState::Missing(0), TaskState::NoTask].map(after_restart) {
        assert_eq!(
            (world.desired(), &*world.reason("TaskFailed")),
            (vec![], "OOMKilled")
        );
    }
    // The restarted container is not the one that runs the task.
    assert_eq!(
        after_restart(TaskState::Running(0)).counts(),
        [1, 0, 0, 0, 0]
    );
}

#[test]
fn a_task_runs_again_only_if_its_pod_has_ended_by_a_disruption() {
    for (condition, failed) in [("DisruptionTarget", 0), ("Other", 1)] {
        let mut world = with_tasks(1, "Retain");
        let status =
            json!({"phase": "Failed", "conditions": [{"type": condition, "status": "True"}]});
        world.cluster.edit("Pod", "a", |pod| pod["status"] = status);
        assert_eq!(world.settled().status().task_failed, failed);
    }
}

#[test]
fn a_restarted_controller_keeps_the_counts_until_the_executors_answer() {
    let mut world = with_tasks(2, "Retain");
    world
        .report("a", TaskState::Running(0))
        .report("b", TaskState::Running(1))
        .run();
    let mut restarted = World::pooled(world.sandbox(), &world.cluster.all("Pod"));
    restarted.report("a", TaskState::NeverAnswered).run();
    assert_eq!(
        (restarted.status(), restarted.counts()),
        (world.status(), [2, 0, 0, 0, 0])
    );
}

#[test]
fn a_lasting_refusal_fails_the_task_only_once_its_pod_is_ready() {
    let mut world = with_tasks(1, "Retain");
    world.patch_pod("a", json!({"status": {"conditions": []}}));
    world
        .report("a", TaskState::Refusing(0, "no main process".into()))
        .run();
    assert_eq!(world.desired(), ["Run 0"]);
    world.patch_pod("a", held_pod("a", "s")).run();
    assert!(
        world
            .message("TaskFailed")
            .ends_with("(StartError): no main process")
    );
}

#[test]
fn a_task_that_was_never_sent_does_not_die_with_a_container() {
    let mut world = with_tasks(1, "Retain");
    world.cluster.edit("Pod", "a", |pod| {
        pod["status"]["containerStatuses"][0]["restartCount"] = json!(1)
    });
    world.report("a", TaskState::NoTask).run();
    assert_eq!(world.desired(), ["Run 0"]);
}

#[test]
fn a_task_dies_with_a_pod_that_was_never_ready() {
    let mut world = with_own_pod();
    world
        .report("s-0", TaskState::NotPolled)
        .patch_pod("s-0", json!({"status": {"phase": "Failed"}}))
        .run();
    assert_eq!(world.counts(), [0, 0, 1, 0, 0]);
}

#[test]
fn the_report_of_an_ended_task_is_kept_until_its_outcome_is_stored() {
    let mut world = with_own_pod();
    world
        .cluster
        .refuse(Verb::Update, "BatchSandbox", 500, "no");
    world
        .report("s-0", ended(0, 0))
        .patch_pod("s-0", json!({"status": {"phase": "Failed"}}))
        .run();
    assert_eq!(world.desired(), ["Idle"]);
    world.cluster.admit_all().advance(MINUTE);
    world.run();
    assert_eq!((world.desired(), world.status().task_succeed), (vec![], 1));
}

#[test]
fn a_plan_that_does_nothing_else_still_declares_the_tasks() {
    for (spec, verb, request) in [
        (json!({}), Verb::Update, "PATCH batchsandboxes s"),
        (
            json!({"expireTime": START.to_string()}),
            Verb::Delete,
            "DELETE batchsandboxes s",
        ),
    ] {
        let mut world = with_tasks(1, "Retain");
        // The refusal keeps the reconciler at the plan whose only write this is.
        world
            .cluster
            .refuse(verb, "BatchSandbox", 403, "no")
            .take_requests();
        world
            .remove_pod("a")
            .set_pod(merged(ready(0), json!({"status": {"podIP": "10.0.0.1"}})));
        world.patch(json!({"spec": spec})).run();
        assert_eq!(world.cluster.take_requests(), [request]);
        assert_eq!(
            (world.desired().len(), world.executors.access_checks().len()),
            (1, 1)
        );
    }
}

#[test]
fn an_access_check_is_repeated_once_for_an_executor_that_comes_up_late() {
    for (access, input) in [
        (None, true),
        (Some(Access::NoAnswer), true),
        (Some(Access::Anyone), false),
    ] {
        let mut world = with_tasks(1, "Retain");
        world.executors.access.send_replace(access);
        world.run();
        assert_eq!(world.executors.access_checks(), [false]);
        world.report("a", TaskState::NoTask).run();
        assert_eq!(world.executors.access_checks(), [input]);
    }
}

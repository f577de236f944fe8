//! What a pause does to a sandbox's task.

use super::*;
use crate::sandbox::executors::report::ExecutorReport;

fn refreshed(state: TaskState) -> ExecutorReport {
    ExecutorReport {
        state,
        is_refreshed: true,
        ..ExecutorReport::default()
    }
}

#[test]
fn a_failed_pause_restores_the_endpoint_and_the_task_and_keeps_the_pool_pod() {
    let mut world = with_tasks(1, "Retain");
    assert_eq!(world.request_pause(true).run(), NONE);
    assert_eq!(world.desired(), ["Refresh"]);
    assert_eq!(
        world
            .set_report("a", refreshed(TaskState::Running(0)))
            .run(),
        NONE
    );
    assert_eq!(world.desired(), ["Stop"]);
    assert_eq!(
        world.report("a", TaskState::Stopped).run(),
        [CREATE_SNAPSHOT]
    );

    assert_eq!(
        world
            .set_snapshot("Failed")
            .report("a", TaskState::NoTask)
            .run(),
        NONE
    );
    assert_eq!(
        (world.phase(), &*world.message("PauseFailed")),
        (Succeed, "no route")
    );
    assert_eq!(world.lists(), json!([["a"], null, null]));
    assert_eq!(world.endpoints(), json!(["10.0.0.97"]));
    assert_eq!(world.desired(), ["Run 0"]);
    assert_eq!(world.extend_expiry().history(), NONE);
    world.patch(json!({"spec": {"pause": null}}));
    assert_eq!(world.request_pause(true).run(), [DELETE_SNAPSHOT]);
}

#[test]
fn a_finished_task_is_stored_before_a_pause_and_is_not_stopped() {
    let mut world = with_tasks(1, "Retain");
    world.request_pause(true).run();
    world
        .cluster
        .refuse(Verb::Update, "BatchSandbox", 500, "no");
    assert_eq!(world.set_report("a", refreshed(ended(0, 0))).run(), NONE);
    assert_eq!(world.desired(), ["Refresh"]);
    world.cluster.admit_all().advance(MINUTE);
    assert_eq!(world.run(), [CREATE_SNAPSHOT]);
    assert_eq!((world.desired(), world.status().task_succeed), (vec![], 1));
}

#[test]
fn the_environment_that_an_unprotected_executor_has_stored_is_never_saved() {
    let refusal = |world: &World| world.source_pods().remove(0).containers.err();
    let mut world = with_tasks(1, "Retain");
    world.report("a", ended(0, 0)).run();
    assert_eq!(refusal(&world), None);
    world.executors.access.send_replace(Some(Access::Anyone));
    world.run();
    assert_eq!(refusal(&world).unwrap().reason, "ExecutorUnprotected");

    assert_eq!(world.request_pause(true).run(), NONE);
    assert_eq!(world.desired(), ["Stop"]);
    assert_eq!(
        world.report("a", TaskState::Stopped).run(),
        [CREATE_SNAPSHOT]
    );
    assert_eq!((refusal(&world), world.status().task_succeed), (None, 1));
}

//! Stopping a task before its pod goes back to the Pool.

use drover_api::sandbox::{ALLOC_RELEASE_ANNOTATION, ALLOC_RELEASED_ANNOTATION};

use super::*;
use crate::sandbox::executors::report::ExecutorReport;

#[test]
fn a_pod_is_recycled_only_after_a_confirmed_stop_and_else_deleted() {
    let mut world = with_tasks(2, "Release");
    world
        .report("a", ended(0, 0))
        .report("b", ended(1, 0))
        .run();
    assert_eq!(world.lists(), json!([["a", "b"], ["a", "b"], null]));
    assert_eq!(world.desired(), ["Stop"; 2]);
    assert_eq!(world.annotation(STATE)["stopped"], Value::Null);

    let abandoned = ExecutorReport {
        is_stop_abandoned: true,
        ..ExecutorReport::default()
    };
    world
        .report("a", TaskState::Stopped)
        .set_report("b", abandoned);
    assert_eq!(world.run(), ["delete Pod b"]);
    assert_eq!(world.annotation(STATE)["stopped"], json!([0]));
    world.remove_pod("a").run();
    assert_eq!(
        (world.phase(), &*world.types(), world.counts()),
        (Succeed, "AllReady", [0, 2, 0, 0, 0])
    );
}

#[test]
fn a_surplus_pod_keeps_its_place_until_its_task_has_stopped() {
    let mut world = with_tasks(2, "Retain");
    world.patch(json!({"spec": {"replicas": 1}})).run();
    assert_eq!(world.lists(), json!([["a", "b"], null, null]));
    assert_eq!(world.desired(), ["Poll", "Stop"]);
    world.report("b", TaskState::Stopped).run();
    assert_eq!(world.lists(), json!([["a"], ["b"], null]));
    assert_eq!(world.desired(), ["Poll"]);
}

#[test]
fn the_counts_of_tasks_that_another_controller_has_released_are_kept() {
    let mut world = with_tasks(2, "Release");
    for list in [ALLOC_RELEASE_ANNOTATION, ALLOC_RELEASED_ANNOTATION] {
        world.patch(listing(json!({}), list, &["a", "b"]));
    }
    world
        .remove_annotation(STATE)
        .patch(json!({"status": {"taskSucceed": 1, "taskFailed": 1}}));
    world.remove_pod("a").remove_pod("b").run();
    assert_eq!((world.phase(), world.counts()), (Succeed, [0, 1, 1, 0, 0]));
}

#[test]
fn a_deletion_withdraws_the_endpoints_and_stops_even_a_pod_that_is_no_longer_listed() {
    let mut world = with_tasks(1, "Retain");
    world.patch(listing(json!({}), ALLOC_STATUS_ANNOTATION, &[]));
    world.cluster.delete("BatchSandbox", "s");
    world.run();
    assert_eq!(world.desired(), ["Stop"]);
    assert_eq!(world.endpoints(), Value::Null);
    assert_eq!(
        world.sandbox()["metadata"]["finalizers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn released_tasks_do_not_run_again_after_their_annotations_are_dropped() {
    let mut world = with_tasks(1, "Release");
    world.report("a", ended(0, 0)).run();
    world.remove_pod("a").run();
    world
        .patch(json!({"metadata": {"annotations": null}}))
        .run();
    world
        .add_pool_pod(held_pod("b", "s"))
        .report("b", TaskState::NoTask)
        .run();
    assert_eq!(world.desired(), ["Stop"]);
    assert_eq!(world.counts(), [0, 1, 0, 0, 0]);
}

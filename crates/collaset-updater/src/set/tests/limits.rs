//! CollaSets whose ResourceContext, which stores the state of each replica, is close to the size
//! that the API server can store.

use super::*;
use crate::model::context::{self, SCALE_OUT_SIZE_LIMIT, UPDATE_SIZE_LIMIT};

/// A set of two pods, which shares its context with a set whose entry has about `bytes`.
fn sharing_with(bytes: usize) -> World {
    padded(World::settled(2), bytes)
}

fn padded(mut world: World, bytes: usize) -> World {
    let mut entries = world.entries().to_vec();
    entries.push(json!({"id": 1000, "data": {"Owner": "t", "padding": "x".repeat(bytes)}}));
    world.is_stepwise = false;
    world.patch(
        "ResourceContext",
        "s",
        json!({"spec": {"contexts": entries}}),
    );
    world
}

#[test]
fn a_set_that_cannot_scale_out_still_replaces_updates_and_scales_in() {
    let mut world = sharing_with(SCALE_OUT_SIZE_LIMIT - 2000);
    world
        .edit("replicas", json!(100))
        .settle()
        .assert_ready_condition_contains("LimitExceeded: spec.replicas is 100");
    assert_eq!(world.lose_pod(0).settle().ids(), ["0", "1"]);
    // The default maxUnavailable is a quarter of the pods that exist, not of the hundred.
    assert_eq!(world.image("b").settle().images(), ["b", "b"]);
    assert_eq!(world.fewest_ready(), 1);
    assert!(world.set().is("Stalled"));
    world.edit("replicas", json!(1)).settle().assert_clean();
}

#[test]
fn a_full_context_keeps_room_for_lost_pods_and_for_scaling_in() {
    let mut world = sharing_with(UPDATE_SIZE_LIMIT);
    world
        .edit(POLICY, json!("Replace"))
        .image("b")
        .settle()
        .assert_ready_condition_contains("LimitExceeded: the ResourceContext s has reached");
    assert_eq!(world.lose_pod(0).settle().ids(), ["0", "1"]);
    world.edit("replicas", json!(0)).settle().assert_clean();
}

#[test]
fn a_replace_rollout_goes_on_with_room_for_only_a_few_replacements() {
    let world = World::settled(40);
    let used = context::size_after(
        Some(&serde_json::from_value(world.get("ResourceContext", "s").clone()).unwrap()),
        &Default::default(),
    );
    let mut world = padded(world, UPDATE_SIZE_LIMIT - used - 600);
    world
        .edit(POLICY, json!("Replace"))
        .edit(MAX_UNAVAILABLE, json!("100%"));
    world.image("b").settle().assert_clean();
    assert_eq!(world.count("b"), 40);
}

#[test]
fn a_pod_stays_in_service_while_its_change_does_not_fit() {
    let mut world = sharing_with(UPDATE_SIZE_LIMIT);
    world
        .edit(POLICY, json!("Recreate"))
        .edit(MAX_UNAVAILABLE, json!("100%"))
        .image("b")
        .settle();
    let closed = json!({"status": {"conditions": []}});
    assert!(world.patch_pod(0, closed).settle().pod(0).is("Ready"));
}

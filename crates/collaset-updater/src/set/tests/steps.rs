//! Rollouts in steps.

use super::*;

fn approve(world: &mut World, step: i32) -> &mut World {
    let approval = keys::approval(&updated_revision(world), step);
    world.annotate(keys::APPROVE_ANNOTATION, &approval).settle()
}

fn with_steps(replicas: usize, steps: Value) -> World {
    let mut world = World::new(replicas);
    world.edit(STEPS, steps).settle().assert_clean();
    world
}

#[test]
fn a_rollout_passes_a_timed_step_and_an_approval() {
    let mut world = with_steps(
        4,
        json!([{"update": 1, "holdSeconds": 60}, {"update": "50%", "approval": true}]),
    );
    world
        .edit("updateStrategy.progressDeadlineSeconds", json!(10))
        .image("b")
        .settle();
    world
        .wait(58)
        .settle()
        .assert_ready_condition_contains("Holding: step 1 of 2 holds until");
    assert_eq!(most_with(&world, "b"), 1);
    world.wait(2).settle().wait(3600).settle();
    world.assert_ready_condition_contains("AwaitingApproval: step 2 of 2");
    assert_eq!(most_with(&world, "b"), 2);
    approve(&mut world, 2).assert_clean();
    assert_eq!(
        (world.count("b"), world.set().at("/status/rollout")),
        (4, &Value::Null)
    );
    assert_eq!(
        (world.set().at("/metadata/annotations"), &*world.warnings()),
        (&json!({}), "")
    );
}

#[test]
fn an_approval_counts_only_for_its_revision_and_step_and_only_once() {
    let mut world = with_steps(
        3,
        json!([{"update": 1, "approval": true}, {"update": 2, "approval": true}]),
    );
    world
        .image("b")
        .settle()
        .annotate(keys::APPROVE_ANNOTATION, "s-other/1")
        .settle();
    assert_eq!(approve(&mut world, 2).count("b"), 1);
    assert_eq!(world.warnings().matches("RequestIgnored").count(), 2);
    assert_eq!(approve(&mut world, 1).count("b"), 2);
    world.image("a").settle().assert_clean();
    assert_eq!(world.image("b").settle().count("b"), 1);
}

#[test]
fn a_step_of_all_pods_still_waits_before_the_revision_becomes_current() {
    let mut world = with_steps(1, json!([{"update": "100%", "approval": true}]));
    world
        .image("b")
        .settle()
        .assert_ready_condition_contains("AwaitingApproval");
    assert_ne!(
        world.set().text("/status/currentRevision"),
        updated_revision(&world)
    );
    approve(&mut world, 1).assert_clean();
}

#[test]
fn scaling_keeps_the_canarys_share_without_restarting_a_pod() {
    let mut world = with_steps(4, json!([{"update": "25%", "approval": true}]));
    world.image("b").settle();
    for (replicas, updated) in [(12, 3), (8, 2), (2, 1)] {
        world.wait(5).edit("replicas", json!(replicas)).settle();
        assert_eq!(
            (world.members().len(), world.count("b")),
            (replicas, updated)
        );
        let restarts = |pod: &&Value| pod.at("/status/containerStatuses/0/restartCount") != 0;
        assert!(world.members().into_iter().filter(restarts).count() <= 1);
    }
}

#[test]
fn pods_outside_the_step_go_back_to_the_current_revision() {
    for policy in ["", "Replace"] {
        let mut world = with_steps(4, json!([{"update": 1}, {"update": 3, "approval": true}]));
        assert_eq!(
            world
                .edit(POLICY, json!(policy))
                .image("b")
                .settle()
                .count("b"),
            3
        );
        world.edit(
            STEPS,
            json!([{"update": 1, "approval": true}, {"update": 2, "approval": true}]),
        );
        assert_eq!(world.settle().count("b"), 2);
        world.image("c").settle();
        assert_eq!(
            [world.count("a"), world.count("b"), world.count("c")],
            [2, 1, 1]
        );
    }
}

#[test]
fn a_surge_pod_does_not_widen_the_canary() {
    let mut world = with_steps(3, json!([{"update": 1, "approval": true}]));
    world.edit(MAX_SURGE, json!(1)).image("b").settle();
    assert_eq!(
        (
            most_with(&world, "b"),
            world.fewest_ready(),
            world.members().len()
        ),
        (1, 3, 3)
    );
}

#[test]
fn a_hold_starts_again_after_the_canary_was_unready() {
    let mut world = with_steps(2, json!([{"update": 1, "holdSeconds": 60}]));
    world.image("b").settle().wait(50);
    let id = world
        .images()
        .iter()
        .position(|image| *image == "b")
        .unwrap();
    for is_ready in [false, true] {
        let mut statuses = world.pod(id).at("/status/containerStatuses").clone();
        statuses[0]["ready"] = json!(is_ready);
        world
            .patch_pod(id, json!({"status": {"containerStatuses": statuses}}))
            .settle();
    }
    assert_eq!(world.wait(50).settle().count("b"), 1);
    world.wait(10).settle().assert_clean();
}

#[test]
fn steps_are_refused_beside_a_partition() {
    let mut world = with_steps(2, json!([{"update": 1}]));
    world.edit(PARTITION, json!(1)).image("b").settle();
    world.assert_ready_condition_contains("steps: cannot be combined");
    assert_eq!(world.count("b"), 0);
}

#[test]
fn a_hold_starts_again_after_the_canary_was_lost() {
    let mut world = with_steps(2, json!([{"update": 1, "holdSeconds": 60}]));
    world.image("b").settle().wait(50);
    let id = world
        .images()
        .iter()
        .position(|image| *image == "b")
        .unwrap();
    assert_eq!(world.lose_pod(id).settle().wait(50).settle().count("b"), 1);
}

#[test]
fn a_scale_in_takes_unready_pods_before_it_keeps_the_share() {
    let mut world = World::new(4);
    world
        .image("unready")
        .settle()
        .edit(PARTITION, json!(2))
        .image("b")
        .settle();
    assert_eq!(
        world.edit("replicas", json!(2)).settle().images(),
        ["b", "b"]
    );
}

//! Rollouts that fail, or that are aborted.

use super::*;

fn with_rollback(replicas: usize) -> World {
    let mut world = World::settled(replicas);
    world.edit(ON_FAILURE, json!({"action": "Rollback", "maxRestarts": 0}));
    world
}

#[track_caller]
fn assert_rolled_back(world: &World, cause: &str) {
    world.assert_ready_condition_contains("RolledBack: ");
    assert_eq!(world.set().text("/status/rollout/failure/reason"), cause);
    assert!(world.set().is("Stalled"));
    assert!(
        world
            .members()
            .iter()
            .all(|pod| pod.is_clean() && pod.image() == "a"),
        "{:?}",
        world.images()
    );
}

#[test]
fn a_crashing_revision_is_rolled_back_in_place_and_the_spec_stays() {
    let mut world = with_rollback(4);
    let uids = world.uids();
    let spec = world.image("crashing").set()["spec"].clone();
    assert_rolled_back(world.settle(), "TooManyRestarts");
    assert_eq!(
        (
            world.uids(),
            &world.set()["spec"],
            most_with(&world, "crashing")
        ),
        (uids, &spec, 1)
    );
    assert!(world.warnings().contains("Warning RolledBack"));
    world.assert_ready_condition_contains(
        "4 of 4 pods are available, 4 on the last working revision",
    );

    world
        .lose_pod(0)
        .edit("replicas", json!(6))
        .settle()
        .wait(7200)
        .settle();
    assert_rolled_back(&world, "TooManyRestarts");
    assert_eq!(
        (world.members().len(), most_with(&world, "crashing")),
        (6, 0)
    );
    world.image("c").settle().assert_clean();
    assert_eq!(world.count("c"), 6);
}

#[test]
fn the_restarts_of_updates_and_those_before_them_are_no_failure() {
    let mut world = with_rollback(1);
    for image in ["b", "c", "d"] {
        world.image(image).settle().assert_clean();
    }
    world
        .edit("template.metadata.labels.tier", json!("1"))
        .settle()
        .assert_clean();
    assert_eq!(world.images(), ["d"]);
}

#[test]
fn a_retry_tries_the_revision_once_more() {
    let mut world = with_rollback(2);
    let revision = updated_revision(world.image("crashing").settle());
    world
        .edit("replicas", json!(2))
        .annotate(keys::RETRY_ANNOTATION, &revision)
        .settle();
    assert_rolled_back(&world, "TooManyRestarts");
    let has_image = |pods: &Vec<Value>| pods.iter().any(|pod| pod.image() == "crashing");
    let mut phases = Vec::from_iter(world.pod_history.iter().map(has_image));
    phases.dedup();
    assert_eq!(phases, [false, true, false]);
}

#[test]
fn a_revision_that_never_turns_ready_is_rolled_back_at_the_default_deadline() {
    let mut world = with_rollback(2);
    assert_eq!(
        world
            .image("unready")
            .settle()
            .wait(590)
            .settle()
            .count("unready"),
        1
    );
    assert_rolled_back(world.wait(11).settle(), "ProgressDeadlineExceeded");
}

#[test]
fn without_the_policy_a_failing_revision_stays() {
    let mut world = World::settled(2);
    world.image("crashing").settle().wait(7200).settle();
    assert_eq!(
        (world.count("crashing"), world.set().at("/status/rollout")),
        (1, &Value::Null)
    );
}

#[test]
fn an_abort_takes_a_healthy_canary_back_and_outlasts_an_invalid_template() {
    let mut world = World::settled(2);
    world
        .edit(STEPS, json!([{"update": 2, "approval": true}]))
        .image("b")
        .settle();
    let revision = updated_revision(&world);
    assert_rolled_back(
        world.annotate(keys::ABORT_ANNOTATION, &revision).settle(),
        "Aborted",
    );
    assert_eq!(*world.set().at("/metadata/annotations"), json!({}));
    world
        .edit("template.spec.containers", json!([]))
        .settle()
        .lose_pod(0)
        .settle();
    assert_rolled_back(world.image("b").settle(), "Aborted");
    world.image("a").settle().assert_clean();
}

#[test]
fn a_rollback_that_could_lose_new_data_only_stops_the_rollout() {
    let mut world = with_disposable_pvcs(2);
    world
        .settle()
        .edit(ON_FAILURE, json!({"action": "Rollback", "maxRestarts": 0}));
    world
        .edit("volumeClaimTemplates", of_class("fast"))
        .image("crashing")
        .settle();
    world.assert_ready_condition_contains("RolloutFailed: ");
    world.assert_ready_condition_contains("could lose the data");
    assert_eq!([world.count("a"), world.count("crashing")], [1, 1]);
}

#[test]
fn an_abort_works_in_a_paused_set() {
    let mut world = World::settled(2);
    let revision = updated_revision(world.image("unready").settle());
    world
        .edit("paused", json!(true))
        .annotate(keys::ABORT_ANNOTATION, &revision);
    assert_rolled_back(world.settle(), "Aborted");
}

#[test]
fn a_canary_that_is_lost_again_and_again_makes_no_progress() {
    let mut world = with_rollback(2);
    let id = world
        .image("unready")
        .settle()
        .images()
        .iter()
        .position(|it| *it == "unready")
        .unwrap();
    for _ in 0..2 {
        world.wait(290).lose_pod(id).settle();
    }
    assert_rolled_back(world.wait(30).settle(), "ProgressDeadlineExceeded");
}

#[test]
fn the_deadline_leaves_time_for_min_ready_seconds() {
    let mut world = with_rollback(1);
    world
        .edit("minReadySeconds", json!(900))
        .wait(900)
        .image("b")
        .settle();
    world.wait(890).settle().wait(11).settle().assert_clean();
    assert_eq!(world.images(), ["b"]);
}

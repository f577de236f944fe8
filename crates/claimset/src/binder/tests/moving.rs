use serde_json::{Value, json};

use crate::{
    api::keys,
    testing::{World, annotations, deleted, labels},
};

fn move_to(pod: &str) -> Value {
    json!({"spec": {"podName": pod, "sourcePod": {"podName": "p"}}})
}

/// Claim `a` has been on `p` for 100 s, and `q` is idle.
fn settled() -> World {
    let mut world = World::bound(json!({}), json!({}));
    world
        .add_pod("q", json!({"spec": {"nodeName": "other"}}))
        .second = 100;
    world
}

#[test]
fn a_move_binds_the_target_waits_releases_the_source_and_follows_its_drain() {
    let mut world = settled();
    world
        .edit("p", labels(json!({keys::OUTDATED: "y"})))
        .reconcile("a");
    assert_eq!(world.edit("a", move_to("q")).reconcile("a"), "q a status");
    assert_eq!(
        [world.says("a"), world.state("p")],
        ["Bound q Bound", "Bound a"]
    );
    let (spec, status) = (&world.json("a")["spec"], &world.json("a")["status"]);
    assert_eq!([&spec["nodeName"], &status["podIP"]], ["other", "ip-q"]);
    assert_eq!(
        [&status["boundTime"], &status["store"]["boundTime"]],
        ["1970-01-01T00:00:00Z", "1970-01-01T00:01:40Z"]
    );
    assert_eq!(status["conditions"][1]["reason"], "SourceHeld");

    assert_eq!(world.wait_for_deadline("a"), 115);
    assert_eq!(
        [world.reconcile("a"), world.state("p")],
        ["p status", "Draining"]
    );
    world
        .edit(
            "p",
            annotations(json!({keys::SCORE: r#"{"sessionCount":3,"replicaCount":1}"#})),
        )
        .reconcile("a");
    assert_eq!(
        world.json("a")["status"]["migrate"],
        json!({"source": {"connections": 3, "replicas": 1}})
    );

    assert_eq!(
        world
            .edit("p", labels(json!({keys::PHASE: "Idle"})))
            .reconcile("a"),
        "status a"
    );
    assert_eq!(
        [
            &world.json("a")["status"]["migrate"],
            &world.json("a")["spec"]["sourcePod"]
        ],
        [&Value::Null; 2]
    );
}

#[test]
fn a_source_that_is_not_the_claims_to_release_ends_the_move_untouched() {
    let sources = [
        labels(json!({keys::PHASE: "Bound", keys::CLAIMED_BY: "b"})),
        labels(json!({keys::PHASE: "Unknown"})),
        labels(json!({keys::PHASE: "Odd"})),
    ];
    for source in sources.into_iter().map(Some).chain([None]) {
        let mut world = settled();
        source.map(|source| world.add_pod("source", source));
        assert_eq!(
            world
                .edit("a", json!({"spec": {"sourcePod": {"podName": "source"}}}))
                .reconcile("a"),
            "a"
        );
        assert_eq!(world.json("a")["spec"]["sourcePod"], Value::Null);
    }
    let mut world = settled();
    assert_eq!(
        [
            world.edit("a", move_to("p")).reconcile("a"),
            world.state("p")
        ],
        ["a", "Bound a"]
    );
}

#[test]
fn a_move_to_a_pod_that_is_no_good_keeps_the_source_and_says_why() {
    let targets = [
        (
            labels(json!({keys::PHASE: "Bound", keys::CLAIMED_BY: "b"})),
            "PodClaimed",
        ),
        (json!({"status": {"conditions": []}}), "PodUnavailable"),
        (json!({"status": {"phase": "Failed"}}), "PodEnded"),
    ];
    for (target, reason) in targets {
        let mut world = settled();
        assert_eq!(
            world
                .edit("q", target)
                .edit("a", move_to("q"))
                .reconcile("a"),
            "status"
        );
        assert_eq!(world.says("a"), format!("Bound p {reason}"));
        assert_eq!(world.edit("a", deleted()).reconcile("a"), "p a");
    }
    let mut world = settled();
    world.edit("a", move_to("typo")).reconcile("a");
    assert_eq!(world.says("a"), "Bound p PodGone");
}

#[test]
fn a_new_pod_name_alone_releases_the_old_pod_once_the_status_shows_the_new() {
    let mut world = settled();
    assert_eq!(
        world
            .edit("a", json!({"spec": {"podName": "q"}}))
            .reconcile("a"),
        "q a status p"
    );
    assert_eq!(
        ["p", "q"].map(|pod| world.state(pod)),
        ["Draining", "Bound a"]
    );
}

#[test]
fn a_deletion_in_a_move_releases_both_pods() {
    let mut world = settled();
    world.edit("a", move_to("q")).reconcile("a");
    assert_eq!(world.edit("a", deleted()).reconcile("a"), "p q a");
}

#[test]
fn a_target_that_dies_while_the_source_is_held_leaves_the_claim_its_source() {
    let mut world = settled();
    world.edit("a", move_to("q")).reconcile("a");
    world.remove("q").reconcile("a");
    assert_eq!(
        [world.says("a"), world.state("p")],
        ["Bound p PodGone", "Bound a"]
    );
}

#[test]
fn a_claim_that_names_one_of_matrixones_pods_still_reports_the_loss_of_its_own() {
    let mut world = settled();
    world
        .edit("q", labels(json!({"matrixorigin.io/component": "CNSet"})))
        .edit("a", move_to("q"))
        .reconcile("a");
    assert_eq!(world.says("a"), "Bound p PodUnavailable");
    world.remove("p").reconcile("a");
    assert_eq!(world.says("a"), "Pending - PodUnavailable");
}

#[test]
fn an_outdated_pod_is_not_handed_over_and_a_deleted_claim_that_lingers_has_no_address() {
    let mut world = settled();
    world
        .edit(
            "a",
            json!({"metadata": {"finalizers": ["example.com/theirs"]}}),
        )
        .reconcile("a");
    world.add_claim("b", json!({"podName": "p"})).reconcile("b");
    world
        .edit("p", labels(json!({keys::OUTDATED: "y"})))
        .edit("a", deleted())
        .reconcile("a");
    assert_eq!(world.state("p"), "Draining");
    assert_eq!(
        json!([
            world.json("a")["status"]["phase"],
            world.json("a")["status"]["podIP"]
        ]),
        json!(["Lost", null])
    );
}

#[test]
fn a_target_that_has_ended_is_released_once_the_status_names_the_source_again() {
    let mut world = settled();
    world.edit("a", move_to("q")).reconcile("a");
    assert_eq!(
        world
            .edit("q", json!({"status": {"phase": "Failed"}}))
            .reconcile("a"),
        "status q"
    );
    assert_eq!(
        [world.says("a"), world.state("p"), world.state("q")],
        ["Bound p PodEnded", "Bound a", "Draining"]
    );
}

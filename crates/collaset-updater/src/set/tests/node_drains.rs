//! Replacing the pods of a drained node.

use drover_runtime::drain;

use super::*;

fn protected(replicas: usize) -> World {
    let mut world = World::with_flags(replicas, &["--watch-nodes"]);
    world.cluster.create("Node", "/x", json!({}));
    world
        .edit("onNodeDrain", json!("Replace"))
        .settle()
        .schedule(&["x", "y"][..replicas]);
    world
}

fn cordon(world: &mut World, is_cordoned: bool) -> &mut World {
    world.cluster.patch(
        "Node",
        "/x",
        json!({"spec": {"unschedulable": is_cordoned}}),
    );
    world.edit("onNodeDrain", json!("Replace")).settle()
}

fn is_protected(pod: &Value) -> bool {
    !pod.label_value(drain::LABEL).is_empty()
}

#[test]
fn a_pod_on_a_cordoned_node_is_deleted_only_once_its_replacement_serves() {
    let mut world = protected(2);
    assert_eq!(
        world.all("PodDisruptionBudget")[0].at("/spec/minAvailable"),
        2
    );
    cordon(&mut world, true).assert_clean();
    assert_eq!((world.ids(), world.fewest_ready()), (vec!["1", "2"], 2));
    assert!(world.members().into_iter().all(is_protected));
    world.edit("onNodeDrain", json!("Evict")).settle();
    assert!(world.all("PodDisruptionBudget").is_empty() && !is_protected(world.pod(1)));
}

#[test]
fn a_replacement_that_does_not_start_is_given_up_at_the_deadline_or_by_an_uncordon() {
    for is_uncordoned in [false, true] {
        let mut world = protected(1);
        world.has_node = false;
        assert_eq!(
            cordon(&mut world, true).wait(590).settle().ids(),
            ["0", "1"]
        );
        assert!(is_protected(world.pod(0)));
        cordon(world.wait(11), !is_uncordoned);
        assert_eq!(
            (world.ids(), is_protected(world.pod(0))),
            (vec!["0"], is_uncordoned)
        );
    }
}

#[test]
fn a_pod_gets_no_second_budget_and_is_still_replaced() {
    let mut world = protected(1);
    world
        .create(
            "PodDisruptionBudget",
            "own",
            json!({"spec": {"selector": {}}}),
        )
        .settle();
    assert_eq!(
        (
            world.all("PodDisruptionBudget").len(),
            is_protected(world.pod(0))
        ),
        (1, false)
    );
    assert_eq!(cordon(&mut world, true).ids(), ["1"]);
}

#[test]
fn a_set_that_cannot_move_its_pods_says_so_and_holds_up_no_drain() {
    let mut unwatched = World::new(1);
    let mut with_pvcs = World::with_flags(1, &["--watch-nodes"]);
    with_pvcs.edit("volumeClaimTemplates", pvc_template("1Gi"));
    for (world, reason) in [
        (&mut unwatched, "NodesNotWatched"),
        (&mut with_pvcs, "CannotMove"),
    ] {
        world
            .edit("onNodeDrain", json!("Replace"))
            .settle()
            .assert_clean();
        assert!(world.warnings().contains(reason) && world.all("PodDisruptionBudget").is_empty());
    }
    let mut invalid = protected(1);
    invalid.edit("selector", Value::Null).settle();
    assert!(invalid.all("PodDisruptionBudget").is_empty());
}

#[test]
fn cancelled_replacements_do_not_let_their_pods_exceed_max_unavailable() {
    let mut world = protected(2);
    world.schedule(&["x", "x"]).has_node = false;
    cordon(&mut world, true)
        .container(json!({"image": "a", "command": ["x"]}))
        .settle();
    let is_in_service = |pod: &&Value| pod.is(crate::model::traffic::READINESS_GATE);
    cordon(&mut world, false);
    assert_eq!(
        [world.pod(0), world.pod(1)]
            .into_iter()
            .filter(is_in_service)
            .count(),
        1
    );
}

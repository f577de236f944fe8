//! Pulling images before pods leave service.

use super::*;

fn on_nodes(nodes: &[&str]) -> World {
    let mut world = World::settled(nodes.len());
    world.schedule(nodes);
    world
}

fn pull_pods(world: &World) -> Vec<&Value> {
    let mut pods = world.all("Pod");
    pods.retain(|pod| !pod.label_value(keys::PRE_PULL_LABEL).is_empty());
    pods
}

#[test]
fn each_node_gets_one_pull_pod_that_is_gone_afterwards() {
    let mut world = on_nodes(&["x", "y", "x"]);
    world.image("b").settle().assert_clean();
    assert_eq!(
        (
            world.writes_like("create Pod s-pull-"),
            pull_pods(&world).len()
        ),
        (2, 0)
    );
    world
        .container(json!({"image": "b", "command": ["x"]}))
        .settle()
        .assert_clean();
    assert_eq!(world.writes_like("create Pod s-pull-"), 0);
}

#[test]
fn a_wrong_image_takes_no_pod_down_and_reaches_no_successor() {
    let mut world = on_nodes(&["x"]);
    world.edit("template.spec.imagePullSecrets", json!([{"name": "key"}]));
    world.image("bad").settle().wait(7200).settle();
    world.assert_ready_condition_contains(
        "ImagePullBackOff: 1 of 1 pods are available, 0 updated; node x cannot pull bad",
    );
    assert_eq!(
        (world.writes_like("update Pod"), world.fewest_ready()),
        (0, 1)
    );
    let pull_pod = pull_pods(&world)[0];
    assert_eq!(
        (
            pull_pod.text("/spec/imagePullSecrets/0/name"),
            pull_pod.label_value("app")
        ),
        ("key", "")
    );

    assert_eq!(world.lose_pod(0).settle().images(), ["a"]);
    world.schedule(&["y"]).image("b").settle().assert_clean();
    assert!(pull_pods(&world).is_empty());
}

#[test]
fn a_pod_that_is_draining_for_one_image_goes_back_into_service_for_a_wrong_one() {
    let mut world = on_nodes(&["x"]);
    world
        .edit("updateStrategy.operationDelaySeconds", json!(60))
        .image("b")
        .settle();
    assert!(!world.pod(0).is("Ready"));
    world.image("bad").settle().wait(60).settle();
    assert_eq!(world.images(), ["a"]);
    assert!(world.pod(0).is_clean(), "{:#}", world.pod(0));
}

#[test]
fn the_update_goes_on_and_says_so_if_no_pull_pod_is_allowed() {
    for answer in ["exceeded quota: pods", "denied by policy"] {
        let mut world = on_nodes(&["x", "y"]);
        world.refuse(403, answer, |write| write.name.contains("-pull-"));
        world.image("b").settle().assert_clean();
        assert_eq!(world.count("b"), 2);
        let warnings = world.warnings();
        assert!(
            warnings.contains("PrePullSkipped") && warnings.contains(answer),
            "{warnings}"
        );
    }
}

#[test]
fn a_node_that_reports_nothing_is_given_up_after_the_timeout() {
    let mut world = on_nodes(&["x"]);
    world
        .image("slow")
        .settle()
        .wait(590)
        .settle()
        .assert_ready_condition_contains("PullingImages: ");
    assert_eq!(world.wait(11).settle().images(), ["slow"]);
}

#[test]
fn only_ten_nodes_pull_at_once_and_the_feature_can_be_turned_off() {
    let nodes = Vec::from_iter((0..12).map(|number| format!("node-{number}")));
    let mut world = on_nodes(&Vec::from_iter(nodes.iter().map(String::as_str)));
    assert_eq!(pull_pods(world.image("slow").settle()).len(), 10);
    world
        .edit("updateStrategy.prePull.enabled", json!(false))
        .settle();
    assert_eq!((pull_pods(&world).len(), world.count("slow")), (0, 3));
}

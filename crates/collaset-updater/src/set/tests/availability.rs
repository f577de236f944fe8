//! What keeps pods available during an update: `maxSurge`, `minReadySeconds` and PodDisruptionBudgets.

use super::*;

#[test]
fn with_a_surge_pod_no_capacity_is_lost_and_the_replicas_keep_their_ids() {
    for (replicas, policy, keeps_uids) in [(1, "", true), (3, "", true), (3, "Recreate", false)] {
        let mut world = World::settled(replicas);
        let (uids, ids) = (world.uids(), world.ids().join(","));
        world
            .edit(POLICY, json!(policy))
            .edit(MAX_SURGE, json!(1))
            .image("b")
            .settle()
            .assert_clean();
        assert_eq!(
            (world.fewest_ready(), world.most_pods()),
            (replicas, replicas + 1)
        );
        assert_eq!((world.count("b"), world.ids().join(",")), (replicas, ids));
        assert_eq!(
            (world.uids() == uids, world.entries().len()),
            (keeps_uids, replicas)
        );
    }
}

#[test]
fn a_surge_pod_that_fails_takes_no_replica_down_and_is_not_counted() {
    let mut world = World::settled(2);
    world
        .edit(MAX_SURGE, json!("50%"))
        .edit(MAX_UNAVAILABLE, json!(0))
        .image("unready")
        .settle();
    let status = &world.set()["status"];
    assert_eq!(
        (&status["replicas"], &status["surgeReplicas"]),
        (&json!(2), &json!(1))
    );
    assert_eq!(
        (world.images(), world.fewest_ready()),
        (vec!["a", "a", "unready"], 2)
    );
    world.image("c").settle().assert_clean();
    assert_eq!(
        (world.count("c"), world.fewest_ready(), world.most_pods()),
        (2, 2, 3)
    );
}

#[test]
fn under_the_policy_replace_the_replacements_are_the_surge() {
    let mut world = World::settled(4);
    world
        .edit(POLICY, json!("Replace"))
        .edit(MAX_SURGE, json!(2))
        .edit(MAX_UNAVAILABLE, json!(0));
    world.image("b").settle().assert_clean();
    assert_eq!(
        (world.count("b"), world.fewest_ready(), world.most_pods()),
        (4, 4, 6)
    );
}

#[test]
fn a_surge_pod_becomes_a_replica_when_the_set_grows() {
    let mut world = World::settled(1);
    world
        .edit(MAX_SURGE, json!(1))
        .image("b")
        .run_until(|world| world.members().len() == 2);
    world.edit("replicas", json!(2)).settle().assert_clean();
    assert_eq!(world.ids(), ["0", "1"]);
}

#[test]
fn a_surge_is_refused_if_its_pods_would_serve_from_empty_pvcs() {
    let mut world = with_pvcs(1);
    world.settle().edit(MAX_SURGE, json!(1)).image("b").settle();
    world.assert_ready_condition_contains("maxSurge: needs claimUpdatePolicy: Recreate");
    assert_eq!(world.images(), ["a"]);
}

#[test]
fn each_pod_must_stay_ready_before_the_next_is_updated() {
    let mut world = World::settled(2);
    world
        .wait(30)
        .edit("minReadySeconds", json!(10))
        .image("b")
        .settle();
    world.assert_ready_condition_contains("1 of 2 pods are available, 0 updated");
    world.assert_ready_condition_contains("minReadySeconds");
    assert_eq!(world.wait(8).settle().count("b"), 1);
    assert_eq!(world.wait(2).settle().count("b"), 2);
    assert_ne!(
        world.set().text("/status/currentRevision"),
        updated_revision(&world)
    );
    world.wait(10).settle().assert_clean();
    assert_eq!(
        world.set().text("/status/currentRevision"),
        updated_revision(&world)
    );
}

fn budget(allowed: u8, desired: u8, expected: u8) -> Value {
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": allowed, "desiredHealthy": desired, "expectedPods": expected});
    json!({"spec": {"selector": {"matchLabels": {"app": "s"}}}, "status": status})
}

#[test]
fn a_budget_limits_an_update_even_if_its_status_lags() {
    let mut world = World::settled(4);
    world.create("PodDisruptionBudget", "b", budget(1, 3, 4));
    world
        .edit(MAX_UNAVAILABLE, json!("100%"))
        .image("b")
        .settle()
        .assert_clean();
    assert_eq!((world.count("b"), world.fewest_ready()), (4, 3));
}

#[test]
fn a_budget_that_other_pods_have_used_up_holds_the_update_and_is_named() {
    let mut world = World::settled(2);
    world
        .create("PodDisruptionBudget", "shared", budget(0, 3, 4))
        .image("b")
        .settle();
    world.assert_ready_condition_contains("DisruptionBudget: ");
    world.assert_ready_condition_contains("the PodDisruptionBudget shared");
    assert_eq!(world.count("b"), 0);
    world
        .patch("PodDisruptionBudget", "shared", budget(1, 3, 4))
        .settle()
        .assert_clean();
}

#[test]
fn a_percentage_partition_follows_the_replicas() {
    let mut world = World::settled(4);
    world.edit(PARTITION, json!("70%")).image("b").settle();
    assert_eq!(world.count("b"), 1);
    assert_eq!(world.edit("replicas", json!(10)).settle().count("b"), 3);
}

#[test]
fn a_service_name_gives_each_pod_a_dns_name() {
    let mut world = World::settled(2);
    world
        .edit("serviceName", json!("peers"))
        .settle()
        .assert_clean();
    let spec = &world.pod(1)["spec"];
    assert_eq!([&spec["hostname"], &spec["subdomain"]], ["s-1", "peers"]);
}

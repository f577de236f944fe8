//! Writes that the API server refuses, and names that are taken.

use super::*;

const QUOTA: &str = "exceeded quota: pods";

#[test]
fn a_refused_dry_run_keeps_all_pods_in_service() {
    let mut world = World::settled(2);
    world.refuse(403, "not this image", |write| {
        write.kind == "Pod" && write.verb == Verb::Update && write.object.image() == "b"
    });
    world
        .edit(MAX_UNAVAILABLE, json!("100%"))
        .image("b")
        .settle()
        .assert_ready_condition_contains("not this image");
    assert!(world.members().iter().all(|pod| pod.is_clean()));

    // The readiness gate of this pod has to become true although its update cannot start.
    let closed = json!({"status": {"conditions": []}});
    assert!(world.patch_pod(1, closed).settle().pod(1).is("Ready"));
    world.admit_all().wait(60).settle().assert_clean();
    assert_eq!(world.images(), ["b", "b"]);
}

#[test]
fn a_pod_whose_update_is_refused_after_the_drain_returns_to_service_until_the_retry() {
    for policy in ["", "Recreate"] {
        let mut world = World::settled(1);
        world.refuse(403, "not now", |write| {
            write.kind == "Pod"
                && !write.is_dry_run
                && (write.verb == Verb::Delete || write.object.image() == "b")
        });
        world
            .edit(POLICY, json!(policy))
            .image("b")
            .settle()
            .assert_ready_condition_contains("not now; the next attempt is at");
        assert!(world.set().is("Stalled") && world.pod(0).is_clean());
        assert_eq!(world.admit_all().wait(25).settle().images(), ["a"]);
        world.wait(5).settle().assert_clean();
        assert_eq!(world.images(), ["b"]);
    }
}

#[test]
fn a_resize_waits_for_a_quota_only_while_the_pod_is_in_service() {
    for (restart_policy, deletions) in [("NotRequired", 0), ("RestartContainer", 1)] {
        let container = |limit| {
            let mut container = memory(limit);
            container["resizePolicy"] =
                json!([{"resourceName": "memory", "restartPolicy": restart_policy}]);
            container
        };
        let mut world = World::new(1);
        world.container(container("1Gi")).settle();
        world.refuse(403, QUOTA, |write| {
            write.subresource.as_deref() == Some("resize")
        });
        world.container(container("2Gi")).settle();
        assert_eq!(world.writes_like("delete Pod"), deletions);
        assert!(world.pod(0).is("Ready"));
        world.admit_all().wait(60).settle().assert_clean();
    }
}

#[test]
fn a_resize_that_a_webhook_adjusts_is_completed() {
    let mut world = World::new(1);
    let before = world.container(memory("1Gi")).settle().uids();
    world.is_stepwise = false;
    world.cluster.admit(|write| {
        if write.subresource.as_deref() == Some("resize") {
            write.object["spec"]["containers"][0]["resources"]["limits"]["memory"] = json!("3Gi");
        }
        Ok(())
    });
    world.container(memory("2Gi")).settle().assert_clean();
    assert_eq!(world.uids(), before);
    assert_eq!(
        world
            .pod(0)
            .text("/spec/containers/0/resources/limits/memory"),
        "3Gi"
    );
}

#[test]
fn a_taken_pod_name_gets_another_suffix() {
    let mut world = World::new(1);
    world
        .run_until(|world| !world.entries().is_empty())
        .is_stepwise = false;
    let name = format!("s-{}", world.entries()[0].text("/data/drover.dev~1suffix"));
    world.has_node = false;
    world.create("Pod", &name, json!({})).settle();
    assert_ne!(world.pod(0).object_name(), name);
    assert_eq!(world.warnings(), "");
}

#[test]
fn a_revision_name_that_a_foreign_object_has_raises_the_collision_count() {
    let name = World::settled(0).all("ControllerRevision")[0]
        .object_name()
        .to_owned();
    let mut world = World::new(1);
    world.is_stepwise = false;
    world
        .create("ControllerRevision", &name, json!({}))
        .settle()
        .assert_clean();
    assert_eq!(world.set()["status"]["collisionCount"], 1);
}

#[test]
fn new_instances_whose_old_revision_is_refused_move_to_the_updated_one() {
    for (message, images) in [("not this image", &["a", "b"][..]), (QUOTA, &["a"])] {
        let mut world = World::settled(1);
        world.edit(PARTITION, json!(2)).image("b").settle();
        world.refuse(403, message, |write| {
            (write.verb, &*write.kind) == (Verb::Create, "Pod") && write.object.image() == "a"
        });
        assert_eq!(world.edit("replicas", json!(2)).settle().images(), images);
    }
}

#[test]
fn a_refused_revision_does_not_delay_a_lost_pod_of_another_revision() {
    let mut world = World::settled(1);
    world.edit(PARTITION, json!(1)).image("b").settle();
    world.refuse(403, "not this image", |write| {
        (write.verb, &*write.kind) == (Verb::Create, "Pod") && write.object.image() == "b"
    });
    world
        .edit("replicas", json!(2))
        .settle()
        .assert_ready_condition_contains("not this image");
    assert_eq!(world.set().condition("Scale")["reason"], "ScaleOutFailed");
    assert_eq!(world.lose_pod(0).settle().images(), ["a"]);
}

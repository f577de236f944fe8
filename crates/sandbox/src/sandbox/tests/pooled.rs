//! A sandbox that takes its pods from a pool.

use super::*;

#[test]
fn a_grant_is_published_by_one_write() {
    let sandbox = merged(pooled("s", 2), json!({"spec": {"taskTemplate": {}}}));
    let mut world = World::pooled(sandbox, &["a", "b", "c"].map(pool_pod));
    let grants = json!({"grants": {"s-uid": {"name": "s", "at": 0, "pods": {"a": 0, "c": 0}}}});
    world.cluster.patch(
        "Pool",
        "p",
        annotated(json!({}), "drover.dev/ledger", grants),
    );
    assert_eq!(
        Vec::from_iter(world.settle().iter().map(ToString::to_string)),
        ["update BatchSandbox s", "update BatchSandbox s/status"]
    );
    assert_eq!(
        world.annotation(ALLOC_STATUS_ANNOTATION),
        json!({"pods": ["a", "c"], "poolRef": "p"})
    );
    assert_eq!(world.endpoints(), json!(["10.0.0.97", "10.0.0.99"]));
    assert_eq!(
        world.sandbox()["metadata"]["finalizers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_new_pod_takes_the_index_of_a_lost_one() {
    let mut world = holding(pooled("s", 2), &["a", "b"]);
    world
        .patch_pod("a", json!({"status": {"phase": "Failed"}}))
        .run();
    assert_eq!(world.lists(), json!([["", "b"], null, null]));
    assert_eq!(world.endpoints(), json!(["10.0.0.98"]));
    world.add_pool_pod(held_pod("c", "s")).run();
    assert_eq!(world.lists(), json!([["c", "b"], null, null]));
    assert_eq!(
        world.message("PodReplaced"),
        "pods lost with their files: 1; the last was a"
    );
}

#[test]
fn the_highest_indexes_and_late_grants_are_released_and_then_unlisted() {
    let sandbox = listing(pooled("s", 1), ALLOC_STATUS_ANNOTATION, &["b", "a"]);
    let mut world = holding(sandbox, &["a", "b", "c"]);
    assert_eq!(world.lists(), json!([["b"], ["a", "c"], null]));
    world
        .patch_pod("a", held_pod("a", "other"))
        .remove_pod("c")
        .run();
    assert_eq!(world.lists(), json!([["b"], null, null]));
    assert_eq!(world.types(), "Ready AllReady");
}

#[test]
fn a_sandbox_holds_only_the_pods_that_a_pool_has_granted_to_it() {
    let owner = json!({"apiVersion": "v", "kind": "BatchSandbox", "name": "p", "uid": "e", "controller": true});
    let planted = merged(
        held_pod("x", "s"),
        json!({"metadata": {"ownerReferences": [owner]}}),
    );
    let sandbox = listing(pooled("s", 3), ALLOC_STATUS_ANNOTATION, &["a", "x"]);
    let mut world = World::pooled(sandbox, &[held_pod("a", "other"), planted]);
    assert_eq!(world.run(), NONE);
    assert_eq!(
        (world.lists(), world.status().replicas),
        (json!([null, null, null]), 0)
    );
    assert!(!world.types().contains("PodReplaced"));
}

#[test]
fn nothing_is_written_while_the_pool_has_yet_to_adopt_a_listed_pod() {
    for sandbox in [pooled("s", 1), deleting(pooled("s", 1), POOL_FINALIZER)] {
        let mut world = World::pooled(
            listing(sandbox, ALLOC_STATUS_ANNOTATION, &["a"]),
            &[pool_pod("a")],
        );
        let before = world.sandbox();
        assert_eq!((world.run(), world.sandbox()), (vec![], before));
        assert!(world.is_due_after(Duration::from_secs(1)));
    }
}

#[test]
fn a_wait_is_reported_only_if_no_grant_is_imminent() {
    // The results are the conditions at first, and those after a deadline if there is one.
    let wait = |status: Value| {
        let mut world = World::pooled(pooled("s", 1), &[]);
        let empty = json!({"revision": "", "total": 9, "allocated": 0, "available": 0});
        world
            .cluster
            .patch("Pool", "p", json!({"status": merged(empty, status)}));
        world.run();
        let first = world.sandbox()["status"].is_object().then(|| world.types());
        (first, world.is_due_after(MINUTE).then(|| world.types()))
    };
    let waiting = Some("Progressing Reconciling".to_owned());
    assert_eq!(wait(json!({"available": 1})), (None, waiting.clone()));
    assert_eq!(wait(json!({})), (waiting, None));
    assert_eq!(
        wait(json!({"allocated": 9})),
        (
            Some("Progressing PoolAllocationPending Reconciling".into()),
            None
        )
    );
}

#[test]
fn the_write_that_releases_a_surplus_pod_withdraws_its_address() {
    let mut world = holding(pooled("s", 2), &["a", "b"]);
    let first = world
        .patch(json!({"spec": {"replicas": 1}}))
        .settle()
        .remove(0)
        .object;
    assert_eq!(lists(&first), json!([["a"], ["b"], null]));
    assert_eq!(
        annotation(&first, ENDPOINTS_ANNOTATION),
        json!(["10.0.0.97"])
    );
}

#[test]
fn a_pod_that_the_current_pool_does_not_control_is_deleted_by_the_sandbox() {
    let orphan = merged(
        held_pod("a", "s"),
        json!({"metadata": {"ownerReferences": null}}),
    );
    let sandbox = listing(pooled("s", 1), ALLOC_STATUS_ANNOTATION, &["a"]);
    let mut world = World::pooled(deleting(sandbox, POOL_FINALIZER), &[orphan]);
    assert_eq!(world.run(), ["delete Pod a"]);
}

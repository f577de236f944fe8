//! A sandbox that takes its pods from a pool.

use super::*;

#[test]
fn a_grant_is_delivered_by_one_write() {
    let sandbox = merged(pooled("s", 2), json!({"spec": {"taskTemplate": {}}}));
    let mut scene = Scene::pooled(sandbox, &[pool_pod("a"), pool_pod("b"), pool_pod("c")]);
    let grants = json!({"grants": {"s-uid": {"name": "s", "at": 0, "pods": {"a": 0, "c": 0}}}});
    scene.pool = Some(annotated(
        scene.pool.take().unwrap(),
        "drover.dev/ledger",
        grants,
    ));
    let plan = decide::plan(&scene.observe(), NOW);
    assert_eq!(described(&plan), ["update BatchSandbox s"]);
    scene.sandbox = merged(
        scene.sandbox.take(),
        plan.writes().next().unwrap().body().clone(),
    );
    assert_eq!(described(&decide::plan(&scene.observe(), NOW)), [""; 0]);
    assert_eq!(
        scene.annotation(STATUS),
        json!({"pods": ["a", "c"], "poolRef": "p"})
    );
    assert_eq!(
        scene.annotation(ENDPOINTS_ANNOTATION),
        json!(["10.0.0.97", "10.0.0.99"])
    );
    assert_eq!(
        scene.sandbox["metadata"]["finalizers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_new_pod_takes_the_index_of_a_lost_one() {
    let mut scene = Scene::pooled(pooled("s", 2), &[held_pod("a", "s"), held_pod("b", "s")]);
    scene.pass();
    scene.pool_pods[0]["status"]["phase"] = json!("Failed");
    scene.pass();
    assert_eq!(
        (scene.lists(), scene.annotation(ENDPOINTS_ANNOTATION)),
        (json!([["", "b"], null, null]), json!(["10.0.0.98"]))
    );
    scene.pool_pods.push(held_pod("c", "s"));
    scene.pass();
    assert_eq!(scene.lists(), json!([["c", "b"], null, null]));
    assert_eq!(
        message(&scene.status(), "PodReplaced"),
        "pods lost with their files: 1; the last was a"
    );
}

#[test]
fn the_highest_indexes_and_grants_that_came_too_late_are_given_back_and_forgotten() {
    let mut scene = Scene::pooled(
        listing(pooled("s", 1), STATUS, &["b", "a"]),
        &["a", "b", "c"].map(|pod| held_pod(pod, "s")),
    );
    scene.pass();
    assert_eq!(scene.lists(), json!([["b"], ["a", "c"], null]));
    scene.pool_pods = vec![held_pod("b", "s"), held_pod("a", "other")];
    scene.pass();
    assert_eq!(
        (scene.lists(), types(&scene.status())),
        (json!([["b"], null, null]), vec!["Ready", "AllReady"])
    );
}

#[test]
fn only_the_pool_can_make_a_pod_the_sandboxs() {
    let planted = merged(
        held_pod("x", "s"),
        json!({"metadata": {"ownerReferences": [{"apiVersion": "v", "kind": "BatchSandbox", "name": "p", "uid": "e", "controller": true}]}}),
    );
    let mut scene = Scene::pooled(
        listing(pooled("s", 3), STATUS, &["a", "x"]),
        &[held_pod("a", "other"), planted],
    );
    assert_eq!(scene.pass(), [""; 0]);
    assert_eq!(
        (scene.lists(), scene.status().replicas),
        (json!([null, null, null]), 0)
    );
    assert!(!types(&scene.status()).contains(&"PodReplaced"));
}

#[test]
fn nothing_is_written_while_the_pool_has_yet_to_adopt_a_listed_pod() {
    for sandbox in [
        pooled("s", 1),
        terminating(merged(
            pooled("s", 1),
            json!({"metadata": {"finalizers": [crate::api::POOL_FINALIZER]}}),
        )),
    ] {
        let mut scene = Scene::pooled(listing(sandbox, STATUS, &["a"]), &[pool_pod("a")]);
        let before = scene.sandbox.clone();
        scene.pass();
        assert_eq!(scene.sandbox, before);
        assert!(decide::plan(&scene.observe(), NOW).deadline().is_some());
    }
}

#[test]
fn a_wait_is_told_only_once_it_is_real() {
    let wait = |status: Value| {
        let mut scene = Scene::pooled(pooled("s", 1), &[]);
        let status = merged(
            json!({"revision": "", "total": 9, "allocated": 0, "available": 0}),
            status,
        );
        scene.pool = Some(merged(
            scene.pool.take().unwrap(),
            json!({"status": status}),
        ));
        let observed = scene.observe();
        let when = decide::plan(&observed, NOW).deadline();
        let told = |now| status::status(&observed, &[], now).map(|status| types(&status).join(" "));
        (told(NOW), when.and_then(told))
    };
    assert_eq!(
        wait(json!({"available": 1})),
        (None, Some("Progressing Reconciling".into()))
    );
    assert_eq!(
        wait(json!({})),
        (Some("Progressing Reconciling".into()), None)
    );
    assert_eq!(
        wait(json!({"allocated": 9})),
        (
            Some("Progressing PoolAllocationPending Reconciling".into()),
            None
        )
    );
}

#[test]
fn the_write_that_gives_back_a_surplus_pod_withdraws_its_address() {
    let mut scene = Scene::pooled(pooled("s", 2), &[held_pod("a", "s"), held_pod("b", "s")]);
    scene.pass();
    let plan = decide::plan(&scene.edit(json!({"spec": {"replicas": 1}})).observe(), NOW);
    scene.edit(plan.writes().next().unwrap().body().clone());
    assert_eq!(
        (scene.lists(), scene.annotation(ENDPOINTS_ANNOTATION)),
        (json!([["a"], ["b"], null]), json!(["10.0.0.97"]))
    );
}

#[test]
fn a_pod_that_its_pools_namesake_does_not_control_is_deleted_by_the_sandbox() {
    let orphan = merged(
        held_pod("a", "s"),
        json!({"metadata": {"ownerReferences": null}}),
    );
    let sandbox = merged(
        pooled("s", 1),
        json!({"metadata": {"finalizers": [crate::api::POOL_FINALIZER]}}),
    );
    assert_eq!(
        Scene::pooled(terminating(listing(sandbox, STATUS, &["a"])), &[orphan]).pass(),
        ["delete Pod a"]
    );
}

//! A sandbox that takes its pods from a pool.

use super::*;

#[test]
fn a_grant_is_published_by_one_write() {
    let sandbox = merged(pooled("s", 2), json!({"spec": {"taskTemplate": {}}}));
    let mut fixture = Fixture::pooled(sandbox, &[pool_pod("a"), pool_pod("b"), pool_pod("c")]);
    let grants = json!({"grants": {"s-uid": {"name": "s", "at": 0, "pods": {"a": 0, "c": 0}}}});
    fixture.pool = Some(annotated(
        fixture.pool.take().unwrap(),
        "drover.dev/ledger",
        grants,
    ));
    let plan = plan_at(&fixture.observe(), NOW);
    assert_eq!(described(&plan), ["update BatchSandbox s"]);
    fixture.sandbox = merged(
        fixture.sandbox.take(),
        plan.writes().next().unwrap().body().clone(),
    );
    assert_eq!(described(&plan_at(&fixture.observe(), NOW)), [""; 0]);
    assert_eq!(
        fixture.annotation(STATUS),
        json!({"pods": ["a", "c"], "poolRef": "p"})
    );
    assert_eq!(
        fixture.annotation(ENDPOINTS_ANNOTATION),
        json!(["10.0.0.97", "10.0.0.99"])
    );
    assert_eq!(
        fixture.sandbox["metadata"]["finalizers"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_new_pod_takes_the_index_of_a_lost_one() {
    let mut fixture = Fixture::pooled(pooled("s", 2), &[held_pod("a", "s"), held_pod("b", "s")]);
    fixture.reconcile();
    fixture.pool_pods[0]["status"]["phase"] = json!("Failed");
    fixture.reconcile();
    assert_eq!(
        (fixture.lists(), fixture.annotation(ENDPOINTS_ANNOTATION)),
        (json!([["", "b"], null, null]), json!(["10.0.0.98"]))
    );
    fixture.pool_pods.push(held_pod("c", "s"));
    fixture.reconcile();
    assert_eq!(fixture.lists(), json!([["c", "b"], null, null]));
    assert_eq!(
        message(&fixture.status(), "PodReplaced"),
        "pods lost with their files: 1; the last was a"
    );
}

#[test]
fn the_highest_indexes_and_late_grants_are_released_and_then_unlisted() {
    let mut fixture = Fixture::pooled(
        listing(pooled("s", 1), STATUS, &["b", "a"]),
        &["a", "b", "c"].map(|pod| held_pod(pod, "s")),
    );
    fixture.reconcile();
    assert_eq!(fixture.lists(), json!([["b"], ["a", "c"], null]));
    fixture.pool_pods = vec![held_pod("b", "s"), held_pod("a", "other")];
    fixture.reconcile();
    assert_eq!(
        (fixture.lists(), types(&fixture.status())),
        (json!([["b"], null, null]), vec!["Ready", "AllReady"])
    );
}

#[test]
fn a_sandbox_holds_only_the_pods_that_a_pool_has_granted_to_it() {
    let planted = merged(
        held_pod("x", "s"),
        json!({"metadata": {"ownerReferences": [{"apiVersion": "v", "kind": "BatchSandbox", "name": "p", "uid": "e", "controller": true}]}}),
    );
    let mut fixture = Fixture::pooled(
        listing(pooled("s", 3), STATUS, &["a", "x"]),
        &[held_pod("a", "other"), planted],
    );
    assert_eq!(fixture.reconcile(), [""; 0]);
    assert_eq!(
        (fixture.lists(), fixture.status().replicas),
        (json!([null, null, null]), 0)
    );
    assert!(!types(&fixture.status()).contains(&"PodReplaced"));
}

#[test]
fn nothing_is_written_while_the_pool_has_yet_to_adopt_a_listed_pod() {
    for sandbox in [
        pooled("s", 1),
        terminating(merged(
            pooled("s", 1),
            json!({"metadata": {"finalizers": [drover_api::sandbox::POOL_FINALIZER]}}),
        )),
    ] {
        let mut fixture = Fixture::pooled(listing(sandbox, STATUS, &["a"]), &[pool_pod("a")]);
        let before = fixture.sandbox.clone();
        fixture.reconcile();
        assert_eq!(fixture.sandbox, before);
        assert!(plan_at(&fixture.observe(), NOW).deadline().is_some());
    }
}

#[test]
fn a_wait_is_reported_only_if_no_grant_is_imminent() {
    let wait = |status: Value| {
        let mut fixture = Fixture::pooled(pooled("s", 1), &[]);
        let status = merged(
            json!({"revision": "", "total": 9, "allocated": 0, "available": 0}),
            status,
        );
        fixture.pool = Some(merged(
            fixture.pool.take().unwrap(),
            json!({"status": status}),
        ));
        let observed = fixture.observe();
        let when = plan_at(&observed, NOW).deadline();
        let reported = |now| status_at(&observed, &[], now).map(|status| types(&status).join(" "));
        (reported(NOW), when.and_then(reported))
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
fn the_write_that_releases_a_surplus_pod_withdraws_its_address() {
    let mut fixture = Fixture::pooled(pooled("s", 2), &[held_pod("a", "s"), held_pod("b", "s")]);
    fixture.reconcile();
    let plan = plan_at(
        &fixture.edit(json!({"spec": {"replicas": 1}})).observe(),
        NOW,
    );
    fixture.edit(plan.writes().next().unwrap().body().clone());
    assert_eq!(
        (fixture.lists(), fixture.annotation(ENDPOINTS_ANNOTATION)),
        (json!([["a"], ["b"], null]), json!(["10.0.0.97"]))
    );
}

#[test]
fn a_pod_that_the_current_pool_does_not_control_is_deleted_by_the_sandbox() {
    let orphan = merged(
        held_pod("a", "s"),
        json!({"metadata": {"ownerReferences": null}}),
    );
    let sandbox = merged(
        pooled("s", 1),
        json!({"metadata": {"finalizers": [drover_api::sandbox::POOL_FINALIZER]}}),
    );
    assert_eq!(
        Fixture::pooled(terminating(listing(sandbox, STATUS, &["a"])), &[orphan]).reconcile(),
        ["delete Pod a"]
    );
}

//! Which sandbox gets which pod, and when the pod is marked.

use std::sync::Arc;

use drover_api::sandbox::{
    ALLOC_RELEASE_ANNOTATION, ALLOC_RELEASED_ANNOTATION, BatchSandboxStatus, SandboxPhase,
};

use drover_runtime::{Key, Verb, testing::NAMESPACE};

use super::*;

/// A pool with grants, each of which is a sandbox, a pod and an age in seconds.
fn pool_with(grants: &[(&str, &str, i64)]) -> Value {
    let mut ledger = json!({});
    for &(name, pod, age) in grants {
        ledger["grants"][format!("{name}-uid")] =
            json!({"name": name, "at": START.as_second() - age, "pods": {pod: 0}});
    }
    annotated(pool([0, 9, 0, 9]), LEDGER_ANNOTATION, ledger)
}

/// `sandbox`, created earlier than one from [`pooled`].
fn older(sandbox: Value) -> Value {
    merged(
        sandbox,
        json!({"metadata": {"creationTimestamp": "1970-01-01T00:00:00Z"}}),
    )
}

#[test]
fn the_oldest_waiter_is_served_first_and_as_fully_as_can_be() {
    let expired = json!({"spec": {"expireTime": START.to_string()}});
    let sandboxes = [
        merged(pooled("e", 1), expired),
        being_deleted(pooled("t", 1)),
        pooled("n", 2),
        older(pooled("z", 2)),
    ];
    let pods = [
        pool_pod("a"),
        pool_pod("b"),
        pool_pod("c"),
        unready("d"),
        held_pod("e", "gone"),
    ];
    let mut cluster = cluster(&pool([0, 9, 0, 9]), &pods, &sandboxes);

    // No pod is written until the grants are stored.
    cluster.refuse(Verb::Update, "Pool", 500, "etcd is unavailable");
    assert_eq!(writes(&mut cluster), NO_WRITES);
    assert_eq!(writes(cluster.admit_all().wait(1))[0], "update Pool p");
    let grants = &ledger(&cluster)["grants"];
    assert_eq!(grants["z-uid"]["pods"], json!({"a": 0, "b": 0}));
    assert_eq!(grants["n-uid"]["pods"], json!({"c": 0}));
}

#[test]
fn an_unpublished_pod_is_marked_after_a_while_and_then_leaves_the_ledger() {
    let sandboxes = [pooled("s", 1), pooled("next", 0)];
    let mut cluster = cluster(&pool_with(&[("s", "a", 0)]), &[pool_pod("a")], &sandboxes);
    assert_eq!(writes(cluster.settle().wait(9)), NO_WRITES);
    assert_eq!(writes(cluster.wait(1)), ["update Pod a", "update Pool p"]);
    assert_eq!(holder(&cluster, "a"), "s");
    assert_eq!(ledger(&cluster), json!({"epoch": 0}));
}

#[test]
fn a_granted_pod_is_deleted_if_its_holder_vanishes_before_it_is_marked() {
    let mut cluster = cluster(&pool_with(&[("s", "a", 0)]), &[pool_pod("a")], &[]);
    assert_eq!(writes(&mut cluster), ["delete Pod a", "update Pool p"]);
    assert!(
        cluster
            .take_requests()
            .contains(&"GET batchsandboxes s".into())
    );
}

#[test]
fn marking_waits_a_while_for_other_sandboxes_to_publish_their_pods() {
    let status = BatchSandboxStatus {
        phase: Some(SandboxPhase::Succeed),
        ..Default::default()
    };
    let sandboxes = [
        merged(listing_a("s"), json!({"status": status})),
        pooled("t", 1),
    ];
    let writes = |[served, waiting]: [i64; 2]| {
        let pool = pool_with(&[("s", "a", served), ("t", "b", waiting)]);
        writes_for(&pool, &["a", "b"].map(pool_pod), &sandboxes)
    };
    assert_eq!(writes([0, 0]), NO_WRITES);
    assert_eq!(writes([10, 0]), ["update Pod a", "update Pool p"]);
    assert_eq!(
        writes([0, 10]),
        ["update Pod a", "update Pod b", "update Pool p"]
    );
}

#[test]
fn the_older_of_two_sandboxes_that_list_a_pod_adopts_it_unless_it_has_released_it() {
    let adopter = |pod: Value, first: Value| {
        let sandboxes = [listing_a("newer"), older(first)];
        holder(
            cluster(&pool([0, 9, 0, 1]), &[pod], &sandboxes).settle(),
            "a",
        )
    };
    assert_eq!(adopter(pool_pod("a"), listing_a("older")), "older");
    let released = listing(listing_a("older"), ALLOC_RELEASED_ANNOTATION, &["a"]);
    assert_eq!(adopter(pool_pod("a"), released), "newer");
    let garbled = annotated(
        listing_a("older"),
        ALLOC_RELEASE_ANNOTATION,
        json!("garbled"),
    );
    assert_eq!(adopter(pool_pod("a"), garbled), "newer");
    let recycled = json!({"metadata": {"annotations": {"drover.dev/last-holder": "older-uid"}}});
    assert_eq!(
        adopter(merged(pool_pod("a"), recycled), listing_a("older")),
        "newer"
    );
}

#[test]
fn the_ledger_in_the_reply_to_a_write_is_parsed_once() {
    let (mut cluster, caches) = empty_cluster();
    cluster.add("Pool", pool_with(&[("s", "gone", 0)]));
    cluster.hold_watches(true).settle();
    let pool = caches.pools.get(&Key::new(NAMESPACE, "p")).unwrap();
    let [first, second] = [(); 2].map(|()| caches.ledgers.of(&pool));
    assert!(first.entries.grants.is_empty());
    assert!(Arc::ptr_eq(&first, &second));
}

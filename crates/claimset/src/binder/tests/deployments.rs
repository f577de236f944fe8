//! Tests of CNClaims that take their pods from a Deployment.

use drover_api::claimset::keys;
use drover_runtime::Verb;
use serde_json::{Value, json};

use crate::testing::{Fixture, controlled_by, labels, of_template};

fn of_a_set() -> Value {
    controlled_by("core.matrixorigin.io/v1alpha1", "CNClaimSet", "s")
}

fn owners(test: &Fixture) -> Vec<Value> {
    let owners = &test.json("p")["metadata"]["ownerReferences"];
    owners.as_array().unwrap().clone()
}

fn owner_uids(test: &Fixture) -> Value {
    owners(test).iter().map(|it| it["uid"].clone()).collect()
}

#[test]
fn a_binding_makes_the_claim_the_controller_until_the_release_and_records_the_deployment() {
    let mut pod = of_template("v1");
    let other = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "other", "uid": "other"});
    pod["metadata"]["ownerReferences"] = json!([pod["metadata"]["ownerReferences"][0], other]);
    let mut test = Fixture::binder().bound(json!({}), pod);
    let record = |test: &Fixture| -> Value {
        let text = &test.json("p")["metadata"]["annotations"][keys::BINDING_ANNOTATION];
        serde_json::from_str(text.as_str().unwrap()).unwrap()
    };
    let origin = json!({"deployment": "warm", "uid": "warm", "revision": 1, "templateHash": "v1"});
    assert_eq!(owner_uids(&test), json!(["a", "warm", "other"]));
    assert_eq!(owners(&test)[0]["controller"], true);
    assert_eq!(record(&test), json!({"claimUid": "a", "origin": origin}));

    test.delete("a").settle();
    assert_eq!(
        (owners(&test), record(&test)),
        (vec![other], json!({"origin": origin}))
    );
}

#[test]
fn a_stored_binding_gets_its_owners_in_one_write_and_a_deleted_deployment_is_not_added_again() {
    let mut test = Fixture::binder().bound(json!({}), of_template("v1"));
    let stored =
        json!({"labels": {"pod-template-hash": "v1"}, "ownerReferences": owners(&test)[..1]});
    test.patch("p", json!({"metadata": stored}))
        .patch("a", of_a_set());
    assert_eq!(test.settle(), "p");
    assert_eq!(owner_uids(&test), json!(["s", "a", "warm"]));
    assert_eq!(test.label("p", "pod-template-hash"), "");

    let collected = json!({"metadata": {"ownerReferences": owners(&test)[..2]}});
    assert_eq!(test.patch("p", collected).settle(), "");
}

#[test]
fn a_pod_of_an_older_replica_set_is_bound_only_while_the_newest_template_has_no_ready_pod() {
    let mut test = Fixture::binder();
    test.add_replica_set("v2", 10)
        .add_replica_set("v1", 9)
        .add_replica_set("v0", 8);
    test.patch(
        "v0",
        json!({"spec": {"replicas": 1}, "status": {"replicas": 2}}),
    );
    for (pod, template) in [
        ("leaving", "v0"),
        ("unseen", "v3"),
        ("old", "v1"),
        ("older", "v1"),
        ("new", "v2"),
    ] {
        test.add_pod(pod, of_template(template)).settle();
    }
    assert_eq!(
        test.add_claim("a", json!({})).settled("a"),
        "Bound new Bound"
    );
    assert_eq!(
        test.add_patched_claim("surge", of_a_set()).settled("surge"),
        "Pending - NoIdlePod"
    );
    assert_eq!(
        test.add_claim("b", json!({})).settled("b"),
        "Pending - NoIdlePod",
        "a claim bound an older pod although the newest template has a ready, bound pod"
    );

    test.patch("new", json!({"status": {"conditions": []}}));
    assert_eq!(test.settled("b"), "Outdated old Outdated");
    assert_eq!(test.claim_state("surge"), "Pending - NoIdlePod");
    let mut needed = of_a_set();
    needed["metadata"]["annotations"] = json!({keys::ACCEPTS_OUTDATED_ANNOTATION: "true"});
    assert_eq!(
        test.add_patched_claim("needed", needed).settled("needed"),
        "Outdated older Outdated"
    );
    assert_eq!(
        test.add_claim("c", json!({})).settled("c"),
        "Pending - NoIdlePod"
    );
}

#[test]
fn a_reservation_of_an_older_pod_is_withdrawn_when_the_newest_replica_set_adopts_a_ready_pod() {
    let mut test = Fixture::binder();
    test.add_replica_set("v1", 1).add_replica_set("v2", 2);
    test.add_pod("old", of_template("v1"));
    test.add_pod(
        "adopted",
        labels(json!({"pod-template-hash": "v2", "pool": "b"})),
    );
    test.cluster.refuse(Verb::Update, "Pod", 500, "down");
    assert_eq!(
        test.add_claim("a", json!({})).settled("a"),
        "Pending - FailedUpdate"
    );

    test.cluster.admit_all();
    test.patch("adopted", of_template("v2")).settle();
    assert_eq!(
        test.add_pod("new", json!({})).advance(1).settled("a"),
        "Bound new Bound"
    );
}

#[test]
fn a_claim_is_outdated_only_while_its_deployment_has_another_template() {
    let mut test = Fixture::binder().bound(json!({}), of_template("v1"));
    let (outdated, current) = ("Outdated p Outdated", "Bound p Bound");
    assert_eq!(test.add_replica_set("v2", 2).settled("a"), outdated);
    assert_eq!(
        test.set_revision("v1", 3).settled("a"),
        current,
        "the claim is still outdated after a rollback"
    );
    assert_eq!(
        test.set_revision("v2", 4).delete("v1").settled("a"),
        outdated
    );
    assert_eq!(
        test.delete("v2").settled("a"),
        current,
        "the claim is outdated although its Deployment has no ReplicaSet"
    );
    assert_eq!(
        test.add_replica_set("v0", 0).settled("a"),
        current,
        "an older ReplicaSet that a deleted Deployment left made the claim outdated"
    );

    let mut recreated = controlled_by("apps/v1", "Deployment", "warm");
    recreated["metadata"]["ownerReferences"][0]["uid"] = json!("later");
    test.set_revision("v0", 7)
        .patch("v0", labels(json!({"pod-template-hash": "v1"})));
    test.add_replica_set("v5", 1).patch("v5", recreated);
    assert_eq!(
        test.settled("a"),
        outdated,
        "a later Deployment of the same name did not make the claim outdated"
    );
}

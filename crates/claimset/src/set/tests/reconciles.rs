//! Tests of the CNClaimSet controller that need an API server.

use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{
    Verb,
    spec::{OBJECT_SIZE_LIMIT, json_size},
    testing::refusal,
};
use serde_json::{Value, json};

use super::set;
use crate::testing::{Fixture, labels, of_template, view};

const QUOTA: &str = "exceeded quota: claims";

fn without_binder(replicas: usize) -> Fixture {
    let mut test = Fixture::with_flags(&["--binder=false"]);
    test.add("CNClaimSet", "s", [set(replicas)]).settle();
    test
}

/// A set of two claims that are bound to the pods `p` and `q` of a Deployment.
fn with_two_bound_claims() -> Fixture {
    let mut test = Fixture::with_flags(&[]);
    test.add_replica_set("v1", 1)
        .add_pod("p", of_template("v1"))
        .add_pod("q", of_template("v1"));
    test.add("CNClaimSet", "s", [set(2)]).settle();
    test
}

fn scale(test: &mut Fixture, replicas: usize) -> &mut Fixture {
    test.patch("s", json!({"spec": {"replicas": replicas}}))
}

fn claim_names(test: &Fixture) -> Vec<String> {
    let name = |claim: &Value| view::<CNClaim>(claim).name().to_owned();
    test.cluster.all("CNClaim").iter().map(name).collect()
}

fn reason(test: &Fixture) -> Value {
    test.json("s")["status"]["conditions"][0]["reason"].clone()
}

/// An empty set, and a claim without an owner that has the name of the set's next claim.
fn with_taken_name() -> (Fixture, String) {
    let mut test = without_binder(1);
    let name = claim_names(&test).remove(0);
    scale(&mut test, 0).settle();
    test.add_claim(&name, json!({})).settle();
    (test, name)
}

#[test]
fn a_set_chooses_another_name_if_a_claim_that_is_not_its_own_has_the_next_one() {
    let (mut test, taken) = with_taken_name();
    let before = test.json(&taken);
    scale(&mut test, 1).settle();
    assert_eq!((claim_names(&test).len(), test.json(&taken)), (2, before));
    assert_eq!(reason(&test), "ClaimsPending");
    assert_eq!(test.cluster.events(), [""; 0]);
}

#[test]
fn a_set_that_cannot_store_a_new_salt_says_so_and_retries() {
    let (mut test, _) = with_taken_name();
    test.cluster.refuse(Verb::Update, "CNClaimSet", 403, "no");
    scale(&mut test, 1).settle();
    assert_eq!(
        (claim_names(&test).len(), reason(&test)),
        (1, json!("FailedUpdate"))
    );
    test.cluster.admit_all();
    test.advance(1).settle();
    assert_eq!(claim_names(&test).len(), 2);
}

#[test]
fn a_full_quota_costs_one_request_and_does_not_delay_the_deletion_of_a_lost_claim() {
    let mut test = without_binder(1);
    let lost = claim_names(&test).remove(0);
    test.cluster
        .refuse(Verb::Create, "CNClaim", 403, QUOTA)
        .take_requests();
    scale(&mut test, 50).settle();
    let requests = test.cluster.take_requests();
    assert_eq!(
        requests.iter().filter(|it| it.starts_with("POST")).count(),
        1
    );
    assert_eq!(reason(&test), "FailedCreate");

    test.patch(&lost, json!({"status": {"phase": "Lost"}}))
        .settle();
    assert_eq!(claim_names(&test), [""; 0]);
    test.cluster.admit_all();
    test.advance(1).settle();
    assert_eq!(claim_names(&test).len(), 50);
}

/// Settles, and returns the writes that release a pod or make Kubernetes recount a budget, in order.
fn releases_and_recounts(test: &mut Fixture) -> Vec<&'static str> {
    let writes = test.cluster.settle().take_writes().into_iter();
    let hash = |pod: &Value| pod["metadata"]["annotations"][keys::CLAIMS_HASH_ANNOTATION].clone();
    let relevant = writes.filter_map(|write| {
        if write.object["metadata"]["labels"][keys::PHASE_LABEL] == "Draining" {
            Some("release")
        } else {
            (hash(&write.object) != hash(&write.old)).then_some("recount")
        }
    });
    relevant.collect()
}

#[test]
fn a_remaining_pod_is_annotated_once_and_only_after_the_releases() {
    let mut test = with_two_bound_claims();
    test.patch("s", labels(json!({"any": "change"})));
    assert_eq!(test.settle(), "");
    assert_eq!(
        releases_and_recounts(scale(&mut test, 1)),
        ["release", "recount"]
    );
}

#[test]
fn a_refused_create_does_not_delay_a_recount() {
    let mut test = with_two_bound_claims();
    test.cluster.refuse(Verb::Create, "CNClaim", 403, QUOTA);
    let claim = test.label("q", keys::CLAIMED_BY_LABEL);
    assert_eq!(
        releases_and_recounts(test.delete(&claim)),
        ["release", "recount"]
    );
}

#[test]
fn a_refused_recount_does_not_delay_a_create() {
    let mut test = with_two_bound_claims();
    test.cluster.admit(|write| match &*write.kind {
        "Pod" => Err(refusal(500, "the webhook is down")),
        _ => Ok(()),
    });
    scale(&mut test, 3).settle();
    let pending = claim_names(&test)
        .into_iter()
        .find(|name| test.claim_state(name).starts_with("Pending"));
    test.force_delete(&pending.unwrap()).settle();
    assert_eq!(
        (claim_names(&test).len(), reason(&test)),
        (3, json!("FailedUpdate"))
    );
}

#[test]
fn the_list_of_claims_shrinks_to_keep_the_whole_set_within_the_size_limit() {
    let mut test = without_binder(12);
    let status =
        json!({"status": {"phase": "Bound", "store": {"labels": [{"key": "x".repeat(50_000)}]}}});
    for name in claim_names(&test) {
        test.patch(&name, status.clone());
    }
    let listed = |test: &mut Fixture| {
        test.settle();
        let set = test.json("s");
        assert!(json_size(&set) <= OBJECT_SIZE_LIMIT);
        assert_eq!(set["status"]["readyReplicas"], 12);
        set["status"]["claims"].as_array().unwrap().len()
    };
    assert_eq!(listed(&mut test), 9);
    let large = json!({"metadata": {"annotations": {"note": "x".repeat(1_100_000)}}});
    assert_eq!(
        listed(test.patch("s", json!({"spec": {"template": large}}))),
        8
    );
    assert_eq!(reason(&test), "LimitExceeded");
}

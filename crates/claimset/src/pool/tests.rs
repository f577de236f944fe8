//! Tests of the CNPool reconciler, together with the other reconcilers, against the in-memory API server.

use std::collections::BTreeMap;

use drover_api::claimset::keys;
use drover_runtime::{Verb, testing::refusal};
use serde_json::{Value, json};

use crate::testing::{Fixture, annotations, image};

fn pool(scale: Value) -> Fixture {
    let mut test = Fixture::with_flags(&[]);
    test.add_pool(scale).start_pods();
    test
}

fn add_claims(test: &mut Fixture, names: &str) {
    for name in names.split(' ') {
        test.add_pool_claim(name, json!({}));
    }
    test.settle();
}

fn set_scale(test: &mut Fixture, scale: Value) {
    let patch = json!({"spec": {"strategy": {"scaleStrategy": scale}}});
    test.patch("warm", patch).settle();
}

/// The number of pods by phase label and image, such as `2 Bound v1, 1 Idle v2`.
fn pods(test: &Fixture) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for pod in test.cluster.all("Pod") {
        let phase = &pod["metadata"]["labels"][keys::PHASE_LABEL];
        let key = format!("{phase} {}", pod["spec"]["containers"][0]["image"]);
        *counts.entry(key.replace('"', "")).or_default() += 1;
    }
    Vec::from_iter(counts.iter().map(|(key, count)| format!("{count} {key}"))).join(", ")
}

fn pod_with(test: &Fixture, image: &str) -> String {
    let pods = test.cluster.all("Pod");
    let pod = pods
        .iter()
        .find(|pod| pod["spec"]["containers"][0]["image"] == image);
    pod.unwrap()["metadata"]["name"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn pod_of(test: &Fixture, claim: &str) -> String {
    test.json(claim)["spec"]["podName"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn a_pool_starts_a_pod_for_each_waiting_claim_at_once_and_keeps_its_spares() {
    let mut test = pool(json!({"maxIdle": 2}));
    assert_eq!(test.condition("warm", "Ready"), "True SparesReady");
    add_claims(&mut test, "a b c d e");
    assert_eq!(pods(&test), "2 Bound v1, 5 Idle v1");
    assert_eq!(test.claim_state("e"), "Pending - NoIdlePod");
    let status = &test.json("warm")["status"];
    assert_eq!(
        ["idle", "starting", "bound", "waiting"].map(|it| &status[it]),
        [0, 5, 2, 3]
    );
    assert_eq!(pods(test.start_pods()), "5 Bound v1, 2 Idle v1");
    assert_eq!(test.advance(86_400).settle(), "");
}

#[test]
fn a_pool_goes_up_to_its_cap_says_so_and_serves_the_next_claim_after_a_release() {
    let mut test = pool(json!({"maxIdle": 0, "maxPods": 2}));
    assert_eq!(pods(&test), "");
    add_claims(&mut test, "a b c");
    assert_eq!(pods(test.start_pods()), "2 Bound v1");
    assert_eq!(test.condition("warm", "Exhausted"), "True MaxPodsReached");
    assert_eq!(test.claim_state("c"), "Pending - PoolExhausted");

    let used = pod_of(&test, "a");
    assert_eq!(
        pods(test.delete("a").start_pods()),
        "1 Bound v1, 1 Draining v1"
    );
    assert_eq!(pods(test.advance(15).start_pods()), "2 Bound v1");
    assert_ne!(pod_of(&test, "c"), used);
    assert_eq!(test.condition("warm", "Exhausted"), "");
}

#[test]
fn a_pool_shrinks_after_its_delay_or_to_a_lower_cap_and_never_by_a_bound_pod() {
    let mut test = pool(json!({"maxIdle": 3}));
    add_claims(&mut test, "a b");
    set_scale(test.start_pods(), json!({"maxIdle": 2}));
    assert_eq!(
        pods(test.advance(299).start_pods()),
        "2 Bound v1, 3 Idle v1"
    );
    assert_eq!(pods(test.advance(1).start_pods()), "2 Bound v1, 2 Idle v1");
    set_scale(&mut test, json!({"maxIdle": 1}));
    assert_eq!(pods(test.advance(1).start_pods()), "2 Bound v1, 2 Idle v1");
    set_scale(&mut test, json!({"maxPods": 1}));
    assert_eq!(pods(&test), "2 Bound v1");
}

#[test]
fn a_pod_that_was_bound_behind_the_pools_back_is_not_deleted() {
    let mut test = pool(json!({"maxIdle": 1, "scaleDownDelaySeconds": 10}));
    set_scale(&mut test, json!({"maxIdle": 0}));
    let name = pod_with(&test, "v1");
    test.cluster.hold_watches(true);
    let bound =
        json!({"metadata": {"labels": {keys::PHASE_LABEL: "Bound", keys::CLAIMED_BY_LABEL: "x"}}});
    test.patch(&name, bound).advance(10).settle();
    assert!(
        test.cluster
            .take_requests()
            .iter()
            .any(|it| it.starts_with("DELETE pods"))
    );
    assert_eq!(pods(&test), "1 Bound v1");
}

#[test]
fn a_pool_keeps_serving_claims_from_its_last_working_template() {
    let broken = json!({"spec": {"podTemplate": {"spec": {"containers": []}}}});
    let templates = [
        (image("bad"), "False TryingTemplate"),
        (image("refused"), "False FailedCreate"),
        (broken, "False InvalidTemplate"),
    ];
    for (template, ready) in templates {
        let mut test = pool(json!({"maxIdle": 1}));
        test.cluster.admit(|write| {
            match write.object["spec"]["containers"][0]["image"] == "refused" {
                true => Err(refusal(403, "not allowed")),
                false => Ok(()),
            }
        });
        add_claims(test.patch("warm", template).start_pods(), "a b c");
        assert_eq!(test.claim_state("c"), "Pending - NoIdlePod");
        let pods = pods(test.start_pods()).replace("1 Idle bad, ", "");
        assert_eq!(pods, "3 Bound v1, 1 Idle v1");
        assert_eq!(test.condition("c", "Ready"), "True Bound");
        assert_eq!(test.condition("warm", "Ready"), ready);
    }
}

#[test]
fn a_working_template_replaces_the_idle_pods_and_outdates_the_claims() {
    let mut test = pool(json!({"maxIdle": 2, "maxPods": 3}));
    add_claims(&mut test, "a");
    test.start_pods().patch("warm", image("bad")).start_pods();
    assert!(test.message("warm", "Ready").contains("ErrImagePull"));
    test.patch("warm", image("v2")).settle();
    assert_eq!(pods(&test), "1 Bound v1, 2 Idle v1, 1 Idle v2");
    assert_eq!(
        test.start_pods().advance(9).settled("a").split(' ').next(),
        Some("Bound")
    );
    assert_eq!(pods(test.advance(1).start_pods()), "1 Bound v1, 2 Idle v2");
    assert_eq!(test.condition("a", "Ready"), "True Outdated");
    add_claims(&mut test, "b c");
    assert_eq!(pods(&test), "1 Bound v1, 2 Bound v2");
}

#[test]
fn a_template_whose_pod_ends_during_the_trial_replaces_nothing_and_is_reported() {
    let mut test = pool(json!({"maxIdle": 2}));
    test.patch("warm", image("v2")).start_pods().advance(2);
    let ended = json!({"phase": "Failed", "reason": "Evicted", "conditions": []});
    test.patch(&pod_with(&test, "v2"), json!({"status": ended}));
    assert_eq!(pods(test.advance(20).start_pods()), "2 Idle v1, 1 Idle v2");
    assert!(test.message("warm", "Ready").contains("cannot start"));
}

#[test]
fn a_new_template_is_tried_although_the_last_rollout_is_stuck_at_the_cap() {
    let mut test = pool(json!({"maxIdle": 2, "maxPods": 2}));
    test.patch("warm", image("v2"))
        .start_pods()
        .advance(10)
        .settle();
    assert_eq!(pods(&test), "1 Idle v1, 2 Idle v2");
    test.patch("warm", image("v3")).settle();
    assert_eq!(pods(&test), "1 Idle v1, 1 Idle v2, 1 Idle v3");
}

#[test]
fn a_set_rolls_out_in_a_full_pool_and_no_other_claim_takes_the_extra_pod() {
    let mut test = pool(json!({"maxIdle": 0, "maxPods": 2}));
    let spec = json!({"replicas": 2, "template": {"spec": {"poolName": "warm"}}});
    let set = json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "spec": spec});
    add_claims(test.add("CNClaimSet", "s", [set]).start_pods(), "other");
    test.patch("warm", image("v2"));
    for _ in 0..4 {
        assert!(test.start_pods().cluster.all("Pod").len() <= 3);
        test.advance(15);
    }
    assert_eq!(pods(test.start_pods()), "2 Bound v2");
    assert_eq!(test.condition("s", "Ready"), "True ClaimsBound");
    assert_eq!(test.claim_state("other"), "Pending - PoolExhausted");
}

#[test]
fn the_claims_of_a_rollout_are_no_demand() {
    let mut test = pool(json!({"maxIdle": 9, "target": {"waitSeconds": 0}}));
    let spec = json!({"replicas": 2, "template": {"spec": {"poolName": "warm"}}});
    let set = json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "spec": spec});
    test.add("CNClaimSet", "s", [set]).start_pods();
    let requests =
        |test: &Fixture| test.json("warm")["status"]["demand"]["requestsByIdlePods"].clone();
    let before = requests(&test);
    test.patch("warm", image("v2"))
        .start_pods()
        .advance(10)
        .start_pods();
    assert_eq!(test.condition("s", "Ready"), "True ClaimsBound");
    assert!(before.is_object() && requests(&test) == before);
}

#[test]
fn a_released_pod_returns_to_the_pool_only_if_the_template_says_so() {
    for is_reused in [false, true] {
        let mut test = Fixture::with_flags(&[]);
        let template = annotations(json!({keys::REUSE_ANNOTATION: is_reused.to_string()}));
        test.add_pool(json!({"maxIdle": 0, "maxPods": 1}))
            .patch("warm", json!({"spec": {"podTemplate": template}}));
        add_claims(&mut test, "a b");
        let used = pod_of(test.start_pods(), "a");
        let owners = test.json(&used)["metadata"]["ownerReferences"].clone();
        assert_eq!([&owners[0]["name"], &owners[1]["name"]], ["a", "warm"]);
        assert_eq!(
            [&owners[0]["controller"], &owners[1]["controller"]],
            [&json!(true), &Value::Null]
        );
        test.delete("a").settle();
        assert_eq!(
            pod_of(test.advance(15).start_pods(), "b") == used,
            is_reused
        );
    }
}

#[test]
fn a_claim_reports_why_its_pool_cannot_start_a_pod() {
    let mut test = Fixture::with_flags(&[]);
    test.cluster
        .refuse(Verb::Create, "Pod", 403, "exceeded quota: pods");
    add_claims(test.add_pool(json!({"maxIdle": 0})), "a");
    assert_eq!(test.claim_state("a"), "Pending - PodsCannotStart");
    assert!(test.message("a", "Ready").contains("exceeded quota"));
    test.cluster.admit_all();
    test.patch("warm", image("bad")).start_pods();
    assert!(test.message("a", "Ready").contains("ErrImagePull"));
    assert_eq!(
        pods(test.patch("warm", image("v1")).start_pods()),
        "1 Bound v1"
    );
}

#[test]
fn a_claim_without_a_pool_name_counts_for_one_pool_that_it_selects() {
    let mut test = pool(json!({"maxIdle": 0}));
    let labelled = json!({"spec": {"podLabels": {"pool": "a"}}});
    test.patch("warm", labelled.clone());
    test.add("CNPool", "winter", [labelled, image("v2")]);
    test.add_claim("a", json!({}));
    test.add_pool_claim("b", json!({"selector": {"matchLabels": {"pool": "b"}}}));
    assert_eq!(pods(test.start_pods()), "1 Bound v1");
    assert_eq!(test.claim_state("b"), "Pending - PoolMislabelled");
}

#[test]
fn a_pool_without_a_pod_template_is_left_alone() {
    let mut test = Fixture::with_flags(&[]);
    let database = json!({"spec": {"podTemplate": null, "template": {"image": "db"}}});
    assert_eq!(
        test.add_pool(json!({"maxIdle": 2}))
            .patch("warm", database)
            .settle(),
        ""
    );
    add_claims(&mut test, "a");
    assert!(
        test.message("a", "Ready")
            .contains("has no spec.podTemplate")
    );
    assert_eq!(test.json("warm")["status"], Value::Null);
}

#[test]
fn a_target_sizes_the_spares_by_the_demand_within_their_bounds() {
    let mut test = Fixture::with_flags(&[]);
    let scale = json!({"minIdle": 1, "maxIdle": 4, "target": {"waitSeconds": 1}});
    test.add_pool(scale).settle();
    assert_eq!(pods(test.advance(20).start_pods()), "1 Idle v1");
    add_claims(&mut test, "a b c");
    assert_eq!(pods(test.advance(20).start_pods()), "3 Bound v1, 3 Idle v1");
    assert_eq!(test.json("warm")["status"]["demand"]["startSeconds"][1], 21);
    add_claims(&mut test, "d e f g h i");
    assert_eq!(pods(test.advance(20).start_pods()), "9 Bound v1, 4 Idle v1");
    test.advance(72 * 3600).settle();
    assert_eq!(
        pods(test.advance(300).start_pods()),
        "9 Bound v1, 1 Idle v1"
    );
}

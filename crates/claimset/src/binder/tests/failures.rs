//! Tests of CNClaims whose pod patches the API server refuses or fails.

use drover_runtime::{Verb, testing::refusal};
use serde_json::json;

use super::bound;
use crate::testing::Fixture;

/// Admission refuses to give any pod the label `banned`, and refuses every change to the pod `broken`.
fn with_policy() -> Fixture {
    let mut test = Fixture::binder();
    test.cluster.admit(|write| {
        if write.name == "broken" || write.object["metadata"]["labels"]["banned"].is_string() {
            return Err(refusal(403, "the policy forbids it"));
        }
        Ok(())
    });
    test
}

fn add_banned_claim(test: &mut Fixture, name: &str) {
    test.add_claim(name, json!({"additionalPodLabels": {"banned": "y"}}));
}

/// Lets `seconds` pass, and counts the attempts to patch a pod.
fn pod_patches_within(test: &mut Fixture, seconds: u32) -> usize {
    test.cluster.take_requests();
    for _ in 0..seconds {
        test.advance(1).settle();
    }
    let requests = test.cluster.take_requests();
    requests
        .iter()
        .filter(|request| request.starts_with("PATCH pods"))
        .count()
}

#[test]
fn a_claim_loses_its_reservation_to_a_refusal_but_not_to_an_outage() {
    for (code, reason, keeps_reservation) in [
        (403, "BindRefused", false),
        (500, "FailedUpdate", true),
        (401, "FailedUpdate", true),
    ] {
        let mut test = Fixture::binder();
        test.cluster.refuse(Verb::Update, "Pod", code, "no");
        test.add_pod("p", json!({})).add_claim("a", json!({}));
        assert_eq!(test.settled("a"), format!("Pending - {reason}"));
        test.cluster.admit_all();
        test.add_claim("b", json!({})).settle();
        test.advance(1).settle();
        assert_eq!(
            test.pod_state("p"),
            if keeps_reservation {
                "Bound a"
            } else {
                "Bound b"
            }
        );
    }
}

#[test]
fn a_refused_claim_backs_off_however_many_pods_are_idle() {
    let mut test = with_policy();
    for number in 0..20 {
        test.add_pod(&format!("p{number}"), json!({}));
    }
    add_banned_claim(&mut test, "a");
    assert_eq!(test.settled("a"), "Pending - BindRefused");
    let attempts = pod_patches_within(&mut test, 60);
    assert!((5..=12).contains(&attempts), "{attempts}");

    test.patch("a", json!({"spec": {"additionalPodLabels": null}}));
    assert!(test.settled("a").starts_with("Bound"));
}

#[test]
fn a_claim_that_is_refused_one_pod_binds_another() {
    let mut test = with_policy();
    test.add_pod("broken", json!({}))
        .add_pod("good", json!({}))
        .settle();
    assert_eq!(
        test.add_claim("a", json!({})).settled("a"),
        "Pending - BindRefused"
    );
    pod_patches_within(&mut test, 60);
    assert_eq!(test.claim_state("a"), "Bound good Bound");
}

#[test]
fn a_refused_claim_with_no_pod_to_try_rejoins_the_queue_after_a_delay() {
    let mut test = with_policy();
    add_banned_claim(&mut test, "older");
    test.add_claim("younger", json!({})).settle();
    assert_eq!(
        test.add_pod("p", json!({})).settled("younger"),
        "Bound p Bound"
    );
    assert_eq!(test.advance(4).settled("older"), "Pending - BindRefused");
    assert_eq!(test.advance(1).settled("older"), "Pending - NoIdlePod");

    test.cluster.admit_all();
    test.add_claim("youngest", json!({})).settle();
    assert_eq!(
        test.add_pod("q", json!({})).settled("older"),
        "Bound q Bound"
    );
}

#[test]
fn claims_that_are_all_refused_do_not_pass_a_pod_around_without_a_pause() {
    let mut test = with_policy();
    for name in ["a", "b", "c"] {
        add_banned_claim(&mut test, name);
    }
    test.add_pod("p", json!({})).settle();
    let attempts = pod_patches_within(&mut test, 60);
    assert!((3..=3 * 12).contains(&attempts), "{attempts}");
}

#[test]
fn a_deleted_claim_keeps_its_finalizer_until_its_pod_is_released() {
    let mut test = bound();
    test.cluster.refuse(Verb::Update, "Pod", 403, "no");
    assert_eq!(test.delete("a").settle(), "");
    test.cluster.admit_all();
    assert_eq!(test.advance(1).settle(), "p a");
}

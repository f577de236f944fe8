//! Tests of a CNClaim's migration from the pod in `spec.sourcePod` to the pod in `spec.podName`.

use drover_api::claimset::keys;
use serde_json::{Value, json};

use super::{bound, database_pod, held_by};
use crate::testing::{Fixture, START_TIME, annotations, labels};

fn migrate_to(pod: &str) -> Value {
    json!({"spec": {"podName": pod, "sourcePod": {"podName": "p"}}})
}

/// Claim `a` has held `p` for 100 s, and `q` is idle.
fn with_idle_target() -> Fixture {
    let mut test = bound();
    test.add_pod("q", json!({"spec": {"nodeName": "other"}}))
        .advance(100)
        .settle();
    test
}

/// Claim `a` holds both `p` and its new pod `q`.
fn migrating() -> Fixture {
    let mut test = with_idle_target();
    test.patch("a", migrate_to("q")).settle();
    test
}

#[test]
fn a_migration_binds_the_target_waits_releases_the_source_and_reports_its_drain() {
    let mut test = with_idle_target();
    test.patch("p", labels(json!({keys::OUTDATED_LABEL: "y"})))
        .settle();
    assert_eq!(test.patch("a", migrate_to("q")).settle(), "q a status");
    assert_eq!(
        [test.claim_state("a"), test.pod_state("p")],
        ["Bound q Bound", "Bound a"]
    );
    let (spec, status) = (&test.json("a")["spec"], &test.json("a")["status"]);
    assert_eq!([&spec["nodeName"], &status["podIP"]], ["other", "ip-q"]);
    assert_eq!(
        [&status["boundTime"], &status["store"]["boundTime"]],
        [START_TIME, "1970-01-12T13:48:20Z"]
    );
    assert_eq!(status["conditions"][1]["reason"], "SourceHeld");

    assert_eq!(test.advance(14).settle(), "");
    assert_eq!(
        [test.advance(1).settle(), test.pod_state("p")],
        ["p status", "Draining"]
    );
    let score = r#"{"sessionCount":3,"replicaCount":1}"#;
    test.patch("p", annotations(json!({keys::SCORE_ANNOTATION: score})))
        .settle();
    assert_eq!(
        test.json("a")["status"]["migrate"],
        json!({"source": {"connections": 3, "replicas": 1}})
    );

    test.patch("p", labels(json!({keys::PHASE_LABEL: "Idle"})));
    assert_eq!(test.settle(), "status a status");
    assert_eq!(test.json("a")["status"]["migrate"], Value::Null);
    assert_eq!(test.json("a")["spec"]["sourcePod"], Value::Null);
}

#[test]
fn a_source_that_the_claim_must_not_release_ends_the_migration_and_is_not_changed() {
    let sources = [
        held_by("b"),
        labels(json!({keys::PHASE_LABEL: "Unknown"})),
        labels(json!({keys::PHASE_LABEL: "Odd"})),
    ];
    for source in sources.into_iter().map(Some).chain([None]) {
        let mut test = with_idle_target();
        if let Some(source) = source {
            test.add_pod("source", source);
        }
        test.patch("a", json!({"spec": {"sourcePod": {"podName": "source"}}}));
        assert_eq!(test.settle(), "a status");
        assert_eq!(test.json("a")["spec"]["sourcePod"], Value::Null);
    }
    let mut test = with_idle_target();
    assert_eq!(
        [
            test.patch("a", migrate_to("p")).settle(),
            test.pod_state("p")
        ],
        ["a status", "Bound a"]
    );
}

#[test]
fn a_migration_to_an_unusable_pod_keeps_the_source_and_says_why() {
    let targets = [
        (held_by("b"), "PodClaimed"),
        (json!({"status": {"conditions": []}}), "PodUnavailable"),
        (json!({"status": {"phase": "Failed"}}), "PodEnded"),
    ];
    for (target, reason) in targets {
        let mut test = with_idle_target();
        assert_eq!(
            test.patch("q", target).patch("a", migrate_to("q")).settle(),
            "status"
        );
        assert_eq!(test.claim_state("a"), format!("Bound p {reason}"));
        assert_eq!(test.delete("a").settle(), "p a");
    }
    let mut test = with_idle_target();
    assert_eq!(
        test.patch("a", migrate_to("typo")).settled("a"),
        "Bound p PodGone"
    );
}

#[test]
fn a_new_pod_name_alone_releases_the_old_pod_once_the_status_shows_the_new_one() {
    let mut test = with_idle_target();
    test.patch("a", json!({"spec": {"podName": "q"}}));
    assert_eq!(test.settle(), "q a status p");
    assert_eq!(
        ["p", "q"].map(|pod| test.pod_state(pod)),
        ["Draining", "Bound a"]
    );
}

#[test]
fn a_deletion_during_a_migration_releases_both_pods() {
    assert_eq!(migrating().delete("a").settle(), "p q a");
}

#[test]
fn a_claim_returns_to_its_source_if_the_target_is_deleted_before_the_release() {
    let mut test = migrating();
    assert_eq!(
        [test.delete("q").settled("a"), test.pod_state("p")],
        ["Bound p PodGone", "Bound a"]
    );
}

#[test]
fn a_claim_that_names_a_database_pod_still_reports_the_loss_of_its_own_pod() {
    let mut test = with_idle_target();
    test.patch("q", database_pod()).patch("a", migrate_to("q"));
    assert_eq!(test.settled("a"), "Bound p PodUnavailable");
    assert_eq!(test.delete("p").settled("a"), "Pending - PodUnavailable");
}

#[test]
fn an_outdated_pod_is_not_transferred_and_a_claim_that_another_finalizer_keeps_has_no_address() {
    let mut test = with_idle_target();
    test.patch(
        "a",
        json!({"metadata": {"finalizers": ["example.com/theirs"]}}),
    );
    test.add_claim("b", json!({"podName": "p"})).settle();
    test.patch("p", labels(json!({keys::OUTDATED_LABEL: "y"})))
        .delete("a");
    assert_eq!(
        [test.settled("a"), test.pod_state("p")],
        ["Lost - Released", "Draining"]
    );
    assert_eq!(test.json("a")["status"]["podIP"], Value::Null);
}

#[test]
fn a_target_that_has_ended_is_released_once_the_status_names_the_source_again() {
    let mut test = migrating();
    test.patch("q", json!({"status": {"phase": "Failed"}}));
    assert_eq!(test.settle(), "status q");
    assert_eq!(
        [
            test.claim_state("a"),
            test.pod_state("p"),
            test.pod_state("q")
        ],
        ["Bound p PodEnded", "Bound a", "Draining"]
    );
}

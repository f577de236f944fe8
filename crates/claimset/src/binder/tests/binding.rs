//! Tests of how a CNClaim chooses a pod, binds it, loses it and releases it.

use drover_api::claimset::keys;
use serde_json::{Value, json};

use super::{bound, database_pod, held_by};
use crate::{
    model::claim::FINALIZER,
    testing::{Fixture, START_TIME, annotations, labels, of_template, terminating},
};

#[test]
fn a_binding_takes_four_writes_and_no_more_later() {
    let spec = json!({"ownerName": "me", "cnLabels": [{"key": "z"}, {"key": "y"}]});
    let mut test = Fixture::binder().bound(spec, labels(json!({keys::POOL_NAME_LABEL: "warm"})));
    assert_eq!(
        [test.pod_state("p"), test.label("p", keys::OWNER_LABEL)],
        ["Bound a", "me"]
    );
    let (spec, status) = (&test.json("a")["spec"], &test.json("a")["status"]);
    assert_eq!(
        [&spec["podName"], &spec["nodeName"], &spec["poolName"]],
        ["p", "n", "warm"]
    );
    assert_eq!(
        [&status["store"]["labels"][0]["key"], &status["podIP"]],
        ["y", "ip-p"]
    );
    assert_eq!(
        [
            test.claim_state("a"),
            test.label("a", keys::POOL_NAME_LABEL)
        ],
        ["Bound p Bound", "warm"]
    );
    test.advance(99)
        .patch("a", annotations(json!({"any": "change"})));
    assert_eq!(test.settle(), "");
}

#[test]
fn only_a_ready_idle_current_and_matching_pod_is_bound_and_a_pending_claim_has_its_pools_label() {
    let unusable = [
        json!({"status": {"conditions": []}}),
        json!({"status": {"phase": "Failed"}}),
        terminating(),
        labels(json!({keys::OUTDATED_LABEL: ""})),
        labels(json!({"pool": "b"})),
        labels(json!({keys::POOL_NAME_LABEL: "cold"})),
        labels(json!({keys::PHASE_LABEL: "Draining"})),
        labels(json!({keys::PHASE_LABEL: "Unknown"})),
        database_pod(),
        json!({"metadata": {"labels": null}}),
    ];
    let warm = || labels(json!({keys::POOL_NAME_LABEL: "warm"}));
    let mut test = Fixture::binder();
    for (index, patch) in unusable.into_iter().enumerate() {
        let name = format!("p{index}");
        test.add_pod(&name, warm()).patch(&name, patch).settle();
    }
    assert_eq!(
        test.add_claim("a", json!({"poolName": "warm"})).settle(),
        "a status"
    );
    assert_eq!(
        [
            test.claim_state("a"),
            test.label("a", keys::POOL_NAME_LABEL)
        ],
        ["Pending - NoIdlePod", "warm"]
    );
    assert_eq!(test.add_pod("usable", warm()).settle(), "usable a status");
}

#[test]
fn the_last_owners_pod_is_preferred_and_then_the_oldest_by_its_whole_timestamp() {
    let created =
        |time: &str| json!({"metadata": {"creationTimestamp": format!("1970-01-01T00:{time}Z")}});
    for (spec, expected) in [
        (json!({"ownerName": "me"}), "a mine a status"),
        (json!({}), "a old a status"),
    ] {
        let mut test = Fixture::binder();
        test.add_pod("new", created("02:01"))
            .add_pod("old", created("01:59"))
            .add_pod("mine", created("03:00"));
        test.patch("mine", labels(json!({keys::LAST_OWNER_LABEL: "me"})))
            .settle();
        assert_eq!(test.add_claim("a", spec).settle(), expected);
    }
}

#[test]
fn a_pod_that_one_claim_names_is_not_given_to_an_older_claim() {
    let mut test = Fixture::binder();
    test.add_claim("a", json!({}))
        .add_claim("b", json!({"podName": "p"}))
        .settle();
    assert_eq!(test.add_pod("p", json!({})).settle(), "p b status");
    assert_eq!(
        [test.claim_state("a"), test.claim_state("b")],
        ["Pending - NoIdlePod", "Bound p Bound"]
    );
}

#[test]
fn an_interrupted_binding_is_resumed_and_a_second_pod_is_released() {
    let mut test = Fixture::binder();
    test.add_pod("idle", json!({}))
        .add_pod("p1", held_by("a"))
        .add_pod("p2", held_by("a"));
    assert_eq!(
        test.add_claim("a", json!({})).settled("a"),
        "Bound p1 Bound"
    );
    assert_eq!(
        ["idle", "p1", "p2"].map(|pod| test.pod_state(pod)),
        ["Idle", "Bound a", "Draining"]
    );
}

#[test]
fn a_claim_gets_no_bound_pod_by_naming_it_or_by_having_the_name_of_its_claim() {
    let mut test = bound();
    assert_eq!(
        test.add_claim("b", json!({"podName": "p"})).settle(),
        "b status"
    );
    assert_eq!(test.claim_state("b"), "Pending - PodClaimed");

    test.force_delete("b").force_delete("a");
    test.add_patched_claim("a", json!({"metadata": {"uid": "later"}}));
    assert_eq!(
        [test.settle(), test.claim_state("a")],
        ["a status", "Pending - NoIdlePod"]
    );
}

#[test]
fn the_status_follows_the_pod_and_lost_is_final() {
    let mut test = bound();
    for (patch, expected) in [
        (
            labels(json!({keys::OUTDATED_LABEL: "y"})),
            "Outdated p Outdated",
        ),
        (labels(json!({keys::OUTDATED_LABEL: null})), "Bound p Bound"),
        (json!({"status": {"conditions": []}}), "Bound p PodNotReady"),
        (json!({"status": {"phase": "Failed"}}), "Lost - PodEnded"),
        (json!({"status": {"phase": "Running"}}), "Lost - PodEnded"),
    ] {
        assert_eq!(test.patch("p", patch).settled("a"), expected);
    }
    assert_eq!(test.json("a")["spec"]["podName"], "p");
    assert_eq!(test.json("a")["status"]["podIP"], Value::Null);
    // MatrixOne's operator clears the name of a pod that is gone.
    test.add_pod("idle", json!({}))
        .patch("a", json!({"spec": {"podName": null}}));
    assert_eq!(
        [test.settled("a"), test.pod_state("idle")],
        ["Lost - PodEnded", "Idle"]
    );
}

#[test]
fn a_claim_is_lost_at_once_if_its_pod_is_deleted_replaced_or_relabelled() {
    let changes: [fn(&mut Fixture) -> &mut Fixture; 4] = [
        |test| test.delete("p"),
        |test| test.patch("p", terminating()),
        |test| {
            test.delete("p")
                .add_pod("p", json!({"metadata": {"uid": "later"}}))
        },
        |test| test.patch("p", labels(json!({keys::PHASE_LABEL: "Draining"}))),
    ];
    for change in changes {
        let mut test = bound();
        assert_eq!(
            [change(&mut test).settle(), test.claim_state("a")],
            ["status", "Lost - PodGone"]
        );
    }
}

#[test]
fn a_claim_that_names_an_unknown_pod_is_lost_after_a_timeout() {
    let mut test = Fixture::binder();
    assert_eq!(
        test.add_claim("a", json!({"podName": "p"})).settled("a"),
        "Pending - PodGone"
    );
    assert_eq!(test.advance(10).settle(), "");
    assert_eq!(
        [test.advance(1).settle(), test.claim_state("a")],
        ["status", "Lost - PodGone"]
    );
}

#[test]
fn a_claim_with_an_invalid_spec_gets_no_pod_and_names_the_field() {
    let cases = [
        (
            json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}),
            "spec.selector: ",
        ),
        (json!({"ownerName": "a b"}), "spec.ownerName: "),
        (json!({"poolName": "a,b"}), "spec.poolName: "),
        (
            json!({"additionalPodLabels": {"a b": "c"}}),
            "spec.additionalPodLabels[a b]: is not",
        ),
        (
            json!({"additionalPodLabels": {"a": "b c"}}),
            "spec.additionalPodLabels[a]: must",
        ),
        (
            json!({"additionalPodLabels": {keys::OUTDATED_LABEL: "y"}}),
            "spec.additionalPodLabels[matrixorigin",
        ),
        (
            json!({"cnLabels": [{"key": "x".repeat(70_000)}]}),
            "the size of spec",
        ),
    ];
    for (spec, start) in cases {
        let mut test = Fixture::binder();
        test.add_pod("p", json!({})).add_claim("a", spec);
        assert_eq!(
            [test.settle(), test.add_claim("b", json!({})).settle()],
            ["status", "b p b status"]
        );
        let stalled = &test.json("a")["status"]["conditions"][1];
        assert_eq!(stalled["type"], "Stalled");
        assert!(
            stalled["message"].as_str().unwrap().starts_with(start),
            "{stalled}"
        );
    }
}

#[test]
fn a_claim_whose_spec_becomes_invalid_keeps_its_pod_and_still_notices_its_loss() {
    let mut test = bound();
    test.patch("a", json!({"spec": {"ownerName": "a b"}}));
    assert_eq!(test.settled("a"), "Bound p InvalidSpec");
    assert_eq!(test.delete("p").settled("a"), "Lost - PodGone");
}

#[test]
fn a_database_pod_and_its_claim_are_left_alone() {
    let mut test = Fixture::binder();
    test.add_pod("p", held_by("a")).patch("p", database_pod());
    let claim = json!({"metadata": {"finalizers": [FINALIZER]}, "spec": {"podName": "p"}});
    for name in ["a", "b"] {
        assert_eq!(test.add_patched_claim(name, claim.clone()).settle(), "");
    }
    assert_eq!(test.delete("a").settle(), "");
    assert_eq!(
        test.delete("b").settle(),
        "b",
        "claim b kept its finalizer although it does not hold the pod"
    );
}

#[test]
fn a_release_undoes_exactly_what_the_binding_did_before_the_finalizer_is_removed() {
    let additional =
        json!({"tier": "gold", "extra": "1", "dropped": "1", keys::CLAIMED_BY_LABEL: "forged"});
    let spec = json!({"ownerName": "me", "additionalPodLabels": additional});
    let mut test = Fixture::binder().bound(spec, labels(json!({"tier": "plain"})));
    assert_eq!(
        [test.label("p", "tier"), test.pod_state("p")],
        ["gold", "Bound a"]
    );
    test.patch("a", labels(json!({keys::SET_NAME_LABEL: "s"})));
    test.patch(
        "a",
        json!({"spec": {"additionalPodLabels": {"dropped": null}}}),
    )
    .settle();
    assert_eq!(
        ["dropped", keys::SET_NAME_LABEL].map(|key| test.label("p", key)),
        ["", "s"]
    );

    assert_eq!(test.delete("a").settle(), "p a");
    let metadata = &test.json("p")["metadata"];
    assert_eq!(
        metadata["labels"],
        json!({"pool": "a", "tier": "plain", keys::PHASE_LABEL: "Draining", keys::LAST_OWNER_LABEL: "me"})
    );
    assert_eq!(
        metadata["annotations"],
        json!({keys::RECLAIMED_AT_ANNOTATION: START_TIME})
    );
}

#[test]
fn a_deleted_claim_transfers_its_pod_to_one_that_names_it_unless_the_pod_serves_only_one() {
    let outcome = |pod: Value| {
        let spec = json!({"ownerName": "me", "additionalPodLabels": {"mine": "1"}});
        let mut test = Fixture::binder().bound(spec, pod);
        test.add_claim("b", json!({"podName": "p"})).settle();
        assert!(test.delete("a").settle().starts_with("p a "));
        assert_eq!(
            ["mine", keys::LAST_OWNER_LABEL].map(|key| test.label("p", key)),
            ["", "me"]
        );
        [test.pod_state("p"), test.claim_state("b")]
    };
    assert_eq!(outcome(json!({})), ["Bound b", "Bound p Bound"]);
    for single_use in [
        annotations(json!({keys::DELETE_ON_RECLAIM_ANNOTATION: ""})),
        of_template("v1"),
    ] {
        assert_eq!(
            outcome(single_use),
            ["Draining", "Pending - PodUnavailable"]
        );
    }
}

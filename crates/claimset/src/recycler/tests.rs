//! Tests of the pool pods that no CNClaim holds. A released pod first drains, which means that it finishes
//! its work.

use drover_api::claimset::keys;
use serde_json::{Value, json};

use crate::testing::{Fixture, annotations, controlled_by, labels, merge, of_template};

/// Lets more than the drain's timeout pass. Returns the state of pod `p`, and the second of the last write
/// or event.
fn outcome(test: &mut Fixture) -> (String, u32) {
    let mut last_change = 0;
    test.settle();
    for second in 1..=310 {
        let events = test.cluster.events().len();
        if !test.advance(1).settle().is_empty() || test.cluster.events().len() > events {
            last_change = second;
        }
    }
    (test.pod_state("p"), last_change)
}

fn has_warning(test: &Fixture, reason: &str) -> bool {
    let start = format!("Warning {reason}:");
    test.cluster
        .events()
        .iter()
        .any(|it| it.starts_with(&start))
}

fn bound(pod: Value) -> Fixture {
    Fixture::with_flags(&[]).bound(json!({}), pod)
}

/// Pod `p`, which claim `a` has released at second 0.
fn released(pod: Value) -> Fixture {
    let mut test = bound(pod);
    test.delete("a").settle();
    test
}

fn reusable(mut pod: Value) -> Value {
    merge(
        &mut pod,
        &annotations(json!({keys::REUSE_ANNOTATION: "true"})),
    );
    pod
}

#[test]
fn a_drain_lasts_for_its_minimum_delay_and_until_the_work_is_done_or_it_times_out() {
    let score = |score: &str| annotations(json!({keys::SCORE_ANNOTATION: score}));
    let cases = [
        (json!({}), "Idle", 15),
        (score(""), "Idle", 15),
        (score("0"), "Idle", 15),
        (
            score(r#"{"sessionCount":0,"startedTime":"1970-01-01T00:00:00Z"}"#),
            "Idle",
            15,
        ),
        (score("2"), "", 300),
        (score(r#"{"pipelineCount":1}"#), "", 300),
        (score("junk"), "", 300),
        (
            annotations(json!({keys::RECLAIMED_AT_ANNOTATION: null})),
            "Idle",
            0,
        ),
        (
            annotations(json!({keys::RECLAIMED_AT_ANNOTATION: "junk"})),
            "Idle",
            15,
        ),
        (
            annotations(json!({keys::DELETE_ON_RECLAIM_ANNOTATION: ""})),
            "",
            15,
        ),
        (labels(json!({keys::DIRECT_POD_LABEL: "y"})), "", 15),
        (labels(json!({keys::PHASE_LABEL: "Terminating"})), "", 0),
        (
            labels(json!({"matrixorigin.io/component": "CNSet"})),
            "Draining",
            0,
        ),
    ];
    for (patch, state, second) in cases {
        let mut test = released(json!({}));
        assert_eq!(
            outcome(test.patch("p", patch.clone())),
            (state.into(), second),
            "{patch}"
        );
        assert_eq!(has_warning(&test, "InvalidScore"), patch == score("junk"));
    }
}

#[test]
fn a_deployments_pod_is_deleted_after_its_drain_whatever_its_labels_say() {
    assert_eq!(
        outcome(&mut released(of_template("v1"))),
        (String::new(), 15)
    );
    let failed = json!({"status": {"phase": "Failed"}});
    assert_eq!(
        outcome(released(of_template("v1")).patch("p", failed)),
        (String::new(), 0)
    );
    for mut test in [released(of_template("v1")), bound(of_template("v1"))] {
        test.patch("p", labels(json!({keys::PHASE_LABEL: "Idle"})));
        assert_eq!(
            test.add_claim("b", json!({})).settled("b"),
            "Pending - NoIdlePod"
        );
        assert_eq!(outcome(&mut test), (String::new(), 15));
    }
}

#[test]
fn a_reusable_pod_rejoins_its_replica_set_if_that_has_the_newest_template() {
    let released = || released(reusable(of_template("v1")));
    let mut test = released();
    assert_eq!(outcome(&mut test), ("Idle".into(), 15));
    let metadata = &test.json("p")["metadata"];
    assert_eq!(metadata["ownerReferences"][0]["uid"], "v1");
    assert_eq!(
        metadata["annotations"],
        json!({keys::REUSE_ANNOTATION: "true"})
    );
    assert_eq!(test.add_claim("b", json!({})).settle(), "b p b status");

    assert_eq!(outcome(released().add_replica_set("v2", 2)).0, "");
    assert_eq!(outcome(released().delete("v1")).0, "");
    let outdated = labels(json!({keys::OUTDATED_LABEL: "y"}));
    assert_eq!(outcome(released().patch("p", outdated)).0, "");
}

#[test]
fn the_pod_of_a_claim_that_was_deleted_by_force_is_released() {
    for is_recreated in [false, true] {
        let spec = json!({"additionalPodLabels": {"mine": "1"}});
        let mut test = Fixture::with_flags(&[]).bound(spec, json!({}));
        assert_eq!(outcome(&mut test), ("Bound a".into(), 0));
        test.force_delete("a");
        if is_recreated {
            test.add_patched_claim(
                "a",
                json!({"metadata": {"uid": "later"}, "spec": {"poolName": "other"}}),
            );
        }
        assert_eq!(outcome(&mut test), ("Idle".into(), 15));
        assert_eq!(test.label("p", "mine"), "");
    }
}

#[test]
fn a_starting_pod_becomes_idle_once_it_is_ready_unless_its_replica_set_would_then_replace_it() {
    let selects_starting =
        json!({"spec": {"selector": {"matchLabels": {keys::PHASE_LABEL: "Unknown"}}}});
    for (mut pod, replica_set, state) in [
        (json!({}), json!({}), "Idle"),
        (of_template("v1"), json!({}), "Idle"),
        (of_template("unseen"), json!({}), "Unknown"),
        (json!({"status": {"conditions": []}}), json!({}), "Unknown"),
        (of_template("v1"), selects_starting.clone(), "Unknown"),
    ] {
        let mut test = Fixture::with_flags(&[]);
        merge(&mut pod, &labels(json!({keys::PHASE_LABEL: "Unknown"})));
        test.add_pod("p", pod)
            .add_replica_set("v1", 1)
            .patch("v1", replica_set.clone());
        assert_eq!(outcome(&mut test).0, state);
        assert_eq!(
            has_warning(&test, "NotOffered"),
            replica_set == selects_starting
        );
    }
}

#[test]
fn an_idle_pod_that_has_ended_is_deleted_after_a_delay_if_its_controller_may_count_it() {
    let exit = json!([{"name": "c", "state": {"terminated": {"exitCode": 1}}}]);
    let cases = [
        (Some("Job"), "Running", ("Idle", 0)),
        (Some("CloneSet"), "Running", ("", 31)),
        (Some("CloneSet"), "Failed", ("", 31)),
        (Some("ReplicaSet"), "Failed", ("Idle", 0)),
        (None, "Running", ("Idle", 0)),
    ];
    for (kind, phase, (state, second)) in cases {
        let mut pod = kind.map_or(json!({}), |kind| controlled_by("v", kind, "w"));
        pod["spec"] = json!({"restartPolicy": "Never"});
        pod["status"] = json!({"phase": phase, "conditions": [], "containerStatuses": exit});
        assert_eq!(
            outcome(Fixture::with_flags(&[]).add_pod("p", pod)),
            (state.into(), second),
            "{kind:?} {phase}"
        );
    }
}

#[test]
fn a_jobs_running_pod_is_not_deleted_after_its_drain_and_serves_no_other_claim() {
    let of_job = || controlled_by("batch/v1", "Job", "w");
    for (score, second) in [("0", 15), ("1", 300)] {
        let mut test = released(of_job());
        test.patch("p", annotations(json!({keys::SCORE_ANNOTATION: score})));
        assert_eq!(outcome(&mut test), ("Draining".into(), second));
        assert!(has_warning(&test, "JobPodKept"));
        assert_eq!(test.add_claim("b", json!({})).settle(), "b status");
        test.patch("p", json!({"status": {"phase": "Succeeded"}}));
        assert_eq!(outcome(&mut test).0, "");
    }
    assert_eq!(outcome(&mut released(reusable(of_job()))).0, "Idle");
}

#[test]
fn a_pod_with_a_controller_serves_one_claim_even_if_its_binding_left_no_annotation() {
    for (patch, state) in [(json!({}), ""), (reusable(json!({})), "Idle")] {
        let mut test = released(controlled_by("apps/v1", "StatefulSet", "w"));
        test.patch(
            "p",
            annotations(json!({keys::DELETE_ON_RECLAIM_ANNOTATION: null})),
        );
        assert_eq!(outcome(test.patch("p", patch)).0, state);
    }
}

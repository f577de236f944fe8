use std::time::Duration;

use drover_runtime::Plan;
use serde_json::{Value, json};

use super::{decide, observe::Observed};
use crate::{
    api::keys,
    caches::Neighbours,
    options::Drain,
    testing::{World, annotations, deleted, labels, merge, of_template},
};

const DRAIN: Drain = Drain {
    min_delay: Duration::from_secs(15),
    timeout: Duration::from_secs(300),
};

fn plan(world: &World) -> Plan {
    world.pod("p").map_or_else(Plan::default, |pod| {
        decide::plan(&Observed::new(pod, world, DRAIN), world.now())
    })
}

/// Lets time pass until nothing is left to do for pod `p`, and returns its state and that time.
fn outcome(world: &mut World) -> (String, i64) {
    for _ in 0..9 {
        let plan = plan(world);
        match (plan.writes().next(), plan.deadline()) {
            (Some(write), _) => drop(world.apply(write)),
            (None, Some(deadline)) => world.second = deadline.as_second(),
            (None, None) => return (world.state("p"), world.second),
        }
    }
    panic!("it does not come to rest: {}", world.json("p"));
}

/// Pod `p`, which claim `a` has released at second 0.
fn released(pod: Value) -> World {
    let mut world = World::bound(json!({}), pod);
    world.edit("a", deleted()).reconcile("a");
    world
}

fn reusable() -> Value {
    let mut pod = of_template("v1");
    merge(&mut pod, &annotations(json!({keys::REUSE: "true"})));
    pod
}

#[test]
fn a_drain_lasts_its_delay_and_until_the_work_is_done_or_the_time_is_up() {
    let score = |score: &str| annotations(json!({keys::SCORE: score}));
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
        (annotations(json!({keys::RECLAIMED_AT: null})), "Idle", 0),
        (annotations(json!({keys::RECLAIMED_AT: "junk"})), "Idle", 15),
        (annotations(json!({keys::DELETE_ON_RECLAIM: ""})), "", 15),
        (labels(json!({keys::DIRECT_POD: "y"})), "", 15),
        (labels(json!({keys::PHASE: "Terminating"})), "", 0),
        (
            labels(json!({"matrixorigin.io/component": "CNSet"})),
            "Draining",
            0,
        ),
    ];
    for (patch, state, second) in cases {
        assert_eq!(
            outcome(released(json!({})).edit("p", patch.clone())),
            (state.into(), second),
            "{patch}"
        );
    }
    assert_eq!(
        plan(released(json!({})).edit("p", score("junk"))).warnings()[0].reason,
        "InvalidScore"
    );
}

#[test]
fn a_deployments_pod_is_deleted_after_its_drain_whatever_its_labels_say() {
    assert_eq!(
        outcome(&mut released(of_template("v1"))),
        (String::new(), 15)
    );
    assert_eq!(
        outcome(released(of_template("v1")).edit("p", json!({"status": {"phase": "Failed"}}))),
        (String::new(), 0)
    );
    for mut world in [
        released(of_template("v1")),
        World::bound(json!({}), of_template("v1")),
    ] {
        world.edit("p", labels(json!({keys::PHASE: "Idle"})));
        assert_eq!(world.add_claim("b", json!({})).reconcile("b"), "b status");
        assert_eq!(outcome(&mut world), (String::new(), 15));
    }
}

#[test]
fn a_reusable_pod_goes_back_to_its_replica_set_if_that_still_makes_such_pods() {
    let mut world = released(reusable());
    assert_eq!(outcome(&mut world), ("Idle".into(), 15));
    let metadata = &world.json("p")["metadata"];
    assert_eq!(
        (
            &metadata["ownerReferences"][0]["uid"],
            &metadata["annotations"]
        ),
        (&json!("v1"), &json!({keys::REUSE: "true"}))
    );
    assert_eq!(
        world.add_claim("b", json!({})).reconcile("b"),
        "b p b status"
    );

    assert_eq!(outcome(released(reusable()).add_template("v2", 2)).0, "");
    assert_eq!(outcome(released(reusable()).remove("v1")).0, "");
    assert_eq!(
        outcome(released(reusable()).edit("p", labels(json!({keys::OUTDATED: "y"})))).0,
        ""
    );
}

#[test]
fn the_pod_of_a_claim_that_has_vanished_is_released() {
    let bound = || World::bound(json!({"additionalPodLabels": {"mine": "1"}}), json!({}));
    assert_eq!(outcome(&mut bound()), ("Bound a".into(), 0));
    for mut world in [
        bound().remove("a").clone(),
        bound()
            .edit("a", json!({"metadata": {"uid": "later"}}))
            .clone(),
    ] {
        assert_eq!(
            (outcome(&mut world), world.label("p", "mine")),
            (("Idle".into(), 15), "")
        );
    }
}

#[test]
fn a_starting_pod_is_offered_once_it_is_ready_unless_its_workload_would_then_drop_it() {
    let starting = |pod: Value| {
        let mut world = World::default();
        world
            .add_template("v1", 1)
            .add_pod("p", pod)
            .edit("p", labels(json!({keys::PHASE: "Unknown"})));
        world
    };
    assert_eq!(outcome(&mut starting(json!({}))).0, "Idle");
    assert_eq!(outcome(&mut starting(of_template("v1"))).0, "Idle");
    assert_eq!(outcome(&mut starting(of_template("unseen"))).0, "Unknown");
    assert_eq!(
        outcome(&mut starting(json!({"status": {"conditions": []}}))).0,
        "Unknown"
    );

    let mut world = starting(of_template("v1"));
    world.edit(
        "v1",
        json!({"spec": {"selector": {"matchLabels": {keys::PHASE: "Unknown"}}}}),
    );
    assert_eq!(
        [&outcome(&mut world).0, &plan(&world).warnings()[0].reason],
        ["Unknown", "NotOffered"]
    );
}

#[test]
fn an_idle_pod_that_has_ended_is_deleted_after_a_delay_if_its_workload_may_count_it() {
    let exit = json!([{"name": "c", "state": {"terminated": {"exitCode": 1}}}]);
    let cases = [
        (Some("Job"), "Running", ("Idle", 0)),
        (Some("CloneSet"), "Running", ("", 31)),
        (Some("CloneSet"), "Failed", ("", 31)),
        (Some("ReplicaSet"), "Failed", ("Idle", 0)),
        (None, "Running", ("Idle", 0)),
    ];
    for (kind, phase, (state, second)) in cases {
        let owners = kind.map(
            |kind| json!([{"apiVersion": "v", "kind": kind, "name": "w", "uid": "w", "controller": true}]),
        );
        let status = json!({"phase": phase, "conditions": [], "containerStatuses": exit});
        let pod = json!({"metadata": {"ownerReferences": owners}, "spec": {"restartPolicy": "Never"}, "status": status});
        assert_eq!(
            outcome(World::default().add_pod("p", pod)),
            (state.into(), second),
            "{kind:?} {phase}"
        );
    }
}

fn controlled_by(kind: &str) -> Value {
    let owner =
        json!({"apiVersion": "v", "kind": kind, "name": "w", "uid": "w", "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

#[test]
fn a_jobs_running_pod_is_not_deleted_after_its_drain_and_serves_no_other_claim() {
    for (score, second) in [("0", 15), ("1", 300)] {
        let mut world = released(controlled_by("Job"));
        world.edit("p", annotations(json!({keys::SCORE: score})));
        assert_eq!(outcome(&mut world), ("Draining".into(), second));
        assert_eq!(plan(&world).warnings()[0].reason, "JobPodKept");
        assert_eq!(world.add_claim("b", json!({})).reconcile("b"), "b status");
        assert_eq!(
            outcome(world.edit("p", json!({"status": {"phase": "Succeeded"}}))).0,
            ""
        );
    }
    let mut reused = controlled_by("Job");
    merge(&mut reused, &annotations(json!({keys::REUSE: "true"})));
    assert_eq!(outcome(&mut released(reused)).0, "Idle");
}

#[test]
fn a_workloads_pod_serves_once_even_if_its_binding_left_no_annotation() {
    let mut world = released(controlled_by("StatefulSet"));
    world.edit("p", annotations(json!({keys::DELETE_ON_RECLAIM: null})));
    assert_eq!(outcome(&mut world.clone()).0, "");
    assert_eq!(
        outcome(world.edit("p", annotations(json!({keys::REUSE: "true"})))).0,
        "Idle"
    );
}

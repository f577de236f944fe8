//! Tests of a CNClaimSet's `maxSurge`, `paused` and `spreadOverZones`.

use serde_json::{Value, json};

use super::set;
use crate::testing::{Fixture, image};

/// A set of `replicas` claims with `spec`, whose pods have just become outdated. No new pod has started.
fn outdated(replicas: usize, spec: Value) -> Fixture {
    let mut test = Fixture::with_flags(&[]);
    test.add_pool(json!({"maxIdle": 0}));
    test.add("CNClaimSet", "s", [set(replicas), json!({"spec": spec})])
        .start_pods();
    test.patch("warm", image("v2")).settle();
    start_one_pod(&mut test);
    test
}

fn start_one_pod(test: &mut Fixture) {
    let pod = test
        .cluster
        .all("Pod")
        .into_iter()
        .find(|pod| pod["status"].is_null());
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    test.patch(
        pod.unwrap()["metadata"]["name"].as_str().unwrap(),
        json!({"status": status}),
    );
    test.settle();
}

/// All claims, the bound ones and the updated ones.
fn counts(test: &Fixture) -> [u64; 3] {
    let status = &test.json("s")["status"];
    ["replicas", "readyReplicas", "updatedReplicas"].map(|count| status[count].as_u64().unwrap())
}

#[test]
fn a_rollout_keeps_max_surge_claims_pending_and_all_replicas_bound() {
    let mut test = outdated(5, json!({"updateStrategy": {"maxSurge": "50%"}}));
    for expected in [[8, 5, 1], [8, 5, 2], [7, 5, 3], [6, 5, 4]] {
        assert_eq!(counts(&test), expected);
        start_one_pod(&mut test);
    }
    assert_eq!(counts(&test), [5, 5, 5]);
}

#[test]
fn a_surge_claim_does_not_bind_the_pod_of_a_template_that_is_being_tried() {
    let mut test = outdated(2, json!({}));
    test.patch("warm", image("v3")).settle();
    let pods = test.cluster.all("Pod");
    let on_trial = pods
        .iter()
        .find(|pod| pod["spec"]["containers"][0]["image"] == "v3");
    let now = test.cluster.now().to_string();
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": now});
    let status = json!({"status": {"phase": "Running", "conditions": [ready]}});
    test.patch(
        on_trial.unwrap()["metadata"]["name"].as_str().unwrap(),
        status,
    )
    .settle();
    assert_eq!(counts(&test), [3, 2, 1]);
}

#[test]
fn a_paused_set_replaces_no_outdated_claim_but_still_scales() {
    let mut test = outdated(2, json!({"paused": true}));
    assert_eq!(counts(&test), [2, 2, 0]);
    let conditions = ["Ready", "Paused", "Reconciling"].map(|it| test.condition("s", it));
    assert_eq!(conditions, ["False Paused", "True Paused", ""]);
    assert_eq!(
        counts(
            test.patch("s", json!({"spec": {"replicas": 3}}))
                .start_pods()
        ),
        [3, 3, 1]
    );
    assert_eq!(
        counts(
            test.patch("s", json!({"spec": {"paused": false}}))
                .start_pods()
        ),
        [3, 3, 3]
    );
}

#[test]
fn a_set_spreads_over_the_zones_that_have_pods_when_it_scales_out_and_in() {
    let mut test = Fixture::with_flags(&["--watch-nodes"]);
    for (zone, pods) in [("a", 6), ("b", 4), ("c", 1)] {
        test.add_node(zone, zone);
        for number in 0..pods {
            test.add_pod(
                &format!("{zone}{number}"),
                json!({"spec": {"nodeName": zone}}),
            );
        }
    }
    let zones = |test: &Fixture| {
        let claims = test.cluster.all("CNClaim");
        let mut nodes = Vec::from_iter(
            claims
                .iter()
                .filter_map(|it| it["spec"]["nodeName"].as_str()),
        );
        nodes.sort();
        nodes.concat()
    };
    let spread = json!({"spec": {"spreadOverZones": true}});
    test.add("CNClaimSet", "s", [set(7), spread]).settle();
    assert_eq!(zones(&test), "aaabbbc");
    test.patch("s", json!({"spec": {"replicas": 3}})).settle();
    assert_eq!(zones(&test), "abc");
}

/// A restarted controller searches the sequence of IDs from its beginning, and must pick the same names.
#[test]
fn new_claims_get_the_first_unused_names_after_a_scale_in() {
    let mut test = Fixture::with_flags(&[]);
    let names = |test: &Fixture| {
        let claims = test.cluster.all("CNClaim");
        Vec::from_iter(claims.iter().map(|it| it["metadata"]["name"].clone()))
    };
    test.add("CNClaimSet", "s", [set(4)]).settle();
    let first = names(&test);
    test.patch("s", json!({"spec": {"replicas": 1}})).settle();
    assert_eq!(names(&test).len(), 1);
    test.patch("s", json!({"spec": {"replicas": 4}})).settle();
    assert_eq!(names(&test), first);
}

//! Tests of CNClaims with `onNodeDrain: Move`.

use drover_api::claimset::keys;
use drover_runtime::{drain, service};
use serde_json::{Value, json};

use crate::testing::{Fixture, annotations};

fn moving_claim() -> Value {
    json!({"onNodeDrain": "Move", "service": {"ports": [{"port": 80}]}})
}

/// Claim `a` is bound to a pod of a CNPool on node `n`, which also has the pool's spare. Returns that pod's name.
fn bound_on_n() -> (Fixture, String) {
    let mut test = Fixture::with_flags(&["--watch-nodes"]);
    test.add_node("n", "z")
        .add_node("m", "z")
        .add_pool(json!({"maxIdle": 1}));
    test.add_pool_claim("a", moving_claim()).start_pods();
    let pod = pod_name(&test);
    (test, pod)
}

fn pod_name(test: &Fixture) -> String {
    test.json("a")["spec"]["podName"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn cordon<'a>(test: &'a mut Fixture, node: &str, is_cordoned: bool) -> &'a mut Fixture {
    test.patch(
        &format!("/{node}"),
        json!({"spec": {"unschedulable": is_cordoned}}),
    )
}

/// The number of pods with `label`.
fn count(test: &Fixture, label: &str) -> usize {
    let pods = test.cluster.all("Pod");
    pods.iter()
        .filter(|pod| pod["metadata"]["labels"][label] == "a")
        .count()
}

fn budget(test: &Fixture) -> usize {
    let budget = &test.cluster.all("PodDisruptionBudget")[0];
    budget["spec"]["minAvailable"].as_u64().unwrap() as usize
}

#[test]
fn a_claim_moves_with_an_endpoint_and_no_allowed_eviction_after_each_write() {
    let (mut test, old) = bound_on_n();
    test.patch(&old, annotations(json!({keys::SCORE_ANNOTATION: "3"})));
    cordon(&mut test, "n", true).settle();
    assert_eq!(test.condition("a", "Migrating"), "True NodeDrain");
    assert_eq!(test.claim_state("a"), format!("Bound {old} Bound"));

    let ready = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    let new = test
        .cluster
        .all("Pod")
        .into_iter()
        .find(|pod| pod["status"].is_null());
    let new = new.unwrap()["metadata"]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    test.patch(&new, json!({"spec": {"nodeName": "m"}, "status": ready}));
    for seconds in [0, 15] {
        test.advance(seconds);
        while test.cluster.step() {
            assert!(count(&test, service::LABEL) > 0);
            assert!(count(&test, drain::LABEL) <= budget(&test));
            assert_eq!(test.label(&old, drain::LABEL), "a");
        }
        assert_eq!(test.claim_state("a"), format!("Bound {new} Bound"));
        assert_eq!(
            [&old, &new].map(|pod| test.label(pod, service::LABEL)),
            ["", "a"]
        );
    }
    assert_eq!(
        (test.pod_state(&old), budget(&test)),
        ("Draining".into(), 2)
    );
    assert_eq!(
        test.json(&old)["metadata"]["ownerReferences"][0]["name"],
        "a"
    );

    test.patch(&old, annotations(json!({keys::SCORE_ANNOTATION: "0"})));
    test.advance(15).start_pods_on("m");
    assert_eq!(
        (test.json(&old), budget(&test), count(&test, drain::LABEL)),
        (Value::Null, 1, 1)
    );
    assert_eq!(test.json("a")["status"]["nodeDrain"], Value::Null);
    assert_eq!(test.cluster.all("Pod").len(), 2);
}

#[test]
fn a_claim_that_finds_no_other_node_can_be_evicted_at_the_deadline_and_until_the_uncordon() {
    let (mut test, pod) = bound_on_n();
    cordon(&mut test, "n", true).start_pods();
    assert_eq!(
        test.advance(599).start_pods().label(&pod, drain::LABEL),
        "a"
    );
    assert_eq!(test.advance(1).start_pods().label(&pod, drain::LABEL), "");
    assert_eq!(test.cluster.all("Pod").len(), 3);
    assert_eq!(
        cordon(&mut test, "n", false)
            .start_pods()
            .label(&pod, drain::LABEL),
        "a"
    );
    assert_eq!(
        (pod_name(&test), test.condition("a", "Migrating")),
        (pod, String::new())
    );
}

#[test]
fn the_deletion_of_a_claim_does_not_end_the_drain_of_the_pod_that_it_has_left() {
    let (mut test, old) = bound_on_n();
    cordon(&mut test, "n", true)
        .start_pods_on("m")
        .advance(15)
        .settle();
    test.delete("a").settle();
    let owners = &test.json(&old)["metadata"]["ownerReferences"];
    assert_eq!(
        [&owners[0]["name"], &owners[0]["controller"], &owners[1]],
        [&json!("warm"), &json!(true), &Value::Null]
    );
    assert_eq!(
        (test.pod_state(&old), test.json("a")),
        ("Draining".into(), Value::Null)
    );
}

#[test]
fn a_claim_moves_again_if_its_new_pod_is_deleted_while_it_still_has_the_old() {
    let (mut test, old) = bound_on_n();
    let first = pod_name(cordon(&mut test, "n", true).start_pods_on("m"));
    let second = pod_name(test.delete(&first).start_pods_on("m"));
    assert!(![&old, &first].contains(&&second));
    assert_eq!(test.claim_state("a"), format!("Bound {second} Bound"));
}

#[test]
fn a_pool_starts_a_pod_for_a_move_although_it_has_a_surplus_on_the_drained_node() {
    let (mut test, old) = bound_on_n();
    let no_spares = json!({"spec": {"strategy": {"scaleStrategy": {"maxIdle": 0}}}});
    test.patch("warm", no_spares).advance(1).settle();
    assert_ne!(
        pod_name(cordon(&mut test, "n", true).start_pods_on("m")),
        old
    );
}

#[test]
fn the_old_pod_keeps_serving_while_the_new_one_is_not_ready() {
    let (mut test, old) = bound_on_n();
    let new = pod_name(cordon(&mut test, "n", true).start_pods_on("m"));
    test.patch(&new, json!({"status": {"conditions": []}}))
        .advance(15)
        .settle();
    assert_eq!(
        [test.pod_state(&old), test.label(&old, service::LABEL)],
        ["Bound a", "a"]
    );
}

#[test]
fn a_new_claim_takes_a_pod_on_a_drained_node_only_if_there_is_no_other() {
    let mut test = Fixture::with_flags(&["--watch-nodes"]);
    test.add_node("n", "z").add_pod("p", json!({}));
    test.add_pod("q", json!({"spec": {"nodeName": "m"}}))
        .settle();
    cordon(&mut test, "n", true).settle();
    assert_eq!(test.add_claim("a", json!({})).settled("a"), "Bound q Bound");
    assert_eq!(test.add_claim("b", json!({})).settled("b"), "Bound p Bound");
}

#[test]
fn a_claim_names_the_chart_value_if_nodes_are_not_watched() {
    let test = Fixture::binder().bound(json!({"onNodeDrain": "Move"}), json!({}));
    assert!(test.message("a", "NodesNotWatched").contains("watchNodes"));
    assert_eq!(test.label("p", drain::LABEL), "");
}

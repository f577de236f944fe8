//! How a pool replaces the pods of an older template, and which templates it checks.

use drover_api::sandbox::PoolStatus;
use drover_runtime::Verb;

use super::*;
use crate::pool::update::REPLACES_ANNOTATION;

fn outdated(pod: Value) -> Value {
    merged(
        pod,
        json!({"metadata": {"labels": {REVISION_LABEL: "old"}}}),
    )
}

/// A cluster with the outdated pod `a`, and the name of that pod's starting replacement.
fn replacing() -> (Cluster, String) {
    let mut cluster = cluster(&pool([1, 1, 0, 9]), &[outdated(pool_pod("a"))], &[]);
    assert_eq!(writes(&mut cluster), ["create *"]);
    let new = new_pods(&cluster).remove(0);
    assert_eq!(
        cluster.get("Pod", &new)["metadata"]["annotations"][REPLACES_ANNOTATION],
        "a"
    );
    (cluster, new)
}

#[test]
fn an_update_takes_all_unready_pods_and_ready_ones_within_its_budget() {
    let budget = json!({"spec": {"updateStrategy": {"maxUnavailable": 2}}});
    let pool = merged(unlimited([0, 9, 0, 9]), budget);
    let pods = [
        pool_pod("a"),
        pool_pod("b"),
        unready("c"),
        held_pod("d", "s"),
    ]
    .map(outdated);
    assert_eq!(
        writes_for(&pool, &pods, &[pooled("s", 1)]),
        ["delete Pod c", "delete Pod a", "create *", "create *"]
    );
    let broken = merged(
        pool,
        json!({"spec": {"template": {"spec": {"containers": []}}}}),
    );
    assert_eq!(writes_for(&broken, &pods, &[pooled("s", 1)]), NO_WRITES);
}

#[test]
fn by_default_an_outdated_pod_goes_only_once_its_replacement_is_ready() {
    let (mut cluster, new) = replacing();
    cluster.patch("Pod", &new, json!({"status": unready("b")["status"]}));
    assert_eq!(writes(&mut cluster), NO_WRITES);
    cluster.patch("Pod", &new, json!({"status": pool_pod("b")["status"]}));
    assert_eq!(writes(&mut cluster), ["delete Pod a"]);
}

#[test]
fn a_replacement_that_ends_is_created_again_and_passes_on_its_failure() {
    let (mut cluster, ended) = replacing();
    cluster.patch("Pod", &ended, json!({"status": {"phase": "Failed"}}));
    let mut writes = writes(cluster.settle().wait(2));
    writes.retain(|write| write != "update Pool p");
    assert_eq!(writes, [format!("delete Pod {ended}"), "create *".into()]);
    let new = &new_pods(&cluster)[0];
    assert_eq!(cluster.json_annotation("Pod", new, FAILURES_ANNOTATION), 1);
}

#[test]
fn an_ended_replacement_whose_deletion_is_refused_holds_up_no_update() {
    let (mut cluster, ended) = replacing();
    cluster.refuse(Verb::Delete, "Pod", 403, "pods are protected");
    cluster.patch("Pod", &ended, json!({"status": {"phase": "Failed"}}));
    cluster.settle().wait(2).settle().wait(60).settle();
    assert_eq!(new_pods(&cluster).len(), 2);
}

#[test]
fn max_unavailable_makes_room_for_a_replacement_that_cannot_start() {
    let (mut cluster, _) = replacing();
    let spec = json!({"updateStrategy": {"maxUnavailable": 1}});
    cluster.patch("Pool", "p", json!({"spec": spec}));
    assert_eq!(writes(&mut cluster), ["delete Pod a"]);
}

#[test]
fn outdated_pods_that_are_not_ready_count_against_the_limit_of_a_scale_down() {
    for unready_pods in [2, 8] {
        let pod = |index| {
            let new = if index < unready_pods {
                unready
            } else {
                pool_pod
            };
            outdated(new(&format!("a{index}")))
        };
        let pods = Vec::from_iter((0..8).map(pod));
        let writes = writes_for(&pool([0, 0, 0, 9]), &pods, &[]);
        assert_eq!(writes, ["delete Pod a0", "delete Pod a1"]);
    }
}

#[test]
fn a_pod_that_reuses_the_name_of_a_replaced_pod_gets_a_replacement_too() {
    let created = |pod, time: &str| merged(pod, json!({"metadata": {"creationTimestamp": time}}));
    let older = json!({"metadata": {"annotations": {REPLACES_ANNOTATION: "a"}}});
    let pods = [
        created(outdated(unready("a")), "2020-01-02T00:00:00Z"),
        created(merged(pool_pod("b"), older), "2020-01-01T00:00:00Z"),
    ];
    let writes = writes_for(&unlimited([1, 9, 0, 9]), &pods, &[]);
    assert_eq!(writes, ["delete Pod a", "create *"]);
}

#[test]
fn a_stalled_template_without_a_pod_is_not_exempt_when_the_record_is_lost() {
    let is_exempt = |conditions: &Value, pods: &[Value]| {
        let mut pool = merged(
            pool([1, 1, 0, 9]),
            json!({"metadata": {"annotations": null}}),
        );
        pool["status"] = json!(PoolStatus {
            revision: spec_of(&pool).revision().unwrap(),
            ..Default::default()
        });
        pool["status"]["conditions"] = conditions.clone();
        let mut cluster = cluster(&pool, pods, &[]);
        let record = cluster
            .settle()
            .json_annotation("Pool", "p", TemplateRecord::ANNOTATION);
        record
            .as_object()
            .unwrap()
            .contains_key("exemptPodTemplateHash")
    };
    let stalled = json!([{"type": "Stalled", "status": "True", "reason": "UnknownField"}]);
    assert!(!is_exempt(&stalled, &[outdated(pool_pod("a"))]));
    assert!(is_exempt(&stalled, &[pool_pod("a")]));
    assert!(is_exempt(&json!([]), &[]));
}

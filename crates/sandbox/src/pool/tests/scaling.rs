//! How many pods a pool creates and deletes, and under which names.

use drover_runtime::Verb;
use jiff::SignedDuration;

use super::*;

#[test]
fn the_buffer_is_refilled_only_from_outside_its_bounds_and_within_max_unavailable() {
    assert_eq!(writes_for(&pool([1, 3, 0, 5]), &[], &[]), ["create *"]);
    assert_eq!(
        writes_for(&pool([1, 3, 0, 5]), &[unready("a")], &[]),
        NO_WRITES
    );
    assert_eq!(
        writes_for(&unlimited([2, 6, 0, 9]), &[pool_pod("a")], &[]),
        ["create *"; 3]
    );
    assert_eq!(
        writes_for(&unlimited([0, 0, 3, 2]), &[], &[]),
        ["create *"; 2]
    );
}

#[test]
fn starting_pods_count_against_the_shortfall_and_terminating_ones_against_pool_max() {
    let writes =
        |capacity, pods: &[Value]| writes_for(&unlimited(capacity), pods, &[pooled("s", 3)]);
    let starting = ["a", "b", "c", "d"].map(unready);
    assert_eq!(writes([1, 1, 0, 9], &starting), NO_WRITES);
    assert_eq!(writes([0, 0, 0, 9], &starting), NO_WRITES);
    let pods = [being_deleted(pool_pod("a")), unready("b")];
    assert_eq!(writes([0, 0, 0, 3], &pods), ["create *"]);
}

#[test]
fn a_lowered_pool_max_deletes_unready_pods_first_and_never_held_ones() {
    let pods = [
        held_pod("a", "s"),
        pool_pod("b"),
        pool_pod("c"),
        unready("d"),
    ];
    let writes = |pool| writes_for(&pool, &pods, &[listing_a("s")]);
    assert_eq!(writes(pool([0, 9, 0, 0])), ["delete Pod d"]);
    assert_eq!(
        writes(unlimited([0, 9, 0, 0])),
        ["delete Pod d", "delete Pod b", "delete Pod c"]
    );
}

#[test]
fn a_new_pod_does_not_get_a_holder_from_the_template() {
    let marked = json!({"metadata": {"annotations": {HOLDER_ANNOTATION: "x"}}});
    let pool = merged(pool([1, 1, 0, 9]), json!({"spec": {"template": marked}}));
    let mut cluster = cluster(&pool, &[], &[]);
    assert_eq!(writes(&mut cluster), ["create *"]);
    let annotations = &cluster.all("Pod")[0]["metadata"]["annotations"];
    assert_eq!(annotations.get(HOLDER_ANNOTATION), None);
}

#[test]
fn a_new_pod_keeps_its_name_across_retries_and_avoids_the_name_of_a_terminating_pod() {
    let mut cluster = cluster(&unlimited([2, 2, 0, 9]), &[], &[]);
    let names = new_pods(cluster.settle());
    assert_eq!(names.len(), 2);
    for name in &names {
        cluster.refuse(Verb::Create, "Pod", 500, "etcd is unavailable");
        cluster.take_requests();
        let requests = cluster.delete("Pod", name).settle().take_requests();
        assert!(
            requests.contains(&format!("POST pods {name}")),
            "{requests:?}"
        );
        assert_eq!(new_pods(cluster.admit_all().wait(60)), names);
    }

    cluster.take_writes();
    cluster.edit("Pod", &names[0], |pod| *pod = being_deleted(pod.take()));
    assert_eq!(writes(&mut cluster), ["update Pool p", "create *"]);
    assert_eq!(ledger(&cluster), json!({"epoch": 1}));
}

#[test]
fn an_ended_pod_that_still_runs_counts_against_pool_max_and_passes_on_its_failures() {
    let ended = json!({
        "metadata": {"creationTimestamp": (START - SignedDuration::from_secs(60)).to_string()},
        "spec": {"restartPolicy": "Never"},
        "status": {"containerStatuses": [{"name": "c", "state": {"terminated": {"exitCode": 1}}}]},
    });
    let ended = annotated(merged(unready("a"), ended), FAILURES_ANNOTATION, json!(2));
    let mut cluster = cluster(&unlimited([1, 1, 0, 1]), &[ended], &[]);
    assert_eq!(writes(&mut cluster), ["update Pool p", "delete Pod a"]);

    cluster.patch("Pod", "a", json!({"metadata": {"finalizers": null}}));
    assert_eq!(writes(&mut cluster), ["create *", "update Pool p"]);
    let new = &new_pods(&cluster)[0];
    assert_eq!(cluster.json_annotation("Pod", new, FAILURES_ANNOTATION), 3);
    assert_eq!(ledger(&cluster), json!({"epoch": 0}));
}

#[test]
fn a_target_sizes_the_buffer_by_the_requested_pods() {
    let target = json!({"spec": {"capacitySpec": {"target": {"waitSeconds": 0}}}});
    let mut cluster = cluster(&merged(pool([1, 20, 0, 100]), target), &[], &[]);
    assert_eq!(new_pods(cluster.settle()).len(), 1);
    cluster.add("BatchSandbox", pooled("s", 8)).settle();
    // The pool has a pod for each of the 8, and a buffer halfway between 8 and a quarter more.
    assert_eq!(new_pods(&cluster).len(), 8 + 9);
    let demand = &cluster.get("Pool", "p")["status"]["demand"];
    assert_eq!(demand["requestsByIdlePods"], json!({"8": 8.0}));
}

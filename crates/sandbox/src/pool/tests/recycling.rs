//! What happens to a pod that its holder no longer uses.
//!
//! The in-memory API server records the request for a restart command, but runs no command.

use std::sync::Arc;

use drover_api::sandbox::{ALLOC_RELEASE_ANNOTATION, ENDPOINTS_ANNOTATION, TASK_FINALIZER};

use super::*;
use crate::pool::{
    decide::{Action, decide},
    observe::{Inputs, Observed},
};

const RECORD_ANNOTATION: &str = "sandbox.opensandbox.io/restart-record";

fn recycling(strategy: &str) -> Value {
    merged(
        pool([0, 9, 0, 9]),
        json!({"spec": {"recycleStrategy": {"type": strategy}}}),
    )
}

fn with_tasks(sandbox: Value) -> Value {
    merged(
        sandbox,
        json!({"metadata": {"finalizers": [TASK_FINALIZER]}}),
    )
}

fn in_phase(phase: &str) -> Value {
    merged(held_pod("a", "s"), json!({"status": {"phase": phase}}))
}

/// The pod `a`, with the record of a first attempt to restart the container that had this ID.
fn recorded(holder_uid: &str, container_id: &str) -> Value {
    let (time, containers) = (START.to_string(), json!({"c": container_id}));
    let record = json!({"id": "s", "uid": holder_uid, "startTime": time, "lastRetryTime": time, "containers": containers, "retryCount": 1});
    annotated(held_pod("a", "s"), RECORD_ANNOTATION, record)
}

/// A cluster in which `pod` is due for a restart, because its holder is being deleted.
fn restarting(pod: Value) -> Cluster {
    cluster(
        &recycling("Restart"),
        &[pod],
        &[being_deleted(pooled("s", 1))],
    )
}

fn pod_requests(cluster: &mut Cluster) -> Vec<String> {
    let mut requests = cluster.settle().take_requests();
    requests.retain(|request| request.contains(" pods "));
    requests
}

#[test]
fn a_pod_is_recycled_only_once_its_holder_has_released_it_and_stopped_its_task() {
    let releasing = |name| listing(listing_a(name), ALLOC_RELEASE_ANNOTATION, &["a"]);
    let stopped = |name| {
        let state = json!({"uid": format!("{name}-uid"), "stopped": [0]});
        annotated(releasing(name), "drover.dev/state", state)
    };
    let published = annotated(pooled("s", 1), ENDPOINTS_ANNOTATION, json!(["10.0.0.97"]));
    let (delete, noop, pod) = (recycling("Delete"), recycling("Noop"), [held_pod("a", "s")]);
    for sandboxes in [
        &[releasing("s")][..],
        &[being_deleted(with_tasks(releasing("s")))],
        &[being_deleted(published)],
        &[pooled("s", 1), stopped("other")],
    ] {
        assert_eq!(writes_for(&delete, &pod, sandboxes), NO_WRITES);
    }
    assert_eq!(writes_for(&delete, &pod, &[stopped("s")]), ["delete Pod a"]);
    assert_eq!(writes_for(&noop, &pod, &[]), ["delete Pod a"]);

    let mut cluster = cluster(&noop, &pod, &[stopped("s")]);
    assert_eq!(writes(&mut cluster), ["update Pod a"]);
    assert_eq!(holder(&cluster, "a"), Value::Null);
}

#[test]
fn an_ended_pod_stays_until_its_holder_has_stored_how_its_task_died() {
    let deletes = |sandbox| {
        writes_for(&pool([0, 0, 0, 9]), &[in_phase("Failed")], &[sandbox])
            .contains(&"delete Pod a".into())
    };
    assert!(!deletes(with_tasks(listing_a("s"))));
    assert!(deletes(with_tasks(pooled("s", 1))));
    assert!(deletes(listing_a("s")));
}

#[test]
fn a_restart_is_keyed_by_uid_waits_for_each_attempt_and_gives_up() {
    let mut cluster = restarting(recorded("earlier-uid", "1"));
    for attempt in 1..=3 {
        assert_eq!(
            pod_requests(&mut cluster),
            ["PATCH pods a", "GET pods a/exec"]
        );
        let record = cluster.json_annotation("Pod", "a", RECORD_ANNOTATION);
        assert_eq!(record["uid"], "s-uid");
        assert_eq!(record["retryCount"], attempt);
        assert_eq!(pod_requests(cluster.wait(29)), [""; 0]);
        cluster.wait(1);
    }
    assert_eq!(pod_requests(&mut cluster), ["DELETE pods a"]);
}

#[test]
fn a_pod_is_idle_again_once_its_containers_have_restarted_for_this_holder() {
    let mut cluster = restarting(recorded("earlier-uid", "0"));
    let record = cluster
        .settle()
        .json_annotation("Pod", "a", RECORD_ANNOTATION);
    assert_eq!(record["containers"], json!({"c": "1"}));
    assert_eq!(holder(&cluster, "a"), "s");

    cluster.edit("Pod", "a", |pod| {
        pod["status"]["containerStatuses"][0]["containerID"] = json!("2")
    });
    assert_eq!(holder(cluster.settle(), "a"), Value::Null);
    assert_eq!(cluster.get("Pool", "p")["status"]["available"], 1);
}

#[test]
fn a_pod_that_is_not_running_is_deleted_without_a_restart() {
    assert_eq!(
        pod_requests(&mut restarting(in_phase("Pending"))),
        ["DELETE pods a"]
    );
}

/// This test calls `decide`, because the in-memory API server neither records a command's words nor
/// lets a command last.
#[test]
fn a_restarted_pod_stays_held_while_its_command_runs() {
    let observe = |pod, running: &[_]| {
        let inputs = Inputs {
            demand: None,
            ledger: Arc::default(),
            pods: vec![decode(&pod)],
            sandboxes: Vec::from_iter(
                vec![decode(&being_deleted(pooled("s", 1)))]
                    .into_iter()
                    .map(|it| Arc::new(crate::pool::sandboxes::PoolSandbox::new(it))),
            ),
            running_restarts: running.iter().cloned().collect(),
            find_sandbox: &|_| None,
            find_pod: &|_| None,
            keys: Arc::default(),
            fork: Ok(None),
            workspaces: Vec::new(),
            policies: Default::default(),
        };
        Observed::new(decode(&recycling("Restart")), inputs)
    };
    let running = decide(&observe(recorded("s-uid", "1"), &[]), &[], START).restarts;
    assert_eq!(running[0].1.command, ["kill", "1"]);

    let restarted = observe(recorded("s-uid", "0"), &running);
    let decision = decide(&restarted, &[], START);
    assert!(matches!(decision.action, Action::SyncPods { recycling, .. } if recycling.is_empty()));
    assert_eq!(decision.restarts, running);
}

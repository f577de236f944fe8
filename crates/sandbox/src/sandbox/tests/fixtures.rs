//! The objects and the settled worlds from which the tests start.

use drover_executor::api::Terminated;
use jiff::SignedDuration;

use super::*;

pub(super) const STATE: &str = "drover.dev/state";
pub(super) const CREATE_SNAPSHOT: &str = "create SandboxSnapshot s-pause";
pub(super) const DELETE_SNAPSHOT: &str = "delete SandboxSnapshot s-pause";

/// A sandbox that creates its own pods.
pub(super) fn sandbox(replicas: i32) -> Value {
    json!({
        "metadata": {"name": "s", "uid": "u", "generation": 3},
        "spec": {"replicas": replicas, "template": {"spec": {"containers": [{"name": "c"}]}}},
    })
}

pub(super) fn in_phase(phase: drover_api::sandbox::SandboxPhase) -> Value {
    let status = BatchSandboxStatus {
        phase: Some(phase),
        ..Default::default()
    };
    merged(sandbox(1), json!({"status": status}))
}

pub(super) fn with_task(sandbox: Value) -> Value {
    let process = json!({"command": ["run"], "env": [{"name": "A", "value": "a"}]});
    let task = json!({"spec": {"timeoutSeconds": 5, "process": process}});
    merged(sandbox, json!({"spec": {"taskTemplate": task}}))
}

/// `object` while it is being deleted, and is kept by `finalizer`.
pub(super) fn deleting(object: Value, finalizer: &str) -> Value {
    let metadata = json!({"deletionTimestamp": START.to_string(), "finalizers": [finalizer]});
    merged(object, json!({"metadata": metadata}))
}

pub(super) fn pod(index: usize, status: Value) -> Value {
    let metadata = json!({"name": format!("s-{index}"), "uid": format!("pod{index}")});
    json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": status})
}

pub(super) fn ready(index: usize) -> Value {
    let ready = json!([{"type": "Ready", "status": "True"}]);
    pod(
        index,
        json!({"phase": "Running", "podIP": format!("ip{index}"), "conditions": ready}),
    )
}

pub(super) fn waiting(index: usize, list: &str, reason: &str) -> Value {
    pod(
        index,
        json!({list: [{"name": "c", "state": {"waiting": {"reason": reason}}}]}),
    )
}

/// The pod `s-0`, whose container has been restarted this often, the last time at `second` after
/// [`START`].
pub(super) fn restarted(count: i32, second: i64) -> Value {
    let finished = (START + SignedDuration::from_secs(second)).to_string();
    let last = json!({"terminated": {"exitCode": 1, "reason": "Error", "finishedAt": finished}});
    let status = json!({"name": "c", "ready": true, "restartCount": count, "state": {"running": {}}, "lastState": last});
    merged(ready(0), json!({"status": {"containerStatuses": [status]}}))
}

pub(super) fn ended(task: usize, exit_code: i32) -> TaskState {
    TaskState::Ended(
        task,
        Terminated {
            exit_code,
            ..Terminated::default()
        },
    )
}

/// A sandbox of one replica that has `pod`.
pub(super) fn with_pod(pod: Value) -> World {
    World::new(sandbox(1), &[pod]).settled()
}

pub(super) fn running() -> World {
    with_pod(ready(0))
}

/// Takes `world` through a pause that saves `pod`.
pub(super) fn pause(mut world: World, pod: &str) -> World {
    world.request_pause(true).run();
    world.set_snapshot("Succeed").remove_pod(pod).run();
    assert_eq!(world.phase(), Paused);
    world
}

pub(super) fn paused() -> World {
    pause(running(), "s-0")
}

/// `sandbox`, once it has published these pods of the Pool.
pub(super) fn holding(sandbox: Value, pods: &[&str]) -> World {
    World::pooled(
        sandbox,
        &Vec::from_iter(pods.iter().map(|pod| held_pod(pod, "s"))),
    )
    .settled()
}

/// A sandbox with tasks that holds the pool pods `a`, `b` and so on.
pub(super) fn with_tasks(replicas: usize, policy: &str) -> World {
    let sandbox = with_task(pooled("s", replicas.try_into().unwrap()));
    let policy = json!({"spec": {"taskResourcePolicyWhenCompleted": policy}});
    holding(merged(sandbox, policy), &["a", "b", "c"][..replicas])
}

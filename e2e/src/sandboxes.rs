//! Pools, pooled sandboxes and tasks, as their clients write and read them.
//!
//! A sandbox is a BatchSandbox, OpenSandbox's resource for a group of isolated pods. A Pool keeps
//! idle pods ready, and grants (allocates) them to sandboxes. The sandbox that has a pool pod is
//! the pod's holder. A task is a command that a sandbox runs in each of its pods, through a server
//! in the pod that is called the executor.
#![expect(missing_docs, reason = "each is the key or the manifest that it names")]

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Json, TestEnv, fixtures, images, kinds::POD, poll};

/// A sandbox's annotation with the addresses of its pods.
pub const ENDPOINTS_ANNOTATION: &str = "sandbox.opensandbox.io/endpoints";
/// A sandbox's annotation with the pool pods that it has been granted.
pub const ALLOC_STATUS_ANNOTATION: &str = "sandbox.opensandbox.io/alloc-status";
/// A sandbox's annotation with the pods that it asks to release.
pub const ALLOC_RELEASE_ANNOTATION: &str = "sandbox.opensandbox.io/alloc-release";
/// A sandbox's annotation with the pods whose release is complete.
pub const ALLOC_RELEASED_ANNOTATION: &str = "sandbox.opensandbox.io/alloc-released";
/// A pool pod's annotation with the sandbox that has the pod.
pub const HOLDER_ANNOTATION: &str = "drover.dev/holder";
/// A pool pod's annotation with the containers that the Pool is restarting.
pub const RESTART_RECORD_ANNOTATION: &str = "sandbox.opensandbox.io/restart-record";
/// The name of the pool that [`pooled_sandbox`] sandboxes get their pods from.
pub const POOL_NAME: &str = "p";

/// Returns a Pool that keeps `buffer` idle pods, and has at most `max` pods. `recycle` says what
/// happens to a released pod: `Delete`, `Restart` or `Noop`.
pub fn pool(buffer: usize, max: usize, recycle: &str) -> Value {
    json!({"spec": {
        "template": fixtures::idle_pod(),
        "capacitySpec": {"bufferMin": buffer, "bufferMax": buffer, "poolMin": 0, "poolMax": max},
        "scaleStrategy": {"maxUnavailable": "100%"},
        "recycleStrategy": {"type": recycle},
    }})
}

/// Returns a sandbox that gets its pods from the Pool [`POOL_NAME`].
pub fn pooled_sandbox(replicas: usize) -> Value {
    json!({"spec": {"replicas": replicas, "poolRef": POOL_NAME}})
}

/// Returns a pod template whose container `c` is the task executor.
pub fn executor_template() -> Value {
    let container = json!({"name": "c", "image": images::EXECUTOR});
    json!({"spec": {"terminationGracePeriodSeconds": 2, "containers": [container]}})
}

/// Returns a task template that runs `script`, or a patch of one.
pub fn task(script: &str) -> Value {
    json!({"spec": {"process": {"command": ["sh", "-c", script]}}})
}

/// Returns `object` with these fields of its spec set.
pub fn with_spec(mut object: Value, spec: Value) -> Value {
    spec.as_object()
        .into_iter()
        .flatten()
        .for_each(|(field, value)| object["spec"][field] = value.clone());
    object
}

/// Returns the pods in `annotation`, which is [`ALLOC_STATUS_ANNOTATION`], [`ALLOC_RELEASE_ANNOTATION`] or
/// [`ALLOC_RELEASED_ANNOTATION`].
pub fn pods_in_annotation(sandbox: &Value, annotation: &str) -> Vec<String> {
    let list: Value = serde_json::from_str(sandbox.annotation(annotation)).unwrap_or_default();
    serde_json::from_value(list["pods"].clone()).unwrap_or_default()
}

/// Returns the pool pods that are allocated to a sandbox and not released.
pub fn allocated_pods(sandbox: &Value) -> Vec<String> {
    let released = [
        pods_in_annotation(sandbox, ALLOC_RELEASE_ANNOTATION),
        pods_in_annotation(sandbox, ALLOC_RELEASED_ANNOTATION),
    ]
    .concat();
    pods_in_annotation(sandbox, ALLOC_STATUS_ANNOTATION)
        .into_iter()
        .filter(|pod| !pod.is_empty() && !released.contains(pod))
        .collect()
}

pub fn endpoints(sandbox: &Value) -> Vec<String> {
    serde_json::from_str(sandbox.annotation(ENDPOINTS_ANNOTATION)).unwrap_or_default()
}

/// How many of a sandbox's tasks are in each state.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct TaskCounts {
    pub running: i64,
    pub succeeded: i64,
    pub failed: i64,
    pub pending: i64,
    pub unknown: i64,
}

/// The counts of a sandbox without tasks.
pub const NO_TASKS: TaskCounts = TaskCounts {
    running: 0,
    succeeded: 0,
    failed: 0,
    pending: 0,
    unknown: 0,
};
pub const ONE_RUNNING: TaskCounts = TaskCounts {
    running: 1,
    ..NO_TASKS
};
pub const ONE_SUCCEEDED: TaskCounts = TaskCounts {
    succeeded: 1,
    ..NO_TASKS
};
pub const ONE_FAILED: TaskCounts = TaskCounts {
    failed: 1,
    ..NO_TASKS
};
pub const ONE_UNKNOWN: TaskCounts = TaskCounts {
    unknown: 1,
    ..NO_TASKS
};

/// Reads the counts from a sandbox's status. A count that the status lacks is -1.
pub fn task_counts(sandbox: &Value) -> TaskCounts {
    let count = |field: &str| sandbox["status"][field].as_i64().unwrap_or(-1);
    TaskCounts {
        running: count("taskRunning"),
        succeeded: count("taskSucceed"),
        failed: count("taskFailed"),
        pending: count("taskPending"),
        unknown: count("taskUnknown"),
    }
}

/// Returns the status of `pod` after a crash and a restart of `container`, as a kubelet would
/// report it.
pub fn status_after_restart(pod: &Value, container: &str) -> Option<Value> {
    let mut statuses = pod.list("/status/containerStatuses").to_vec();
    let status = statuses
        .iter_mut()
        .find(|status| status["name"] == container)?;
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    let exit = json!({"exitCode": 1, "reason": "Error", "startedAt": status.at("/state/running/startedAt"), "finishedAt": now});
    status["lastState"] = json!({"terminated": exit});
    status["containerID"] = json!(format!("{}+", status.text("/containerID")));
    status["restartCount"] = json!(status["restartCount"].as_i64().unwrap_or(0) + 1);
    Some(json!({"containerStatuses": statuses}))
}

/// Reports a crash and a restart of a container, for a pod on a simulated node.
pub async fn restart_container(env: &TestEnv, pod: &str, container: &str) -> Result<()> {
    let report = || async {
        let stored = env.api(POD).get(pod).await?;
        let status =
            status_after_restart(&stored, container).context("the pod has no such container")?;
        let patch = json!({"metadata": {"resourceVersion": stored.at("/metadata/resourceVersion")}, "status": status});
        Ok(env
            .api(POD)
            .patch_subresource(pod, "status", patch)
            .await
            .ok()
            .map(drop))
    };
    poll("the restart to be stored", report).await
}

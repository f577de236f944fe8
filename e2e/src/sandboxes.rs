//! Pools, pooled sandboxes and tasks, as their clients write and read them.
#![expect(missing_docs, reason = "each is the key or the manifest that it names")]

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Json, Lab, fixtures, images, kinds::POD, poll};

pub const ENDPOINTS: &str = "sandbox.opensandbox.io/endpoints";
pub const ALLOC_STATUS: &str = "sandbox.opensandbox.io/alloc-status";
pub const ALLOC_RELEASE: &str = "sandbox.opensandbox.io/alloc-release";
pub const ALLOC_RELEASED: &str = "sandbox.opensandbox.io/alloc-released";
pub const HOLDER: &str = "drover.dev/holder";
pub const RESTART_RECORD: &str = "sandbox.opensandbox.io/restart-record";
/// The name of the pool that [`pooled`] sandboxes get their pods from.
pub const POOL_NAME: &str = "p";

/// Returns a pool that keeps `buffer` idle pods, and has at most `most` pods.
pub fn pool(buffer: usize, most: usize, recycle: &str) -> Value {
    json!({"spec": {
        "template": fixtures::idle(),
        "capacitySpec": {"bufferMin": buffer, "bufferMax": buffer, "poolMin": 0, "poolMax": most},
        "scaleStrategy": {"maxUnavailable": "100%"},
        "recycleStrategy": {"type": recycle},
    }})
}

pub fn pooled(replicas: usize) -> Value {
    json!({"spec": {"replicas": replicas, "poolRef": POOL_NAME}})
}

/// A template whose container `c` is the task executor.
pub fn executor() -> Value {
    let container = json!({"name": "c", "image": images::EXECUTOR});
    json!({"spec": {"terminationGracePeriodSeconds": 2, "containers": [container]}})
}

/// A task template, or a patch of one.
pub fn task(script: &str) -> Value {
    json!({"spec": {"process": {"command": ["sh", "-c", script]}}})
}

/// Returns `object` with these fields of its spec set.
pub fn with(mut object: Value, spec: Value) -> Value {
    spec.as_object()
        .into_iter()
        .flatten()
        .for_each(|(field, value)| object["spec"][field] = value.clone());
    object
}

/// Returns the pods in one of a sandbox's three allocation annotations.
pub fn listed(sandbox: &Value, annotation: &str) -> Vec<String> {
    let list: Value = serde_json::from_str(sandbox.annotation(annotation)).unwrap_or_default();
    serde_json::from_value(list["pods"].clone()).unwrap_or_default()
}

/// Returns the pool pods that are allocated to a sandbox and not released.
pub fn allocated_pods(sandbox: &Value) -> Vec<String> {
    let given_back = [
        listed(sandbox, ALLOC_RELEASE),
        listed(sandbox, ALLOC_RELEASED),
    ]
    .concat();
    listed(sandbox, ALLOC_STATUS)
        .into_iter()
        .filter(|pod| !pod.is_empty() && !given_back.contains(pod))
        .collect()
}

pub fn endpoints(sandbox: &Value) -> Vec<String> {
    serde_json::from_str(sandbox.annotation(ENDPOINTS)).unwrap_or_default()
}

/// The counts of running, succeeded, failed, pending and unknown tasks.
pub fn task_counts(sandbox: &Value) -> [i64; 5] {
    [
        "taskRunning",
        "taskSucceed",
        "taskFailed",
        "taskPending",
        "taskUnknown",
    ]
    .map(|count| sandbox["status"][count].as_i64().unwrap_or(-1))
}

/// The status of `pod` after a crash and a restart of `container`, as a kubelet would report it.
pub fn restarted(pod: &Value, container: &str) -> Option<Value> {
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
pub async fn restart_container(lab: &Lab, pod: &str, container: &str) -> Result<()> {
    let report = || async {
        let stored = lab.of(POD).get(pod).await?;
        let status = restarted(&stored, container).context("the pod has no such container")?;
        let patch = json!({"metadata": {"resourceVersion": stored.at("/metadata/resourceVersion")}, "status": status});
        Ok(lab
            .of(POD)
            .patch_subresource(pod, "status", patch)
            .await
            .ok()
            .map(drop))
    };
    poll("the restart to be stored", report).await
}

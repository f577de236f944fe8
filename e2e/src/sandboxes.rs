//! Pools, pooled sandboxes and tasks, as their clients write and read them.
#![expect(missing_docs, reason = "each is the key or the manifest that it names")]

use serde_json::{Value, json};

use crate::{Json, fixtures, images};

pub const ENDPOINTS: &str = "sandbox.opensandbox.io/endpoints";
pub const ALLOC_STATUS: &str = "sandbox.opensandbox.io/alloc-status";
pub const ALLOC_RELEASE: &str = "sandbox.opensandbox.io/alloc-release";
pub const ALLOC_RELEASED: &str = "sandbox.opensandbox.io/alloc-released";
pub const HOLDER: &str = "drover.dev/holder";
pub const RESTART_RECORD: &str = "sandbox.opensandbox.io/restart-record";
/// The name of the pool that [`pooled`] sandboxes take from.
pub const POOL_NAME: &str = "p";

/// A pool of idle pods that keeps `buffer` of them, within `most`.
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

/// `object` with these fields of its spec set.
pub fn with(mut object: Value, spec: Value) -> Value {
    spec.as_object().into_iter().flatten().for_each(|(field, value)| object["spec"][field] = value.clone());
    object
}

/// The pods in one of a sandbox's three lists.
pub fn listed(sandbox: &Value, annotation: &str) -> Vec<String> {
    let list: Value = serde_json::from_str(sandbox.annotation(annotation)).unwrap_or_default();
    serde_json::from_value(list["pods"].clone()).unwrap_or_default()
}

/// The pool pods that a sandbox shows as its own.
pub fn held(sandbox: &Value) -> Vec<String> {
    let given_back = [listed(sandbox, ALLOC_RELEASE), listed(sandbox, ALLOC_RELEASED)].concat();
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
    ["taskRunning", "taskSucceed", "taskFailed", "taskPending", "taskUnknown"]
        .map(|count| sandbox["status"][count].as_i64().unwrap_or(-1))
}

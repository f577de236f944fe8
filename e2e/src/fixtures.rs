//! Manifests that several tests start from.
//!
//! The four controllers serve BatchSandboxes (sandboxes), RadixBatches (batches), CollaSets and
//! CNClaimSets (claim sets). A claim is a CNClaim, which is bound to one idle pod of a pool.
#![expect(missing_docs, reason = "each is the manifest that it names")]

use drover_cluster::images;
use serde_json::{Value, json};

/// A script that does nothing until it gets SIGTERM.
pub const IDLE_SCRIPT: &str = "trap exit TERM; sleep inf & wait";

pub fn container(name: &str, image: &str, script: &str) -> Value {
    json!({"name": name, "image": image, "command": ["sh", "-c", script]})
}

/// Returns a pod, or a template, with one container `c` that runs `script`.
pub fn pod_running(script: &str) -> Value {
    json!({"spec": {"terminationGracePeriodSeconds": 2, "containers": [container("c", images::NEW, script)]}})
}

/// Returns a pod, or a template, whose container runs until it is stopped.
pub fn idle_pod() -> Value {
    pod_running(IDLE_SCRIPT)
}

pub fn sandbox(replicas: usize) -> Value {
    json!({"spec": {"replicas": replicas, "template": idle_pod()}})
}

/// Returns a RadixBatch whose jobs succeed at once, unless they have a command of their own.
pub fn batch(jobs: Value) -> Value {
    json!({"spec": {"template": pod_running("exit 0"), "jobs": jobs}})
}

/// Returns a batch's job that runs `script`.
pub fn job(name: &str, script: &str) -> Value {
    json!({"name": name, "command": ["sh", "-c", script]})
}

/// Returns a RadixBatch that takes its pod template from [`radix_deployment`], stored as `d`.
pub fn batch_from_deployment(jobs: Value) -> Value {
    spec(json!({"radixDeploymentJobRef": {"name": "d", "job": "compute"}, "jobs": jobs}))
}

/// Returns a RadixDeployment with one job definition, `compute`, which runs `script`.
pub fn radix_deployment(script: &str) -> Value {
    let mut component = container("compute", images::NEW, script);
    component["runAsUser"] = json!(1000);
    component["environmentVariables"] = json!({"GREETING": "hello"});
    spec(json!({"appname": "app", "environment": "dev", "jobs": [component]}))
}

pub fn collaset(replicas: usize, containers: Value) -> Value {
    let template = json!({
        "metadata": {"labels": {"app": "s"}},
        "spec": {"terminationGracePeriodSeconds": 2, "containers": containers},
    });
    json!({"spec": {"replicas": replicas, "selector": {"matchLabels": {"app": "s"}}, "template": template}})
}

/// Returns a pod, or a template, that a [`claim`] can be bound to.
pub fn idle_pool_pod() -> Value {
    let mut pod = idle_pod();
    pod["metadata"] = json!({"labels": {"pool": "a", "pool.matrixorigin.io/phase": "Idle"}});
    pod
}

pub fn claim() -> Value {
    json!({"spec": {"selector": {"matchLabels": {"pool": "a"}}}})
}

/// A CNPool of idle pods, with this `scaleStrategy`.
pub fn claim_pool(scale: Value) -> Value {
    spec(json!({"podTemplate": idle_pod(), "strategy": {"scaleStrategy": scale}}))
}

pub fn claim_set(replicas: usize) -> Value {
    json!({"spec": {"replicas": replicas, "template": claim()}})
}

/// Returns an object, or a merge patch, that has only `spec`.
pub fn spec(spec: Value) -> Value {
    json!({"spec": spec})
}

pub fn names(objects: &[Value]) -> Vec<&str> {
    objects.iter().map(crate::Json::name).collect()
}

//! Manifests that several tests start from.
#![expect(missing_docs, reason = "each is the manifest that it names")]

use drover_cluster::images;
use serde_json::{Value, json};

pub const IDLE: &str = "trap exit TERM; sleep inf & wait";

pub fn container(name: &str, image: &str, script: &str) -> Value {
    json!({"name": name, "image": image, "command": ["sh", "-c", script]})
}

/// Returns a pod, or a template, with one container `c` that runs `script`.
pub fn running(script: &str) -> Value {
    json!({"spec": {"terminationGracePeriodSeconds": 2, "containers": [container("c", images::NEW, script)]}})
}

/// Returns a pod, or a template, whose container runs until it is stopped.
pub fn idle() -> Value {
    running(IDLE)
}

pub fn sandbox(replicas: usize) -> Value {
    json!({"spec": {"replicas": replicas, "template": idle()}})
}

pub fn batch(jobs: Value) -> Value {
    json!({"spec": {"template": running("exit 0"), "jobs": jobs}})
}

/// Returns a batch's job that runs `script`.
pub fn job(name: &str, script: &str) -> Value {
    json!({"name": name, "command": ["sh", "-c", script]})
}

pub fn referring(jobs: Value) -> Value {
    spec(json!({"radixDeploymentJobRef": {"name": "d", "job": "compute"}, "jobs": jobs}))
}

pub fn deployment(script: &str) -> Value {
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

pub fn idle_pool_pod() -> Value {
    let mut pod = idle();
    pod["metadata"] = json!({"labels": {"pool": "a", "pool.matrixorigin.io/phase": "Idle"}});
    pod
}

pub fn claim() -> Value {
    json!({"spec": {"selector": {"matchLabels": {"pool": "a"}}}})
}

pub fn claim_set(replicas: usize) -> Value {
    json!({"spec": {"replicas": replicas, "template": claim()}})
}

pub fn spec(spec: Value) -> Value {
    json!({"spec": spec})
}

pub fn names(objects: &[Value]) -> Vec<&str> {
    objects.iter().map(crate::Json::name).collect()
}

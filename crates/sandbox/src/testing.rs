//! Objects and shorthands for the unit tests.

use std::{sync::Arc, time::Duration};

use drover_api::sandbox::POOL_LABEL;
use drover_runtime::testing::{Cluster, START, parse_args};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{model::template_record::TemplateRecord, options::SnapshotOptions};

pub(crate) const NOW: Timestamp = Timestamp::constant(1000, 0);

pub(crate) fn decode<T: DeserializeOwned>(object: &Value) -> Arc<T> {
    Arc::new(serde_json::from_value(object.clone()).unwrap())
}

pub(crate) fn decode_all<T: DeserializeOwned>(objects: &[Value]) -> Vec<Arc<T>> {
    objects.iter().map(decode).collect()
}

/// `object` with `patch` merged into it.
pub(crate) fn merged(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

/// `object` with an annotation that holds `value` as JSON.
pub(crate) fn annotated(object: Value, key: &str, value: Value) -> Value {
    merged(
        object,
        json!({"metadata": {"annotations": {key: value.to_string()}}}),
    )
}

pub(crate) fn listing(sandbox: Value, key: &str, pods: &[&str]) -> Value {
    annotated(sandbox, key, json!({"pods": pods}))
}

/// The pool `p`, with `[bufferMin, bufferMax, poolMin, poolMax]`, whose template has the revision
/// `r`.
pub(crate) fn pool([buffer_min, buffer_max, pool_min, pool_max]: [i32; 4]) -> Value {
    json!({
        "metadata": {"name": "p", "uid": "p-uid", "generation": 1, "annotations": {TemplateRecord::ANNOTATION: "{}"}},
        "spec": {
            "template": {"spec": {"containers": [{"name": "c"}]}},
            "capacitySpec": {"bufferMin": buffer_min, "bufferMax": buffer_max, "poolMin": pool_min, "poolMax": pool_max},
        },
    })
}

/// A sandbox of the pool `p`. Its UID is its name with `-uid`.
pub(crate) fn pooled(name: &str, replicas: i32) -> Value {
    let metadata = json!({"name": name, "uid": format!("{name}-uid"), "generation": 1, "creationTimestamp": NOW.to_string()});
    json!({"metadata": metadata, "spec": {"replicas": replicas, "poolRef": "p"}})
}

/// A ready pod of the pool `p`. The last letter of its name gives its address.
pub(crate) fn pool_pod(name: &str) -> Value {
    json!({
        "metadata": {
            "name": name,
            "uid": format!("{name}-uid"),
            "labels": {POOL_LABEL: "p"},
            "ownerReferences": [{"apiVersion": "v", "kind": "Pool", "name": "p", "uid": "p-uid", "controller": true}],
        },
        "spec": {"nodeName": "n", "containers": [{"name": "c"}]},
        "status": {
            "phase": "Running",
            "podIP": format!("10.0.0.{}", name.bytes().last().unwrap()),
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": "c", "containerID": "1", "state": {"running": {}}}],
        },
    })
}

/// A pool pod that is held by the sandbox that [`pooled`] calls `holder`.
pub(crate) fn held_pod(name: &str, holder: &str) -> Value {
    let (mut pod, uid) = (pool_pod(name), format!("{holder}-uid"));
    let owner = json!({"apiVersion": "v", "kind": "BatchSandbox", "name": holder, "uid": uid});
    pod["metadata"]["ownerReferences"]
        .as_array_mut()
        .unwrap()
        .push(owner);
    annotated(
        pod,
        "drover.dev/holder",
        json!({"name": holder, "uid": uid}),
    )
}

/// The snapshot flags, with a registry and `more`.
pub(crate) fn options(more: &[&str]) -> SnapshotOptions {
    let registry = ["--snapshot-registry=r.example/s/"];
    if more
        .iter()
        .any(|flag| flag.starts_with("--snapshot-registry="))
    {
        parse_args(more)
    } else {
        parse_args(&[&registry, more].concat())
    }
}

/// `object` with a finalizer, so that a deletion takes time, as that of a running pod does.
pub(crate) fn slow_to_delete(mut object: Value) -> Value {
    if object["metadata"]["finalizers"][0].is_null() {
        object["metadata"]["finalizers"] = json!(["example.com/hold"]);
    }
    object
}

/// `object` as a [`Cluster`] stores it if its deletion has just begun.
pub(crate) fn being_deleted(object: Value) -> Value {
    let deleted = json!({"metadata": {"deletionTimestamp": START.to_string()}});
    merged(slow_to_delete(object), deleted)
}

/// Shorthands for the tests that run one reconciler on a [`Cluster`].
pub(crate) trait ClusterShorthands {
    /// Creates `object` under the name in its metadata.
    fn add(&mut self, kind: &str, object: Value) -> &mut Self;

    /// Moves the clock forward, and settles.
    fn wait(&mut self, seconds: u64) -> &mut Self;

    /// Settles, and returns the stored writes since the last call, except those to a status.
    fn settled_writes(&mut self) -> Vec<String>;

    /// An annotation of a stored object, parsed as JSON. It is null if the annotation is missing.
    fn json_annotation(&self, kind: &str, name: &str, key: &str) -> Value;
}

impl ClusterShorthands for Cluster {
    fn add(&mut self, kind: &str, object: Value) -> &mut Self {
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        self.create(kind, &name, object)
    }

    fn wait(&mut self, seconds: u64) -> &mut Self {
        self.advance(Duration::from_secs(seconds)).settle()
    }

    fn settled_writes(&mut self) -> Vec<String> {
        let mut writes = self.settle().take_writes();
        writes.retain(|write| write.subresource.is_none() && write.kind != "Secret");
        writes.iter().map(ToString::to_string).collect()
    }

    fn json_annotation(&self, kind: &str, name: &str, key: &str) -> Value {
        let annotations = &self.get(kind, name)["metadata"]["annotations"];
        serde_json::from_str(annotations[key].as_str().unwrap_or("null")).unwrap()
    }
}

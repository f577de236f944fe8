//! The pool reconciler on the in-memory API server. No sandbox reconciler runs, so a sandbox stays
//! as a test has stored it.

mod granting;
mod recycling;
mod scaling;
mod updating;

use drover_api::sandbox::{ALLOC_STATUS_ANNOTATION, HOLDER_ANNOTATION, Pool, REVISION_LABEL};
use drover_runtime::testing::{Cluster, START, parse_args};
use serde_json::{Value, json};

use super::{backoff::FAILURES_ANNOTATION, spec::ValidatedSpec};
use crate::{
    caches::Caches, model::template_record::TemplateRecord, signing_keys::keyring::KEY_ANNOTATION,
    testing::*,
};

const LEDGER_ANNOTATION: &str = "drover.dev/ledger";
const NO_WRITES: [&str; 0] = [];

fn spec_of(pool: &Value) -> ValidatedSpec {
    ValidatedSpec::new(&decode::<Pool>(pool).spec, Ok(None))
}

fn empty_cluster() -> (Cluster, Caches) {
    let mut caches = None;
    let cluster = Cluster::new(|manager| {
        let options = parse_args(&[]);
        let caches = caches.insert(Caches::watch(manager, &options));
        super::register(manager, caches, &options);
    });
    (cluster, caches.unwrap())
}

/// A cluster with these objects, in which nothing has been reconciled yet.
///
/// The pods have the current key and, unless they name another, the current revision. A deleted one
/// stays until the test removes its finalizer. A template that has a record needs no dry run.
fn cluster(pool: &Value, pods: &[Value], sandboxes: &[Value]) -> Cluster {
    let (mut cluster, caches) = empty_cluster();
    let (spec, mut pool) = (spec_of(pool), pool.clone());
    if pool["metadata"]["annotations"][TemplateRecord::ANNOTATION].is_string() {
        let record = json!({"checked": spec.template_hash()});
        pool = annotated(pool, TemplateRecord::ANNOTATION, record);
    }
    cluster.add("Pool", pool);
    let current = json!({"metadata": {
        "labels": {REVISION_LABEL: spec.revision().unwrap_or_default()},
        "annotations": {KEY_ANNOTATION: caches.keys.get().current},
    }});
    for pod in pods {
        cluster.add("Pod", slow_to_delete(merged(current.clone(), pod.clone())));
    }
    for sandbox in sandboxes {
        cluster.add("BatchSandbox", sandbox.clone());
    }
    cluster
}

/// The writes until the cluster settles, with each new pod called `*`.
fn writes(cluster: &mut Cluster) -> Vec<String> {
    let hide = |write: String| match write.starts_with("create Pod p-") {
        true => "create *".into(),
        false => write,
    };
    cluster.settled_writes().into_iter().map(hide).collect()
}

/// The [`writes`] in a new [`cluster`].
fn writes_for(pool: &Value, pods: &[Value], sandboxes: &[Value]) -> Vec<String> {
    writes(&mut cluster(pool, pods, sandboxes))
}

/// The names of the pods that the pool has created.
fn new_pods(cluster: &Cluster) -> Vec<String> {
    let pods = cluster.all("Pod");
    let names = pods
        .iter()
        .filter_map(|pod| pod["metadata"]["name"].as_str());
    names
        .filter(|name| name.starts_with("p-"))
        .map(str::to_owned)
        .collect()
}

fn ledger(cluster: &Cluster) -> Value {
    cluster.json_annotation("Pool", "p", LEDGER_ANNOTATION)
}

/// The name of the sandbox with which `pod` is marked.
fn holder(cluster: &Cluster, pod: &str) -> Value {
    cluster.json_annotation("Pod", pod, HOLDER_ANNOTATION)["name"].clone()
}

fn unready(name: &str) -> Value {
    merged(pool_pod(name), json!({"status": {"conditions": []}}))
}

/// A pool that may start or stop all its pods at once.
fn unlimited(capacity: [i32; 4]) -> Value {
    merged(
        pool(capacity),
        json!({"spec": {"scaleStrategy": {"maxUnavailable": "100%"}}}),
    )
}

/// A sandbox that lists the pod `a`.
fn listing_a(name: &str) -> Value {
    listing(pooled(name, 1), ALLOC_STATUS_ANNOTATION, &["a"])
}

//! The snapshot reconciler on the in-memory API server, with the snapshot `n` of the sandbox `s`,
//! which holds the pool pod `a`. The tests act as the Job controller and the kubelet.

mod committing;
mod images;
mod names;
mod starting;
mod thawing;
mod volumes;

use std::sync::Arc;

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{
    Key, Verb,
    testing::{Cluster, parse_args},
};
use serde_json::{Value, json};

use super::{target::FROZEN_ANNOTATION, thaw};
use crate::{
    caches::Caches,
    model::{
        pool_pod::PoolPod,
        source::{SourceLookup, SourcePod, SourceSandbox},
    },
    testing::*,
};

const SNAPSHOT: &str = "SandboxSnapshot";
const COMMIT: &str = "n-commit";
const UNPAUSE: &str = "n-unpause";

const NO_WRITES: [&str; 0] = [];
const UPDATE_SNAPSHOT: &str = "update SandboxSnapshot n";
const CREATE_COMMIT: &str = "create Job n-commit";
const CREATE_UNPAUSE: &str = "create Job n-unpause";

/// Stands in for the sandbox reconciler's lookup. A sandbox has the pods that are marked as its own.
fn source_lookup(caches: Caches) -> SourceLookup {
    let source_pod = |pod: Arc<PoolPod>| SourcePod {
        view: pod.view.clone(),
        pool_pod: Some(pod),
        containers: Ok(vec!["c".into()]),
        template_volumes: None,
    };
    Box::new(move |key: &Key| {
        let sandbox = caches.sandboxes.get(key)?;
        let pods = caches.pods_by_holder.get(&*sandbox, sandbox.uid_str());
        let pods = Some(pods.into_iter().map(source_pod).collect());
        Some(SourceSandbox {
            sandbox,
            pods,
            spec: None,
            pause_snapshot: None,
        })
    })
}

/// A cluster with the sandbox, its pod and `snapshot`, in which nothing has been reconciled yet.
/// The Jobs run in the sandbox's namespace, unless `flags` name another.
fn cluster(snapshot: Value, flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(|manager| {
        let mut all: crate::Options = parse_args(&[]);
        all.snapshots = options(&[flags, &["--commit-job-in-sandbox-namespace"]].concat());
        let caches = Caches::watch(manager, &all);
        super::register(
            manager,
            &caches,
            source_lookup(caches.clone()),
            &all.snapshots,
        );
    });
    cluster.add("BatchSandbox", pooled("s", 1));
    cluster
        .add("Pod", held_pod("a", "s"))
        .add(SNAPSHOT, snapshot);
    cluster
}

fn snapshot(name: &str, uid: &str) -> Value {
    json!({"metadata": {"namespace": "ns", "name": name, "uid": uid}, "spec": {"sandboxName": "s"}})
}

/// A snapshot that a user has requested.
fn ordinary() -> Value {
    snapshot("n", "u")
}

/// A snapshot that the sandbox has requested in order to pause.
fn pause() -> Value {
    let owner = json!({"apiVersion": "v", "kind": "BatchSandbox", "name": "s", "uid": "s-uid", "controller": true});
    merged(
        ordinary(),
        json!({"metadata": {"ownerReferences": [owner]}}),
    )
}

/// A cluster in which `snapshot` has stored its choice of the pod, and has done nothing else.
fn chosen(snapshot: Value, flags: &[&str]) -> Cluster {
    let mut cluster = cluster(snapshot, flags);
    while stored(&cluster).containers().is_empty() {
        assert!(cluster.step());
    }
    assert!(cluster.all("Job").is_empty());
    cluster.take_writes();
    cluster
}

/// A cluster in which `snapshot` has just created its commit Job.
fn committing(snapshot: Value) -> Cluster {
    let mut cluster = cluster(snapshot, &[]);
    assert_eq!(cluster.settled_writes().last().unwrap(), CREATE_COMMIT);
    cluster
}

fn stored(cluster: &Cluster) -> Arc<SandboxSnapshot> {
    decode(&cluster.get(SNAPSHOT, "n"))
}

fn phase(cluster: &Cluster) -> Value {
    cluster.get(SNAPSHOT, "n")["status"]["phase"].take()
}

/// The reason and the message of the snapshot's failure, or an empty string.
fn failure(cluster: &Cluster) -> String {
    let status = stored(cluster).status.clone().unwrap();
    let failed = conditions::find_true(&status.conditions, "Failed");
    failed.map_or(String::new(), |it| format!("{}: {}", it.reason, it.message))
}

#[track_caller]
fn assert_failure(cluster: &Cluster, words: &str) {
    let failure = failure(cluster);
    assert!(failure.contains(words), "{failure:?} lacks {words:?}");
}

/// The messages of the Warning events with this reason.
fn warnings(cluster: &Cluster, reason: &str) -> Vec<String> {
    let prefix = format!("Warning {reason}: ");
    let message = |event: &String| Some(event.strip_prefix(&prefix)?.to_owned());
    cluster.events().iter().filter_map(message).collect()
}

/// Replaces the pod `a` by another pod of that name.
fn replace_pod(cluster: &mut Cluster) {
    let other = merged(held_pod("a", "s"), json!({"metadata": {"uid": "another"}}));
    cluster.delete("Pod", "a").add("Pod", other);
}

/// The state of a committer that has exited.
fn exited(code: i32, message: &str) -> Value {
    json!({"terminated": {"exitCode": code, "message": message}})
}

/// The status of a pod whose committer is in `state`, and whose injected container has succeeded.
fn pod_status(state: Value) -> Value {
    let id = if state["waiting"].is_null() { "1" } else { "" };
    let committer = json!({"name": "commit", "containerID": id, "state": state});
    json!({"containerStatuses": [{"name": "injected", "state": exited(0, "")}, committer]})
}

/// Gives `job` another pod, whose committer is in `state`. The result is the pod's name and UID.
fn add_pod(cluster: &mut Cluster, job: &str, state: Value) -> String {
    let name = format!("{job}-{}", cluster.all("Pod").len());
    let stored = cluster.get("Job", job);
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": stored["metadata"]["uid"], "controller": true});
    let pod =
        json!({"metadata": {"uid": name, "ownerReferences": [owner]}, "status": pod_status(state)});
    cluster.create(
        "Pod",
        &name,
        merged(stored["spec"]["template"].clone(), pod),
    );
    name
}

/// Gives `job` a true condition.
fn end_job(cluster: &mut Cluster, job: &str, type_: &str, reason: &str) {
    let condition = json!({"type": type_, "status": "True", "reason": reason, "message": "the Job's words", "lastTransitionTime": cluster.now().to_string()});
    cluster.patch("Job", job, json!({"status": {"conditions": [condition]}}));
}

/// Fails `job` with a committer that has exited by itself.
fn fail_job(cluster: &mut Cluster, job: &str) {
    add_pod(cluster, job, exited(1, "no route\n"));
    end_job(cluster, job, "Failed", "PodFailurePolicy");
}

/// The container of the commit Job, once the cluster has settled.
fn committer(cluster: &mut Cluster) -> Value {
    cluster.settle().get("Job", COMMIT)["spec"]["template"]["spec"]["containers"][0].take()
}

fn has_variable(container: &Value, name: &str) -> bool {
    container["env"]
        .as_array()
        .unwrap()
        .iter()
        .any(|it| it["name"] == name)
}

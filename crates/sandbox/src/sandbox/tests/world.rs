//! A cluster with the sandbox `s`, and shorthands for changing and reading its objects.

use std::sync::Arc;

use drover_api::sandbox::{
    ALLOC_RELEASE_ANNOTATION, ALLOC_RELEASED_ANNOTATION, NAME_LABEL, SandboxPhase,
};
use drover_core::conditions;
use drover_runtime::{
    Key,
    testing::{Admission, Cluster, NAMESPACE, parse_args},
};

use super::*;
use crate::{
    caches::Caches,
    model::source::{SourceLookup, SourcePod},
    sandbox::executors::report::{ExecutorReport, ExecutorRequest},
};

pub(super) const REGISTRY: &str = "--snapshot-registry=r.example/s/";

pub(super) struct World {
    pub(super) cluster: Cluster,
    pub(super) executors: Arc<FakeExecutors>,
    find_source: SourceLookup,
}

/// Setting up. Nothing is reconciled yet.
impl World {
    pub(super) fn with_flags(flags: &[&str], sandbox: Value, own_pods: &[Value]) -> Self {
        let (options, mut find_source) = (parse_args(flags), None);
        let executors = Arc::<FakeExecutors>::default();
        let mut cluster = Cluster::new(|manager| {
            executors.install(manager);
            let caches = Caches::watch(manager, &options);
            find_source = Some(crate::sandbox::register(manager, &caches, &options));
        });
        // The controller has created its Secret of signing keys.
        cluster.take_writes();
        cluster.take_requests();
        let created = json!({"metadata": {"creationTimestamp": START.to_string()}});
        cluster.create("BatchSandbox", "s", merged(sandbox, created));
        let mut world = Self {
            cluster,
            executors,
            find_source: find_source.unwrap(),
        };
        for pod in own_pods {
            world.set_pod(pod.clone());
        }
        world
    }

    pub(super) fn new(sandbox: Value, own_pods: &[Value]) -> Self {
        Self::with_flags(&[REGISTRY], sandbox, own_pods)
    }

    /// The cluster also has the Pool `p`.
    pub(super) fn pooled(sandbox: Value, pool_pods: &[Value]) -> Self {
        let mut world = Self::new(sandbox, &[]);
        world.cluster.create("Pool", "p", pool([0, 0, 0, 9]));
        for pod in pool_pods {
            world.add_pool_pod(pod.clone());
        }
        world
    }
}

/// Running the reconciler.
impl World {
    pub(super) fn settled(mut self) -> Self {
        self.settle();
        self
    }

    /// Settles, and returns the writes that were stored since the last call.
    #[track_caller]
    pub(super) fn settle(&mut self) -> Vec<Admission> {
        self.cluster.settle().take_writes()
    }

    /// Settles, and describes the writes other than the updates of the sandbox.
    #[track_caller]
    pub(super) fn run(&mut self) -> Vec<String> {
        let writes = self.settle();
        writes
            .iter()
            .filter(|write| !is_sandbox_update(write))
            .map(ToString::to_string)
            .collect()
    }

    /// Like [`run`](Self::run), with the changes of the sandbox's phase, spec and endpoints.
    #[track_caller]
    pub(super) fn history(&mut self) -> Vec<String> {
        let describe = |write: &Admission| {
            let (old, new) = (&write.old, &write.object);
            let [before, after] = [old, new].map(|it| annotation(it, ENDPOINTS_ANNOTATION));
            if !is_sandbox_update(write) {
                Some(write.to_string())
            } else if old["status"]["phase"] != new["status"]["phase"] {
                new["status"]["phase"].as_str().map(str::to_owned)
            } else if old["spec"] != new["spec"] {
                Some("edit the spec".into())
            } else {
                (before != after).then(|| format!("endpoints {after}"))
            }
        };
        self.settle().iter().filter_map(describe).collect()
    }

    /// Sends one write at a time, and stops as soon as `phase` is stored.
    #[track_caller]
    pub(super) fn step_until(&mut self, phase: SandboxPhase) -> &mut Self {
        while self.phase() != phase {
            assert!(self.cluster.step(), "the sandbox stays {:?}", self.phase());
        }
        self
    }

    /// Moves the clock, and tells whether a deadline has then caused a reconcile.
    pub(super) fn is_due_after(&mut self, duration: Duration) -> bool {
        self.cluster.advance(duration).step()
    }
}

/// Acting as a user, the kubelet, the other reconcilers and the executors.
impl World {
    pub(super) fn patch(&mut self, patch: Value) -> &mut Self {
        self.cluster.patch("BatchSandbox", "s", patch);
        self
    }

    pub(super) fn remove_annotation(&mut self, key: &str) -> &mut Self {
        self.patch(json!({"metadata": {"annotations": {key: null}}}))
    }

    pub(super) fn request_pause(&mut self, pause: bool) -> &mut Self {
        self.patch(json!({"spec": {"pause": pause}}))
    }

    /// Makes an edit that has nothing to do with a pause.
    pub(super) fn extend_expiry(&mut self) -> &mut Self {
        let year = 3000 + self.sandbox()["metadata"]["generation"].as_i64().unwrap();
        self.patch(json!({"spec": {"expireTime": format!("{year}-01-01T00:00:00Z")}}))
    }

    /// Creates one of the sandbox's own pods. If the pod exists, it keeps its UID and its status is
    /// replaced.
    pub(super) fn set_pod(&mut self, pod: Value) -> &mut Self {
        let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
        let metadata = json!({"labels": {NAME_LABEL: "s"}, "ownerReferences": [self.owner()]});
        self.upsert("Pod", &name, merged(pod, json!({"metadata": metadata})))
    }

    pub(super) fn add_pool_pod(&mut self, pod: Value) -> &mut Self {
        self.cluster.create(
            "Pod",
            pod["metadata"]["name"].as_str().unwrap(),
            pod.clone(),
        );
        self
    }

    pub(super) fn patch_pod(&mut self, name: &str, patch: Value) -> &mut Self {
        self.cluster.patch("Pod", name, patch);
        self
    }

    pub(super) fn remove_pod(&mut self, name: &str) -> &mut Self {
        self.patch_pod(name, json!({"metadata": {"finalizers": null}}));
        if self.cluster.find("Pod", name).is_some() {
            self.cluster.delete("Pod", name);
        }
        self
    }

    /// Gives the pause's snapshot this phase, and creates the snapshot if it is missing.
    pub(super) fn set_snapshot(&mut self, phase: &str) -> &mut Self {
        let has_failed = if phase == "Failed" { "True" } else { "False" };
        let snapshot = json!({
            "metadata": {"ownerReferences": [self.owner()], "annotations": {"drover.dev/pullable-digests": "true"}},
            "spec": {"sandboxName": "s"},
            "status": {
                "phase": phase,
                "containers": [{"containerName": "c", "imageUri": "saved:1", "imageDigest": "sha256:d"}],
                "conditions": [{"type": "Failed", "status": has_failed, "message": "no route"}],
            },
        });
        self.upsert("SandboxSnapshot", "s-pause", snapshot)
    }

    pub(super) fn report(&mut self, pod: &str, state: TaskState) -> &mut Self {
        self.set_report(
            pod,
            ExecutorReport {
                state,
                ..ExecutorReport::default()
            },
        )
    }

    pub(super) fn set_report(&mut self, pod: &str, report: ExecutorReport) -> &mut Self {
        let uid = self.cluster.get("Pod", pod)["metadata"]["uid"]
            .as_str()
            .unwrap()
            .to_owned();
        self.executors
            .reports
            .send_modify(|reports| _ = reports.insert(uid, report));
        self
    }

    fn owner(&self) -> Value {
        let uid = self.sandbox()["metadata"]["uid"].take();
        json!({"apiVersion": "v", "kind": "BatchSandbox", "name": "s", "uid": uid, "controller": true})
    }

    fn upsert(&mut self, kind: &str, name: &str, object: Value) -> &mut Self {
        match self.cluster.find(kind, name) {
            None => self.cluster.create(kind, name, object),
            Some(old) => self.cluster.edit(kind, name, |stored| {
                stored["status"] = Value::Null;
                json_patch::merge(stored, &object);
                stored["metadata"]["uid"] = old["metadata"]["uid"].clone();
            }),
        };
        self
    }
}

/// Reading what is stored.
impl World {
    pub(super) fn sandbox(&self) -> Value {
        self.cluster.get("BatchSandbox", "s")
    }

    pub(super) fn annotation(&self, key: &str) -> Value {
        annotation(&self.sandbox(), key)
    }

    pub(super) fn endpoints(&self) -> Value {
        self.annotation(ENDPOINTS_ANNOTATION)
    }

    pub(super) fn lists(&self) -> Value {
        lists(&self.sandbox())
    }

    pub(super) fn status(&self) -> BatchSandboxStatus {
        serde_json::from_value(self.sandbox()["status"].take()).unwrap()
    }

    pub(super) fn phase(&self) -> SandboxPhase {
        self.status().phase.unwrap()
    }

    /// The types of the conditions, separated by spaces.
    pub(super) fn types(&self) -> String {
        Vec::from_iter(self.status().conditions.into_iter().map(|it| it.type_)).join(" ")
    }

    #[track_caller]
    pub(super) fn message(&self, type_: &str) -> String {
        conditions::find(&self.status().conditions, type_)
            .unwrap()
            .message
            .clone()
    }

    #[track_caller]
    pub(super) fn reason(&self, type_: &str) -> String {
        conditions::find(&self.status().conditions, type_)
            .unwrap()
            .reason
            .clone()
    }

    /// The numbers of running, succeeded, failed, pending and unknown tasks.
    pub(super) fn counts(&self) -> [i32; 5] {
        let status = self.status();
        [
            status.task_running,
            status.task_succeed,
            status.task_failed,
            status.task_pending,
            status.task_unknown,
        ]
    }

    /// What each executor is asked to do, such as `Run 0` or `Stop`.
    pub(super) fn desired(&self) -> Vec<String> {
        let describe = |(_, request)| match request {
            ExecutorRequest::Run(task, _) => format!("Run {task}"),
            request => format!("{request:?}"),
        };
        self.executors
            .requests()
            .into_iter()
            .map(describe)
            .collect()
    }

    /// The pods that the snapshot reconciler would find for the sandbox.
    pub(super) fn source_pods(&self) -> Vec<SourcePod> {
        (self.find_source)(&Key::new(NAMESPACE, "s"))
            .unwrap()
            .pods
            .unwrap()
    }
}

fn is_sandbox_update(write: &Admission) -> bool {
    write.verb == Verb::Update && write.kind == "BatchSandbox"
}

/// The JSON in an annotation, or null if `object` lacks it.
pub(super) fn annotation(object: &Value, key: &str) -> Value {
    let text = object["metadata"]["annotations"][key].as_str();
    serde_json::from_str(text.unwrap_or("null")).unwrap()
}

/// The pods that the annotations list as allocated, as being released and as released.
pub(super) fn lists(sandbox: &Value) -> Value {
    let keys = [
        ALLOC_STATUS_ANNOTATION,
        ALLOC_RELEASE_ANNOTATION,
        ALLOC_RELEASED_ANNOTATION,
    ];
    json!(keys.map(|key| annotation(sandbox, key)["pods"].take()))
}

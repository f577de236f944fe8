//! A set `s` in an in-memory cluster with a simulated kubelet.
//!
//! The controllers send one write at a time, and decide again after each, as they would after a
//! crash.

use std::{collections::BTreeMap, time::Duration};

use drover_core::conditions::stored_time;
use drover_runtime::{
    Manager, Verb,
    testing::{Admission, Cluster, parse_args, refusal},
};
use serde_json::{Value, json};

use super::{Object, PVC, kubelet};
use crate::{api::keys, model::traffic};

const KINDS: [&str; 10] = [
    "CollaSet",
    "ControllerRevision",
    "OperationJob",
    "Pod",
    "PodDecoration",
    "PodDisruptionBudget",
    "PodTransitionRule",
    PVC,
    "ResourceContext",
    "Service",
];

pub(crate) struct World {
    pub(crate) cluster: Cluster,
    /// A copy of the cluster's objects by kind, from which tests can borrow.
    objects: BTreeMap<&'static str, Vec<Value>>,
    /// The controllers' writes since the last edit of the set, such as `delete Pod s-0`. The status
    /// writes of Drover's own kinds are left out.
    pub(crate) writes: Vec<String>,
    /// The pods after each of those writes.
    pub(crate) pod_history: Vec<Vec<Value>>,
    pub(crate) has_node: bool,
    /// If false, a reconcile runs to its end. Only a whole reconcile finds that a name is taken, or
    /// that a write has no effect.
    pub(crate) is_stepwise: bool,
}

impl World {
    /// The set exists, and has not been reconciled yet.
    pub(crate) fn new(replicas: usize) -> Self {
        Self::with_flags(replicas, &[])
    }

    pub(crate) fn with_flags(replicas: usize, flags: &[&str]) -> Self {
        Self::with_mocks(replicas, flags, |_| {})
    }

    pub(crate) fn with_mocks(
        replicas: usize,
        flags: &[&str],
        mock: impl FnOnce(&mut Manager),
    ) -> Self {
        let cluster = Cluster::new(|manager| {
            mock(manager);
            crate::register(manager, &parse_args(flags));
        });
        let mut world = Self {
            cluster,
            objects: BTreeMap::new(),
            writes: Vec::new(),
            pod_history: Vec::new(),
            has_node: true,
            is_stepwise: true,
        };
        world.admit_all().add_set("s", replicas);
        world
    }

    /// Ends all refusals. Every PVC is bound at once, unless its storage class is mistyped.
    pub(crate) fn admit_all(&mut self) -> &mut Self {
        self.cluster.admit_all().admit(|write| {
            if (write.verb, &*write.kind) == (Verb::Create, PVC)
                && write.object["spec"]["storageClassName"] != "typo"
            {
                write.object["spec"]["volumeName"] = json!(write.name);
            }
            Ok(())
        });
        self
    }

    /// Refuses the writes that pass `test` with this HTTP status and message.
    pub(crate) fn refuse(
        &mut self,
        code: u16,
        message: &'static str,
        test: impl Fn(&Admission) -> bool + Send + 'static,
    ) -> &mut Self {
        self.cluster.admit(move |write| {
            if test(write) {
                Err(refusal(code, message))
            } else {
                Ok(())
            }
        });
        self
    }

    pub(crate) fn settled(replicas: usize) -> Self {
        let mut world = Self::new(replicas);
        world.settle();
        world
    }

    pub(crate) fn add_set(&mut self, name: &str, replicas: usize) -> &mut Self {
        let labels = json!({"app": name});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "a"}]}});
        self.create("CollaSet", name, json!({"spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}}))
    }

    pub(crate) fn create(&mut self, kind: &str, name: &str, mut object: Value) -> &mut Self {
        // The object may be a copy of another one.
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"uid": null, "generation": null, "creationTimestamp": null}}),
        );
        self.cluster.create(kind, name, object);
        self.refresh()
    }

    pub(crate) fn patch(&mut self, kind: &str, name: &str, patch: Value) -> &mut Self {
        self.cluster.patch(kind, name, patch);
        self.refresh()
    }

    pub(crate) fn delete(&mut self, kind: &str, name: &str) -> &mut Self {
        self.cluster.delete(kind, name);
        self.refresh()
    }

    fn refresh(&mut self) -> &mut Self {
        self.objects = KINDS.map(|kind| (kind, self.cluster.all(kind))).into();
        self
    }

    /// Merges `value` into the field of the set's spec at a dotted `path`.
    pub(crate) fn edit(&mut self, path: &str, value: Value) -> &mut Self {
        (self.writes, self.pod_history) = (Vec::new(), Vec::new());
        self.patch(
            "CollaSet",
            "s",
            path.rsplit('.')
                .chain(["spec"])
                .fold(value, |value, key| json!({key: value})),
        )
    }

    pub(crate) fn container(&mut self, mut container: Value) -> &mut Self {
        container["name"] = json!("c");
        self.edit("template.spec.containers", json!([container]))
    }

    pub(crate) fn image(&mut self, image: &str) -> &mut Self {
        self.container(json!({"image": image}))
    }

    pub(crate) fn patch_pod(&mut self, id: usize, patch: Value) -> &mut Self {
        let name = self.pod(id).object_name().to_owned();
        self.patch("Pod", &name, patch)
    }

    pub(crate) fn label(&mut self, id: usize, key: &str, value: Option<&str>) -> &mut Self {
        self.patch_pod(id, json!({"metadata": {"labels": {key: value}}}))
    }

    pub(crate) fn finalizers(&mut self, id: usize, finalizers: &[&str]) -> &mut Self {
        self.patch_pod(id, json!({"metadata": {"finalizers": finalizers}}))
    }

    /// Puts the pods on `nodes`, in order of id.
    pub(crate) fn schedule(&mut self, nodes: &[&str]) -> &mut Self {
        for (id, node) in nodes.iter().enumerate() {
            self.patch_pod(id, json!({"spec": {"nodeName": node}}));
        }
        self.settle()
    }

    pub(crate) fn annotate(&mut self, key: &str, value: &str) -> &mut Self {
        self.patch(
            "CollaSet",
            "s",
            json!({"metadata": {"annotations": {key: value}}}),
        )
    }

    pub(crate) fn lose_pod(&mut self, id: usize) -> &mut Self {
        let name = self.pod(id).object_name().to_owned();
        self.delete("Pod", &name)
    }

    pub(crate) fn wait(&mut self, seconds: u64) -> &mut Self {
        self.cluster.advance(Duration::from_secs(seconds));
        self
    }

    pub(crate) fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.objects[kind]
            .iter()
            .find(|object| object.object_name() == name)
    }

    pub(crate) fn get(&self, kind: &str, name: &str) -> &Value {
        self.find(kind, name).unwrap()
    }

    pub(crate) fn all(&self, kind: &str) -> Vec<&Value> {
        self.objects[kind].iter().collect()
    }

    pub(crate) fn set(&self) -> &Value {
        self.get("CollaSet", "s")
    }

    /// The pods of `s` that are not terminating, in order of id.
    pub(crate) fn members(&self) -> Vec<&Value> {
        let mut pods = self.all("Pod");
        pods.retain(|pod| {
            pod.text("/metadata/ownerReferences/0/name") == "s"
                && pod.at("/metadata/deletionTimestamp").is_null()
                && pod.label_value(keys::PRE_PULL_LABEL).is_empty()
        });
        pods.sort_by_key(|pod| pod.label_value(keys::INSTANCE_ID_LABEL).parse::<i64>().ok());
        pods
    }

    pub(crate) fn pod(&self, id: usize) -> &Value {
        self.members()
            .into_iter()
            .find(|pod| pod.label_value(keys::INSTANCE_ID_LABEL) == id.to_string())
            .unwrap()
    }

    pub(crate) fn ids(&self) -> Vec<&str> {
        self.members()
            .into_iter()
            .map(|pod| pod.label_value(keys::INSTANCE_ID_LABEL))
            .collect()
    }

    pub(crate) fn images(&self) -> Vec<&str> {
        self.members().into_iter().map(Object::image).collect()
    }

    pub(crate) fn count(&self, image: &str) -> usize {
        self.images()
            .into_iter()
            .filter(|other| *other == image)
            .count()
    }

    pub(crate) fn uids(&self) -> Vec<String> {
        self.members()
            .into_iter()
            .map(|pod| pod.text("/metadata/uid").to_owned())
            .collect()
    }

    pub(crate) fn entries(&self) -> &[Value] {
        self.find("ResourceContext", "s")
            .map_or(&[], |context| context.list("/spec/contexts"))
    }

    pub(crate) fn writes_like(&self, start: &str) -> usize {
        self.writes
            .iter()
            .filter(|write| write.starts_with(start))
            .count()
    }

    pub(crate) fn fewest_ready(&self) -> usize {
        self.pod_history
            .iter()
            .map(|pods| {
                pods.iter()
                    .filter(|pod| pod.is("Ready") && pod.is(traffic::READINESS_GATE))
                    .count()
            })
            .min()
            .unwrap()
    }

    pub(crate) fn most_pods(&self) -> usize {
        self.pod_history.iter().map(Vec::len).max().unwrap()
    }

    /// The reason and message of the set's `Ready`.
    pub(crate) fn ready_condition_text(&self) -> String {
        format!(
            "{}: {}",
            self.set().condition("Ready").text("/reason"),
            self.set().condition("Ready").text("/message")
        )
    }

    #[track_caller]
    pub(crate) fn assert_ready_condition_contains(&self, part: &str) {
        assert!(
            self.ready_condition_text().contains(part),
            "{}",
            self.ready_condition_text()
        );
    }

    #[track_caller]
    pub(crate) fn assert_clean(&self) {
        assert!(self.set().is("Ready"), "{}", self.ready_condition_text());
        assert_eq!(self.set()["spec"]["replicas"], self.members().len());
        for pod in self.members() {
            assert!(pod.is_clean(), "{pod:#}");
        }
    }

    /// The Warning events so far, one on each line.
    pub(crate) fn warnings(&self) -> String {
        let mut events = self.cluster.events();
        events.retain(|event| event.starts_with("Warning"));
        events.join("\n")
    }

    pub(crate) fn settle(&mut self) -> &mut Self {
        self.run_until(|_| false)
    }

    /// Runs until `test` passes, or until nothing happens any more.
    pub(crate) fn run_until(&mut self, test: impl Fn(&Self) -> bool) -> &mut Self {
        for _ in 0..1000 {
            if test(self) || !self.step() {
                return self;
            }
        }
        panic!(
            "the controllers do not settle: {:?}",
            &self.writes[self.writes.len().saturating_sub(10)..]
        );
    }

    /// Runs the controllers until they write, or else lets the kubelet report on one pod. Returns
    /// `false` if nothing has happened.
    pub(crate) fn step(&mut self) -> bool {
        self.cluster.advance(Duration::from_millis(1));
        let mut writes = Vec::new();
        if !self.is_stepwise {
            writes = self.cluster.settle().take_writes();
        }
        for reconciles in 0.. {
            assert!(
                reconciles < 100,
                "the controllers reconcile without writing"
            );
            if !writes.is_empty() || !self.cluster.step() {
                break;
            }
            writes = self.cluster.take_writes();
        }
        if writes.is_empty() {
            return self.run_kubelet();
        }
        self.refresh();
        for write in writes
            .iter()
            .filter(|write| write.kind == "Pod" || write.subresource.is_none())
        {
            self.writes.push(write.to_string());
            self.pod_history.push(self.objects["Pod"].clone());
        }
        true
    }

    fn run_kubelet(&mut self) -> bool {
        let now = json!(stored_time(self.cluster.now()));
        let running = self.objects["Pod"]
            .iter()
            .filter(|pod| self.has_node && pod["status"]["phase"] != "Failed");
        let mut reports = running.map(|pod| (pod, kubelet::status(pod, &now)));
        let Some((pod, status)) = reports.find(|(pod, status)| pod["status"] != *status) else {
            return false;
        };
        self.cluster
            .edit("Pod", pod.object_name(), |pod| pod["status"] = status);
        self.refresh();
        true
    }
}

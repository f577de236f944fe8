//! A namespace of plain JSON, for tests without a cluster.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::meta::MetaExt;
use drover_runtime::{Verb, Write};
use jiff::Timestamp;
pub(crate) use json_patch::merge;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api::{CNClaim, keys},
    caches::{Neighbours, wanted_pod},
    deployment::ReplicaSetView,
    pod::PoolPod,
};

pub(crate) const EPOCH: &str = "1970-01-01T00:00:00Z";

pub(crate) fn view<V: DeserializeOwned>(object: &Value) -> Arc<V> {
    Arc::new(serde_json::from_value(object.clone()).unwrap())
}

pub(crate) fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

pub(crate) fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub(crate) fn deleted() -> Value {
    json!({"metadata": {"deletionTimestamp": EPOCH}})
}

/// What makes a pod one of the ReplicaSet with this template hash.
pub(crate) fn of_template(hash: &str) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": hash, "uid": hash, "controller": true});
    json!({"metadata": {"labels": {"pod-template-hash": hash}, "ownerReferences": [owner]}})
}

/// Names are unique across kinds. Each object is created a second after the one before it.
#[derive(Clone, Default)]
pub(crate) struct World {
    objects: BTreeMap<String, Value>,
    created: i64,
    pub(crate) second: i64,
}

impl World {
    /// A ready, idle pod with the label `pool=a`, changed by `patch`.
    pub(crate) fn add_pod(&mut self, name: &str, patch: Value) -> &mut Self {
        let pod = json!({
            "metadata": {"labels": {"pool": "a", keys::PHASE: "Idle"}},
            "spec": {"nodeName": "n"},
            "status": {"phase": "Running", "podIP": format!("ip-{name}"), "conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.add("Pod", name, pod).edit(name, patch)
    }

    /// A claim that selects `pool=a`.
    pub(crate) fn add_claim(&mut self, name: &str, spec: Value) -> &mut Self {
        let claim = json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "spec": {"selector": {"matchLabels": {"pool": "a"}}}});
        self.add("CNClaim", name, claim)
            .edit(name, json!({"spec": spec}))
    }

    /// A ReplicaSet of the Deployment `warm`, named after its template's hash.
    pub(crate) fn add_template(&mut self, hash: &str, revision: u8) -> &mut Self {
        let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "warm", "uid": "warm", "controller": true});
        let set = json!({"metadata": {"labels": {"pod-template-hash": hash}, "ownerReferences": [owner]}});
        self.add("ReplicaSet", hash, set).revise(hash, revision)
    }

    pub(crate) fn revise(&mut self, hash: &str, revision: u8) -> &mut Self {
        self.edit(
            hash,
            annotations(json!({"deployment.kubernetes.io/revision": revision.to_string()})),
        )
    }

    fn add(&mut self, kind: &str, name: &str, object: Value) -> &mut Self {
        self.objects.insert(name.to_owned(), object);
        self.created += 1;
        let created = Timestamp::from_second(self.created).unwrap().to_string();
        self.edit(
            name,
            json!({"kind": kind, "metadata": {"name": name, "uid": name, "creationTimestamp": created}}),
        )
    }

    pub(crate) fn edit(&mut self, name: &str, patch: Value) -> &mut Self {
        merge(self.objects.get_mut(name).unwrap(), &patch);
        self
    }

    pub(crate) fn replace_status(&mut self, name: &str, status: Value) {
        self.objects.get_mut(name).unwrap()["status"] = status;
    }

    pub(crate) fn remove(&mut self, name: &str) -> &mut Self {
        self.objects.remove(name).unwrap();
        self
    }

    /// Carries out a patch or a deletion, and returns its object's name.
    pub(crate) fn apply(&mut self, write: &Write) -> String {
        let name = write.to_string().rsplit(' ').next().unwrap().to_owned();
        if write.verb() == Verb::Delete {
            self.remove(&name)
        } else {
            self.edit(&name, write.body().clone())
        };
        name
    }

    /// Null for an object that is not there.
    pub(crate) fn json(&self, name: &str) -> &Value {
        self.objects.get(name).unwrap_or(&Value::Null)
    }

    pub(crate) fn label(&self, name: &str, key: &str) -> &str {
        self.json(name)["metadata"]["labels"][key]
            .as_str()
            .unwrap_or_default()
    }

    /// A pod's phase label and its claim, such as `Bound a`; empty if it is gone.
    pub(crate) fn state(&self, pod: &str) -> String {
        [keys::PHASE, keys::CLAIMED_BY]
            .map(|key| self.label(pod, key))
            .join(" ")
            .trim()
            .to_owned()
    }

    pub(crate) fn now(&self) -> Timestamp {
        Timestamp::from_second(self.second).unwrap()
    }

    pub(crate) fn claims(&self) -> Vec<Arc<CNClaim>> {
        self.all("CNClaim", |_| true)
    }

    pub(crate) fn pods(&self) -> Vec<Arc<PoolPod>> {
        self.all("Pod", |_| true)
    }

    fn all<V: DeserializeOwned>(&self, kind: &str, test: impl Fn(&V) -> bool) -> Vec<Arc<V>> {
        self.objects
            .values()
            .filter(|object| object["kind"] == kind)
            .map(view)
            .filter(|it| test(it))
            .collect()
    }
}

impl Neighbours for World {
    fn pod(&self, name: &str) -> Option<Arc<PoolPod>> {
        self.objects.get(name).map(view)
    }

    fn pods_claimed_by(&self, claim: &str) -> Vec<Arc<PoolPod>> {
        self.all("Pod", |pod: &PoolPod| pod.holder() == Some(claim))
    }

    fn failing_pods(&self) -> Vec<Arc<PoolPod>> {
        self.all("Pod", |pod: &PoolPod| pod.start_error().is_some())
    }

    fn ready_pods(&self, template_hash: &str) -> Vec<Arc<PoolPod>> {
        self.all("Pod", |pod: &PoolPod| {
            pod.ready_template_hash() == Some(template_hash)
        })
    }

    fn claims_wanting(&self, pod: &str) -> Vec<Arc<CNClaim>> {
        self.all("CNClaim", |claim| wanted_pod(claim) == Some(pod))
    }

    fn claim_uid(&self, name: &str) -> Option<String> {
        Some(
            view::<CNClaim>(self.objects.get(name)?)
                .uid_str()
                .to_owned(),
        )
    }

    fn replica_set(&self, name: &str) -> Option<Arc<ReplicaSetView>> {
        self.objects.get(name).map(view)
    }

    fn replica_sets_of(&self, deployment: &str) -> Vec<Arc<ReplicaSetView>> {
        self.all("ReplicaSet", |set: &ReplicaSetView| {
            set.deployment().is_some_and(|it| it.name == deployment)
        })
    }
}

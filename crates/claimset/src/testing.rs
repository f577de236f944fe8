//! Fixtures for the unit tests, which run the reconcilers against the runtime's in-memory API server.

use std::{collections::HashMap, sync::Arc, time::Duration};

use drover_api::claimset::{CNClaim, keys};
use drover_runtime::{
    Manager, Watch,
    testing::{Cluster, START, parse_args},
};
pub(crate) use json_patch::merge;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Options, binder, model::Caches};

/// [`START`], as the API server prints it.
pub(crate) const START_TIME: &str = "1970-01-12T13:46:40Z";

pub(crate) fn view<V: DeserializeOwned>(object: &Value) -> Arc<V> {
    Arc::new(serde_json::from_value(object.clone()).unwrap())
}

pub(crate) fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

pub(crate) fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

/// A patch that sets the template of a CNPool.
pub(crate) fn image(image: &str) -> Value {
    json!({"spec": {"podTemplate": {"spec": {"containers": [{"name": "c", "image": image}]}}}})
}

/// A patch that makes a pod terminating, and keeps it from disappearing.
pub(crate) fn terminating() -> Value {
    json!({"metadata": {"deletionTimestamp": START_TIME, "finalizers": ["example.com/keep"]}})
}

/// A patch that gives an object this controller, whose UID is its name.
pub(crate) fn controlled_by(api_version: &str, kind: &str, name: &str) -> Value {
    let owner = json!({"apiVersion": api_version, "kind": kind, "name": name, "uid": name, "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// A patch that gives a pod to the ReplicaSet with this template hash.
pub(crate) fn of_template(hash: &str) -> Value {
    let mut patch = controlled_by("apps/v1", "ReplicaSet", hash);
    merge(&mut patch, &labels(json!({"pod-template-hash": hash})));
    patch
}

/// A [`Cluster`] in which names are unique across kinds. An object's UID is its name, and its
/// `creationTimestamp` is one second later than that of the previous object.
pub(crate) struct Fixture {
    pub(crate) cluster: Cluster,
    kinds: HashMap<String, &'static str>,
    created: u64,
}

impl Fixture {
    /// Runs all reconcilers, with these command-line flags.
    pub(crate) fn with_flags(flags: &[&str]) -> Self {
        Self::start(|manager| crate::register(manager, &parse_args(flags)))
    }

    /// Like [`with_flags`](Self::with_flags), after `prepare` has mocked background tasks.
    pub(crate) fn with_mocks(prepare: impl FnOnce(&mut Manager)) -> Self {
        Self::start(|manager| {
            prepare(manager);
            crate::register(manager, &parse_args(&[]));
        })
    }

    /// Runs only the binder, so that a released pod stays as the binder leaves it.
    pub(crate) fn binder() -> Self {
        Self::start(|manager| {
            let claims = manager.watch(Watch::all());
            let pods = manager.watch(Watch::labelled(keys::PHASE_LABEL));
            let caches = Caches::new(manager, claims, pods, None);
            binder::register(manager, &caches, parse_args::<Options>(&[]).migration_delay);
        })
    }

    fn start(register: impl FnOnce(&mut Manager)) -> Self {
        Self {
            cluster: Cluster::new(register),
            kinds: HashMap::new(),
            created: 0,
        }
    }

    /// Adds ReplicaSet `v1`, and claim `a` that is bound to pod `p`.
    pub(crate) fn bound(mut self, spec: Value, pod: Value) -> Self {
        self.add_replica_set("v1", 1).add_pod("p", pod).settle();
        assert_eq!(self.add_claim("a", spec).settle(), "a p a status");
        self
    }

    /// Adds a ready, idle pod with the label `pool=a`, after applying `patch` to it.
    pub(crate) fn add_pod(&mut self, name: &str, patch: Value) -> &mut Self {
        let pod = json!({
            "metadata": {"labels": {"pool": "a", keys::PHASE_LABEL: "Idle"}},
            "spec": {"nodeName": "n"},
            "status": {"phase": "Running", "podIP": format!("ip-{name}"), "conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.add("Pod", name, [pod, patch])
    }

    /// Adds a claim that selects `pool=a`.
    pub(crate) fn add_claim(&mut self, name: &str, spec: Value) -> &mut Self {
        self.add_patched_claim(name, json!({"spec": spec}))
    }

    pub(crate) fn add_patched_claim(&mut self, name: &str, patch: Value) -> &mut Self {
        let claim = json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "spec": {"selector": {"matchLabels": {"pool": "a"}}}});
        self.add("CNClaim", name, [claim, patch])
    }

    /// Adds a ReplicaSet of the Deployment `warm`. The ReplicaSet is named after the hash of its
    /// template.
    pub(crate) fn add_replica_set(&mut self, hash: &str, revision: u8) -> &mut Self {
        let labels = labels(json!({"pod-template-hash": hash, keys::PHASE_LABEL: "Idle"}));
        let owner = controlled_by("apps/v1", "Deployment", "warm");
        self.add("ReplicaSet", hash, [labels, owner])
            .set_revision(hash, revision)
    }

    /// Adds the CNPool `warm` with this `scaleStrategy`, and the image `v1`.
    pub(crate) fn add_pool(&mut self, scale: Value) -> &mut Self {
        let pool = json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "spec": {"strategy": {"scaleStrategy": scale}}});
        self.add("CNPool", "warm", [pool, image("v1")])
    }

    /// Adds a claim that names only the pool `warm`.
    pub(crate) fn add_pool_claim(&mut self, name: &str, mut spec: Value) -> &mut Self {
        merge(&mut spec, &json!({"poolName": "warm"}));
        self.add(
            "CNClaim",
            name,
            [json!({"apiVersion": "core.matrixorigin.io/v1alpha1", "spec": spec})],
        )
    }

    /// Settles, and acts as the kubelet of `node` for the new pods, until there are none. The image `bad` cannot be pulled.
    pub(crate) fn start_pods_on(&mut self, node: &str) -> &mut Self {
        self.settle();
        let mut started = 0;
        while let Some(pod) = self
            .cluster
            .all("Pod")
            .iter()
            .find(|it| it["status"]["phase"].is_null())
        {
            started += 1;
            assert!(started < 100, "the pool does not stop creating pods");
            let now = self.cluster.now().to_string();
            let status = if pod["spec"]["containers"][0]["image"] == "bad" {
                json!({"phase": "Pending", "containerStatuses": [{"name": "c", "state": {"waiting": {"reason": "ErrImagePull"}}}]})
            } else {
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now}]})
            };
            let name = pod["metadata"]["name"].as_str().unwrap();
            self.patch(name, json!({"spec": {"nodeName": node}, "status": status}))
                .settle();
        }
        self
    }

    pub(crate) fn start_pods(&mut self) -> &mut Self {
        self.start_pods_on("n")
    }

    /// Adds a node in `zone`.
    pub(crate) fn add_node(&mut self, name: &str, zone: &str) -> &mut Self {
        self.add(
            "Node",
            &format!("/{name}"),
            [labels(json!({"topology.kubernetes.io/zone": zone}))],
        )
    }

    /// The status and reason of a condition, such as `True Bound`. It is empty if there is no such condition.
    pub(crate) fn condition(&self, name: &str, type_: &str) -> String {
        let condition = self.condition_json(name, type_);
        let parts = ["status", "reason"].map(|field| condition[field].as_str().unwrap_or_default());
        parts.join(" ").trim().to_owned()
    }

    pub(crate) fn message(&self, name: &str, type_: &str) -> String {
        self.condition_json(name, type_)["message"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    fn condition_json(&self, name: &str, type_: &str) -> Value {
        let object = self.json(name);
        let mut conditions = drover_runtime::json::items(&object["status"]["conditions"]);
        conditions
            .find(|it| it["type"] == type_)
            .cloned()
            .unwrap_or_default()
    }

    pub(crate) fn set_revision(&mut self, hash: &str, revision: u8) -> &mut Self {
        self.patch(
            hash,
            annotations(json!({"deployment.kubernetes.io/revision": revision.to_string()})),
        )
    }

    /// Adds the object that results from merging `parts`.
    pub(crate) fn add(
        &mut self,
        kind: &'static str,
        name: &str,
        parts: impl IntoIterator<Item = Value>,
    ) -> &mut Self {
        self.created += 1;
        let created = (START + Duration::from_secs(self.created)).to_string();
        let mut object = json!({"metadata": {"uid": name, "creationTimestamp": created}});
        parts.into_iter().for_each(|part| merge(&mut object, &part));
        self.kinds.insert(name.to_owned(), kind);
        self.cluster.create(kind, name, object);
        self
    }

    /// An object that no test has added is a pod of the pool `warm`, or else a claim.
    fn kind(&self, name: &str) -> &'static str {
        let created = if name.starts_with("warm-") {
            "Pod"
        } else {
            "CNClaim"
        };
        self.kinds.get(name).copied().unwrap_or(created)
    }

    pub(crate) fn patch(&mut self, name: &str, patch: Value) -> &mut Self {
        self.cluster.patch(self.kind(name), name, patch);
        self
    }

    pub(crate) fn delete(&mut self, name: &str) -> &mut Self {
        self.cluster.delete(self.kind(name), name);
        self
    }

    pub(crate) fn force_delete(&mut self, name: &str) -> &mut Self {
        self.patch(
            name,
            json!({"metadata": {"deletionTimestamp": START_TIME, "finalizers": null}}),
        )
    }

    /// Reconciles until nothing is due, and returns what was written, such as `a p status`.
    pub(crate) fn settle(&mut self) -> String {
        let writes = self.cluster.settle().take_writes().into_iter();
        let targets = writes.map(|write| write.subresource.unwrap_or(write.name));
        targets.collect::<Vec<_>>().join(" ")
    }

    pub(crate) fn advance(&mut self, seconds: u64) -> &mut Self {
        self.cluster.advance(Duration::from_secs(seconds));
        self
    }

    /// The object, or null if it does not exist.
    pub(crate) fn json(&self, name: &str) -> Value {
        self.cluster.find(self.kind(name), name).unwrap_or_default()
    }

    pub(crate) fn label(&self, name: &str, key: &str) -> String {
        let object = self.json(name);
        let value = object["metadata"]["labels"][key].as_str();
        value.unwrap_or_default().to_owned()
    }

    /// A pod's phase label and its claim, such as `Bound a`. It is empty if the pod is gone.
    pub(crate) fn pod_state(&self, pod: &str) -> String {
        let parts = [keys::PHASE_LABEL, keys::CLAIMED_BY_LABEL].map(|key| self.label(pod, key));
        parts.join(" ").trim().to_owned()
    }

    /// A claim's phase, its pod and the reason of its `Ready` condition, such as `Bound p PodNotReady`.
    pub(crate) fn claim_state(&self, name: &str) -> String {
        let claim = view::<CNClaim>(&self.json(name));
        let reason = &claim.ready_condition().unwrap().reason;
        let pod = claim.bound_pod().unwrap_or("-");
        format!("{:?} {pod} {reason}", claim.phase())
    }

    /// Settles, and returns the [state of a claim](Self::claim_state).
    pub(crate) fn settled(&mut self, claim: &str) -> String {
        self.settle();
        self.claim_state(claim)
    }
}

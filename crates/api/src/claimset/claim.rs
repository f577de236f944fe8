//! The CNClaim kind, which gives a tenant exclusive use of one running pod.

use std::collections::BTreeMap;

use crate::{
    cel,
    drain::NodeDrainStatus,
    schema::{is_default, keyed_by_type},
    service::ServiceSpec,
};
use drover_core::{
    conditions::{self, Condition},
    meta::MetaExt,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference, Time};
use kube::{CustomResource, Resource};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CNClaimSet, keys};

/// The desired state of the claim.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "core.matrixorigin.io", version = "v1alpha1", kind = "CNClaim")]
#[kube(namespaced, status = "CNClaimStatus")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas"
))]
#[kube(doc = "An exclusive claim on one warm pod of a pool.")]
#[kube(printcolumn(name = "Pod", type_ = "string", json_path = ".spec.podName"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "IP", type_ = "string", json_path = ".status.podIP"))]
#[kube(printcolumn(
    name = "Address",
    type_ = "string",
    json_path = ".status.address",
    priority = 1
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
#[schemars(transform = selects_pods)]
pub struct CNClaimSpec {
    /// Selects the pods that the claim can bind, among the ready pods in its namespace that have the label
    /// pool.matrixorigin.io/phase=Idle. It can be left out if poolName or podName is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// The pool from which the claim takes its pod. This is the name of a CNPool, or the value of the label
    /// pool.matrixorigin.io/pool-name on other pods. If empty, the controller fills it in from the pod that it
    /// binds.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = cel::label_value)]
    pub pool_name: String,
    /// The name of the pod to bind. If empty, the controller chooses a pod and sets this field. Changing it
    /// moves the claim to the new pod.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = pod_name_or_empty)]
    pub pod_name: String,
    /// The name of the bound pod's node. The controller sets this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_name: String,
    /// To migrate the claim to another pod, set this field to the current pod and podName to the new one. The
    /// claim holds both pods for a while, 15 seconds by default, and then releases the old one. The
    /// controller removes this field once the old pod has finished its work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_pod: Option<SourcePod>,
    /// The tenant that the pod is for, which must be a valid label value. The pod gets it as the label
    /// matrixorigin.io/owner. The claim prefers a pod that last served the same tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::label_value)]
    pub owner_name: Option<String>,
    /// Labels to set on the pod while the claim holds it. The pod's own values are restored when it is
    /// released.
    #[serde(default, skip_serializing_if = "is_default")]
    pub additional_pod_labels: BTreeMap<String, String>,
    /// Labels by which a MatrixOne database routes its traffic. Drover only copies them to
    /// status.store.labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cn_labels: Vec<StoreLabel>,
    /// The time at which the claim ends and releases its pod. You can change or remove it until then. By default, a
    /// claim does not expire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expire_time: Option<Time>,
    /// If set, the claim ends when its client has not renewed the Lease named in status.leaseName for this many
    /// seconds. The count starts at the binding, and starts again after an outage. Renew the Lease three times per
    /// duration.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub lease_duration_seconds: Option<i32>,
    /// The claim ends if it still has no pod this many seconds after its creation. By default, it waits without a
    /// limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub wait_timeout_seconds: Option<i32>,
    /// How long the claim is kept once it is Lost. Defaults to 3600 if expireTime, leaseDurationSeconds or
    /// waitTimeoutSeconds is set. Otherwise a lost claim is kept until it is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub ttl_seconds_after_lost: Option<i32>,
    /// Gives the claim a Service that selects only its pod. The Service's DNS name is in status.address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceSpec>,
    /// What happens when the pod's node is drained. With Evict, the default, the pod is evicted and the claim is
    /// lost. With Move, the claim migrates to a pod on another node, without its files or memory. Move needs the
    /// chart value watchNodes. It creates a PodDisruptionBudget, so no other budget may select the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_node_drain: Option<ClaimDrainPolicy>,
    /// How long a claim with onNodeDrain: Move may block a node drain. After that, the pod can be evicted. Defaults
    /// to 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub node_drain_timeout_seconds: Option<i32>,
}

/// What happens to a claim when the node of its pod is drained.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum ClaimDrainPolicy {
    /// The pod is evicted.
    Evict,
    /// The claim migrates to a pod on another node.
    Move,
}

fn selects_pods(spec: &mut Schema) {
    let rule = "has(self.selector) || has(self.poolName) || has(self.podName)";
    spec.insert(
        "x-kubernetes-validations".into(),
        json!([{"rule": rule, "message": "needs a poolName, a selector or a podName"}]),
    );
}

fn pod_name_or_empty(field: &mut Schema) {
    cel::require(
        field,
        &format!("self == '' || {}", cel::IS_NAME),
        "must be the name of a pod",
    );
}

/// The pod from which a claim is migrating.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SourcePod {
    /// The name of the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_name: String,
    /// The name of the pod's node. Drover does not use this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_name: String,
}

/// A label with several values.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct StoreLabel {
    /// The key of the label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: String,
    /// The values of the label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub values: Vec<String>,
}

/// The most recently observed state of the claim.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct CNClaimStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The phase and the pod.
    #[serde(flatten)]
    pub binding: Binding,
    /// The name of the Lease that the client must renew, if spec.leaseDurationSeconds is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lease_name: String,
    /// How many times the pod's containers have restarted since the claim bound the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: i32,
    /// The node drain that is making the claim move, if spec.onNodeDrain is Move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_drain: Option<NodeDrainStatus>,
    /// When the claim became Lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_time: Option<Time>,
    /// Ready is true while the claim holds the pod that it asks for and that pod is ready. Otherwise
    /// Reconciling or Stalled gives the cause. Migrating is true until the pod in spec.sourcePod has been
    /// released and has finished its work. Restarted describes the latest restart of a container.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// The state of one claim.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    /// Pending means that the claim has no pod yet, and Bound that it holds one. Outdated means that it holds
    /// a pod with an old template or with the label matrixorigin.io/outdated. Lost means that its pod is gone
    /// or has ended, or that the claim has expired. Lost is final.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub phase: Option<ClaimPhase>,
    /// When the claim got its first pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_time: Option<Time>,
    /// The pod that the claim is bound to. The pod's name is in store.string.
    #[serde(default, skip_serializing_if = "is_default")]
    pub store: Store,
    /// The IP address of the pod, while the claim holds it.
    #[serde(rename = "podIP", default, skip_serializing_if = "is_default")]
    pub pod_ip: String,
    /// The DNS name of the claim's Service, if spec.service is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address: String,
    /// The progress of a migration to another pod. It is set while the old pod finishes its work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migrate: Option<Migration>,
}

/// The phase of a claim.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum ClaimPhase {
    /// The claim holds a pod.
    Bound,
    /// The claim holds a pod that is to be replaced.
    Outdated,
    /// The claim's pod is gone or has ended, or the claim has expired.
    Lost,
    /// The claim holds no pod yet. An empty or unrecognised phase is read as `Pending`.
    #[serde(other)]
    Pending,
}

/// A bound pod. The API calls it a store, after the servers of the MatrixOne database that it comes from.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Store {
    /// The name of the bound pod.
    #[serde(rename = "string", default, skip_serializing_if = "is_default")]
    pub pod_name: String,
    /// When the claim was bound to this pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_time: Option<Time>,
    /// A copy of the claim's spec.cnLabels, sorted by key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Vec<StoreLabel>,
    /// The pod's ID in a MatrixOne database. Drover does not set this field.
    #[serde(rename = "serviceID", default, skip_serializing_if = "is_default")]
    pub service_id: String,
    /// The address of the pod's MatrixOne lock service. Drover does not set this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lock_service_address: String,
    /// The address of the pod's MatrixOne pipeline service. Drover does not set this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pipeline_service_address: String,
    /// The address of the pod's MatrixOne SQL service. Drover does not set this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sql_address: String,
    /// The address of the pod's MatrixOne query service. Drover does not set this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub query_address: String,
    /// The pod's state in a MatrixOne database: 1 for working, or 2 for draining. Drover does not set this
    /// field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub work_state: i32,
}

/// The progress of a migration to another pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Migration {
    /// The work that is left on the old pod, as that pod reports it in its annotation matrixorigin.io/score.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Workload,
}

/// The work on a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Workload {
    /// The number of open connections, which the pod reports as sessionCount or as a plain number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub connections: i64,
    /// The number of running pipelines, which the pod reports as pipelineCount.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pipelines: i64,
    /// The number of data replicas, which the pod reports as replicaCount.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replicas: i64,
}

impl CNClaim {
    /// The stored phase, or `Pending` if there is none.
    pub fn phase(&self) -> ClaimPhase {
        self.status
            .as_ref()
            .and_then(|status| status.binding.phase)
            .unwrap_or(ClaimPhase::Pending)
    }

    /// Whether the status says that the claim holds a pod. The pod itself need not be ready.
    pub fn is_ready(&self) -> bool {
        matches!(self.phase(), ClaimPhase::Bound | ClaimPhase::Outdated)
    }

    /// The pod that the status names. In a migration, that is the old pod until the new pod is bound.
    pub fn bound_pod(&self) -> Option<&str> {
        let name = &self.status.as_ref()?.binding.store.pod_name;
        (self.is_ready() && !name.is_empty()).then_some(name)
    }

    /// The set that controls the claim.
    pub fn set(&self) -> Option<&OwnerReference> {
        self.controller()
            .filter(|owner| owner.kind == CNClaimSet::kind(&()))
    }

    /// Whether the claim accepts a pod of an older template when no current pod is idle. A set decides this
    /// for its claims, because a claim that is to replace an outdated one must not accept such a pod.
    pub fn accepts_outdated_pod(&self) -> bool {
        self.set().is_none() || self.annotation(keys::ACCEPTS_OUTDATED_ANNOTATION) == Some("true")
    }

    /// Whether `spec.onNodeDrain` is `Move`.
    pub fn moves_on_node_drain(&self) -> bool {
        self.spec.on_node_drain == Some(ClaimDrainPolicy::Move)
    }

    /// The `Ready` condition, whatever its status.
    pub fn ready_condition(&self) -> Option<&Condition> {
        conditions::find(&self.status.as_ref()?.conditions, conditions::READY)
    }
}

use std::collections::BTreeMap;

use crate::{
    cel,
    schema::{is_default, keyed_by_type},
};
use drover_core::{
    conditions::{self, Condition},
    meta::MetaExt,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference, Time};
use kube::{CustomResource, Resource};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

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
pub struct CNClaimSpec {
    /// Selects the idle pods that the claim can bind.
    pub selector: LabelSelector,
    /// The pool to take a pod from. If it is empty, the controller sets it when it binds a pod.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = cel::label_value)]
    pub pool_name: String,
    /// The pod to bind. If it is empty, the controller chooses a pod and sets it.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = pod_name_or_empty)]
    pub pod_name: String,
    /// The node of the bound pod. The controller sets it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_name: String,
    /// The pod from which the claim is migrating to the pod in podName.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_pod: Option<SourcePod>,
    /// The tenant that the pod is for, as a label value. A pod that last served the same owner is preferred.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::label_value)]
    pub owner_name: Option<String>,
    /// Labels that the pod has for as long as the claim holds it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub additional_pod_labels: BTreeMap<String, String>,
    /// Labels for MatrixOne's routing. They are copied to status.store.labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cn_labels: Vec<StoreLabel>,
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
    /// The node of the pod.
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
    /// Ready is true while the claim holds the pod that it asks for and that pod is ready. Otherwise
    /// Reconciling or Stalled gives the cause. Migrating is true until the source of a migration has drained.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// The state of one claim.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    /// Pending, Bound, Outdated (bound to a pod that is to be replaced) or Lost, which is final.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub phase: Option<ClaimPhase>,
    /// When the claim was first bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_time: Option<Time>,
    /// The pod that the claim is bound to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub store: Store,
    /// The address of that pod, while the claim holds it.
    #[serde(rename = "podIP", default, skip_serializing_if = "is_default")]
    pub pod_ip: String,
    /// The progress of a migration to another pod.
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
    /// The claim's pod is gone or has ended.
    Lost,
    /// The claim holds no pod yet. An empty or unrecognised phase is read as `Pending`.
    #[serde(other)]
    Pending,
}

/// A bound pod. Only MatrixOne's own operator fills in the ID, the addresses and the work state.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Store {
    /// The pod's name.
    #[serde(rename = "string", default, skip_serializing_if = "is_default")]
    pub pod_name: String,
    /// When the claim was bound to this pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_time: Option<Time>,
    /// The claim's cnLabels, in order of key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Vec<StoreLabel>,
    /// The store's ID in the database.
    #[serde(rename = "serviceID", default, skip_serializing_if = "is_default")]
    pub service_id: String,
    /// The address of the store's lock service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lock_service_address: String,
    /// The address of the store's pipeline service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pipeline_service_address: String,
    /// The address for SQL.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sql_address: String,
    /// The address of the store's query service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub query_address: String,
    /// The store's work state, which is 1 for working and 2 for draining.
    #[serde(default, skip_serializing_if = "is_default")]
    pub work_state: i32,
}

/// The progress of a migration to another pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Migration {
    /// The work that is left on the source pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Workload,
}

/// The work on a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Workload {
    /// The number of open connections.
    #[serde(default, skip_serializing_if = "is_default")]
    pub connections: i64,
    /// The number of running pipelines.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pipelines: i64,
    /// The number of data replicas.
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

    /// Whether the status says that the claim holds a pod.
    pub fn is_ready(&self) -> bool {
        matches!(self.phase(), ClaimPhase::Bound | ClaimPhase::Outdated)
    }

    /// The pod that the status names. In a migration, that is the source until the new pod is bound.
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
    /// for its claims, because the surge claim of a rollout must not accept one.
    pub fn accepts_outdated_pod(&self) -> bool {
        self.set().is_none() || self.annotation(keys::ACCEPTS_OUTDATED) == Some("true")
    }

    /// The `Ready` condition, whatever its status.
    pub fn ready_condition(&self) -> Option<&Condition> {
        conditions::find(&self.status.as_ref()?.conditions, conditions::READY)
    }
}

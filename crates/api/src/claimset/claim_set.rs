use std::collections::BTreeMap;

use crate::{
    cel,
    schema::{is_default, keyed_by_type, not_negative},
};
use drover_core::conditions::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::{Binding, CNClaimSpec};

/// The claims that are wanted.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "core.matrixorigin.io",
    version = "v1alpha1",
    kind = "CNClaimSet"
)]
#[kube(namespaced, status = "CNClaimSetStatus")]
#[kube(doc = "A number of claims on warm pods, kept up while the pods are replaced.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.labelSelector"
))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(
    name = "Updated",
    type_ = "integer",
    json_path = ".status.updatedReplicas"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
pub struct CNClaimSetSpec {
    /// How many claims.
    #[schemars(transform = not_negative)]
    pub replicas: i32,
    /// If given, it must match the labels of new claims, and the set adopts ownerless claims that match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// What claims are made from. An edit reaches only those that are made after it.
    pub template: ClaimTemplate,
}

/// What claims are made from.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClaimTemplate {
    /// Their labels and annotations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: ClaimMetadata,
    /// Their spec. ownerName is the set's name if unset; podName and sourcePod are not allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = without_named_pods)]
    pub spec: Option<CNClaimSpec>,
}

fn without_named_pods(claim: &mut Schema) {
    for (name, condition) in [("podName", "self == ''"), ("sourcePod", "false")] {
        let field = claim.pointer_mut(&format!("/properties/{name}"));
        if let Some(field) = field.and_then(|field| <&mut Schema>::try_from(field).ok()) {
            cel::require(field, condition, "cannot be shared by the claims of a set");
        }
    }
}

/// The metadata of a set's claims.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClaimMetadata {
    /// Not used: a claim is named after its set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// Their labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// Their annotations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

/// What the controller last observed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1, "replicas": 0, "readyReplicas": 0}))]
pub struct CNClaimSetStatus {
    /// The generation of the spec that this status speaks of; -1 before the first pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The claims that are neither lost nor being deleted. In a rollout it is one more than the spec's.
    pub replicas: i32,
    /// Those that hold a pod.
    pub ready_replicas: i32,
    /// Those that hold a pod that is not outdated.
    // Optional, so that a CRD which drops it can be told from one that has stored 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_replicas: Option<i32>,
    /// The state of each, in order of name, as far as the status has room.
    #[serde(default, skip_serializing_if = "is_default")]
    pub claims: Vec<Binding>,
    /// Selects the pods that the set's claims hold.
    #[serde(default, skip_serializing_if = "is_default")]
    pub label_selector: String,
    /// Deprecated, and never written.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_selector: String,
    /// Ready when all claims are bound to current pods; otherwise Reconciling or Stalled, with the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

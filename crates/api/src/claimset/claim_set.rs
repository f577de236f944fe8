//! The CNClaimSet kind, which maintains a number of CNClaims.

use std::collections::BTreeMap;

use crate::{
    cel,
    schema::{is_default, keyed_by_type, not_negative},
};
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::{Binding, CNClaimSpec};

/// The desired state of the set.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "core.matrixorigin.io",
    version = "v1alpha1",
    kind = "CNClaimSet"
)]
#[kube(namespaced, status = "CNClaimSetStatus")]
#[kube(doc = "Maintains a number of claims on warm pods, also while the pods are being replaced.")]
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
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct CNClaimSetSpec {
    /// The desired number of CNClaims, each of which holds one pod. The limit is 10,000.
    #[schemars(transform = not_negative)]
    pub replicas: i32,
    /// The set adopts orphaned claims that match this selector and that a set created. The selector must match
    /// template.metadata.labels. If it is unset or empty, the set adopts no claims.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// The template for new claims. Changing it does not affect existing claims.
    pub template: ClaimTemplate,
    /// How outdated claims are replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_strategy: ClaimSetUpdateStrategy,
    /// If true, outdated claims are not replaced. The set still scales, and still replaces lost claims. Defaults to
    /// false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// If true, a new claim prefers the zone in which the set has the fewest pods, and scaling in starts with the
    /// zone that has the most. This needs the chart value watchNodes. Defaults to false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spread_over_zones: bool,
}

/// How a set replaces its outdated claims.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSetUpdateStrategy {
    /// How many extra claims the set may create to replace outdated claims. It is a number, or a percentage of
    /// replicas that is rounded up. Defaults to 1, which is also the minimum.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub max_surge: Option<IntOrString>,
}

/// The template for a set's claims.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClaimTemplate {
    /// The labels and annotations of each claim.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: ClaimMetadata,
    /// The spec of each claim, which is required. ownerName defaults to the set's name. podName, sourcePod,
    /// expireTime, leaseDurationSeconds and waitTimeoutSeconds must not be set.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = without_fields_of_one_claim)]
    pub spec: Option<CNClaimSpec>,
}

fn without_fields_of_one_claim(claim: &mut Schema) {
    const SHARED: &str = "cannot be shared by the claims of a set";
    const ENDING: &str =
        "cannot be used in a set, because the set would replace each claim that ends";
    for (name, condition, message) in [
        ("podName", "self == ''", SHARED),
        ("sourcePod", "false", SHARED),
        ("expireTime", "false", ENDING),
        ("leaseDurationSeconds", "false", ENDING),
        ("waitTimeoutSeconds", "false", ENDING),
    ] {
        let field = claim.pointer_mut(&format!("/properties/{name}"));
        if let Some(field) = field.and_then(|field| <&mut Schema>::try_from(field).ok()) {
            cel::require(field, condition, message);
        }
    }
}

/// The metadata of a set's claims.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClaimMetadata {
    /// This field is ignored, because a claim is named after its set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The labels of each claim.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// The annotations of each claim.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

/// The most recently observed state of the set.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1, "replicas": 0, "readyReplicas": 0}))]
pub struct CNClaimSetStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The number of claims that are neither lost nor being deleted. While outdated claims are being
    /// replaced, it exceeds spec.replicas by up to maxSurge.
    pub replicas: i32,
    /// The number of claims that hold a pod, whether or not that pod is ready.
    pub ready_replicas: i32,
    /// The number of claims that hold a pod that is not outdated.
    // The field is optional, so that a value which the CRD has pruned differs from a stored 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_replicas: Option<i32>,
    /// The phase and the pod of each claim, in the order of the claims' names. The list is truncated to 480
    /// KiB, or to less if the set would be too large to store.
    #[serde(default, skip_serializing_if = "is_default")]
    pub claims: Vec<Binding>,
    /// A label selector for the pods that the set's claims hold, for the scale subresource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub label_selector: String,
    /// Deprecated: use labelSelector. Drover does not set this field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_selector: String,
    /// Ready is true when all claims hold pods that are ready and not outdated. Otherwise Reconciling or
    /// Stalled gives the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

impl Summarize for CNClaimSetStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

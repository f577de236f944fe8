//! The Pool kind.

use crate::{
    cel,
    schema::{RawObject, is_default, keyed_by_type, unchecked},
};
use drover_core::conditions::Condition;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

/// The pods to keep warm.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "sandbox.opensandbox.io",
    version = "v1alpha1",
    kind = "Pool",
    namespaced,
    status = "PoolStatus"
)]
#[kube(doc = "Warm pods that are allocated to BatchSandboxes.")]
#[kube(printcolumn(name = "Total", type_ = "integer", json_path = ".status.total"))]
#[kube(printcolumn(name = "Allocated", type_ = "integer", json_path = ".status.allocated"))]
#[kube(printcolumn(name = "Available", type_ = "integer", json_path = ".status.available"))]
#[kube(printcolumn(name = "Updated", type_ = "integer", json_path = ".status.updated"))]
#[kube(printcolumn(
    name = "Waiting",
    type_ = "integer",
    json_path = ".status.waiting",
    priority = 1
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct PoolSpec {
    /// The pod template. An edit replaces idle pods, and never those in use.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "unchecked")]
    pub template: Option<RawObject>,
    /// How many pods to keep.
    pub capacity_spec: Capacity,
    /// How many idle pods may be unready while the pool grows. The default is 25%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale_strategy: Option<UnavailableLimit>,
    /// How many ready idle pods an edit of the template may delete before their replacements are ready.
    /// The default is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_strategy: Option<UnavailableLimit>,
    /// What happens to a pod that a sandbox has released.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recycle_strategy: Option<RecycleStrategy>,
}

/// The bounds on a pool's size.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    /// The minimum number of idle pods.
    #[schemars(range(min = 0))]
    pub buffer_min: i32,
    /// The maximum number of idle pods.
    #[schemars(range(min = 0))]
    pub buffer_max: i32,
    /// The minimum total number of pods.
    #[schemars(range(min = 0))]
    pub pool_min: i32,
    /// The maximum total number of pods.
    #[schemars(range(min = 0))]
    pub pool_max: i32,
}

/// A limit on pods that are not ready.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UnavailableLimit {
    /// The maximum number of pods that may be unready at once, as a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = number_or_percentage)]
    pub max_unavailable: Option<IntOrString>,
}

fn number_or_percentage(field: &mut Schema) {
    let condition = "(type(self) == int ? self >= 0 : self.matches('^[0-9]+%$'))";
    cel::require(
        field,
        condition,
        "must be a number or a percentage such as 25%, and not negative",
    );
}

/// What happens to a pod that a sandbox has released.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct RecycleStrategy {
    /// Delete replaces the pod, Restart restarts its containers, and Noop reuses it as it is.
    #[serde(rename = "type", default)]
    pub type_: Recycle,
}

/// A way to recycle a pod.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Recycle {
    /// Replace the pod.
    #[default]
    Delete,
    /// Restart the pod's containers. Volumes keep their contents.
    Restart,
    /// Reuse the pod as it is.
    Noop,
}

/// What the controller last observed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = Self { observed_generation: Some(-1), ..Self::default() }))]
pub struct PoolStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The hash of the current template.
    pub revision: String,
    /// The total number of pods.
    pub total: i32,
    /// The number of pods that sandboxes hold.
    pub allocated: i32,
    /// The number of pods that are ready and idle.
    pub available: i32,
    /// The number of pods of the current revision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated: i32,
    /// The number of sandboxes that wait for pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting: i32,
    /// Ready is always listed. Reconciling, Stalled and Exhausted are listed while they are true.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

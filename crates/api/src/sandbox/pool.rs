//! The Pool kind.

use super::{Network, SnapshotReference};
use crate::{
    cel,
    demand::{DemandStatus, WaitTarget},
    schema::{RawObject, is_default, keyed_by_type, preserve_unknown_fields},
};
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The desired state of the pool, which keeps pods running until BatchSandboxes take them.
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
pub struct PoolSpec {
    /// The template for the pods. Changing it replaces the idle pods, and leaves those that sandboxes are
    /// using.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "preserve_unknown_fields")]
    pub template: Option<RawObject>,
    /// A SandboxSnapshot whose files the pods start with. If template, volumeClaimTemplates or network is unset
    /// here, it is taken from the sandbox that the snapshot was made of. Changing this field replaces the idle
    /// pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_ref: Option<SnapshotReference>,
    /// Each pod gets a PersistentVolumeClaim (PVC) from each of these templates, as a volume with the template's
    /// name. A sandbox that takes the pod also takes its PVCs. A pod with such a PVC is never reused.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 8))]
    pub volume_claim_templates: Vec<RawObject>,
    /// Creates a NetworkPolicy for the pods, idle or in use. If unset, the controller does not restrict their
    /// network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// The limits on the number of idle pods and on the total number of pods.
    pub capacity_spec: Capacity,
    /// Limits how many idle pods may be starting or terminating at once while the pool scales. Its
    /// maxUnavailable defaults to 25%, or to 100% with capacitySpec.target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale_strategy: Option<UnavailableLimit>,
    /// Limits how many ready idle pods may be deleted before their replacements are ready, when the template
    /// changes. Its maxUnavailable defaults to 0, so replacements are created first unless the pool is at
    /// poolMax.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_strategy: Option<UnavailableLimit>,
    /// What happens to a pod after a sandbox has released it. By default the pod is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recycle_strategy: Option<RecycleStrategy>,
}

/// The bounds on a pool's size.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    /// The minimum number of idle pods, beyond those that waiting sandboxes need. Below it, the pool scales
    /// to halfway between bufferMin and bufferMax.
    #[schemars(range(min = 0))]
    pub buffer_min: i32,
    /// The maximum number of idle pods, beyond those that waiting sandboxes need. Above it, the pool scales
    /// to halfway between bufferMin and bufferMax.
    #[schemars(range(min = 0))]
    pub buffer_max: i32,
    /// The minimum number of pods, idle or in use.
    #[schemars(range(min = 0))]
    pub pool_min: i32,
    /// The maximum number of pods, idle or in use. Lowering it deletes only idle pods.
    #[schemars(range(min = 0))]
    pub pool_max: i32,
    /// If set, the number of idle pods follows the recent demand, between bufferMin and bufferMax.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<WaitTarget>,
}

/// A limit on pods that are not ready.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UnavailableLimit {
    /// The maximum number of idle pods that may be unavailable at once, as a number or a percentage. In
    /// scaleStrategy it defaults to 25%, or to 100% with capacitySpec.target. In updateStrategy it defaults to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = cel::number_or_percent)]
    pub max_unavailable: Option<IntOrString>,
}

/// What happens to a pod that a sandbox has released.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct RecycleStrategy {
    /// Delete replaces the pod with a new one. Restart restarts its containers and reuses it. Noop reuses it
    /// as it is. With Restart and Noop, the next sandbox can read what the last one left behind. Defaults to
    /// Delete.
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

/// The most recently observed state of the pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = Self { observed_generation: Some(-1), ..Self::default() }))]
pub struct PoolStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The hash of the current template.
    pub revision: String,
    /// The number of pods that are not terminating, whether idle or in use.
    pub total: i32,
    /// The number of pods that sandboxes are using.
    pub allocated: i32,
    /// The number of pods that are ready and idle.
    pub available: i32,
    /// The number of pods that were created from the current template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated: i32,
    /// The number of sandboxes that are waiting for pods.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting: i32,
    /// The recent demand, from which capacitySpec.target computes the number of idle pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub demand: Option<DemandStatus>,
    /// Ready is true when the pool has the desired number of idle pods, and they are ready and up to date.
    /// Otherwise Reconciling or Stalled gives the cause. Exhausted means that sandboxes need more pods than
    /// poolMax allows. Only Ready is also listed while it is false.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

impl Summarize for PoolStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

//! The CNPool kind, which keeps pods running for CNClaims.

use std::collections::BTreeMap;

use crate::{
    demand::{DemandStatus, WaitTarget},
    schema::{RawObject, is_default, keyed_by_type},
};
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The desired state of the pool.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "core.matrixorigin.io", version = "v1alpha1", kind = "CNPool")]
#[kube(namespaced, status = "CNPoolStatus")]
#[kube(doc = "Keeps warm pods for CNClaims, and starts more when claims wait.")]
#[kube(printcolumn(name = "Idle", type_ = "integer", json_path = ".status.idle"))]
#[kube(printcolumn(name = "Starting", type_ = "integer", json_path = ".status.starting"))]
#[kube(printcolumn(name = "Bound", type_ = "integer", json_path = ".status.bound"))]
#[kube(printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waiting"))]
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
pub struct CNPoolSpec {
    /// The template for the pods. After a change, the pool keeps using the previous template until one new pod has
    /// been ready for minReadySeconds. Drover ignores a pool that lacks this field, and leaves it to MatrixOne's
    /// operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<RawObject>,
    /// Labels to add to those of podTemplate. Changing them counts as a change of the template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_labels: BTreeMap<String, String>,
    /// How long a pod of a new template must stay ready before the pool uses that template. A container without a
    /// readiness probe is ready for a moment even if it then crashes. Defaults to 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
    /// How the pool is scaled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strategy: PoolStrategy,
    /// The template for the servers of a MatrixOne database. Drover does not use this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<RawObject>,
    /// The other parts of a MatrixOne database. Drover does not use this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deps: Option<RawObject>,
}

/// How a pool is scaled and updated.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolStrategy {
    /// How many pods the pool keeps.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scale_strategy: PoolScaleStrategy,
    /// The settings of MatrixOne's operator for updates. Drover does not use this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_strategy: Option<RawObject>,
}

/// The number of a pool's pods.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolScaleStrategy {
    /// The number of spare pods to keep, in addition to one pod for each claim. With 0, a pod starts only when a
    /// claim waits. If target is set, this is the maximum number of spare pods.
    pub max_idle: i32,
    /// The minimum number of spare pods. It applies only if target is set. Defaults to 0.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub min_idle: i32,
    /// If set, the number of spare pods follows the recent demand, between minIdle and maxIdle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<WaitTarget>,
    /// The maximum number of pods, in any state. A rollout may add one more. Lowering it deletes only idle pods.
    /// Defaults to 10,000, which is also the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pods: Option<i32>,
    /// How long the pool must have had too many idle pods before it deletes them. Defaults to 300.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub scale_down_delay_seconds: Option<i32>,
}

/// The most recently observed state of the pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct CNPoolStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The number of pods in each state.
    #[serde(flatten)]
    pub counts: PoolCounts,
    /// The hash of spec.podTemplate. Pods have it as the label drover.dev/pool-revision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: String,
    /// The latest template that has produced a ready pod. The pool keeps creating pods from this template while it
    /// tests a newer one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_revision: Option<PoolRevision>,
    /// A counter from which the controller derives the name of the next pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub next_serial: i64,
    /// The time since which the pool has had more idle pods than it needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub surplus_since: Option<Time>,
    /// The recent requests for pods. If a target is set, the controller computes the number of spare pods from
    /// them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub demand: Option<DemandStatus>,
    /// Ready is true when the pool has the desired idle pods, and they are ready and up to date. Otherwise
    /// Reconciling or Stalled gives the cause. Exhausted means that claims need more pods than maxPods allows.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// The counts in a pool's status.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolCounts {
    /// The number of pods that are ready and that no claim holds.
    pub idle: i32,
    /// The number of pods that no claim holds and that are not ready.
    pub starting: i32,
    /// The number of pods that claims hold.
    pub bound: i32,
    /// The number of pods that claims have released and that are finishing their work.
    pub draining: i32,
    /// The number of claims that wait for a pod.
    pub waiting: i32,
    /// The number of spare pods that the pool aims for.
    pub desired_idle: i32,
}

/// One version of a pool's template.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRevision {
    /// The hash of the template.
    pub hash: String,
    /// The template, with the pool's podLabels.
    pub pod_template: RawObject,
}

impl Summarize for CNPoolStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

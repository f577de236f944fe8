//! The OperationJob kind, which replaces or restarts some pods of CollaSets once.

use std::collections::BTreeMap;

use drover_core::conditions::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    cel::one_of,
    schema::{is_default, keyed_by_type, not_negative},
};

/// What to do, and to which pods.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "apps.kusionstack.io",
    version = "v1alpha1",
    kind = "OperationJob"
)]
#[kube(namespaced, shortname = "opj", status = "OperationJobStatus")]
#[kube(doc = "Replaces or restarts some pods of CollaSets, once.")]
#[kube(printcolumn(name = "Progress", type_ = "string", json_path = ".status.progress"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(oldSelf.action) || (has(self.action) && self.action == oldSelf.action)",
    "message": "action cannot be changed",
}]))]
pub struct OperationJobSpec {
    /// Replace starts a new pod, and deletes the target once the new pod is available. Restart takes the target
    /// out of service and restarts its containers. It cannot be changed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = one_of(&["Replace", "Restart"]))]
    pub action: String,
    /// The pods to replace or restart, at most 1,000. Each must belong to a CollaSet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub targets: Vec<OperationTarget>,
    /// How many targets to start, counted from the top of the list. Raise it to continue with further
    /// targets. Defaults to all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub partition: Option<i32>,
    /// For Restart, the number of seconds between taking a pod out of service and restarting it. Defaults to
    /// the CollaSet's updateStrategy.operationDelaySeconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub operation_delay_seconds: Option<i32>,
    /// A target fails if it has not finished this many seconds after its start. Defaults to 10800 (3 hours).
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = not_negative)]
    pub active_deadline_seconds: Option<i32>,
    /// The job is deleted this many seconds after it has finished. Defaults to 1800 (30 minutes).
    #[serde(
        rename = "TTLSecondsAfterFinished",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(transform = not_negative)]
    pub ttl_seconds_after_finished: Option<i32>,
}

/// One pod to replace or restart.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct OperationTarget {
    /// The pod's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// For Restart, the names of the containers or native sidecars to restart. Defaults to all containers
    /// except init containers and native sidecars.
    #[serde(default, skip_serializing_if = "is_default")]
    pub containers: Vec<String>,
}

/// How far a job, or one of its targets, has come.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum OperationProgress {
    /// It has not started.
    #[default]
    #[serde(alias = "")]
    Pending,
    /// It has started.
    Processing,
    /// It has finished, and has succeeded.
    Succeeded,
    /// It has finished, and has failed.
    Failed,
}

impl OperationProgress {
    /// Whether this is `Succeeded` or `Failed`.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// The most recently observed state of the job.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct OperationJobStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Pending, Processing, Succeeded or Failed. The job has failed if all targets have finished and any has
    /// failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub progress: Option<OperationProgress>,
    /// When the controller first saw the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the last target finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Time>,
    /// The number of targets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub total_pod_count: i32,
    /// The number of targets that have succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub succeeded_pod_count: i32,
    /// The number of targets that have failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_pod_count: i32,
    /// The state of each target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target_details: Vec<TargetStatus>,
    /// Ready is true once all targets have succeeded. Otherwise Reconciling or Stalled gives the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

/// The state of one target.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TargetStatus {
    /// The pod's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// Pending, Processing, Succeeded or Failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub progress: Option<OperationProgress>,
    /// When the target was started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the target finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Time>,
    /// Further facts about the target. The keys PodUID, CollaSetUID and InstanceID identify the pod. NewPod
    /// is the name of the pod that has taken its place, if any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extra_info: BTreeMap<String, String>,
    /// Why the target has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<TargetError>,
}

/// Why a target has failed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct TargetError {
    /// The reason, such as PodNotFound or DeadlineExceeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// The details.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

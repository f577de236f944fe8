//! The status of a CollaSet.

use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{drain::NodeDrainStatus, schema::is_default};

/// The most recently observed state of the set. A count of 0 is omitted.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct CollaSetStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The name of the last ControllerRevision with which all pods were ready. A rollback returns to it. When
    /// a rollout is complete, it equals updatedRevision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current_revision: String,
    /// The name of the ControllerRevision that pods are updated to, which holds the latest valid template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_revision: String,
    /// The number of times that the name of a new ControllerRevision was already taken. The controller uses
    /// it to choose another name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub collision_count: i32,
    /// The number of pods that are neither finished nor terminating. If podNamingSuffixPolicy is
    /// PersistentSequence, finished and terminating pods count too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replicas: i32,
    /// The number of pods that have a node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduled_replicas: i32,
    /// The number of pods that are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ready_replicas: i32,
    /// The number of pods that are in service and have been ready for minReadySeconds. A pod in service has
    /// the label podopslifecycle.kusionstack.io/service-available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub available_replicas: i32,
    /// The number of pods that are being updated or scaled in.
    #[serde(default, skip_serializing_if = "is_default")]
    pub operating_replicas: i32,
    /// The number of pods whose spec has been changed to updatedRevision, even if their containers have yet
    /// to restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_replicas: i32,
    /// The number of pods that have completed their update to updatedRevision and are ready.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_ready_replicas: i32,
    /// The number of pods that have completed their update to updatedRevision and are available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub updated_available_replicas: i32,
    /// The number of pods that are being deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminating_replicas: i32,
    /// The number of extra pods that run because of maxSurge. Of the other counts, only terminatingReplicas
    /// includes them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub surge_replicas: i32,
    /// The state of a rollout that has steps, can be rolled back, or was aborted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
    /// The node drain for which pods are being replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_drain: Option<NodeDrainStatus>,
    /// spec.selector as a string, for the scale subresource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: String,
    /// When the set last made progress towards its spec. It is set only if there is a progress deadline,
    /// and only while the set is not Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_progress_time: Option<Time>,
    /// Ready is true when the pods match the spec and are available. Otherwise Reconciling or Stalled gives
    /// the cause. Paused reflects spec.paused. Scale and Update say only whether the last attempt to scale or
    /// to update had an error.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

impl Summarize for CollaSetStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

/// The state of a rollout that has steps, can be rolled back, or was aborted.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStatus {
    /// The name of the ControllerRevision that is being rolled out.
    pub revision: String,
    /// The number of the current step, counted from 1. A number beyond the last step means that all pods may
    /// be updated.
    pub step: i32,
    /// When all pods of the current step became updated and available. holdSeconds counts from this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_start_time: Option<Time>,
    /// The highest value of updatedAvailableReplicas since the spec last changed. If onFailure.action is
    /// Rollback, only exceeding it counts as progress for the deadline.
    #[serde(default, skip_serializing_if = "is_default")]
    pub most_available: i32,
    /// Why the rollout was given up. The pods go back to currentRevision, and stay there until the template
    /// changes or the rollout is retried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<RolloutFailure>,
}

/// Why a rollout was given up.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct RolloutFailure {
    /// TooManyRestarts, ProgressDeadlineExceeded, RuleRefused or Aborted.
    pub reason: String,
    /// The details, such as the pod that has failed.
    pub message: String,
}

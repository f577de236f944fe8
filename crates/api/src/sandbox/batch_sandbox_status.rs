//! The status of a BatchSandbox.

use crate::drain::NodeDrainStatus;
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{IdleStatus, PauseMode};
use crate::schema::{is_default, keyed_by_type};

/// The most recently observed state of the sandbox.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = Self::unobserved()))]
pub struct BatchSandboxStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The most recent generation for which the controller has handled spec.pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_observed_generation: Option<i64>,
    /// The phase of the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<SandboxPhase>,
    /// The number of pods, including finished and terminating ones.
    pub replicas: i32,
    /// The number of pods that have a node or an IP.
    pub allocated: i32,
    /// The number of pods that are running and ready.
    pub ready: i32,
    /// The label selector of the pods, for the scale subresource. It is empty if the pods come from a Pool.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: String,
    /// The number of tasks that are running.
    pub task_running: i32,
    /// The number of tasks that exited with code 0.
    pub task_succeed: i32,
    /// The number of tasks that exited with another code, timed out, could not start, or disappeared
    /// with their pod or container.
    pub task_failed: i32,
    /// The number of tasks that have not started yet.
    pub task_pending: i32,
    /// The number of tasks whose state is unknown, for example because their executor does not answer.
    pub task_unknown: i32,
    /// The DNS name of the Service of spec.service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address: String,
    /// The mode and the cause of the current pause. It is unset if spec.pause requested the pause and the mode is
    /// RootFilesystem.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<PauseStatus>,
    /// The last activity, from which the times in spec.idlePolicy count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle: Option<IdleStatus>,
    /// The node drain that the sandbox is being moved for, with onNodeDrain: Move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_drain: Option<NodeDrainStatus>,
    /// Ready means that at least one pod is ready, and AllReady that all are. If not all pods are ready and the
    /// sandbox is not paused, Reconciling or Stalled gives the reason. A condition is listed only while it is
    /// true, except that a completed sandbox has Ready=False. The other types are Progressing, Paused, PodFailed,
    /// PodReplaced, TaskFailed, TaskPatchesIgnored, ResultsDropped, PoolAllocationPending, Shrunk, ShrinkFailed,
    /// OtherNetworkPolicies, PauseFailed, ResumeFailed, ExecutorUnprotected and ExecutorKeyMissing.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

impl Summarize for BatchSandboxStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
            .with_phase(serde_json::json!(self.phase))
    }
}

impl BatchSandboxStatus {
    fn unobserved() -> Self {
        Self {
            observed_generation: Some(-1),
            ..Self::default()
        }
    }
}

/// The phase of the sandbox. Pending means that no pod is ready yet, and Succeed that the sandbox is running.
/// Pausing, Paused and Resuming follow spec.pause. Completed means that the first container of every pod has
/// exited with code 0, and such a pod is not created again. Failed means that a pod has failed, that a
/// container has restarted and so lost the user's files, or that no pod can be created.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum SandboxPhase {
    /// No pod is ready yet.
    Pending,
    /// At least one pod is ready, and none has failed.
    Succeed,
    /// The pod's files are being saved.
    Pausing,
    /// The files are saved, and the sandbox has no pod.
    Paused,
    /// The pod is being created from the saved files.
    Resuming,
    /// The first container of each pod has exited with code 0.
    Completed,
    /// A pod has failed, a container has restarted, or no pod can be created.
    Failed,
}

/// The pause that is in progress, from the phase Pausing until the sandbox runs again.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub struct PauseStatus {
    /// The pauseMode with which the pause began.
    pub mode: PauseMode,
    /// What has started the pause.
    pub reason: PauseReason,
}

/// What has started a pause.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum PauseReason {
    /// `spec.pause`.
    #[default]
    Requested,
    /// `spec.idlePolicy`.
    Idle,
    /// `spec.onNodeDrain`.
    NodeDrain,
}

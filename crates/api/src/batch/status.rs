use crate::schema::{is_default, keyed_by_type};
use drover_core::conditions::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the controller last observed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct RadixBatchStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The state of the batch as a whole.
    #[serde(default, skip_serializing_if = "is_default")]
    pub condition: BatchCondition,
    /// Finished once all jobs are done, Complete if all have succeeded, and Failed if one has failed; and
    /// Ready, Reconciling and Stalled for deployment tools.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
    /// How many jobs are in each phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<JobCounts>,
    /// One entry for each job, in the order of the spec. While the batch is too large (LimitExceeded), jobs
    /// that have not started may have no entry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job_statuses: Vec<JobStatus>,
    /// When a restart or a new job last reopened the batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reopen_time: Option<Time>,
    /// A hash of spec.template as the controller first saw it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_template_hash: Option<String>,
    /// Whether spec.template has been edited since. Until then, a Job that replaces a disrupted one is
    /// created even if the template has an unknown field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template_edited: bool,
    /// When the controller last changed this status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reconciled: Option<Time>,
    /// Succeeded, or Failed if the controller could not do all that the spec asks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reconcile_status: String,
    /// Why reconcileStatus is Failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

/// The state of a batch as a whole.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BatchCondition {
    /// The phase.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<BatchPhase>,
    /// Why no job can be started, if that is so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// A human-readable explanation of the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// When the batch stopped waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_time: Option<Time>,
    /// When the batch completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
}

/// Waiting while every job is, Completed once every job is done whatever its outcome, else Active.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum BatchPhase {
    /// Every job is waiting.
    Waiting,
    /// Some job has left that phase, and some job is not done.
    Active,
    /// Every job is done, whatever its outcome.
    Completed,
}

/// The number of jobs in each phase.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct JobCounts {
    /// Jobs that have had no pod yet.
    pub waiting: i32,
    /// Jobs that have had a pod, and whose first container is not running in a ready pod now.
    pub active: i32,
    /// Jobs whose first container is running in a ready pod.
    pub running: i32,
    /// Jobs that have succeeded.
    pub succeeded: i32,
    /// Jobs that have failed.
    pub failed: i32,
    /// Jobs that were stopped.
    pub stopped: i32,
}

/// The state of one job.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobStatus {
    /// The job's name in the spec.
    #[schemars(length(max = 63))]
    pub name: String,
    /// Waiting, Active, Running, Succeeded, Failed or Stopped. The last three are final.
    pub phase: JobPhase,
    /// Why the job is waiting, or how it ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// A human-readable explanation of the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// When the job's Job was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<Time>,
    /// When the job's Job started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the job ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Time>,
    /// How many attempts count against backoffLimit. A disrupted attempt does not count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed: i32,
    /// The value of restart for which the job was last run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart: String,
    /// The job's latest attempts, oldest first. Each attempt is one pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_statuses: Vec<PodStatus>,
}

/// The phase of a job.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum JobPhase {
    /// The job has had no pod yet.
    Waiting,
    /// The job has had a pod, and is not Running now.
    Active,
    /// The job's first container is running in a ready pod.
    Running,
    /// The job's pod has succeeded, and was not disrupted.
    Succeeded,
    /// The job's Job has failed or can never be created, its pod was disrupted, or it has timed out.
    Failed,
    /// The job was stopped before it ended.
    Stopped,
}

impl JobPhase {
    /// Whether the phase is final.
    pub fn is_done(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Stopped)
    }
}

/// One attempt of a job.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    /// The pod's name.
    #[schemars(length(max = 63))]
    pub name: String,
    /// Pending, Running, Succeeded, Failed or Stopped.
    pub phase: PodPhase,
    /// The position of this attempt, from 0.
    pub pod_index: i32,
    /// The container's exit code.
    pub exit_code: i32,
    /// How often the container was restarted.
    pub restart_count: i32,
    /// The container's image.
    #[serde(default)]
    #[schemars(skip_serializing_if = "is_default")]
    pub image: String,
    /// The ID of that image.
    #[serde(rename = "imageID", default)]
    #[schemars(skip_serializing_if = "is_default")]
    pub image_id: String,
    /// Why the pod is waiting, or how it ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// A human-readable explanation of the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// When the pod was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<Time>,
    /// When the container started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the container ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Time>,
}

/// The phase of an attempt.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum PodPhase {
    /// The container has not started.
    Pending,
    /// The container runs.
    Running,
    /// The container exited with 0.
    Succeeded,
    /// The pod failed, or was disrupted.
    Failed,
    /// The job was stopped.
    Stopped,
}

//! The status of a RadixBatch. A lower-case job is an item of `spec.jobs`, and a Job is the Kubernetes object
//! that runs it.

use super::{ArrayStatus, MemoryStatus};
use crate::schema::{is_default, keyed_by_type};
use drover_core::{
    conditions::Condition,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most recently observed state of the batch.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct RadixBatchStatus {
    /// The generation of the spec that this status describes. It is -1 before the first reconcile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The phase of the whole batch, and when it started and completed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub condition: BatchCondition,
    /// Finished is true once all jobs have finished. Complete and Ready are true if all jobs have succeeded.
    /// Failed is true if a job has failed and no other job is left to run. While Ready is false, Reconciling or
    /// Stalled gives the cause.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
    /// The number of jobs in each phase. For an array, it is the number of items.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<JobCounts>,
    /// The state of each job, in the order of spec.jobs. If the batch is too large to store (reason
    /// LimitExceeded), jobs that have not started may be missing. An array lists only its unfinished jobs and
    /// its latest failed jobs, each named after the index of its first item.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job_statuses: Vec<JobStatus>,
    /// The state of an array's items.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<ArrayStatus>,
    /// The batches in spec.after that were seen to be complete.
    #[serde(default, skip_serializing_if = "is_default")]
    pub completed_predecessors: Vec<String>,
    /// Whether the jobs of spec.trial have succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trial_passed: bool,
    /// The memory that jobs have needed, if spec.onOutOfMemory is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: MemoryStatus,
    /// The number of results that were not stored, because they were over a limit of spec.results.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dropped_results: i32,
    /// When the batch was last resumed, or last got more work after it had finished because a job was restarted
    /// or added. spec.activeDeadlineSeconds counts from this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reopen_time: Option<Time>,
    /// The hash of spec.template when the controller first saw it. The controller uses it to set
    /// templateEdited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_template_hash: Option<String>,
    /// Whether spec.template has changed since the controller first saw it. While it has not, a job whose pod
    /// was evicted or preempted can run again even if the template has an unknown field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template_edited: bool,
    /// When the controller last changed this status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reconciled: Option<Time>,
    /// Succeeded, or Failed if an error keeps the controller from carrying out the spec. It does not say
    /// whether the jobs have succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reconcile_status: String,
    /// The error, if reconcileStatus is Failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

impl Summarize for RadixBatchStatus {
    fn summary(&self) -> Summary {
        Summary::new(self.observed_generation, &self.conditions)
    }
}

/// The state of a batch as a whole.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BatchCondition {
    /// The phase of the batch.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<BatchPhase>,
    /// The reason why no job can start, such as InvalidTemplate. It is empty if jobs can start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// A human-readable explanation of the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// When the batch left the phase Waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_time: Option<Time>,
    /// When the batch reached the phase Completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
}

/// The phase of the batch: Waiting while all jobs are waiting, Completed once all have succeeded, failed or
/// been stopped, and otherwise Active.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum BatchPhase {
    /// Every job is waiting.
    Waiting,
    /// Not all jobs are waiting, and not all have finished.
    Active,
    /// Every job has succeeded, failed or been stopped.
    Completed,
}

/// The number of jobs in each phase.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct JobCounts {
    /// The number of jobs that have not had a pod yet.
    pub waiting: i32,
    /// The number of unfinished jobs that have had a pod but are not running, for example because the pod is
    /// starting or a retry is due.
    pub active: i32,
    /// The number of jobs whose first container is running in a ready pod.
    pub running: i32,
    /// The number of jobs that have succeeded.
    pub succeeded: i32,
    /// The number of jobs that have failed.
    pub failed: i32,
    /// The number of jobs that were stopped.
    pub stopped: i32,
}

/// The state of one job.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobStatus {
    /// The name of the job in spec.jobs.
    #[schemars(length(max = 63))]
    pub name: String,
    /// Waiting until the job has had a pod, Running while its first container runs in a ready pod, and
    /// otherwise Active. The job ends as Succeeded, Failed or Stopped.
    pub phase: JobPhase,
    /// What the job is waiting for, or why it ended, in CamelCase.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// A human-readable explanation of the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// When the Kubernetes Job was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<Time>,
    /// When the Kubernetes Job started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the job ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Time>,
    /// The number of failed pods that count against backoffLimit. A pod that was ended from outside,
    /// as by a drain or a preemption, does not count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed: i32,
    /// The value of the job's restart field when the job was last started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart: String,
    /// The memory that the job gets because an earlier pod was OOMKilled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: String,
    /// The job's latest pods, up to 10, oldest first. They stay listed after they are deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_statuses: Vec<PodStatus>,
}

/// The phase of a job.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum JobPhase {
    /// The job has had no pod yet.
    Waiting,
    /// The job has had a pod, and is neither running nor finished.
    Active,
    /// The job's first container is running in a ready pod.
    Running,
    /// The job's pod has succeeded, and was not ended from outside, as by an eviction.
    Succeeded,
    /// The Kubernetes Job has failed or can never be created, its pod was ended from outside, or it has timed
    /// out.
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

/// The state of one of a job's pods.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    /// The pod's name.
    #[schemars(length(max = 63))]
    pub name: String,
    /// Pending, Running, Succeeded, Failed, or Stopped if the job was stopped or failed before the pod
    /// had ended. A pod that was evicted or preempted is Failed, whatever its exit code.
    pub phase: PodPhase,
    /// The position of this pod among the job's pods, counted from 0.
    pub pod_index: i32,
    /// The exit code of the first container. It is also 0 until the container has exited.
    pub exit_code: i32,
    /// The number of times that the first container was restarted.
    pub restart_count: i32,
    /// The image of the first container.
    #[serde(default)]
    #[schemars(skip_serializing_if = "is_default")]
    pub image: String,
    /// The ID of that image, as the node reports it.
    #[serde(rename = "imageID", default)]
    #[schemars(skip_serializing_if = "is_default")]
    pub image_id: String,
    /// What the pod is waiting for, or why it ended, in CamelCase.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
    /// A human-readable explanation of the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// When the pod was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<Time>,
    /// When the first container started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the first container ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_time: Option<Time>,
}

/// The phase of one of a job's pods.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum PodPhase {
    /// The container has not started.
    Pending,
    /// The container runs.
    Running,
    /// The container exited with 0.
    Succeeded,
    /// The pod failed, or was ended from outside, as by an eviction.
    Failed,
    /// The job was stopped, or failed before the pod had ended.
    Stopped,
}

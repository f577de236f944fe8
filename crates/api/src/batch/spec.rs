//! The spec of a RadixBatch. A lower-case job is an item of `spec.jobs`, and a Job is the Kubernetes object
//! that runs it.

use std::collections::BTreeMap;

use crate::schema::{RawObject, is_default};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::RadixBatchStatus;

use super::{Array, BatchPredecessor, JobPredecessor, OutOfMemoryPolicy, RetryPolicy, Trial};
use crate::results::ResultLimits;

/// The jobs to run, and the settings that they share.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "radix.equinor.com",
    version = "v1",
    kind = "RadixBatch",
    plural = "radixbatches"
)]
#[kube(namespaced, shortname = "rb", status = "RadixBatchStatus")]
#[kube(doc = "A list of jobs, each with its own input and status.")]
#[kube(printcolumn(
    name = "Job",
    type_ = "string",
    json_path = ".spec.radixDeploymentJobRef.job",
    priority = 1
))]
#[kube(printcolumn(
    name = "Condition",
    type_ = "string",
    json_path = ".status.condition.type"
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
))]
#[kube(printcolumn(
    name = "Waiting",
    type_ = "integer",
    json_path = ".status.counts.waiting"
))]
#[kube(printcolumn(
    name = "Active",
    type_ = "integer",
    json_path = ".status.counts.active"
))]
#[kube(printcolumn(
    name = "Running",
    type_ = "integer",
    json_path = ".status.counts.running"
))]
#[kube(printcolumn(
    name = "Succeeded",
    type_ = "integer",
    json_path = ".status.counts.succeeded"
))]
#[kube(printcolumn(
    name = "Failed",
    type_ = "integer",
    json_path = ".status.counts.failed"
))]
#[kube(printcolumn(
    name = "Stopped",
    type_ = "integer",
    json_path = ".status.counts.stopped"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.template) != has(self.radixDeploymentJobRef)",
    "message": "exactly one of template and radixDeploymentJobRef is required",
}, {
    "rule": "has(self.jobs) != has(self.array)",
    "message": "exactly one of jobs and array is required",
}, {
    "rule": "!has(self.array) || has(self.template)",
    "message": "an array needs a template",
}, {
    "rule": "has(self.array) == has(oldSelf.array)",
    "message": "array cannot be added or removed",
}]))]
pub struct RadixBatchSpec {
    /// Takes the jobs' pod settings from a job definition in a RadixDeployment. Exactly one of this field and
    /// template must be set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub radix_deployment_job_ref: Option<DeploymentJobRef>,
    /// The template for the jobs' pods. A job's own settings, such as image and args, apply to the first
    /// container. restartPolicy must be Never or unset. Exactly one of this field and radixDeploymentJobRef
    /// must be set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<RawObject>,
    /// Labels and annotations for the Kubernetes Jobs, such as Kueue's queue name. They are not added to the
    /// pods. An edit applies only to new Kubernetes Jobs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job_metadata: JobMetadata,
    /// The directory in which a job's input is mounted as the file "payload". It is used only with template.
    /// Defaults to /mnt/payload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_path: Option<String>,
    /// The maximum number of jobs that run at once. Jobs start in order, and lowering the limit stops no
    /// running job. Defaults to the controller's --default-max-parallel. Without that flag, the default is 100
    /// for an array, and otherwise no limit. An array runs at most 1000 jobs at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub max_parallel: Option<i32>,
    /// The number of seconds after which all unfinished jobs fail. It counts from the batch's creation, or
    /// from status.reopenTime if that is set. If unset, there is no deadline.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub active_deadline_seconds: Option<i64>,
    /// The number of seconds that a job's pod may wait for a node, an image or a volume before the job fails.
    /// Time in init containers, suspended, behind a scheduling gate or waiting for quota does not count. If
    /// unset, there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub start_timeout_seconds: Option<i64>,
    /// The batch is deleted this many seconds after its last job has finished. If unset, the batch is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub ttl_seconds_after_finished: Option<i64>,
    /// A finished Kubernetes Job is deleted, with its pods and logs, this many seconds after the status records
    /// its outcome. Defaults to 86400 (24 hours). It is deleted earlier if it has succeeded in an array, or if
    /// the batch needs room in a quota on Kubernetes Jobs.
    #[serde(
        rename = "jobTTLSecondsAfterFinished",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(range(min = 0))]
    pub job_ttl_seconds_after_finished: Option<i32>,
    /// Pauses the batch: no Kubernetes Job is created, and running jobs continue. activeDeadlineSeconds starts
    /// again from zero when the batch is resumed. Defaults to false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// Retries failed jobs, each time with a new Kubernetes Job. A job whose pod is evicted or preempted also
    /// runs again, which does not count as a retry. If unset, only a job's own backoffLimit gives it retries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<RetryPolicy>,
    /// No further job starts while more than this number or percentage of the jobs have failed. In an array, it
    /// counts items. If unset, there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = number_or_percentage)]
    pub max_failed: Option<IntOrString>,
    /// Runs a few jobs first, and starts the others only if those succeed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<Trial>,
    /// Runs a job again with more memory after it is OOMKilled. That does not count as a retry. The first
    /// container must have a memory request or limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_out_of_memory: Option<OutOfMemoryPolicy>,
    /// The batches that must be complete before a job of this batch starts.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub after: Vec<BatchPredecessor>,
    /// Stores each job's result, which is the text that its first container writes to /dev/termination-log, in
    /// ConfigMaps that the batch owns. If unset, only an array stores results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub results: Option<ResultLimits>,
    /// Makes the jobs from a list of up to a million items. Exactly one of this field and jobs must be set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<Array>,
    /// An identifier that the client chooses for the batch. The controller does not use it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch_id: String,
    /// The jobs to run, up to 500. The controller runs each job as a Kubernetes Job. Editing a job does not
    /// change its existing Kubernetes Job, and removing a job deletes its Kubernetes Job.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1, max = 500))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub jobs: Vec<BatchJob>,
}

/// The metadata that a batch adds to its Kubernetes Jobs.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct JobMetadata {
    /// The labels to add. They cannot override the controller's own labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// The annotations to add. They cannot override the controller's own annotations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

/// A job definition in a RadixDeployment of the same namespace.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DeploymentJobRef {
    /// The name of the RadixDeployment.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The name of an item in the RadixDeployment's spec.jobs, compared without regard to case.
    pub job: String,
}

/// One job of a batch.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.payload) && has(self.payloadSecretRef))",
    "message": "payload and payloadSecretRef exclude each other",
}]))]
pub struct BatchJob {
    /// The name of the job, unique within the batch. Its Kubernetes Job is named `<batch>-<job>`, which must
    /// be at most 63 characters.
    #[schemars(length(max = 63), transform = object_name)]
    pub name: String,
    /// An identifier that the client chooses for the job. The controller does not use it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job_id: String,
    /// Set it to true to stop the job and delete its Kubernetes Job. To run the job again, clear this field
    /// and change restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop: Option<bool>,
    /// Set it to a new value, such as a timestamp, to run the job once more. If the job is running, it is
    /// stopped first.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-validations" = [{
        // Comparing the values would be over the cost budget, as the string has no maxLength.
        "rule": "size(self) <= 128 || (oldSelf.hasValue() && size(oldSelf.value()) == size(self))",
        "optionalOldSelf": true,
        "message": "must be at most 128 characters",
    }]))]
    pub restart: String,
    /// The jobs of this batch that must have succeeded before this one starts.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 500))]
    pub after: Vec<JobPredecessor>,
    /// The job's input, which is mounted as the file "payload". Anyone who can read the batch or the pod can
    /// read it, so use payloadSecretRef for secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 131_072))]
    pub payload: Option<String>,
    /// A key of a Secret that holds the job's input, which is mounted as the file "payload". It cannot be set
    /// together with payload. The controller must be allowed to read Secrets (the chart value allowSecrets).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_secret_ref: Option<PayloadSecretRef>,
    /// Overrides the image of the first container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: String,
    /// Overrides the tag of the first container's image, and removes any digest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image_tag_name: String,
    /// Overrides the command of the first container. An empty list selects the image's entrypoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// Overrides the arguments of the first container. An empty list removes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// Environment variables to set in the first container. They override variables of the same name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub variables: BTreeMap<String, String>,
    /// Overrides all resource requests and limits of the first container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// The number of seconds that each of the job's pods may run, counted from when its node accepts it.
    /// Defaults to the limit in the template or the RadixDeployment, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub time_limit_seconds: Option<i64>,
    /// The number of retries before the job fails. If it is above 0, the job also runs again after its pod is
    /// evicted or preempted, which does not count as a retry. Defaults to the limit of spec.retry, then to the
    /// value in the RadixDeployment, and then to 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub backoff_limit: Option<i32>,
    /// Overrides the user ID that the first container runs as.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub run_as_user: Option<i64>,
    /// If true, the job runs again after its pod is evicted or preempted, even if backoffLimit is 0. The value
    /// also tells the cluster autoscaler whether it may evict the pod. If unset, the job runs again if
    /// spec.retry is set or the RadixDeployment allows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub safe_to_restart: Option<bool>,
    /// Selects the nodes that the job can run on, by architecture or by node type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// Selects the nodes that the job can run on, by their GPUs. Deprecated: use runtime.nodeType.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Node>,
    /// Rules for the exit codes that fail the job at once, or that do not count against backoffLimit.
    /// Defaults to the policy in the RadixDeployment, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<FailurePolicy>,
}

fn number_or_percentage(field: &mut Schema) {
    field.insert("minimum".into(), 0.into());
    field.insert("pattern".into(), "^[0-9]{1,3}%$".into());
}

/// Requires a string to be valid as an object's name, or as the end of such a name.
fn object_name(name: &mut Schema) {
    crate::cel::require(
        name,
        "self.matches('^[a-z0-9]+((-+|[.])[a-z0-9]+)*$')",
        "must be lower-case letters and digits, with dashes or a dot between them",
    );
}

/// A key of a Secret in the batch's namespace.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PayloadSecretRef {
    /// The name of the Secret, in the batch's namespace.
    #[schemars(length(max = 253), transform = object_name)]
    pub name: String,
    /// The key in the Secret that holds the job's input.
    pub key: String,
}

/// The resource requests and limits of a container. An empty quantity is ignored.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Resources {
    /// The amount of each resource that is reserved for the container, such as cpu: 500m.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requests: BTreeMap<String, String>,
    /// The maximum amount of each resource that the container may use, such as memory: 1Gi.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: BTreeMap<String, String>,
}

/// The kind of node that a job runs on.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    /// The node's processor architecture: amd64 or arm64. It is ignored if nodeType or node.gpu is set.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("enum" = ["amd64", "arm64", ""]))]
    pub architecture: String,
    /// Runs the job on a node whose label radix-nodetype has this value, and tolerates the taint of the same
    /// key and value.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 120), pattern("^(([a-z0-9][-a-z0-9]*)?[a-z0-9])?$"))]
    pub node_type: String,
}

/// The GPUs that a node must have.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    /// The accepted values of the node label radix-node-gpu, separated by commas. A value with a leading dash
    /// is excluded instead. The values are converted to lower case.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu: String,
    /// The minimum value of the node label radix-node-gpu-count. It is used only together with gpu.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu_count: String,
}

/// How exit codes affect a job.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct FailurePolicy {
    /// The rules, of which the first that matches the exit code applies. If none matches, the failure counts
    /// against backoffLimit.
    #[schemars(length(max = 20))]
    pub rules: Vec<FailureRule>,
}

/// The action to take when a job's container exits with certain codes.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailureRule {
    /// FailJob fails the job at once. Ignore retries it without counting the failure against backoffLimit.
    /// Count counts the failure against backoffLimit.
    pub action: FailureAction,
    /// The exit codes that the rule matches.
    pub on_exit_codes: ExitCodes,
}

/// The action to take after a failure.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum FailureAction {
    /// The job fails at once.
    FailJob,
    /// The job is retried, and the failure does not count against backoffLimit.
    Ignore,
    /// The job is retried, and the failure counts against backoffLimit.
    Count,
}

/// A set of exit codes.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ExitCodes {
    /// In matches the exit codes in values, and NotIn matches all others.
    pub operator: ExitCodeOperator,
    /// The exit codes. The code 0 cannot be used with the operator In.
    #[schemars(length(min = 1, max = 255), inner(range(min = 0)), extend("x-kubernetes-list-type" = "set"))]
    pub values: Vec<i32>,
}

/// How an exit code is compared with a set.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum ExitCodeOperator {
    /// The exit code is in the set.
    In,
    /// The exit code is not in the set.
    NotIn,
}

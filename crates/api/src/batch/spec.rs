use std::collections::BTreeMap;

use crate::schema::{RawObject, is_default};
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::RadixBatchStatus;

/// The jobs to run, and what they have in common.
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
    json_path = ".spec.radixDeploymentJobRef.job"
))]
#[kube(printcolumn(
    name = "Condition",
    type_ = "string",
    json_path = ".status.condition.type"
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
}]))]
pub struct RadixBatchSpec {
    /// The job component of a RadixDeployment that the jobs are made from. Cannot be set together with template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub radix_deployment_job_ref: Option<DeploymentJobRef>,
    /// The pod template that the jobs are made from. A job's overrides apply to the first container.
    /// Its restartPolicy must be Never or unset. Cannot be set together with radixDeploymentJobRef.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<RawObject>,
    /// With a template, the directory in which a job's payload appears as the file "payload".
    /// Defaults to /mnt/payload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_path: Option<String>,
    /// The most jobs to run at once; they start in the order of the list. Lowering it stops no job.
    /// If unset, the controller's default applies, which is usually no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub max_parallel: Option<i32>,
    /// How long the batch may take, from its creation or from when it was last reopened. The jobs that
    /// are unfinished by then fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub active_deadline_seconds: Option<i64>,
    /// How long a job's pod may wait to start, such as for a node or an image, before the job fails.
    /// Time spent suspended, behind a scheduling gate or waiting for quota does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub start_timeout_seconds: Option<i64>,
    /// How long after all its jobs are done the batch is deleted. If unset, it is never deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub ttl_seconds_after_finished: Option<i64>,
    /// The client's own identifier for the batch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch_id: String,
    /// The jobs. An edit does not change a Job that already exists.
    #[schemars(length(min = 1, max = 500))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub jobs: Vec<BatchJob>,
}

/// A job component of a RadixDeployment in the same namespace.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DeploymentJobRef {
    /// The RadixDeployment's name.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The name of an entry of its spec.jobs. The comparison ignores case.
    pub job: String,
}

/// One job of a batch.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.payload) && has(self.payloadSecretRef))",
    "message": "payload and payloadSecretRef exclude each other",
}]))]
pub struct BatchJob {
    /// The job's name within the batch. Its Job is named `<batch>-<job>`.
    #[schemars(length(max = 63), transform = object_name)]
    pub name: String,
    /// The client's own identifier for the job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job_id: String,
    /// True stops the job. Clearing it does not start the job again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop: Option<bool>,
    /// Each new value runs the job once more.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-validations" = [{
        // Comparing the values would be over the cost budget, as the string has no maxLength.
        "rule": "size(self) <= 128 || (oldSelf.hasValue() && size(oldSelf.value()) == size(self))",
        "optionalOldSelf": true,
        "message": "must be at most 128 characters",
    }]))]
    pub restart: String,
    /// The job's input, mounted as the file "payload". Whoever may read its pod can read it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 131_072))]
    pub payload: Option<String>,
    /// The key of a Secret that holds the job's input. Cannot be set together with payload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_secret_ref: Option<PayloadSecretRef>,
    /// Replaces the image.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: String,
    /// Replaces the image's tag.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image_tag_name: String,
    /// Replaces the command; an empty list clears it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// Replaces the arguments; an empty list clears them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// Environment variables to add or replace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub variables: BTreeMap<String, String>,
    /// Replaces the requests and limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// How long each attempt may run, from when a node accepts its pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub time_limit_seconds: Option<i64>,
    /// How often to try again after a failure. Defaults to 0. If it is above 0, a job whose pod is
    /// evicted or preempted also runs again, and that does not count against the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub backoff_limit: Option<i32>,
    /// The user ID to run as.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub run_as_user: Option<i64>,
    /// Whether the job runs again if its pod is evicted or preempted, and so whether the cluster
    /// autoscaler may evict the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub safe_to_restart: Option<bool>,
    /// The kind of node to run on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// The GPUs to run on. Deprecated: use runtime.nodeType.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Node>,
    /// Which exit codes fail the job at once, and which do not count against backoffLimit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<FailurePolicy>,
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
    /// The Secret's name.
    #[schemars(length(max = 253), transform = object_name)]
    pub name: String,
    /// The key that holds the payload.
    pub key: String,
}

/// What a container needs and may use. An empty quantity is left out.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Resources {
    /// The quantities to reserve, by resource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requests: BTreeMap<String, String>,
    /// The quantities not to exceed, by resource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: BTreeMap<String, String>,
}

/// A kind of node.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    /// The processor architecture: amd64 or arm64.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("enum" = ["amd64", "arm64", ""]))]
    pub architecture: String,
    /// The value of the node's radix-nodetype label.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 120), pattern("^(([a-z0-9][-a-z0-9]*)?[a-z0-9])?$"))]
    pub node_type: String,
}

/// The GPUs that a node must have.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    /// GPU types, separated by commas; a leading dash excludes one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu: String,
    /// The least number of GPUs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu_count: String,
}

/// How exit codes affect a job.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct FailurePolicy {
    /// The first rule that matches applies.
    #[schemars(length(max = 20))]
    pub rules: Vec<FailureRule>,
}

/// What to do about certain exit codes.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailureRule {
    /// FailJob ends the job, Ignore retries without counting, and Count retries within backoffLimit.
    pub action: FailureAction,
    /// The exit codes that the rule is for.
    pub on_exit_codes: ExitCodes,
}

/// What a failure leads to.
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
    /// In or NotIn.
    pub operator: ExitCodeOperator,
    /// The codes. 0 cannot be used with In.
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

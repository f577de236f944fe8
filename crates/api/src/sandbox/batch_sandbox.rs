//! The BatchSandbox kind.

use crate::{
    cel,
    schema::{RawObject, is_default, keyed_by_type, preserve_unknown_fields},
};
use drover_core::{
    conditions::Condition,
    meta::MetaExt,
    status::{Summarize, Summary},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

/// The desired state of the sandbox: its pods, their tasks and its lifetime.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "sandbox.opensandbox.io",
    version = "v1alpha1",
    kind = "BatchSandbox",
    plural = "batchsandboxes"
)]
#[kube(namespaced, shortname = "bsbx", status = "BatchSandboxStatus")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(doc = "A number of isolated pods, created from a template or allocated from a pool.")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(
    name = "Total",
    type_ = "integer",
    json_path = ".status.replicas",
    priority = 1
))]
#[kube(printcolumn(
    name = "Allocated",
    type_ = "integer",
    json_path = ".status.allocated",
    priority = 1
))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.ready"))]
#[kube(printcolumn(
    name = "Task_Running",
    type_ = "integer",
    json_path = ".status.taskRunning"
))]
#[kube(printcolumn(
    name = "Task_Succeed",
    type_ = "integer",
    json_path = ".status.taskSucceed"
))]
#[kube(printcolumn(
    name = "Task_Failed",
    type_ = "integer",
    json_path = ".status.taskFailed"
))]
#[kube(printcolumn(
    name = "Task_Unknown",
    type_ = "integer",
    json_path = ".status.taskUnknown",
    priority = 1
))]
#[kube(printcolumn(name = "Expire", type_ = "string", json_path = ".spec.expireTime"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.podNamePrefix) == has(oldSelf.podNamePrefix)",
        "message": "podNamePrefix cannot be added or removed",
    },
    {
        "rule": "self.?podNamePrefix.orValue('') == '' || self.?poolRef.orValue('') == ''",
        "message": "podNamePrefix cannot be used with poolRef, since a pool names its own pods",
    },
]))]
pub struct BatchSandboxSpec {
    /// The desired number of pods. Lowering it removes the pods with the highest indexes. Defaults to 1.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// The name of the Pool to take ready pods from, or "*" to let the controller choose a Pool of this
    /// namespace. If empty, pods are created from template. Changing it does not affect existing pods.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = pool_reference)]
    pub pool_ref: String,
    /// A prefix for the names of the pods, which are then `<prefix>-<sandbox>-<index>` instead of
    /// `<sandbox>-<index>`. It cannot be changed, or used with poolRef.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(
        length(max = 126),
        pattern(r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$")
    )]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed"}]))]
    pub pod_name_prefix: String,
    /// The template for the pods. Changing it does not affect existing pods. With poolRef "*", it is used
    /// only to choose the Pool.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "preserve_unknown_fields")]
    pub template: Option<RawObject>,
    /// A list of strategic merge patches of template, one for each pod. The first patch applies to the pod
    /// with index 0, and so on.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "preserve_unknown_fields")]
    pub shard_patches: Option<RawObject>,
    /// The time at which the sandbox is deleted with its files, even if it is paused. It can be changed or
    /// removed until then. If unset, the sandbox does not expire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expire_time: Option<Time>,
    /// A command to run once in each pod, given as spec.process (command, args, env, workingDir) and
    /// spec.timeoutSeconds. The pods must run the task executor. Changing it affects only tasks that have not
    /// started.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "preserve_unknown_fields")]
    pub task_template: Option<RawObject>,
    /// A list of strategic merge patches of taskTemplate, one for each pod. The first patch applies to the
    /// task in the pod with index 0, and so on.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "preserve_unknown_fields")]
    pub shard_task_patches: Option<RawObject>,
    /// What happens to a pod when its task has ended. Retain keeps the pod. Release deletes it, or returns it
    /// to its Pool, and does not replace it. Defaults to Retain.
    #[serde(default = "retain")]
    #[schemars(transform = retain_or_release)]
    pub task_resource_policy_when_completed: String,
    /// Set it to true to save the pod's files as images and then delete the pod. Set it to false to start a
    /// new pod from those images. Memory and processes are not saved. Requires replicas to be 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<bool>,
}

fn pool_reference(field: &mut Schema) {
    let condition = format!(
        "self in ['', '*'] || (size(self) <= 63 && {})",
        cel::IS_NAME
    );
    cel::require(field, &condition, "must be the name of a Pool, or '*'");
}

fn retain_or_release(field: &mut Schema) {
    cel::require(
        field,
        "self in ['', 'Retain', 'Release']",
        "must be Retain or Release",
    );
}

fn one() -> i32 {
    1
}

fn retain() -> String {
    "Retain".into()
}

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
    /// A condition is listed only while it is true, except that a completed sandbox has Ready=False. Ready
    /// means that at least one pod is ready, and AllReady that all are. If not all pods are ready and the
    /// sandbox is not paused, Reconciling or Stalled gives the reason. The other types are Progressing, Paused,
    /// PodFailed, PodReplaced, TaskFailed, TaskPatchesIgnored, PoolAllocationPending, PauseFailed,
    /// ResumeFailed, ExecutorUnprotected (a pod's task executor accepts unsigned calls) and ExecutorKeyMissing
    /// (the controller lacks the key that signs calls to it).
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

/// This annotation makes a sandbox create its own pods, even if its `poolRef` names a Pool. The value is the
/// sandbox's UID, so the annotation has no effect in a copy of the manifest.
pub const LEFT_POOL_ANNOTATION: &str = "drover.dev/left-pool";
/// This annotation records the Pool that a sandbox's pods came from. It applies while `poolRef` is empty or
/// `*`. The value has the form `<UID>/<pool>`.
pub const KEPT_POOL_ANNOTATION: &str = "drover.dev/kept-pool";

impl BatchSandbox {
    /// `spec.replicas`, or 0 if that is negative.
    pub fn replicas(&self) -> usize {
        self.spec.replicas.try_into().unwrap_or(0)
    }

    /// The pool that the sandbox takes pods from. Normally this is `spec.poolRef`. If an edit of that field
    /// would make the sandbox lose its pods, this is the earlier Pool, or empty if the sandbox has its own pods.
    pub fn pool(&self) -> &str {
        if self.has_left_pool() {
            return "";
        }
        self.kept_pool().unwrap_or(&self.spec.pool_ref)
    }

    /// Whether [`LEFT_POOL_ANNOTATION`] holds this sandbox's UID.
    pub fn has_left_pool(&self) -> bool {
        self.annotation(LEFT_POOL_ANNOTATION) == Some(self.uid_str())
    }

    /// The pool in [`KEPT_POOL_ANNOTATION`], if that annotation applies.
    pub fn kept_pool(&self) -> Option<&str> {
        let (uid, pool) = self.annotation(KEPT_POOL_ANNOTATION)?.split_once('/')?;
        (uid == self.uid_str() && ["", super::ANY_POOL].contains(&&*self.spec.pool_ref))
            .then_some(pool)
    }

    /// Whether the sandbox takes its pods from a pool.
    pub fn is_pooled(&self) -> bool {
        !self.pool().is_empty()
    }

    /// `status.phase`.
    pub fn stored_phase(&self) -> Option<SandboxPhase> {
        self.status.as_ref()?.phase
    }

    /// Whether missing pods should be created or allocated.
    pub fn wants_pods(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && !self.is_pausing_or_paused()
    }

    /// Whether the stored phase is `Pausing` or `Paused`.
    pub fn is_pausing_or_paused(&self) -> bool {
        matches!(
            self.stored_phase(),
            Some(SandboxPhase::Pausing | SandboxPhase::Paused)
        )
    }

    /// Whether `spec.expireTime` has passed.
    pub fn has_expired(&self, now: jiff::Timestamp) -> bool {
        self.spec
            .expire_time
            .as_ref()
            .is_some_and(|expiry| expiry.0 <= now)
    }
}

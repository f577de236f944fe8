use crate::{
    cel,
    schema::{is_default, keyed_by_type, unchecked},
};
use drover_core::{conditions::Condition, meta::MetaExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The pods that are wanted, and for how long.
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
#[kube(doc = "A number of isolated pods, made from a template or taken from a pool.")]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Total", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "Allocated", type_ = "integer", json_path = ".status.allocated"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.ready"))]
#[kube(printcolumn(
    name = "Task_Running",
    type_ = "integer",
    json_path = ".status.taskRunning",
    priority = 1
))]
#[kube(printcolumn(
    name = "Task_Succeed",
    type_ = "integer",
    json_path = ".status.taskSucceed",
    priority = 1
))]
#[kube(printcolumn(
    name = "Task_Failed",
    type_ = "integer",
    json_path = ".status.taskFailed",
    priority = 1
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
    /// How many pods. Lowering it removes those with the highest indexes.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// The Pool to take pods from, or "*" for any that fits. If empty, they are made from the template.
    /// An edit keeps the present pods.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = pool_reference)]
    pub pool_ref: String,
    /// Names the pods `<prefix>-<sandbox>-<index>` in place of `<sandbox>-<index>`. It cannot be changed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(
        length(max = 126),
        pattern(r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$")
    )]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed"}]))]
    pub pod_name_prefix: String,
    /// The pod template. An edit reaches only the pods that are made after it.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "unchecked")]
    pub template: Option<Value>,
    /// A list of strategic merge patches: entry i is applied to the pod of index i.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "unchecked")]
    pub shard_patches: Option<Value>,
    /// When the sandbox is deleted. It can be moved or removed until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expire_time: Option<Time>,
    /// The task to run in each pod: spec.process (command, args, env, workingDir) and spec.timeoutSeconds.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "unchecked")]
    pub task_template: Option<Value>,
    /// A list of strategic merge patches: entry i is applied to the task of index i.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "unchecked")]
    pub shard_task_patches: Option<Value>,
    /// "Release" gives a pod back when its task has ended. "Retain" keeps it.
    #[serde(default = "retain")]
    #[schemars(transform = retain_or_release)]
    pub task_resource_policy_when_completed: String,
    /// True asks to save the pod's files and stop it; false asks to bring it back.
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

/// What the controller last observed.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = Self::unobserved()))]
pub struct BatchSandboxStatus {
    /// The generation of the spec that this status speaks of; -1 before the first pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The generation up to which spec.pause has been answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_observed_generation: Option<i64>,
    /// The phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<SandboxPhase>,
    /// The pods, finished and terminating ones included.
    pub replicas: i32,
    /// The pods that have a node or an IP.
    pub allocated: i32,
    /// The pods that are running and ready.
    pub ready: i32,
    /// The label selector of the pods, for the scale subresource. A pooled sandbox has none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: String,
    /// The tasks that are running.
    pub task_running: i32,
    /// The tasks that ended with code 0.
    pub task_succeed: i32,
    /// The tasks that ended with another code, or could not start.
    pub task_failed: i32,
    /// The tasks that have not started yet.
    pub task_pending: i32,
    /// The tasks in any other state.
    pub task_unknown: i32,
    /// Only true conditions are listed: Ready (one pod is enough), AllReady, Progressing, Paused,
    /// PodFailed, PodReplaced, TaskFailed, TaskPatchesIgnored, PoolAllocationPending, PauseFailed, ResumeFailed,
    /// ExecutorUnprotected, ExecutorKeyMissing, Reconciling and Stalled. A completed sandbox also has Ready, as false.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(transform = keyed_by_type)]
    pub conditions: Vec<Condition>,
}

impl BatchSandboxStatus {
    fn unobserved() -> Self {
        Self {
            observed_generation: Some(-1),
            ..Self::default()
        }
    }
}

/// Pending, Succeed (running), Pausing, Paused, Resuming, Completed or Failed.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum SandboxPhase {
    /// No pod is ready yet.
    Pending,
    /// At least one pod is ready, and none has failed.
    Succeed,
    /// Its files are being saved.
    Pausing,
    /// Its files are saved, and it has no pod.
    Paused,
    /// Its pod is being made from the saved files.
    Resuming,
    /// The first container of each pod has exited with code 0. This is final.
    Completed,
    /// A pod has failed, or none can be made.
    Failed,
}

/// Says that the sandbox has pods of its own, whatever its `poolRef`. It holds the sandbox's UID, so that it means
/// nothing in a copy.
pub const LEFT_POOL_ANNOTATION: &str = "drover.dev/left-pool";
/// Names the pool whose pods the sandbox has, while its `poolRef` names none. It has the form `<UID>/<pool>`.
pub const KEPT_POOL_ANNOTATION: &str = "drover.dev/kept-pool";

impl BatchSandbox {
    pub fn replicas(&self) -> usize {
        self.spec.replicas.try_into().unwrap_or(0)
    }

    /// The pool that it takes pods from. That is its `poolRef`, unless following that would cost it a pod.
    pub fn pool(&self) -> &str {
        if self.has_left_pool() {
            return "";
        }
        self.kept_pool().unwrap_or(&self.spec.pool_ref)
    }

    pub fn has_left_pool(&self) -> bool {
        self.annotation(LEFT_POOL_ANNOTATION) == Some(self.uid_str())
    }

    pub fn kept_pool(&self) -> Option<&str> {
        let (uid, pool) = self.annotation(KEPT_POOL_ANNOTATION)?.split_once('/')?;
        (uid == self.uid_str() && ["", super::ANY_POOL].contains(&&*self.spec.pool_ref))
            .then_some(pool)
    }

    pub fn is_pooled(&self) -> bool {
        !self.pool().is_empty()
    }

    pub fn stored_phase(&self) -> Option<SandboxPhase> {
        self.status.as_ref()?.phase
    }

    /// Whether a pod that it lacks is to be made or granted.
    pub fn wants_pods(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && !self.is_suspended()
    }

    pub fn is_suspended(&self) -> bool {
        matches!(
            self.stored_phase(),
            Some(SandboxPhase::Pausing | SandboxPhase::Paused)
        )
    }

    pub fn has_expired(&self, now: jiff::Timestamp) -> bool {
        self.spec
            .expire_time
            .as_ref()
            .is_some_and(|expiry| expiry.0 <= now)
    }
}

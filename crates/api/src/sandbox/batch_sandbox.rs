//! The BatchSandbox kind.

use super::{BatchSandboxStatus, IdlePolicy, Network, SandboxPhase, SnapshotReference};
use crate::{
    cel,
    results::ResultLimits,
    schema::{RawObject, is_default, preserve_unknown_fields},
    service::ServiceSpec,
};
use drover_core::meta::MetaExt;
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
    {
        "rule": "has(self.snapshotRef) == has(oldSelf.snapshotRef) && (!has(self.snapshotRef) || self.snapshotRef.name == oldSelf.snapshotRef.name)",
        "message": "snapshotRef cannot be added, changed or removed",
    },
    {
        "rule": "self.?poolRef.orValue('') == '' || !(has(self.snapshotRef) || has(self.volumeClaimTemplates) || has(self.network))",
        "message": "with poolRef, set snapshotRef, volumeClaimTemplates and network on the Pool, which creates the pods",
    },
]))]
pub struct BatchSandboxSpec {
    /// The desired number of pods. With taskTemplate, it is also the number of tasks. Lowering it removes the
    /// pods with the highest indexes. At most 5000, or 1000 with poolRef or taskTemplate. Defaults to 1.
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
    /// The maximum number of pods at once, for a sandbox with tasks. The tasks start in order, each in a new pod.
    /// When a task has ended, its result is stored and its pod is released, whatever
    /// taskResourcePolicyWhenCompleted says. If unset, all tasks run at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_parallel: Option<i32>,
    /// Stores each task's result in ConfigMaps: the exit code, the duration, the end of the output and the file
    /// $DROVER_RESULT_FILE. Set it to {} for the default limits. If unset, results are stored only with
    /// maxParallel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub results: Option<ResultLimits>,
    /// Raise this number to run the failed tasks once more, each in a new pod. Defaults to 0.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub rerun_failed: i32,
    /// A SandboxSnapshot whose files the pods start with. If template, volumeClaimTemplates or network is unset
    /// here, it is taken from the sandbox that the snapshot was made of. This field cannot be changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_ref: Option<SnapshotReference>,
    /// Each pod gets a PersistentVolumeClaim (PVC) from each of these templates, as a volume with the template's
    /// name. If the pod is replaced, the new pod mounts the same PVC. The PVC is deleted with the sandbox, or
    /// when the sandbox releases the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 8))]
    pub volume_claim_templates: Vec<RawObject>,
    /// Set it to true to pause the sandbox, which deletes its pods and keeps the files that pauseMode selects.
    /// Set it to false to resume, which starts new pods with those files. Memory and processes are not saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<bool>,
    /// What a pause keeps. RootFilesystem saves the pod's files as images, and requires replicas to be 1. Volumes
    /// keeps only persistent volumes. Defaults to RootFilesystem.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    /// Creates a Service for the ready pods. Its DNS name is in status.address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceSpec>,
    /// Creates a NetworkPolicy for the pods. If unset, the controller does not restrict their network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Shrinks, pauses or deletes the sandbox when nobody uses it. If unset, an idle sandbox keeps running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_policy: Option<IdlePolicy>,
    /// What a node drain does to the pods. With Evict, they are evicted and their files are lost. With Move, they
    /// are protected from eviction, and the sandbox is paused and resumed when a pod's node is cordoned. Move
    /// needs the controller's flag --watch-nodes. Defaults to Evict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_node_drain: Option<NodeDrainPolicy>,
    /// How long onNodeDrain: Move may delay a node drain. After that, the pod can be evicted. Defaults to 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub node_drain_timeout_seconds: Option<i32>,
}

/// What a pause keeps.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum PauseMode {
    /// The files of the containers, and all volumes on a disk.
    #[default]
    RootFilesystem,
    /// Only persistent volumes.
    Volumes,
}

/// What happens to a sandbox when the node of one of its pods is drained.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum NodeDrainPolicy {
    /// The pod is evicted, and is replaced by a new one.
    Evict,
    /// The sandbox is paused, and resumed on another node.
    Move,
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

    /// The most pods that the sandbox may have at once.
    pub fn max_pods(&self) -> usize {
        let limit = self
            .spec
            .max_parallel
            .filter(|_| self.spec.task_template.is_some());
        limit.map_or(usize::MAX, |limit| limit.try_into().unwrap_or(0))
    }

    /// Whether a pod is released when its task has ended.
    pub fn releases_pods(&self) -> bool {
        self.spec.task_resource_policy_when_completed == "Release"
            || self.spec.max_parallel.is_some()
    }

    /// The limits on the results of the tasks, if results are stored.
    pub fn result_limits(&self) -> Option<ResultLimits> {
        self.spec
            .results
            .or(self.spec.max_parallel.map(|_| ResultLimits::default()))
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

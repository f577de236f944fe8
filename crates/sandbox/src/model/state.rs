//! The state that the sandbox reconciler stores on a sandbox. It is an annotation, so any CRD can
//! hold it.
//!
//! A task is a command that the sandbox runs in a pod. A released pod is one that the sandbox has
//! given back to its Pool. OpenSandbox is the project that defines this API.

use std::collections::{BTreeMap, BTreeSet};

use drover_api::{
    sandbox::{BatchSandbox, STATE_ANNOTATION},
    schema::is_default,
};
use drover_core::meta::MetaExt;
use serde::{Deserialize, Serialize};

use super::pod_records::{PodRecord, PodRecords};

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StateAnnotation {
    /// The UID of the sandbox. Another UID shows that the manifest is a copy. It is empty if no
    /// state is stored.
    pub(crate) uid: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) lost: Option<Loss>,
    /// The indexes of the pods that are released, are known to run no task, and have left the
    /// endpoints.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) stopped: BTreeSet<usize>,
    /// How the task in the pod of each index ended.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) outcomes: BTreeMap<usize, TaskOutcome>,
    /// This is `None` until a pod from the sandbox's template has run.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pods: Option<PodRecords>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pause: Option<PauseRequest>,
    /// The last value of `spec.rerunFailed` that was applied.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) rerun_failed: i32,
}

/// The latest value of `spec.pause`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PauseRequest {
    pub(crate) pause: Option<bool>,
    /// The generation at which `spec.pause` got this value.
    pub(crate) since: i64,
    /// The latest generation that was seen, and the hash of its spec.
    pub(crate) generation: i64,
    pub(crate) spec_hash: String,
}

/// The pods that the sandbox has lost with their files.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Loss {
    pub(crate) count: usize,
    /// The name of the pod that was lost last.
    pub(crate) last: String,
    /// A description of the snapshot from which the files were restored after the last loss.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) snapshot: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct TaskOutcome {
    /// The start of the UID of the pod that ran the task. It is empty once the sandbox should have
    /// no pod at that index.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pod: String,
    /// The task's exit code.
    pub(crate) code: i32,
    /// The task's index, if OpenSandbox's controller ran the task in the pod of another index.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) task: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
    /// Whether the task runs again. The outcome is removed once the task's pod and workspaces are gone.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) rerun: bool,
    /// Whether the task's result, or its result file, was over a limit.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) dropped: bool,
}

impl TaskOutcome {
    /// Whether the pod at this index is released or deleted, and is not replaced.
    pub(crate) fn is_pod_released(&self) -> bool {
        self.pod.is_empty()
    }
}

impl StateAnnotation {
    pub(crate) const ANNOTATION: &str = STATE_ANNOTATION;

    pub(crate) fn pod_record(&self, index: usize) -> Option<&PodRecord> {
        self.pods.as_ref()?.0.get(&index)
    }

    /// The sandbox's own state, and whether the annotation is that of another sandbox.
    pub(crate) fn of(sandbox: &BatchSandbox) -> (Self, bool) {
        match sandbox.json_annotation::<Self>(Self::ANNOTATION) {
            Some(stored_state) if stored_state.uid != sandbox.uid_str() => (Self::default(), true),
            own => (own.unwrap_or_default(), false),
        }
    }
}

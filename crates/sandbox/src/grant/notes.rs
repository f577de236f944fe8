//! What a sandbox's controller keeps on the sandbox. It is an annotation, which any CRD stores.

use std::collections::{BTreeMap, BTreeSet};

use drover_api::schema::is_default;
use drover_core::meta::MetaExt;
use serde::{Deserialize, Serialize};

use super::{PodRecord, PodRecords};
use crate::api::BatchSandbox;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Notes {
    /// Whose they are. Another's show that the manifest is a copy. Empty if there are none.
    pub(crate) uid: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) lost: Option<Loss>,
    /// The indexes of the pods that were given back, are known to run no task, and have left the endpoints.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) stopped: BTreeSet<usize>,
    /// How the task in the pod of each index ended.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) outcomes: BTreeMap<usize, Outcome>,
    /// `None` until a pod from the sandbox's template has run.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pods: Option<PodRecords>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pause: Option<PauseRequest>,
}

/// The latest value of `spec.pause`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PauseRequest {
    pub(crate) pause: Option<bool>,
    /// The generation at which it was set.
    pub(crate) since: i64,
    /// The latest generation that was seen, and the hash of its spec.
    pub(crate) generation: i64,
    pub(crate) spec_hash: String,
}

/// The pods that the sandbox has lost with their files.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Loss {
    pub(crate) count: usize,
    pub(crate) last: String,
    /// The snapshot that the files went back to at the last loss, in words.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) snapshot: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Outcome {
    /// The start of the UID of the pod that it ran in. Empty once the sandbox is to have no pod at its index.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pod: String,
    pub(crate) code: i32,
    /// The task's index, where OpenSandbox's controller ran it in the pod of another.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) task: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
}

impl Outcome {
    /// Whether the pod of its index is given up, and not replaced.
    pub(crate) fn is_released(&self) -> bool {
        self.pod.is_empty()
    }
}

impl Notes {
    pub(crate) const ANNOTATION: &str = "drover.dev/state";

    pub(crate) fn pod_record(&self, index: usize) -> Option<&PodRecord> {
        self.pods.as_ref()?.0.get(&index)
    }

    /// The sandbox's own notes, and whether it carries another's.
    pub(crate) fn of(sandbox: &BatchSandbox) -> (Self, bool) {
        match sandbox.json_annotation::<Self>(Self::ANNOTATION) {
            Some(notes) if notes.uid != sandbox.uid_str() => (Self::default(), true),
            own => (own.unwrap_or_default(), false),
        }
    }
}

//! What a sandbox's controller keeps on the sandbox. It is an annotation, which any CRD stores.

use std::collections::{BTreeMap, BTreeSet};

use drover_core::meta::MetaExt;
use drover_runtime::schema::is_default;
use serde::{Deserialize, Serialize};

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
}

/// The pool pods that were deleted or ended while the sandbox had them.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Loss {
    pub(crate) count: usize,
    pub(crate) last: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Outcome {
    /// The start of the UID of the pod that it ran in, and holds for. Empty once that pod is given up.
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
    /// Whether it stands whatever becomes of the pod, so that the task never runs again.
    pub(crate) fn is_final(&self) -> bool {
        self.pod.is_empty()
    }
}

impl Notes {
    pub(crate) const ANNOTATION: &str = "drover.dev/state";

    /// The sandbox's own notes, and whether it carries another's.
    pub(crate) fn of(sandbox: &BatchSandbox) -> (Self, bool) {
        match sandbox.json_annotation::<Self>(Self::ANNOTATION) {
            Some(notes) if notes.uid != sandbox.id() => (Self::default(), true),
            own => (own.unwrap_or_default(), false),
        }
    }
}

//! Tells when the kubelet has carried out an in-place update, from annotations that are written
//! together with the update.
//!
//! There are two such records. The record of KusionStack, the Go project that defines this API,
//! holds image IDs, which stay the same for a new tag of the same digest. Drover's record holds
//! container IDs, which change with every restart. Both are written, so that either controller can
//! finish the update.

use std::collections::BTreeMap;

use drover_api::schema::is_default;
use drover_core::{
    meta::MetaExt,
    pod::{Container, PodView},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    change::InPlaceChange,
    resize::{Amounts, Resize, all_containers, is_spec_observed},
};
use crate::{
    compat::last_pod_status::{self, LAST_STATUS_ANNOTATION},
    model::lifecycle::{Lifecycle, SET_OPERATION},
};

const RECORD_ANNOTATION: &str = "drover.dev/in-place-update";
/// An annotation with the API server's refusal of the recorded resize.
const REFUSAL_ANNOTATION: &str = "drover.dev/resize-refused";
/// All annotations that record an in-place update.
pub(crate) const ANNOTATIONS: [&str; 3] = [
    LAST_STATUS_ANNOTATION,
    RECORD_ANNOTATION,
    REFUSAL_ANNOTATION,
];

/// Drover's record of an update. The keys of its maps are container names.
#[derive(Default, Deserialize, Serialize)]
struct Record {
    /// The containers that have to be restarted.
    containers: BTreeMap<String, OldContainer>,
    /// The new amounts of the containers that have to be resized.
    #[serde(default, skip_serializing_if = "is_default")]
    resources: BTreeMap<String, Amounts>,
    /// Whether the resize restarts a container.
    #[serde(default, rename = "resizeRestarts", skip_serializing_if = "is_default")]
    resize_restarts: bool,
}

/// A container as it was before an update.
#[derive(Deserialize, Serialize)]
struct OldContainer {
    #[serde(rename = "containerID")]
    id: String,
    /// The image from which the container was started.
    image: String,
}

/// The progress of a pod's in-place update.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Progress {
    /// A container that the kubelet has yet to start on its new image.
    container: Option<String>,
    resize: Resize,
    /// Whether the resize restarts a container.
    pub(crate) resize_restarts: bool,
    is_resize_unapplied: bool,
}

impl Progress {
    /// Returns `None` if no update has been written to `pod`.
    pub(crate) fn of(pod: &PodView) -> Option<Self> {
        ANNOTATIONS.iter().find_map(|key| pod.annotation(key))?;
        let record = Record::of(pod);
        // Until the kubelet has observed the update, a new container is the result of a crash or of
        // an earlier update.
        let is_observed = is_spec_observed(pod, pod.status.observed_generation);
        let is_pending = |container: &&Container| {
            let Some(before) = record.containers.get(&container.name) else {
                return false;
            };
            match pod.container_status(&container.name) {
                // A rollback that the kubelet never had to act on restarts nothing.
                Some(status) if is_observed && status.state.is_running() => {
                    status.container_id == before.id && container.image != before.image
                }
                _ => true,
            }
        };
        let pending = all_containers(pod).find(is_pending);
        let mut resize = Resize::of(pod, &record.resources);
        let is_resize_unapplied = matches!(resize, Resize::Pending(_));
        if is_resize_unapplied && let Some(answer) = pod.annotation(REFUSAL_ANNOTATION) {
            resize = Resize::Refused(answer.to_owned());
        }
        Some(Self {
            container: pending.map(|container| container.name.clone()),
            resize,
            resize_restarts: record.resize_restarts,
            is_resize_unapplied,
        })
    }

    /// Whether the pod's spec lacks the recorded amounts.
    pub(crate) fn is_resize_unapplied(&self) -> bool {
        self.is_resize_unapplied
    }

    /// Whether only the records remain to be removed.
    pub(crate) fn is_complete(&self) -> bool {
        self.container.is_none() && self.resize == Resize::Done
    }

    /// Whether the update is not going to restart any more containers.
    pub(crate) fn are_restarts_done(&self, now: Timestamp) -> bool {
        self.container.is_none()
            && (!self.resize_restarts || self.resize == Resize::Done || self.refusal(now).is_some())
    }

    /// Why the pod cannot be resized.
    pub(crate) fn refusal(&self, now: Timestamp) -> Option<&str> {
        match &self.resize {
            Resize::Refused(why) => Some(why),
            Resize::InProgress { why, .. } if self.deadline()? <= now => Some(why),
            _ => None,
        }
    }

    /// When a resize that the node has not carried out starts to count as refused.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        match self.resize {
            Resize::InProgress { deadline, .. } => deadline,
            _ => None,
        }
    }

    pub(crate) fn waiting_for(&self) -> Option<String> {
        match (&self.container, &self.resize) {
            (Some(name), _) => Some(format!(
                "container {name:?} has not started on its new image"
            )),
            (None, Resize::InProgress { why, .. } | Resize::Refused(why)) => Some(why.clone()),
            (None, Resize::Pending(_)) => Some("it has yet to be resized".into()),
            (None, Resize::Done) => None,
        }
    }

    /// The patch of the `resize` subresource, if the recorded resize still has to be sent.
    pub(crate) fn pending_resize(&self) -> Option<&Value> {
        match &self.resize {
            Resize::Pending(patch) => Some(patch),
            _ => None,
        }
    }
}

impl Record {
    /// Reads the record. If KusionStack has written the update, or if Drover's record is corrupt,
    /// the result is derived from KusionStack's record.
    fn of(pod: &PodView) -> Self {
        if let Some(record) = pod.json_annotation(RECORD_ANNOTATION) {
            return record;
        }
        if !last_pod_status::has_update(pod) && pod.annotation(RECORD_ANNOTATION).is_none() {
            return Self::default();
        }
        let lifecycle = Lifecycle::of(pod.metadata.labels.iter().flatten());
        let old_ids =
            last_pod_status::old_container_ids(pod, lifecycle.allowed_since(SET_OPERATION));
        let old_container = |(name, id)| {
            (
                name,
                OldContainer {
                    id,
                    image: String::new(),
                },
            )
        };
        Self {
            containers: old_ids.into_iter().map(old_container).collect(),
            ..Self::default()
        }
    }
}

/// Adds the records of `change` to the `annotations` that are written with it. A change of metadata
/// alone needs none: it is complete once it is written, and it must not disturb the records of an
/// unfinished update.
pub(super) fn add_records(
    pod: &PodView,
    change: &InPlaceChange,
    annotations: &mut BTreeMap<String, Option<String>>,
) {
    if change.is_metadata_only() {
        return;
    }
    let mut record = Record::of(pod);
    let restarting = &mut record.containers;
    for Container { name, image, .. } in all_containers(pod) {
        let status = pod.container_status(name);
        let id = status.map_or("", |status| &status.container_id).to_owned();
        // A container that an earlier update has not restarted still runs the image that was
        // recorded then.
        let is_recorded = restarting.get(name).is_some_and(|before| before.id == id);
        if change.images.contains_key(name) && !is_recorded {
            let image = image.clone();
            restarting.insert(name.clone(), OldContainer { id, image });
        }
    }
    record.resize_restarts |= change.resize_restarts;
    for (name, amounts) in &change.resources {
        let recorded = record.resources.entry(name.clone()).or_default();
        recorded.overwrite(amounts);
    }
    let last_status = last_pod_status::render(pod, &change.images);
    annotations.insert(LAST_STATUS_ANNOTATION.into(), Some(last_status));
    annotations.insert(RECORD_ANNOTATION.into(), Some(json!(record).to_string()));
    if !change.resources.is_empty() {
        annotations.insert(REFUSAL_ANNOTATION.into(), None);
    }
}

/// The patch that removes the records of a complete update.
pub(crate) fn cleanup_patch() -> Value {
    json!({"metadata": {"annotations": Value::from_iter(ANNOTATIONS.map(|key| (key, Value::Null)))}})
}

/// The patch that records the API server's refusal of a resize.
pub(crate) fn refused_resize_patch(answer: &str) -> Value {
    json!({"metadata": {"annotations": {REFUSAL_ANNOTATION: answer}}})
}

/// The patch that replaces the recorded amounts with those in the pod's spec.
pub(crate) fn adjusted_resize_patch(pod: &PodView) -> Value {
    let mut record = Record::of(pod);
    for container in all_containers(pod) {
        if let Some(amounts) = record.resources.get_mut(&container.name) {
            amounts.read_from(container.resources.as_deref());
        }
    }
    json!({"metadata": {"annotations": {RECORD_ANNOTATION: json!(record).to_string()}}})
}

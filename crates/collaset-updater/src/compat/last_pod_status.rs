//! The pod annotation in which KusionStack, the Go project that defines this API, records an
//! in-place update. It holds the image ID that each container had before the update.

use std::collections::BTreeMap;

use drover_core::{
    meta::MetaExt,
    pod::{Container, PodView},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) const LAST_STATUS_ANNOTATION: &str = "collaset.kusionstack.io/last-pod-status";

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct LastStatus {
    container_states: BTreeMap<String, LastState>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct LastState {
    #[serde(rename = "latestImage")]
    latest_image: String,
    #[serde(rename = "lastImageID", skip_serializing_if = "String::is_empty")]
    last_image_id: String,
}

/// The value of the annotation for an update that gives containers the new `images`.
pub(crate) fn render(pod: &PodView, images: &BTreeMap<String, String>) -> String {
    let mut container_states = BTreeMap::new();
    for container in &pod.spec.containers {
        let new_image = images.get(&container.name);
        let last_image_id = match (new_image, pod.container_status(&container.name)) {
            (Some(_), Some(status)) => status.image_id.clone(),
            _ => String::new(),
        };
        let state = LastState {
            latest_image: new_image.unwrap_or(&container.image).clone(),
            last_image_id,
        };
        container_states.insert(container.name.clone(), state);
    }
    json!(LastStatus { container_states }).to_string()
}

/// Whether the annotation records an update.
pub(crate) fn has_update(pod: &PodView) -> bool {
    pod.annotation(LAST_STATUS_ANNOTATION)
        .is_some_and(|text| text != "{}")
}

/// For each container's name, the ID that it must no longer have once the recorded update is
/// complete. The update was written after `allowed_since`.
///
/// A container that needs no further restart only has to be running. It gets the placeholder `-`,
/// which matches no container's ID.
pub(crate) fn old_container_ids(
    pod: &PodView,
    allowed_since: Option<Timestamp>,
) -> BTreeMap<String, String> {
    let record: LastStatus = pod
        .json_annotation(LAST_STATUS_ANNOTATION)
        .unwrap_or_default();
    let old_id = |name: &String| {
        let last = record.container_states.get(name)?;
        let status = pod.container_status(name)?;
        let started = status.state.started_at().map(|time| time.0.as_second());
        let is_old = !last.last_image_id.is_empty()
            && last.last_image_id == status.image_id
            && allowed_since.is_none_or(|allowed| started < Some(allowed.as_second()));
        is_old.then(|| status.container_id.clone())
    };
    let entry = |Container { name, .. }: &Container| {
        (name.clone(), old_id(name).unwrap_or_else(|| "-".into()))
    };
    pod.spec.containers.iter().map(entry).collect()
}

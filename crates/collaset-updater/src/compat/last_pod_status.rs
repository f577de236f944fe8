//! KusionStack's record of an in-place update, which holds image IDs.

use std::collections::BTreeMap;

use drover_core::{
    meta::MetaExt,
    pod::{Container, PodView},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) const LAST_STATUS: &str = "collaset.kusionstack.io/last-pod-status";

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
    let state = |container: &Container| {
        let (image, status) = (
            images.get(&container.name),
            pod.container_status(&container.name),
        );
        let last_image_id = image
            .and(status)
            .map(|status| status.image_id.clone())
            .unwrap_or_default();
        (
            container.name.clone(),
            LastState {
                latest_image: image.unwrap_or(&container.image).clone(),
                last_image_id,
            },
        )
    };
    let container_states = pod.spec.containers.iter().map(state).collect();
    json!(LastStatus { container_states }).to_string()
}

/// The IDs of the containers that the recorded update has not restarted yet, by container name. The
/// update was written after `allowed_since`.
pub(crate) fn old_container_ids(
    pod: &PodView,
    allowed_since: Option<Timestamp>,
) -> BTreeMap<String, String> {
    let record: LastStatus = pod.json_annotation(LAST_STATUS).unwrap_or_default();
    let old_id = |(name, last): (String, LastState)| {
        let status = pod.container_status(&name)?;
        let started = status.state.started_at().map(|time| time.0.as_second());
        let is_old = !last.last_image_id.is_empty()
            && last.last_image_id == status.image_id
            && allowed_since.is_none_or(|allowed| started < Some(allowed.as_second()));
        is_old.then(|| (name, status.container_id.clone()))
    };
    record
        .container_states
        .into_iter()
        .filter_map(old_id)
        .collect()
}

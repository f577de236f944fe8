//! Tells when the kubelet has carried out an update, from records that are written with it.
//!
//! KusionStack's record holds image IDs, which do not change with a new tag of the same digest.
//! Ours holds container IDs, which do. Both are written, so that either controller can finish.

use std::collections::BTreeMap;

use drover_core::{meta::MetaExt, pod::PodView};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::LAST_STATUS_ANNOTATION;

const RECORD_ANNOTATION: &str = "drover.dev/in-place-update";
pub(super) const ANNOTATIONS: [&str; 2] = [LAST_STATUS_ANNOTATION, RECORD_ANNOTATION];

/// Our record: the containers that have to be restarted, by name.
#[derive(Default, Deserialize, Serialize)]
struct Record {
    containers: BTreeMap<String, Before>,
}

/// A container as it was before an update.
#[derive(Deserialize, Serialize)]
struct Before {
    #[serde(rename = "containerID")]
    id: String,
    /// The image that it was started from.
    image: String,
}

/// KusionStack's record.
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

/// How far a pod's in-place update has come.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum Progress {
    /// None is under way.
    Idle,
    /// The kubelet has yet to start this container on its new image.
    Awaiting(String),
    /// Only the records remain to be removed.
    Finished,
}

impl Progress {
    pub(crate) fn of(pod: &PodView) -> Self {
        if ANNOTATIONS.iter().all(|key| pod.annotation(key).is_none()) {
            return Self::Idle;
        }
        let ours = read::<Record>(pod, RECORD_ANNOTATION);
        let theirs = read::<LastStatus>(pod, LAST_STATUS_ANNOTATION).unwrap_or_default();
        // Until the kubelet has seen the write, a new container is a crash's doing, or an earlier write's.
        let seen = pod.status.observed_generation.is_none_or(|seen| Some(seen) >= pod.metadata.generation);
        let awaited = pod.spec.containers.iter().find(|container| {
            let running =
                pod.container_status(&container.name).filter(|status| seen && status.state.is_running());
            match &ours {
                Some(record) => record.containers.get(&container.name).is_some_and(|before| {
                    // A rollback that the kubelet never had to act on restarts nothing.
                    running.is_none_or(|now| now.container_id == before.id && container.image != before.image)
                }),
                None => running.is_none_or(|now| {
                    let last = theirs.container_states.get(&container.name);
                    last.is_some_and(|last| {
                        last.latest_image == container.image && last.last_image_id == now.image_id
                    })
                }),
            }
        });
        awaited.map_or(Self::Finished, |container| Self::Awaiting(container.name.clone()))
    }
}

/// The annotations to write together with `images`. None for a change of metadata alone, which is
/// over with its write, and which must leave the records of an unfinished update as they are.
pub(super) fn records(
    pod: &PodView,
    images: &BTreeMap<&str, &str>,
) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let mut ours = read::<Record>(pod, RECORD_ANNOTATION).unwrap_or_default();
    let mut theirs = LastStatus::default();
    for container in &pod.spec.containers {
        let mut state = LastState { latest_image: container.image.clone(), ..LastState::default() };
        if let Some(image) = images.get(&*container.name) {
            let status = pod.container_status(&container.name);
            let id = status.map(|status| status.container_id.clone()).unwrap_or_default();
            state = LastState {
                latest_image: (*image).into(),
                last_image_id: status.map(|s| s.image_id.clone()).unwrap_or_default(),
            };
            // A container that an earlier update has not replaced still runs the image from before that.
            if ours.containers.get(&container.name).is_none_or(|before| before.id != id) {
                ours.containers.insert(container.name.clone(), Before { id, image: container.image.clone() });
            }
        }
        theirs.container_states.insert(container.name.clone(), state);
    }
    let both =
        [(LAST_STATUS_ANNOTATION, json!(theirs).to_string()), (RECORD_ANNOTATION, json!(ours).to_string())];
    (!images.is_empty()).then_some(both).into_iter().flatten()
}

/// The merge patch that ends a finished update.
pub(crate) fn finishing_patch() -> Value {
    json!({"metadata": {"annotations": {LAST_STATUS_ANNOTATION: null, RECORD_ANNOTATION: null}}})
}

fn read<'a, T: Deserialize<'a>>(pod: &'a PodView, annotation: &str) -> Option<T> {
    pod.json_annotation(annotation)
}

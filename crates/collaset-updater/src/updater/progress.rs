//! Tells when the kubelet has carried out an update, from records that are written with it.
//!
//! KusionStack's record holds image IDs, which do not change with a new tag of the same digest.
//! Ours holds container IDs, which do. Both are written, so that either controller can finish.

use std::collections::BTreeMap;

use drover_api::schema::is_default;
use drover_core::{
    meta::MetaExt,
    pod::{Container, PodView},
};
use drover_runtime::Write;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    InPlace,
    resize::{Amounts, Resize},
};
use crate::{lifecycle::Lifecycle, pod::Pod};

const LAST_STATUS: &str = "collaset.kusionstack.io/last-pod-status";
const RECORD: &str = "drover.dev/in-place-update";
/// The API server's answer to the recorded resize.
const REFUSAL: &str = "drover.dev/resize-refused";
pub(crate) const ANNOTATIONS: [&str; 3] = [LAST_STATUS, RECORD, REFUSAL];

/// Our record, by the names of containers.
#[derive(Default, Deserialize, Serialize)]
struct Record {
    /// Those that have to be restarted.
    containers: BTreeMap<String, Before>,
    /// Those that have to be resized.
    #[serde(default, skip_serializing_if = "is_default")]
    resources: BTreeMap<String, Amounts>,
    /// Whether that restarts one.
    #[serde(default, rename = "resizeRestarts", skip_serializing_if = "is_default")]
    resize_restarts: bool,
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
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Progress {
    /// A container that the kubelet has yet to start on its new image.
    container: Option<String>,
    resize: Resize,
    resize_restarts: bool,
    is_unsent: bool,
}

impl Progress {
    /// `None` if no update has been written.
    pub(crate) fn of(pod: &PodView) -> Option<Self> {
        ANNOTATIONS.iter().find_map(|key| pod.annotation(key))?;
        let record = Record::of(pod);
        // Until the kubelet has seen the write, a new container is a crash's doing, or an earlier write's.
        let is_seen = pod
            .status
            .observed_generation
            .is_none_or(|seen| Some(seen) >= pod.metadata.generation);
        let is_awaited = |container: &&Container| {
            let running = pod
                .container_status(&container.name)
                .filter(|status| is_seen && status.state.is_running());
            record
                .containers
                .get(&container.name)
                .is_some_and(|before| {
                    // A rollback that the kubelet never had to act on restarts nothing.
                    running.is_none_or(|now| {
                        now.container_id == before.id && container.image != before.image
                    })
                })
        };
        let resize = Resize::of(pod, &record.resources, is_seen);
        let is_unsent = matches!(resize, Resize::Due(_));
        let refusal = pod.annotation(REFUSAL).filter(|_| is_unsent);
        Some(Self {
            container: all_containers(pod)
                .find(is_awaited)
                .map(|container| container.name.clone()),
            resize: refusal.map_or(resize, |answer| Resize::Refused(answer.to_owned())),
            resize_restarts: record.resize_restarts,
            is_unsent,
        })
    }

    /// Whether the pod's spec lacks the recorded amounts.
    pub(crate) fn is_unsent(&self) -> bool {
        self.is_unsent
    }

    /// Whether only the records remain to be removed.
    pub(crate) fn is_over(&self) -> bool {
        self.container.is_none() && self.resize == Resize::Done
    }

    /// Whether all containers have been restarted that are going to be.
    pub(crate) fn is_at_rest(&self, now: Timestamp) -> bool {
        self.container.is_none()
            && (!self.resize_restarts || self.resize == Resize::Done || self.refusal(now).is_some())
    }

    /// Why the pod cannot be resized.
    pub(crate) fn refusal(&self, now: Timestamp) -> Option<&str> {
        match &self.resize {
            Resize::Refused(why) => Some(why),
            Resize::Awaited {
                why,
                deadline: Some(deadline),
            } if *deadline <= now => Some(why),
            _ => None,
        }
    }

    /// When waiting for the node turns into a refusal.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        if let Resize::Awaited { deadline, .. } = self.resize {
            deadline
        } else {
            None
        }
    }

    pub(crate) fn awaited(&self) -> Option<String> {
        match (&self.container, &self.resize) {
            (Some(name), _) => Some(format!(
                "container {name:?} has not started on its new image"
            )),
            (None, Resize::Awaited { why, .. } | Resize::Refused(why)) => Some(why.clone()),
            (None, Resize::Due(_)) => Some("it has yet to be resized".into()),
            (None, Resize::Done) => None,
        }
    }

    /// The recorded resize, if it has not been sent.
    pub(crate) fn resize(&self, pod: &Pod) -> Option<Write> {
        let Resize::Due(patch) = &self.resize else {
            return None;
        };
        let note = |patch: &mut Value, answer| patch["metadata"]["annotations"][REFUSAL] = answer;
        let resize = Write::strategic_patch(pod, patch.clone()).to_subresource("resize");
        let resize = resize.if_refused(Write::strategic_patch(pod, json!({})), note);
        // A webhook may have adjusted the amounts. What the API server has stored is then what to wait for.
        let mut adjusted = Record::of(&pod.view);
        for container in all_containers(&pod.view) {
            let amounts = adjusted.resources.get_mut(&container.name);
            amounts
                .into_iter()
                .for_each(|amounts| amounts.read_from(container.resources.as_deref()));
        }
        let adjusted = json!({"metadata": {"annotations": {RECORD: json!(adjusted).to_string()}}});
        let resize = resize.if_no_effect(Write::strategic_patch(pod, adjusted));
        // In service, a pod can wait for room in a quota. Drained, it must not.
        Some(if self.resize_restarts {
            resize.even_for_quota()
        } else {
            resize
        })
    }
}

impl Record {
    /// Ours; or for an update that KusionStack has written, or if ours is corrupt, what can be told of it.
    fn of(pod: &PodView) -> Self {
        if let Some(record) = pod.json_annotation(RECORD) {
            return record;
        }
        let mut record = Self::default();
        if pod.annotation(LAST_STATUS).is_none_or(|text| text == "{}")
            && pod.annotation(RECORD).is_none()
        {
            return record;
        }
        let theirs: LastStatus = pod.json_annotation(LAST_STATUS).unwrap_or_default();
        let allowed = Lifecycle::of(pod.metadata.labels.iter().flatten())
            .allowed_since(crate::operation::SET);
        for container in &pod.spec.containers {
            let last = theirs
                .container_states
                .get(&container.name)
                .filter(|last| !last.last_image_id.is_empty());
            let unreplaced = pod.container_status(&container.name).filter(|status| {
                let started = status.state.started_at().map(|time| time.0.as_second());
                last.is_some_and(|last| last.last_image_id == status.image_id)
                    && allowed.is_none_or(|allowed| started < Some(allowed.as_second()))
            });
            // Any other container only has to run.
            let id = unreplaced
                .map(|status| status.container_id.clone())
                .unwrap_or_else(|| "-".into());
            record.containers.insert(
                container.name.clone(),
                Before {
                    id,
                    image: String::new(),
                },
            );
        }
        record
    }
}

fn all_containers(pod: &PodView) -> impl Iterator<Item = &Container> {
    pod.spec.containers.iter().chain(&pod.spec.init_containers)
}

/// The annotations to write together with `change`. None for a change of metadata alone, which is
/// over with its write, and which must leave the records of an unfinished update as they are.
pub(super) fn records(pod: &PodView, change: &InPlace) -> Vec<(&'static str, Option<String>)> {
    if change.is_instant() {
        return Vec::new();
    }
    let mut ours = Record::of(pod);
    for container in
        all_containers(pod).filter(|container| change.images.contains_key(&container.name))
    {
        let id = pod
            .container_status(&container.name)
            .map(|status| status.container_id.clone())
            .unwrap_or_default();
        // A container that an earlier update has not replaced still runs the image from before that.
        if ours
            .containers
            .get(&container.name)
            .is_none_or(|before| before.id != id)
        {
            ours.containers.insert(
                container.name.clone(),
                Before {
                    id,
                    image: container.image.clone(),
                },
            );
        }
    }
    ours.resize_restarts |= change.resize_restarts;
    for (name, amounts) in &change.resources {
        ours.resources
            .entry(name.clone())
            .or_default()
            .overwrite(amounts);
    }
    let state = |container: &Container| {
        let (image, status) = (
            change.images.get(&container.name),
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
    let theirs = LastStatus {
        container_states: pod.spec.containers.iter().map(state).collect(),
    };
    let mut records = vec![
        (LAST_STATUS, Some(json!(theirs).to_string())),
        (RECORD, Some(json!(ours).to_string())),
    ];
    records.extend((!change.resources.is_empty()).then_some((REFUSAL, None)));
    records
}

/// The patch that ends a finished update.
pub(crate) fn finishing_patch() -> Value {
    json!({"metadata": {"annotations": Value::from_iter(ANNOTATIONS.map(|key| (key, Value::Null)))}})
}

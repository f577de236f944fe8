//! Makes an in-place update include what admission webhooks would do to a new pod.
//!
//! Most mutating webhooks act only on a pod's creation, so a patch alone can leave a pod different
//! from a new one: without its injected sidecar, or on an image that was not rewritten to a mirror.

use std::collections::{BTreeMap, BTreeSet};

use drover_api::schema::is_default;
use drover_runtime::template::{PodTemplate, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{change::InPlaceChange, resize::Amounts};

/// The difference between an old and a new pod, as the API server would store them. The default
/// value changes nothing. It is used if the API server refuses the new pod, for example because a
/// quota is full.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Admission {
    /// The names of all containers of a new pod.
    #[serde(skip_serializing_if = "is_default")]
    containers: BTreeSet<String>,
    /// The new image of each container whose image changes.
    #[serde(skip_serializing_if = "is_default")]
    images: BTreeMap<String, String>,
    /// The new amounts of each container that is resized, if the old pod is known too.
    #[serde(skip_serializing_if = "is_default")]
    resources: Option<BTreeMap<String, Amounts>>,
    #[serde(skip_serializing_if = "is_default")]
    resize_restarts: bool,
    /// A field that differs and cannot change in place.
    #[serde(skip_serializing_if = "is_default")]
    needs_new_pod: Option<String>,
}

impl Admission {
    /// Compares dry runs of the `old` pod and of the `new` pod. `again` is a second dry run of the
    /// new pod, and null stands for a refused dry run. `change` is the difference between the two
    /// templates.
    pub(crate) fn of(change: &InPlaceChange, old: &Value, new: &Value, again: &Value) -> Self {
        let (Ok(fresh), Ok(second)) = (PodTemplate::parse(new), PodTemplate::parse(again)) else {
            return Self::default();
        };
        let mut admission = Self::default();
        for container in fresh.all_containers() {
            let (name, image) = (text(container, "name"), text(container, "image"));
            if change.images.contains_key(name) {
                admission.images.insert(name.into(), image.into());
            }
        }
        // A webhook may give a container a random name. The names are then not recorded, because no
        // existing pod would match them.
        if container_names(&fresh) == container_names(&second) {
            admission.containers = container_names(&fresh);
        }
        let mut old = old.clone();
        if !old.is_null() {
            ignore_random_parts(&mut old, new, again);
        }
        match PodTemplate::parse(&old).map(|old| InPlaceChange::between(&old, &fresh)) {
            Ok(Ok(admitted)) => {
                admission.images.extend(admitted.images);
                admission.resources = Some(admitted.resources);
                admission.resize_restarts = admitted.resize_restarts;
            }
            Ok(Err(field)) => admission.needs_new_pod = Some(field),
            Err(_) => {}
        }
        admission
    }

    /// Gives `change` the images and amounts that a new pod would get. The error is a field that
    /// cannot change in place.
    pub(crate) fn apply(&self, mut change: InPlaceChange) -> Result<InPlaceChange, String> {
        if let Some(field) = &self.needs_new_pod {
            return Err(format!("{field} (after admission)"));
        }
        change.images.extend(self.images.clone());
        if let Some(resources) = &self.resources {
            (change.resources, change.resize_restarts) = (resources.clone(), self.resize_restarts);
        }
        change.containers.clone_from(&self.containers);
        Ok(change)
    }
}

fn container_names(pod: &PodTemplate) -> BTreeSet<String> {
    let name = |container| text(container, "name").to_owned();
    pod.all_containers().map(name).collect()
}

/// Copies into `old` each part that differs between `new` and `again`, such as the name of the
/// service account's volume.
fn ignore_random_parts(old: &mut Value, new: &Value, again: &Value) {
    match (&mut *old, new, again) {
        _ if new == again => {}
        (Value::Object(old), Value::Object(new), Value::Object(_)) => {
            for (key, value) in new {
                if let Some(old) = old.get_mut(key) {
                    ignore_random_parts(old, value, &again[key]);
                }
            }
        }
        (Value::Array(old), Value::Array(new), Value::Array(again)) if new.len() == again.len() => {
            for (old, (new, again)) in old.iter_mut().zip(new.iter().zip(again)) {
                ignore_random_parts(old, new, again);
            }
        }
        _ => old.clone_from(new),
    }
}

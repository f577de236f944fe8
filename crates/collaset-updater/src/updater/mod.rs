//! Updating a pod in place: whether it can be done, the patch that does it, and when it is over.

mod admission;
mod diff;
mod progress;
mod resize;
mod startup;
#[cfg(test)]
mod tests;

pub(crate) use admission::Admission;
pub(crate) use diff::InPlace;
use drover_core::pod::PodView;
use kube::ResourceExt;
pub(crate) use progress::{ANNOTATIONS, Progress, finishing_patch};
use serde_json::{Map, Value, json};

impl InPlace {
    /// The strategic merge patch that makes this change. What the template changed overwrites the live
    /// value, what it dropped is removed, and all else stays as others have left it. A resize is only
    /// recorded here, and is sent when that is stored.
    pub(crate) fn patch(&self, pod: &PodView) -> Value {
        let mut annotations = self.annotations.clone();
        annotations.extend(
            progress::records(pod, self)
                .into_iter()
                .map(|(key, json)| (key.into(), json)),
        );
        let new_finalizers: Vec<_> = self
            .added_finalizers
            .iter()
            .filter(|new| !pod.finalizers().contains(new))
            .collect();
        let metadata = [
            ("labels", json!(self.labels)),
            ("annotations", json!(annotations)),
            ("finalizers", json!(new_finalizers)),
            (
                "$deleteFromPrimitiveList/finalizers",
                json!(self.dropped_finalizers),
            ),
        ];
        let is_needed = |(_, value): &(&str, Value)| *value != json!([]) && *value != json!({});
        json!({
            "metadata": Value::from_iter(metadata.into_iter().filter(is_needed)),
            "spec": container_patch(pod, |name| Some(("image", json!(self.images.get(name)?)))),
        })
    }

    /// The patch of the pod's `resize` subresource, if it restarts a container.
    pub(crate) fn restarting_resize(&self, pod: &PodView) -> Option<Value> {
        self.resize_restarts
            .then(|| resize::patch(pod, &self.resources))
    }
}

/// The patch of a pod's spec that sets a field of the containers for whose names `field` gives one. It
/// goes by the pod's containers, since a merge would add one that the pod lacks.
fn container_patch(
    pod: &PodView,
    field: impl Fn(&str) -> Option<(&'static str, Value)>,
) -> Map<String, Value> {
    let mut patch = Map::new();
    for (list, containers) in [
        ("containers", &pod.spec.containers),
        ("initContainers", &pod.spec.init_containers),
    ] {
        let item = |name: &str| field(name).map(|(key, value)| json!({"name": name, key: value}));
        let items: Vec<_> = containers
            .iter()
            .filter_map(|container| item(&container.name))
            .collect();
        if !items.is_empty() {
            // Without this, the API server moves the containers that a patch names to the front.
            let order = containers
                .iter()
                .map(|container| json!({"name": container.name}))
                .collect();
            patch.extend([
                (format!("$setElementOrder/{list}"), order),
                (list.into(), items.into()),
            ]);
        }
    }
    patch
}

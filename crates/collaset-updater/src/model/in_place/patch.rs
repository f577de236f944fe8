//! The patches that make an in-place change to a pod.

use drover_core::pod::PodView;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    change::InPlaceChange,
    progress,
    resize::{self, container_patch},
};

impl InPlaceChange {
    /// The strategic merge patch that makes this change. It overwrites the values that the template
    /// has changed, removes those that the template has dropped, and leaves all others alone. It
    /// only records a resize, which is sent once that record is stored.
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

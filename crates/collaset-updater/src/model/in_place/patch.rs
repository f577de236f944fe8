//! The patches that make an in-place change to a pod.

use drover_core::{meta::MetaExt, pod::PodView};
use serde_json::{Value, json};

use super::{
    change::InPlaceChange,
    progress,
    resize::{self, container_patch},
};
use crate::model::restart::{BASELINE_ANNOTATION, total_restarts};

impl InPlaceChange {
    /// The strategic merge patch that makes this change. It overwrites the values that the template
    /// has changed, removes those that the template has dropped, and leaves all others alone. A
    /// resize is only recorded in an annotation, and is sent once that annotation is stored.
    pub(crate) fn patch(&self, pod: &PodView) -> Value {
        let mut annotations = self.annotations.clone();
        progress::add_records(pod, self, &mut annotations);
        let restarts = total_restarts(pod) + self.restarted_containers();
        if restarts > 0 {
            annotations.insert(BASELINE_ANNOTATION.into(), Some(restarts.to_string()));
        }
        let mut new_finalizers = self.added_finalizers.clone();
        new_finalizers.retain(|finalizer| !pod.has_finalizer(finalizer));
        let dropped_finalizers = json!(self.dropped_finalizers);
        let metadata = [
            ("labels", json!(self.labels)),
            ("annotations", json!(annotations)),
            ("finalizers", json!(new_finalizers)),
            ("$deleteFromPrimitiveList/finalizers", dropped_finalizers),
        ];
        let is_needed = |(_, value): &(&str, Value)| *value != json!([]) && *value != json!({});
        json!({
            "metadata": Value::from_iter(metadata.into_iter().filter(is_needed)),
            "spec": container_patch(pod, "image", &self.images),
        })
    }

    /// The most restarts that the change causes.
    fn restarted_containers(&self) -> i64 {
        let resized = if self.resize_restarts {
            self.resources.len()
        } else {
            0
        };
        (self.images.len() + resized) as i64
    }

    /// The patch of the pod's `resize` subresource, if it restarts a container.
    pub(crate) fn restarting_resize(&self, pod: &PodView) -> Option<Value> {
        self.resize_restarts
            .then(|| resize::patch(pod, &self.resources))
    }
}

//! Updating a pod in place: whether it can be done, the patch that does it, and when it is over.

mod diff;
mod progress;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use diff::InPlace;
use drover_core::pod::PodView;
use kube::ResourceExt;
pub(crate) use progress::{Progress, finishing_patch};
use serde_json::{Map, Value, json};

use crate::api::{CONTROL_LABEL, INSTANCE_ID_LABEL, REVISION_LABEL};

impl InPlace {
    /// The strategic merge patch that takes `pod` to `revision`. What the template changed overwrites
    /// the live value, what it dropped is removed, and all else stays as others have left it.
    pub(crate) fn patch(&self, pod: &PodView, revision: &str) -> Value {
        let mut labels = self.labels.clone();
        labels.retain(|key, _| key != CONTROL_LABEL && key != INSTANCE_ID_LABEL);
        labels.insert(REVISION_LABEL.into(), Some(revision.into()));

        // A container that the pod lacks would be added by a merge, which the API server refuses.
        let images: BTreeMap<&str, &str> = (pod.spec.containers.iter())
            .filter_map(|container| Some((&*container.name, &**self.images.get(&container.name)?)))
            .collect();
        let mut annotations = self.annotations.clone();
        annotations.retain(|key, _| !progress::ANNOTATIONS.contains(&&**key));
        annotations.extend(progress::records(pod, &images).map(|(key, json)| (key.into(), Some(json))));

        let new_finalizers: Vec<_> =
            self.added_finalizers.iter().filter(|new| !pod.finalizers().contains(new)).collect();
        let containers: Vec<_> =
            images.iter().map(|(name, image)| json!({"name": name, "image": image})).collect();
        json!({
            "metadata": non_empty([
                ("labels", json!(labels)),
                ("annotations", json!(annotations)),
                ("finalizers", json!(new_finalizers)),
                ("$deleteFromPrimitiveList/finalizers", json!(self.dropped_finalizers)),
            ]),
            // Without this, the API server moves the containers that a patch names to the front.
            "spec": non_empty([
                ("$setElementOrder/containers", pod.spec.containers.iter().filter(|_| !images.is_empty()).map(|c| json!({"name": c.name})).collect()),
                ("containers", json!(containers)),
            ]),
        })
    }
}

fn non_empty<const N: usize>(fields: [(&str, Value); N]) -> Map<String, Value> {
    let fields = fields.into_iter().filter(|(_, value)| *value != json!([]) && *value != json!({}));
    fields.map(|(key, value)| (key.to_owned(), value)).collect()
}

//! A difference between two pod templates that can be applied to a running pod.

use std::collections::{BTreeMap, BTreeSet};

use drover_core::pod::PodView;

use super::resize::{Amounts, all_containers};
use crate::api::keys;

/// What an in-place update changes. The keys of `images` and `resources` are container names.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct InPlaceChange {
    /// The new image of each container whose image changed.
    pub(super) images: BTreeMap<String, String>,
    /// The new amounts of each container whose CPU or memory changed.
    pub(super) resources: BTreeMap<String, Amounts>,
    /// Whether a `resizePolicy` asks for a restart for one of the resized containers.
    pub(super) resize_restarts: bool,
    /// The changed labels. `None` stands for a key that was dropped.
    pub(super) labels: BTreeMap<String, Option<String>>,
    pub(super) annotations: BTreeMap<String, Option<String>>,
    pub(super) added_finalizers: Vec<String>,
    pub(super) dropped_finalizers: Vec<String>,
    /// The names of the containers that a new pod has after admission. It is empty if they
    /// are unknown.
    pub(super) containers: BTreeSet<String>,
}

impl InPlaceChange {
    /// Says why the change cannot be applied to `pod`, although the templates allow it.
    pub(crate) fn obstacle_in(&self, pod: &PodView) -> Option<&'static str> {
        let mut sidecars = pod.spec.init_containers.iter();
        let changes_sidecar = sidecars.any(|sidecar| self.images.contains_key(&sidecar.name));
        if !self.matches_containers_of(pod) {
            Some("admission would give a new pod different containers, variables or volumes")
        } else if changes_sidecar && !kubelet_restarts_sidecars(pod) {
            Some("the pod's kubelet may be too old to restart a native sidecar for a new image")
        } else {
            None
        }
    }

    /// Whether `pod` has the containers that a new pod would get.
    pub(super) fn matches_containers_of(&self, pod: &PodView) -> bool {
        let desired = &self.containers;
        desired.is_empty()
            || (all_containers(pod).count() == desired.len()
                && all_containers(pod).all(|container| desired.contains(&container.name)))
    }

    /// Whether a container is restarted, so that the pod must be taken out of service first.
    pub(crate) fn restarts(&self) -> bool {
        !self.images.is_empty() || self.resize_restarts
    }

    /// The field of a request or a limit that is removed. A removal is possible in place only if
    /// the pod never got the amount.
    pub(crate) fn removed_amount(&self) -> Option<String> {
        self.resources.iter().find_map(|(name, amounts)| {
            let field = amounts.removed_amount()?;
            Some(format!("spec.containers[{name:?}].{field}"))
        })
    }

    /// The changed fields of the pod, without the labels and annotations that hold its revisions.
    pub(crate) fn fields(&self) -> Vec<String> {
        let images = self
            .images
            .keys()
            .map(|name| format!("spec.containers[{name:?}].image"));
        let resources = self
            .resources
            .keys()
            .map(|name| format!("spec.containers[{name:?}].resources"));
        let mut fields = Vec::from_iter(images.chain(resources));
        for (field, changes) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            let keys = changes.keys().filter(|key| !is_revision_key(key));
            fields.extend(keys.map(|key| format!("metadata.{field}[{key:?}]")));
        }
        if self.added_finalizers.len() + self.dropped_finalizers.len() > 0 {
            fields.push("metadata.finalizers".into());
        }
        fields
    }

    /// Whether the change is complete as soon as it is written.
    pub(crate) fn is_metadata_only(&self) -> bool {
        self.images.is_empty() && self.resources.is_empty()
    }
}

/// Whether this label or annotation holds a pod's revisions, so that every update changes it.
pub(super) fn is_revision_key(key: &str) -> bool {
    [keys::REVISION_LABEL, keys::DECORATIONS_ANNOTATION].contains(&key)
        || key.starts_with(keys::DECORATION_PREFIX)
}

/// Whether the kubelet of `pod` is known to restart a native sidecar whose image has changed. One
/// before 1.32 keeps the old image running. The controller reads no Nodes, so it goes by the status
/// fields that newer kubelets write: `resources` since 1.33, and `observedGeneration` since 1.34.
fn kubelet_restarts_sidecars(pod: &PodView) -> bool {
    let status = &pod.status;
    let mut containers = (status.container_statuses.iter()).chain(&status.init_container_statuses);
    status.observed_generation.is_some() || containers.any(|status| status.resources.is_some())
}

//! A cached pod, with the state that its labels and annotations hold. Only pods with the label
//! `kusionstack.io/control` are cached.

use std::sync::Arc;

use drover_core::{
    meta::MetaExt,
    pod::{PodView, RestartPolicy},
};
use kube::Resource;
use serde::Deserialize;

use super::{in_place::Progress, lifecycle::Lifecycle, revision::Variant};
use crate::api::{CollaSet, keys};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodView")]
pub(crate) struct Pod {
    pub(crate) view: Arc<PodView>,
    /// The id of the CollaSet's instance to which the pod belongs.
    pub(crate) instance_id: Option<i64>,
    /// The revisions from which the pod was rendered.
    pub(crate) variant: Variant,
    /// The operations, such as updates, that are in progress on the pod.
    pub(crate) lifecycle: Lifecycle,
    /// The progress of an in-place update that has been written to the pod.
    pub(crate) progress: Option<Box<Progress>>,
}

drover_runtime::pod_view!(Pod);

impl From<PodView> for Pod {
    fn from(view: PodView) -> Self {
        Self {
            instance_id: instance_id(&view),
            variant: Variant::of_pod(&view),
            lifecycle: Lifecycle::of(view.metadata.labels.iter().flatten()),
            progress: Progress::of(&view).map(Box::new),
            view: Arc::new(view),
        }
    }
}

impl Pod {
    pub(crate) fn has_label(&self, label: &str) -> bool {
        self.label(label).is_some()
    }

    pub(crate) fn is_active(&self) -> bool {
        !self.is_terminating() && !self.view.is_finished()
    }

    /// Whether the pod is ready and has the label `service-available`.
    pub(crate) fn is_available(&self) -> bool {
        self.lifecycle.is_available() && self.view.is_serving()
    }

    /// Whether `name` is that of an app container or a native sidecar.
    pub(crate) fn keeps_running(&self, name: &str) -> bool {
        let spec = &self.view.spec;
        let sidecars = spec
            .init_containers
            .iter()
            .filter(|it| it.restart_policy == Some(RestartPolicy::Always));
        spec.containers
            .iter()
            .chain(sidecars)
            .any(|container| container.name == name)
    }

    /// The name of the CollaSet that controls the pod.
    pub(crate) fn set_name(&self) -> Option<&str> {
        let owner = self.controller()?;
        (owner.kind == CollaSet::kind(&()) && owner.api_version == CollaSet::api_version(&()))
            .then_some(&owner.name)
    }
}

/// The id of the instance to which a pod or a PVC belongs.
pub(crate) fn instance_id(object: &impl Resource) -> Option<i64> {
    let id: i64 = object.label(keys::INSTANCE_ID_LABEL)?.parse().ok()?;
    (id >= 0).then_some(id)
}

//! What the decision about an OperationJob depends on.

use std::sync::Arc;

use drover_core::meta::MetaExt;

use crate::{api::OperationJob, model::pod::Pod};

pub(super) struct Observed {
    pub(super) job: Arc<OperationJob>,
    /// The pods of the namespace that have the label `kusionstack.io/control`, in order of name.
    pub(super) pods: Vec<Arc<Pod>>,
}

impl Observed {
    pub(super) fn pod(&self, name: &str) -> Option<&Pod> {
        let position = self
            .pods
            .binary_search_by(|pod| pod.name().cmp(name))
            .ok()?;
        Some(&self.pods[position])
    }

    /// The active pod with the instance id `id` in the set whose UID is `set`.
    pub(super) fn pod_of_instance(&self, set: &str, id: &str) -> Option<&Pod> {
        let id = Some(id.parse().ok()?);
        let mut pods = self.pods.iter().map(Arc::as_ref);
        pods.find(|pod| {
            pod.instance_id == id
                && pod.is_active()
                && pod.controller().is_some_and(|it| it.uid == set)
        })
    }
}

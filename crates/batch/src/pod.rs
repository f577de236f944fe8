//! The pods of a batch's Jobs.

use std::{ops::Deref, sync::Arc};

use drover_core::{meta::MetaExt, pod::PodView};
use kube::core::object::HasStatus;
use serde::Deserialize;

/// The finalizer of a pod whose end its Job has yet to count.
const JOB_TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodView")]
pub(crate) struct JobPod {
    view: Arc<PodView>,
    /// A controller reconciles these pods, but their status is the kubelet's.
    no_status: Option<()>,
}

impl From<PodView> for JobPod {
    fn from(view: PodView) -> Self {
        Self {
            view: Arc::new(view),
            no_status: None,
        }
    }
}

drover_runtime::pod_view!(JobPod);

impl Deref for JobPod {
    type Target = PodView;

    fn deref(&self) -> &PodView {
        &self.view
    }
}

impl HasStatus for JobPod {
    type Status = ();

    fn status(&self) -> Option<&()> {
        self.no_status.as_ref()
    }

    fn status_mut(&mut self) -> &mut Option<()> {
        &mut self.no_status
    }
}

impl JobPod {
    /// Whether the pod's Job has yet to count its end.
    pub(crate) fn is_uncounted(&self) -> bool {
        self.has_finalizer(JOB_TRACKING_FINALIZER)
    }

    /// Whether the pod has a name that the API server generates for the pods of the Job `job`.
    pub(crate) fn is_named_after(&self, job: &str) -> bool {
        const SUFFIX_LENGTH: usize = 5;
        const PREFIX_LIMIT: usize = 58;
        let prefix = format!("{job}-");
        let prefix = prefix.get(..PREFIX_LIMIT).unwrap_or(&prefix);
        self.name()
            .strip_prefix(prefix)
            .is_some_and(|suffix| suffix.len() == SUFFIX_LENGTH)
    }
}

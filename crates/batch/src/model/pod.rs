//! The pods of Jobs.

use drover_core::{job::JobView, meta::MetaExt, pod::PodView};

/// The Job controller removes this finalizer once it has counted the end of a pod.
const JOB_TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

/// How a pod relates to a Job.
pub(crate) trait JobPodExt {
    fn is_controlled_by(&self, job: &JobView) -> bool;

    /// Whether the pod's Job has not yet counted the pod's end.
    fn is_uncounted(&self) -> bool;

    /// Whether the pod has a name that the API server generates for the pods of the Job called `job`.
    fn is_named_after(&self, job: &str) -> bool;
}

impl JobPodExt for PodView {
    fn is_controlled_by(&self, job: &JobView) -> bool {
        self.controller()
            .is_some_and(|owner| owner.uid == job.uid_str())
    }

    fn is_uncounted(&self) -> bool {
        self.has_finalizer(JOB_TRACKING_FINALIZER)
    }

    fn is_named_after(&self, job: &str) -> bool {
        const SUFFIX_LENGTH: usize = 5;
        const PREFIX_LIMIT: usize = 58;
        let prefix = format!("{job}-");
        let prefix = prefix.get(..PREFIX_LIMIT).unwrap_or(&prefix);
        self.name()
            .strip_prefix(prefix)
            .is_some_and(|suffix| suffix.len() == SUFFIX_LENGTH)
    }
}

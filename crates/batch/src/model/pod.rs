//! Predicates on the pods of Jobs, and on the records of those pods in a batch's status.

use drover_api::batch::{PodPhase, PodStatus};
use drover_core::{
    job::JobView,
    meta::MetaExt,
    names::{LABEL_LIMIT, SUFFIX_LENGTH},
    pod::PodView,
};

/// The Job controller removes this finalizer once it has counted the end of a pod.
const JOB_TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

pub(crate) fn is_controlled_by(pod: &PodView, job: &JobView) -> bool {
    let owner = pod.controller();
    owner.is_some_and(|owner| owner.uid == job.uid_str())
}

/// Whether the Job controller has yet to count `pod` as succeeded or failed.
pub(crate) fn is_uncounted(pod: &PodView) -> bool {
    pod.has_finalizer(JOB_TRACKING_FINALIZER)
}

/// Whether `pod` has a name that the API server generates for the pods of the Job called `job`.
pub(crate) fn is_named_after(pod: &PodView, job: &str) -> bool {
    let prefix = format!("{job}-");
    let prefix = prefix.get(..LABEL_LIMIT - SUFFIX_LENGTH).unwrap_or(&prefix);
    let suffix = pod.name().strip_prefix(prefix);
    suffix.is_some_and(|suffix| suffix.len() == SUFFIX_LENGTH)
}

/// Whether `attempt`, an item of `podStatuses`, describes a pod that has not ended.
pub(crate) fn is_unfinished(attempt: &PodStatus) -> bool {
    matches!(attempt.phase, PodPhase::Pending | PodPhase::Running)
}

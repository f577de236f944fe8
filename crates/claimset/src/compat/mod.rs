//! Recognizes the objects that only MatrixOne's own operator can manage.

use drover_api::claimset::CNClaim;
use drover_core::meta::MetaExt;

use crate::model::PoolPod;

/// Whether `pod` is part of a MatrixOne database. If Drover bound such a pod, the pod would never get any
/// work, because that takes calls into the database.
pub(crate) fn is_database_pod(pod: &PoolPod) -> bool {
    // On a pod that Drover has bound, the label comes from the claim's `additionalPodLabels`.
    pod.label("matrixorigin.io/component") == Some("CNSet") && pod.record.is_none()
}

/// Whether `claim` holds a database pod, or names one without having had a pod from Drover.
pub(crate) fn is_database_claim<'a>(
    claim: &CNClaim,
    held: impl IntoIterator<Item = &'a PoolPod>,
    named: Option<&PoolPod>,
) -> bool {
    let mut held = held.into_iter().peekable();
    if held.peek().is_some() {
        return held.any(is_database_pod);
    }
    let had_another_pod = claim
        .bound_pod()
        .is_some_and(|pod| pod != claim.spec.pod_name);
    !had_another_pod && named.is_some_and(is_database_pod)
}

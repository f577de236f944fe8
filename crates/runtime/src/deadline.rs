//! Deadlines that are counted from a timestamp of an object.

use drover_core::pod::PodView;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// The time `wait` after `start`, or `None` if `start` is not set.
pub fn after(start: &Option<Time>, wait: SignedDuration) -> Option<Timestamp> {
    start.as_ref()?.0.checked_add(wait).ok()
}

/// Until when a terminating pod counts against the limits of its pool. That is a little after its grace period,
/// because on a lost node the pod would stay for ever.
pub fn end_of_termination(pod: &PodView) -> Option<Timestamp> {
    after(
        &pod.metadata.deletion_timestamp,
        SignedDuration::from_secs(30),
    )
}

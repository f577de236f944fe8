//! Deadlines that are counted from a timestamp of an object.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// The time `wait` after `start`, or `None` if `start` is not set.
pub(crate) fn after(start: &Option<Time>, wait: SignedDuration) -> Option<Timestamp> {
    start.as_ref()?.0.checked_add(wait).ok()
}

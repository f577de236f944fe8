//! Arithmetic on the timestamps of Kubernetes objects, which may have any value.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// The time `seconds` after `time`, or `None` if that is out of range.
pub(crate) fn add_seconds(time: &Time, seconds: i64) -> Option<Timestamp> {
    time.0.checked_add(SignedDuration::from_secs(seconds)).ok()
}

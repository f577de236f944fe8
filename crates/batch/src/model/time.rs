//! Arithmetic on times that come from a cluster.

use jiff::{SignedDuration, Timestamp};

/// The time `seconds` after `time`, or `None` if that is out of range.
pub(crate) fn after(time: Timestamp, seconds: i64) -> Option<Timestamp> {
    time.checked_add(SignedDuration::from_secs(seconds)).ok()
}

//! The back-off before a pod that has ended is replaced. Each replacement carries the count of
//! failures.

use drover_core::meta::MetaExt;
use jiff::{SignedDuration, Timestamp};

use crate::model::pool_pod::PoolPod;

/// The annotation that says how many pods in a row had ended before this pod was created to replace
/// them.
pub(super) const FAILURES_ANNOTATION: &str = "drover.dev/failed-predecessors";
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_mins(5);

pub(super) fn created(pod: &PoolPod) -> Timestamp {
    pod.view
        .metadata
        .creation_timestamp
        .as_ref()
        .map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// The count of failures before `pod`. A pod that has lasted long enough resets the count.
pub(super) fn failure_count(pod: &PoolPod, now: Timestamp) -> u32 {
    if now.duration_since(created(pod)) > LONGEST_BACKOFF * 2 {
        0
    } else {
        predecessors(pod)
    }
}

pub(super) fn replacement_time(ended: &PoolPod) -> Timestamp {
    let delay = SignedDuration::from_secs(2 << predecessors(ended)).min(LONGEST_BACKOFF);
    created(ended).checked_add(delay).unwrap_or(Timestamp::MAX)
}

fn predecessors(pod: &PoolPod) -> u32 {
    pod.json_annotation::<u32>(FAILURES_ANNOTATION)
        .unwrap_or(0)
        .min(16)
}

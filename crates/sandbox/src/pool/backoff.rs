//! The back-off before a pool replaces an idle pod that has ended. The delay doubles with each pod
//! that ends in a row, and each replacement carries that count in an annotation.

use drover_core::meta::MetaExt;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::model::pool_pod::PoolPod;

/// The annotation that says how many pods in a row had ended before this pod was created to replace
/// them.
pub(super) const FAILURES_ANNOTATION: &str = "drover.dev/failed-predecessors";
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_mins(5);

/// How many pods in a row have ended, including `ended`. A pod that has lasted long enough starts a
/// new count.
pub(super) fn failure_count(ended: &PoolPod, now: Timestamp) -> u32 {
    let has_lasted = now.duration_since(created_at(ended)) > LONGEST_BACKOFF * 2;
    1 + if has_lasted { 0 } else { predecessors(ended) }
}

/// The time from which `ended` may be replaced.
pub(super) fn replacement_time(ended: &PoolPod) -> Timestamp {
    let delay = SignedDuration::from_secs(2 << predecessors(ended)).min(LONGEST_BACKOFF);
    let time = created_at(ended).checked_add(delay);
    time.unwrap_or(Timestamp::MAX)
}

fn created_at(pod: &PoolPod) -> Timestamp {
    let created = pod.creation_timestamp();
    created.map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

fn predecessors(pod: &PoolPod) -> u32 {
    let count = pod.json_annotation::<u32>(FAILURES_ANNOTATION);
    count.unwrap_or(0).min(16)
}

//! Computes the times at which the decision for a batch or a job changes without any event.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.

use jiff::Timestamp;

use super::{
    array::{self, progress},
    item::Item,
    observe::Observed,
    waiting,
};
use crate::{model::time::add_seconds, reasons};

/// A node rejects a pod at once, and may reject the next pod too. Without this delay, the controller would
/// replace the Job in a tight loop.
const REJECTION_DELAY_SECONDS: i64 = 30;
const DEFAULT_RETRY_DELAY_SECONDS: i64 = 10;
const DEFAULT_MAX_RETRY_DELAY_SECONDS: i64 = 600;

/// When the batch exceeds `spec.activeDeadlineSeconds`. If a suspended or completed batch becomes
/// active again, the deadline counts from `status.reopenTime`, and there is none until that time is stored.
pub(super) fn active_deadline(observed: &Observed) -> Option<Timestamp> {
    if observed.was_completed() || observed.was_suspended() || observed.batch.spec.suspend {
        return None;
    }
    let reopen_time = observed.previous_status().reopen_time.as_ref();
    let start = reopen_time.or(observed.batch.metadata.creation_timestamp.as_ref())?;
    add_seconds(start, observed.batch.spec.active_deadline_seconds?)
}

/// When a batch that has nothing left to do is deleted.
pub(super) fn expiry(observed: &Observed, items: &[Item<'_>]) -> Option<Timestamp> {
    let ttl = observed.batch.spec.ttl_seconds_after_finished?;
    let is_done = |item: &Item<'_>| item.result().is_some() && item.next_run().is_none();
    let (array, status) = (
        &observed.batch.spec.array,
        array::status_of(observed.previous_status()),
    );
    let has_open_request = array
        .as_ref()
        .is_some_and(|it| progress::has_open_request(it, status));
    if !items.iter().all(is_done) || has_open_request || observed.has_waiting_dependents {
        return None;
    }
    let condition = &observed.previous_status().condition;
    add_seconds(condition.completion_time.as_ref()?, ttl)
}

/// The times at which the decision for an unfinished job changes without any event.
pub(super) fn timers(item: &Item<'_>) -> [Option<Timestamp>; 3] {
    let start = waiting::start_deadline(item).map(|(deadline, _)| deadline);
    [start, waiting::no_pod_deadline(item), earliest_rerun(item)]
}

/// When the Job may be replaced, if its retry has a back-off or a node has rejected its last pod.
pub(super) fn earliest_rerun(item: &Item<'_>) -> Option<Timestamp> {
    if let Some(outcome) = &item.outcome
        && outcome.cause.reason == reasons::BACK_OFF
        && item.retries_with_new_jobs()
    {
        let retry = item.observed.batch.spec.retry.clone().unwrap_or_default();
        let first = retry.delay_seconds.unwrap_or(DEFAULT_RETRY_DELAY_SECONDS);
        let longest = retry
            .max_delay_seconds
            .unwrap_or(DEFAULT_MAX_RETRY_DELAY_SECONDS.max(first));
        let doublings = item.entry()?.failed.saturating_sub(1).clamp(0, 30);
        return add_seconds(
            outcome.time.as_ref()?,
            first.saturating_mul(1 << doublings).min(longest),
        );
    }
    let last = item.stored_attempts().last()?;
    if last.reason != reasons::REJECTED_BY_KUBELET {
        return None;
    }
    add_seconds(last.creation_time.as_ref()?, REJECTION_DELAY_SECONDS)
}

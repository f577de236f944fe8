//! Counts a CollaSet's pods, and checks its progress deadline.

use drover_core::{
    conditions::{Cause, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::spec::count_i32;
use jiff::{SignedDuration, Timestamp};

use super::inputs::Inputs;
use crate::{
    api::CollaSetStatus,
    model::{lifecycle::SET_OPERATION, pod::Pod, revision::LazyRevision},
    reasons,
};

/// The stored status with new counts and revisions. `updated` is the revision of the template in
/// the spec.
pub(super) fn count(inputs: &Inputs<'_>, updated: Option<&LazyRevision>) -> CollaSetStatus {
    let (set, observed) = (inputs.set, inputs.observed);
    let mut status = set.status.clone().unwrap_or_default();
    status.observed_generation = set.metadata.generation;
    if let Some(updated) = updated {
        updated.name().clone_into(&mut status.updated_revision);
        status.collision_count = status.collision_count.max(updated.collision_count());
    }
    let selector = inputs.selector.as_ref();
    status.selector = selector.map(ToString::to_string).unwrap_or_default();

    // If pods are named by their ids, a finished or terminating pod keeps the next one from being
    // created, and so it still counts.
    let mut pods = Vec::from_iter(&observed.pods);
    pods.retain(|pod| pod.is_active() || set.has_sequence_names());
    let count = |test: &dyn Fn(&Pod) -> bool| count_i32(pods.iter().filter(|pod| test(pod)));
    let is_updated = |pod: &Pod| *pod.variant.revision == *status.updated_revision;
    // The revision label changes before any container is restarted, so the in-place update must
    // have ended too.
    let runs_updated = |pod: &Pod| is_updated(pod) && pod.progress.is_none();
    status.replicas = count_i32(&pods);
    status.scheduled_replicas = count(&|pod| pod.view.is_scheduled());
    status.ready_replicas = count(&|pod| pod.view.is_serving());
    status.available_replicas = count(&Pod::is_available);
    status.operating_replicas =
        count(&|pod| pod.lifecycle.running(SET_OPERATION).is_some() || pod.progress.is_some());
    status.updated_replicas = count(&is_updated);
    status.updated_ready_replicas = count(&|pod| runs_updated(pod) && pod.view.is_serving());
    status.updated_available_replicas = count(&|pod| runs_updated(pod) && pod.is_available());
    status.terminating_replicas =
        count_i32(observed.pods.iter().filter(|pod| pod.is_terminating()));
    let is_rolled_out = status.updated_ready_replicas >= status.replicas.max(set.replicas());
    if is_rolled_out {
        status.current_revision.clone_from(&status.updated_revision);
    } else if !status.updated_revision.is_empty() {
        status.current_revision = inputs.current_revision(&status.updated_revision).to_owned();
    }
    status
}

/// Updates `lastProgressTime`, and stalls a set that has made no progress for too long. Returns the
/// deadline if it is still ahead.
pub(super) fn check_deadline(
    inputs: &Inputs<'_>,
    status: &mut CollaSetStatus,
    readiness: &mut Readiness,
) -> Option<Timestamp> {
    let set = inputs.set;
    let stored = status.last_progress_time.take();
    let seconds = set.spec.update_strategy.progress_deadline_seconds;
    let Readiness::Working(cause) = readiness else {
        return None;
    };
    if seconds <= 0 || set.spec.paused || set.is_terminating() {
        return None;
    }
    let distance = |status: &CollaSetStatus| status.replicas.abs_diff(set.replicas());
    let has_progressed = set.status.as_ref().is_none_or(|old| {
        old.observed_generation != status.observed_generation
            || status.updated_replicas > old.updated_replicas
            || status.updated_available_replicas > old.updated_available_replicas
            || status.available_replicas > old.available_replicas
            || distance(status) < distance(old)
    });
    let since = match stored {
        Some(stored) if !has_progressed => stored,
        _ => stored_time(inputs.now),
    };
    let timeout = SignedDuration::from_secs(seconds.into());
    let deadline = since.0.checked_add(timeout).ok();
    status.last_progress_time = Some(since);
    if deadline.is_none_or(|deadline| inputs.now < deadline) {
        return deadline;
    }
    let message = format!("no progress for {seconds} s: {}", cause.message);
    *readiness = Readiness::Stalled(Cause::new(reasons::PROGRESS_DEADLINE_EXCEEDED, message));
    None
}

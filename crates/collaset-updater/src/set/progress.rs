//! Counts a CollaSet's pods, and checks its progress deadline.

use drover_core::{
    conditions::{Cause, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{
    UNKNOWN_FIELD,
    spec::{INVALID_SPEC, LIMIT_EXCEEDED, count_i32},
    template::INVALID_TEMPLATE,
};
use jiff::{SignedDuration, Timestamp};

use super::{inputs::Inputs, rollout::Rollout};
use crate::{
    api::CollaSetStatus,
    model::{lifecycle::SET_OPERATION, pod::Pod, revision::LazyRevision},
    reasons,
};

/// The progress deadline of a set that rolls back and sets none. It is a Deployment's default.
const ROLLBACK_DEADLINE_SECONDS: i32 = 600;
const SPEC_ERRORS: [&str; 4] = [
    INVALID_SPEC,
    INVALID_TEMPLATE,
    LIMIT_EXCEEDED,
    UNKNOWN_FIELD,
];

/// The stored status with new counts and revisions. `updated` is the revision of the template in
/// the spec.
pub(super) fn count(
    inputs: &Inputs<'_>,
    updated: Option<&LazyRevision>,
    rollout: Option<&Rollout<'_>>,
) -> CollaSetStatus {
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
    let counted = observed
        .pods
        .iter()
        .filter(|pod| pod.is_active() || set.has_sequence_names());
    let is_surge = |pod: &Pod| {
        let entry = observed
            .context
            .as_ref()
            .zip(pod.instance_id)
            .and_then(|(context, id)| context.get(id));
        entry.is_some_and(|entry| entry.is_surge)
    };
    let (surge, pods): (Vec<_>, Vec<_>) = counted.partition(|pod| is_surge(pod));
    status.surge_replicas = count_i32(surge);
    let count = |test: &dyn Fn(&Pod) -> bool| count_i32(pods.iter().filter(|pod| test(pod)));
    let is_updated = |pod: &Pod| *pod.variant.revision == *status.updated_revision;
    // The revision label changes before any container is restarted, so the in-place update must
    // have ended too.
    let runs_updated = |pod: &Pod| is_updated(pod) && pod.progress.is_none();
    status.replicas = count_i32(&pods);
    status.scheduled_replicas = count(&|pod| pod.view.is_scheduled());
    status.ready_replicas = count(&|pod| pod.view.is_serving());
    status.available_replicas = count(&|pod| inputs.is_available(pod));
    status.operating_replicas =
        count(&|pod| pod.lifecycle.running(SET_OPERATION).is_some() || pod.progress.is_some());
    status.updated_replicas = count(&is_updated);
    status.updated_ready_replicas = count(&|pod| runs_updated(pod) && pod.view.is_serving());
    status.updated_available_replicas = count(&|pod| runs_updated(pod) && inputs.is_available(pod));
    status.terminating_replicas =
        count_i32(observed.pods.iter().filter(|pod| pod.is_terminating()));
    let has_proved = |pod: &Pod| {
        runs_updated(pod) && pod.view.is_serving() && inputs.min_ready_end(pod).is_none()
    };
    let may_complete = rollout.map_or(
        set.rollout_of(&status.updated_revision).is_none(),
        Rollout::may_complete,
    );
    if may_complete && count(&has_proved) >= status.replicas.max(set.replicas()) {
        status.current_revision.clone_from(&status.updated_revision);
    } else if !status.updated_revision.is_empty() {
        status.current_revision = inputs.current_revision(&status.updated_revision).to_owned();
    }
    if is_rolled_out(&status) {
        status.rollout = None;
    }
    status
}

pub(super) fn is_rolled_out(status: &CollaSetStatus) -> bool {
    status.current_revision == status.updated_revision
}

/// Updates `lastProgressTime`, and stalls a set that has made no progress for too long. Returns the
/// deadline if it is still ahead.
pub(super) fn check_deadline(
    inputs: &Inputs<'_>,
    status: &mut CollaSetStatus,
    readiness: &mut Readiness,
    rollout: Option<&mut Rollout<'_>>,
) -> Option<Timestamp> {
    let set = inputs.set;
    let stored = status.last_progress_time.take();
    let update = &set.spec.update_strategy;
    let seconds = match update.progress_deadline_seconds {
        0 if update.on_failure.rolls_back() => ROLLBACK_DEADLINE_SECONDS,
        seconds => seconds,
    };
    let rollout = rollout.filter(|rollout| rollout.has_deadline());
    let cause = match readiness {
        Readiness::Working(cause) => cause,
        // A revision that stalls a pod or a write is rolled back too. A mistake in the spec is no fault of it.
        Readiness::Stalled(cause)
            if rollout.is_some() && !SPEC_ERRORS.contains(&&*cause.reason) =>
        {
            cause
        }
        _ => return None,
    };
    let is_holding = [reasons::HOLDING, reasons::AWAITING_APPROVAL].contains(&&*cause.reason);
    if seconds <= 0 || is_holding || set.spec.paused || set.is_terminating() {
        return None;
    }
    let distance = |status: &CollaSetStatus| status.replicas.abs_diff(set.replicas());
    let is_better_than = |old: &CollaSetStatus| {
        old.observed_generation != status.observed_generation
            || status.updated_replicas > old.updated_replicas
            || status.updated_available_replicas > old.updated_available_replicas
            || status.available_replicas > old.available_replicas
            || distance(status) < distance(old)
    };
    let has_progressed = match rollout {
        Some(rollout) => rollout.record_progress(status),
        None => set.status.as_ref().is_none_or(is_better_than),
    };
    let since = match stored {
        Some(stored) if !has_progressed => stored,
        _ => stored_time(inputs.now),
    };
    // No pod can turn available sooner than `minReadySeconds` allows.
    let timeout = SignedDuration::from_secs(
        i64::from(seconds) + i64::from(set.spec.min_ready_seconds.max(0)),
    );
    let deadline = since.0.checked_add(timeout).ok();
    status.last_progress_time = Some(since);
    if deadline.is_none_or(|deadline| inputs.now < deadline) {
        return deadline;
    }
    let message = format!("no progress for {seconds} s: {}", cause.message);
    *readiness = Readiness::Stalled(Cause::new(reasons::PROGRESS_DEADLINE_EXCEEDED, message));
    None
}

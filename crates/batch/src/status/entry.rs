//! The status of one job.

use drover_core::{
    conditions::{Cause, stored_time},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Failure, Refusal, UNKNOWN_FIELD, Verb};
use jiff::Timestamp;

use super::{
    refusal::{self, Fault},
    waiting::{self, SCHEDULING_GATED, STARTING},
};
use crate::{
    api::{JobPhase, JobStatus},
    attempts::Attempts,
    inputs::Hold,
    item::{Item, JOB_REFUSED, START_TIMEOUT},
    observe::Observed,
    outcome::OutcomeKind,
    start::Start,
};

/// What keeps a job from starting, beside what has been observed.
#[derive(Clone, Copy)]
pub(super) struct Obstacles<'a> {
    /// This pass's failed write to the job's Job or Service.
    pub(super) failure: Option<&'a Failure>,
    /// Why no job of the batch can start.
    pub(super) blocked: Option<&'a Cause>,
}

pub(super) fn entry(
    observed: &Observed,
    item: &Item<'_>,
    obstacles: Obstacles<'_>,
    now: Timestamp,
) -> JobStatus {
    let has_job = item.job.is_some_and(|job| !job.is_terminating());
    if let Some(next) = observed.due_restart(item).filter(|_| !has_job) {
        let Cause { reason, message } = starting();
        return JobStatus {
            reason,
            message,
            ..blank(item, next)
        };
    }
    let mut entry = item
        .entry()
        .cloned()
        .unwrap_or_else(|| blank(item, item.run()));
    if entry.phase.is_done() {
        // A result is final, but the end of its pod may be seen a moment after that of its Job.
        let has_ended = item
            .live_job()
            .is_some_and(|job| job.success().or(job.failure()).is_some());
        if has_ended && entry.phase != JobPhase::Stopped {
            entry.pod_statuses = Attempts::of(item).into_statuses(entry.phase);
        }
        return entry;
    }

    let attempts = Attempts::of(item);
    let waits_for = match (item.outcome, item.live_job()) {
        (Some(outcome), _) => Some(outcome.cause.clone()),
        (None, Some(job)) => waiting::cause(item, job, &attempts, now),
        (None, None) => Some(why_no_job(observed, item, obstacles.blocked)),
    };
    if let Some(job) = item.live_job() {
        follow(&mut entry, job, &attempts, now);
    }
    let has_had_a_pod = |job: &JobView| {
        job.status.active > 0 || (job.status.start_time.is_some() && attempts.last().is_some())
    };
    let has_begun = entry.phase != JobPhase::Waiting || item.live_job().is_some_and(has_had_a_pod);
    let (phase, cause) = match item.outcome.map(|outcome| outcome.kind) {
        // The job's own outcome wins over a stop or a deadline that came too late.
        Some(OutcomeKind::Succeeded) => (JobPhase::Succeeded, waits_for),
        Some(OutcomeKind::Failed) => (JobPhase::Failed, waits_for),
        _ if item.is_stop_requested() && !has_job => (JobPhase::Stopped, None),
        _ => match (
            why_given_up(observed, item, obstacles.failure, now),
            waits_for,
        ) {
            (Some(cause), _) => (JobPhase::Failed, Some(cause)),
            (None, None) => (JobPhase::Running, obstacles.failure.map(refused)),
            (None, waits_for) => (
                if has_begun {
                    JobPhase::Active
                } else {
                    JobPhase::Waiting
                },
                obstacles.failure.map(refused).or(waits_for),
            ),
        },
    };
    if phase.is_done() {
        let own_end = item
            .outcome
            .filter(|it| !it.kind.may_run_again())
            .and_then(|it| it.time.clone());
        entry.end_time = own_end.or_else(|| Some(stored_time(now)));
    }
    let (reason, message) = cause
        .map(|cause| (cause.reason, cause.message))
        .unwrap_or_default();
    JobStatus {
        phase,
        reason,
        message,
        pod_statuses: attempts.into_statuses(phase),
        ..entry
    }
}

fn blank(item: &Item<'_>, run: &str) -> JobStatus {
    JobStatus {
        name: item.spec.name.clone(),
        phase: JobPhase::Waiting,
        reason: String::new(),
        message: String::new(),
        creation_time: None,
        start_time: None,
        end_time: None,
        failed: 0,
        restart: run.to_owned(),
        pod_statuses: Vec::new(),
    }
}

/// Copies a Job's times and its count of failures.
fn follow(entry: &mut JobStatus, job: &JobView, attempts: &Attempts, now: Timestamp) {
    let has_passed_its_gate = entry.reason == SCHEDULING_GATED
        && attempts
            .last()
            .is_some_and(|last| last.reason != SCHEDULING_GATED);
    let admitted = if has_passed_its_gate {
        Some(stored_time(now))
    } else {
        entry.start_time.take()
    };
    entry.start_time = admitted.max(job.status.start_time.clone());
    entry
        .creation_time
        .clone_from(&job.metadata.creation_timestamp);
    entry.failed = attempts.failures(job);
}

/// Why the controller fails a job that has no outcome of its own. Its Job is deleted once that is stored.
fn why_given_up(
    observed: &Observed,
    item: &Item<'_>,
    failure: Option<&Failure>,
    now: Timestamp,
) -> Option<Cause> {
    if observed.deadline().is_some_and(|deadline| deadline <= now)
        && item.next_run().is_none()
        && item.live_job().is_none_or(|job| !item.has_outcome(job))
    {
        return Some(Cause::new(
            "DeadlineExceeded",
            "the batch took longer than spec.activeDeadlineSeconds",
        ));
    }
    if let Some((_, why)) =
        waiting::start_deadline(observed, item).filter(|(deadline, _)| *deadline <= now)
    {
        return Some(Cause::new(START_TIMEOUT, why.message));
    }
    match observed.starts.of(item)? {
        Start::Held(Hold::Hopeless(cause)) => Some(cause.clone()),
        _ => failure
            .filter(|failure| refusal::fault(observed, item.spec, failure) == Some(Fault::Job))
            .map(|failure| failure.cause.clone()),
    }
}

/// The cause of a job whose write has failed, and is tried again.
fn refused(failure: &Failure) -> Cause {
    match (failure.verb, failure.refusal) {
        _ if failure.cause.reason == UNKNOWN_FIELD => failure.cause.clone(),
        (Verb::Create, Refusal::Forbidden | Refusal::NameTaken | Refusal::Invalid) => {
            Cause::new(JOB_REFUSED, &failure.cause.message)
        }
        _ => failure.cause.clone(),
    }
}

fn why_no_job(observed: &Observed, item: &Item<'_>, blocked: Option<&Cause>) -> Cause {
    match (observed.starts.of(item), blocked) {
        (Some(Start::Behind(cause) | Start::Held(Hold::Waiting(cause))), _) | (_, Some(cause)) => {
            cause.clone()
        }
        (Some(Start::Queued), _) if !item.was_refused() => {
            Cause::new("Queued", "waiting for a slot under maxParallel")
        }
        // Nothing new is known of it.
        _ => item
            .recorded
            .filter(|entry| !["", UNKNOWN_FIELD].contains(&&*entry.reason))
            .map_or_else(starting, |entry| Cause::new(&entry.reason, &entry.message)),
    }
}

fn starting() -> Cause {
    Cause::new(STARTING, "waiting for its Job to be created")
}

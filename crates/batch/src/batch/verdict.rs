//! Decides the phase of one job, and the reason for it.

use drover_api::batch::JobPhase;
use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::{Failure, UNKNOWN_FIELD};
use jiff::Timestamp;

use super::{
    attempts::Attempts,
    item::{Item, OutcomeKind},
    observe::Observed,
    refusal::{self, Culprit},
    start::Start,
    waiting,
};
use crate::{inputs::Blocked, reasons};

/// What a job's entry should say.
pub(super) enum Verdict<'a> {
    /// The old Job is gone or terminating, so the entry is reset for the run with this `restart` value.
    NewRun(&'a str),
    /// The entry already has this final phase.
    Stored(JobPhase),
    /// The job has no stored result, and this is its state now.
    Current {
        phase: JobPhase,
        cause: Option<Cause>,
        attempts: Attempts<'a>,
    },
}

/// What the verdict on a job depends on, apart from the job's own objects.
pub(super) struct Context<'a> {
    pub(super) observed: &'a Observed,
    pub(super) start: Option<&'a Start<'a>>,
    /// A failed write to the job's Job or Service.
    pub(super) failure: Option<&'a Failure>,
    /// Why no job of the batch can start.
    pub(super) batch_blocked: Option<&'a Cause>,
    /// Whether the batch has exceeded `spec.activeDeadlineSeconds`.
    pub(super) is_past_deadline: bool,
    pub(super) now: Timestamp,
}

impl<'a> Verdict<'a> {
    pub(super) fn of(item: &Item<'a>, context: &Context<'_>) -> Self {
        let has_job = item.job.is_some_and(|job| !job.is_terminating());
        if !has_job && let Some(run) = item.due_restart() {
            return Self::NewRun(run);
        }
        if let Some(phase) = item.result() {
            return Self::Stored(phase);
        }
        let attempts = Attempts::of(item);
        let outcome_cause = || item.outcome.as_ref().map(|outcome| outcome.cause.clone());
        let (phase, cause) = match item.outcome_kind() {
            // The job's own result takes precedence over a stop or a deadline that came too late.
            Some(OutcomeKind::Succeeded) => (JobPhase::Succeeded, outcome_cause()),
            Some(OutcomeKind::Failed) => (JobPhase::Failed, outcome_cause()),
            _ if item.is_stop_requested() && !has_job => (JobPhase::Stopped, None),
            _ => match reason_to_fail(item, context) {
                Some(cause) => (JobPhase::Failed, Some(cause)),
                None => unfinished_state(item, &attempts, context),
            },
        };
        Self::Current {
            phase,
            cause,
            attempts,
        }
    }

    pub(super) fn phase(&self) -> JobPhase {
        match self {
            Self::NewRun(_) => JobPhase::Waiting,
            Self::Stored(phase) | Self::Current { phase, .. } => *phase,
        }
    }
}

/// Why the controller fails a job that has no result of its own. Its Job is deleted once that is stored.
fn reason_to_fail(item: &Item<'_>, context: &Context<'_>) -> Option<Cause> {
    if context.is_past_deadline
        && item.next_run().is_none()
        && item
            .current_job()
            .is_none_or(|job| !item.is_concluded_by(job))
    {
        let message = "the batch took longer than spec.activeDeadlineSeconds";
        return Some(Cause::new(reasons::DEADLINE_EXCEEDED, message));
    }
    if let Some((deadline, cause)) = waiting::start_deadline(context.observed, item)
        && deadline <= context.now
    {
        return Some(Cause::new(reasons::START_TIMEOUT, cause.message));
    }
    match context.start? {
        Start::Blocked(Blocked::Terminal(cause)) => Some(cause.clone()),
        Start::BackingOff(failure)
            if refusal::culprit(context.observed, item.spec, failure) == Some(Culprit::Job) =>
        {
            Some(failure.cause.clone())
        }
        _ => None,
    }
}

fn unfinished_state(
    item: &Item<'_>,
    attempts: &Attempts<'_>,
    context: &Context<'_>,
) -> (JobPhase, Option<Cause>) {
    let waits_for = match (&item.outcome, item.current_job()) {
        (Some(outcome), _) => Some(outcome.cause.clone()),
        (None, Some(job)) => waiting::cause(item, job, attempts, context.now),
        (None, None) => Some(why_no_job(item, context)),
    };
    let has_had_pod = |job: &JobView| {
        job.status.active > 0 || (job.status.start_time.is_some() && attempts.last().is_some())
    };
    let has_started = item
        .entry()
        .is_some_and(|entry| entry.phase != JobPhase::Waiting)
        || item.current_job().is_some_and(has_had_pod);
    let phase = match waits_for {
        None => JobPhase::Running,
        Some(_) if has_started => JobPhase::Active,
        Some(_) => JobPhase::Waiting,
    };
    let cause = match context.failure {
        Some(failure) if refusal::is_job_refused(failure) => {
            Some(Cause::new(reasons::JOB_REFUSED, &failure.cause.message))
        }
        Some(failure) => Some(failure.cause.clone()),
        None => waits_for,
    };
    (phase, cause)
}

fn why_no_job(item: &Item<'_>, context: &Context<'_>) -> Cause {
    match (context.start, context.batch_blocked) {
        (Some(Start::AfterPreviousRun(cause) | Start::Blocked(Blocked::Waiting(cause))), _)
        | (_, Some(cause)) => cause.clone(),
        (Some(Start::Queued), _) if !item.was_refused_for_itself() => {
            Cause::new(reasons::QUEUED, "waiting for a slot under maxParallel")
        }
        (Some(Start::QuotaExceeded(failure)), _) if !item.was_refused() => Cause::new(
            reasons::JOB_REFUSED,
            format!("the namespace has exceeded quota for {}s", failure.kind),
        ),
        // Nothing new is known about the job, so its entry keeps its reason.
        _ => item
            .stored_entry
            .filter(|entry| !["", UNKNOWN_FIELD].contains(&&*entry.reason))
            .map_or_else(waiting_for_create, |entry| {
                Cause::new(&entry.reason, &entry.message)
            }),
    }
}

pub(super) fn waiting_for_create() -> Cause {
    Cause::new(reasons::STARTING, "waiting for its Job to be created")
}

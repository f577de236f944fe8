//! Decides the phase of one job, and the reason for it.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! The job's *entry* is its item in `status.jobStatuses`.

use drover_api::batch::JobPhase;
use drover_core::{conditions::Cause, job::JobView};
use drover_runtime::{Failure, UNKNOWN_FIELD};
use jiff::Timestamp;

use super::{
    attempts::Attempts,
    item::{EXCEEDED_QUOTA, Item, OutcomeKind},
    refusal::{InvalidPart, invalid_part, is_job_refused},
    start::Start,
    waiting,
};
use crate::{inputs::Blocked, reasons};

/// What a job's entry should say.
pub(super) enum JobState<'a> {
    /// The old Job is gone or terminating, so the entry is reset for this new value of `restart`.
    Restarted(&'a str),
    /// The entry already has this final phase.
    ResultStored(JobPhase),
    /// The entry has no final phase yet, and is updated with this phase, reason and list of pods.
    Current(JobPhase, Option<Cause>, Attempts<'a>),
}

/// What the state of a job depends on, apart from the job's own objects.
pub(super) struct JobContext<'a> {
    /// Whether the job starts, if it needs a Job.
    pub(super) start: Option<&'a Start<'a>>,
    /// A failed write to the job's Job or Service.
    pub(super) failure: Option<&'a Failure>,
    /// Why no job of the batch can start.
    pub(super) batch_blocked: Option<&'a Cause>,
    /// Whether the batch has exceeded `spec.activeDeadlineSeconds`.
    pub(super) is_past_deadline: bool,
    pub(super) now: Timestamp,
}

impl<'a> JobState<'a> {
    pub(super) fn of(item: &Item<'a>, context: &JobContext<'_>) -> Self {
        let has_job = item.live_job().is_some();
        if !has_job && let Some(run) = item.due_restart() {
            return Self::Restarted(run);
        }
        if let Some(phase) = item.result() {
            return Self::ResultStored(phase);
        }
        let attempts = Attempts::of(item);
        let outcome_cause = || item.outcome.as_ref().map(|outcome| outcome.cause.clone());
        let (phase, cause) = match item.outcome_kind() {
            // The job's own result takes precedence over a stop or a deadline that came too late.
            Some(OutcomeKind::Succeeded) => (JobPhase::Succeeded, outcome_cause()),
            Some(OutcomeKind::Failed) => (JobPhase::Failed, outcome_cause()),
            Some(OutcomeKind::StoringResult) => unfinished_state(item, &attempts, context),
            _ if item.is_stop_requested() && !has_job => (JobPhase::Stopped, None),
            _ => match reason_to_fail(item, context) {
                Some(cause) => (JobPhase::Failed, Some(cause)),
                None => unfinished_state(item, &attempts, context),
            },
        };
        Self::Current(phase, cause, attempts)
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self, Self::Current(JobPhase::Waiting, Some(cause), _) if cause.reason == reasons::QUEUED)
    }

    pub(super) fn phase(&self) -> JobPhase {
        match self {
            Self::Restarted(_) => JobPhase::Waiting,
            Self::ResultStored(phase) | Self::Current(phase, ..) => *phase,
        }
    }
}

/// Why the controller fails a job whose Job has not ended or does not exist. Any Job is deleted once the
/// failure is stored.
fn reason_to_fail(item: &Item<'_>, context: &JobContext<'_>) -> Option<Cause> {
    let has_own_result = item
        .current_job()
        .is_some_and(|job| item.has_result_from(job));
    if context.is_past_deadline && item.next_run().is_none() && !has_own_result {
        let message = "the batch took longer than spec.activeDeadlineSeconds";
        return Some(Cause::new(reasons::DEADLINE_EXCEEDED, message));
    }
    if let Some((deadline, cause)) = waiting::start_deadline(item)
        && deadline <= context.now
    {
        return Some(Cause::new(reasons::START_TIMEOUT, cause.message));
    }
    match context.start? {
        Start::Blocked(Blocked::Terminal(cause)) => Some(cause.clone()),
        Start::BackingOff(failure) if invalid_part(item, failure) == Some(InvalidPart::Job) => {
            Some(failure.cause.clone())
        }
        _ => None,
    }
}

fn unfinished_state(
    item: &Item<'_>,
    attempts: &Attempts<'_>,
    context: &JobContext<'_>,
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
    // Later decisions read these causes back from the entry: a Job is deleted for a rerun only while its cause is
    // stored, and the start timeout begins when `SchedulingGated` is replaced. The batch's conditions report the failure.
    let must_stay_stored = |cause: &Cause| {
        item.outcome_kind() == Some(OutcomeKind::Rerun) || cause.reason == reasons::SCHEDULING_GATED
    };
    let cause = match context.failure {
        _ if waits_for.as_ref().is_some_and(must_stay_stored) => waits_for,
        Some(failure) if is_job_refused(failure) => {
            Some(Cause::new(reasons::JOB_REFUSED, &failure.cause.message))
        }
        Some(failure) => Some(failure.cause.clone()),
        None => waits_for,
    };
    (phase, cause)
}

fn why_no_job(item: &Item<'_>, context: &JobContext<'_>) -> Cause {
    match (context.start, context.batch_blocked) {
        (Some(Start::AfterPreviousRun(cause) | Start::Blocked(Blocked::Waiting(cause))), _)
        | (_, Some(cause)) => cause.clone(),
        (Some(Start::Held(hold)), _) => hold.cause().clone(),
        (Some(Start::Queued), _) if !item.has_non_quota_refusal() => {
            Cause::new(reasons::QUEUED, "waiting for a slot under maxParallel")
        }
        (Some(Start::QuotaExceeded(failure)), _) if !item.was_refused() => {
            let message = format!("the namespace has {EXCEEDED_QUOTA} for {}s", failure.kind);
            Cause::new(reasons::JOB_REFUSED, message)
        }
        // Nothing new is known about the job, so its entry keeps its reason.
        _ => match item.stored_entry {
            Some(entry) if !matches!(&*entry.reason, "" | UNKNOWN_FIELD) => {
                Cause::new(&entry.reason, &entry.message)
            }
            _ => waiting_for_create(),
        },
    }
}

pub(super) fn waiting_for_create() -> Cause {
    Cause::new(reasons::STARTING, "waiting for its Job to be created")
}

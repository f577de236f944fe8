//! Decides what a batch and each of its jobs need.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! The job's *entry* is its item in `status.jobStatuses`, and its *result* is the final phase in that entry.
//! An *input* is an object that is read before a job starts, such as a Secret.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_api::batch::JobPhase;
use drover_core::{
    conditions::{Cause, Readiness},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Failure, FieldValidation, UNKNOWN_FIELD, spec::LIMIT_EXCEEDED};
use jiff::Timestamp;

use super::{
    attempts::Attempts,
    finalizer::{self, FinalizerChange},
    item::{Item, OutcomeKind, has_end_condition},
    job_state::{JobContext, JobState},
    observe::Observed,
    outcome,
    refusal::{InvalidPart, invalid_part},
    spec::ValidatedSpec,
    start::{self, Start, Starts},
    waiting,
};
use crate::{
    inputs::{Blocked, Inputs, Query, ReadRequest},
    model::{ServiceView, pod::is_unfinished, template::JobTemplate, time::add_seconds},
    reasons,
};

/// A node rejects a pod at once, and may reject the next pod too. Without this delay, the controller would
/// replace the Job in a tight loop.
const REJECTION_DELAY_SECONDS: i64 = 30;

pub(super) struct Decision<'a> {
    pub(super) now: Timestamp,
    /// Whether the batch has outlived `spec.ttlSecondsAfterFinished`, and is deleted.
    pub(super) is_expired: bool,
    /// The decision for each job, in the order of the spec.
    pub(super) jobs: Vec<JobDecision<'a>>,
    /// How many jobs have no result, or have a pending restart.
    pub(super) unfinished: usize,
    /// The template for the children that are created.
    pub(super) template: Option<JobTemplate>,
    /// The Jobs that are deleted because their job was removed from the spec.
    pub(super) removed_jobs: Vec<&'a JobView>,
    /// The Services that are deleted because their job was removed, has ended or is restarting.
    pub(super) obsolete_services: Vec<&'a ServiceView>,
    pub(super) finalizer_changes: Vec<FinalizerChange<'a>>,
    /// The background tasks that read the inputs.
    pub(super) reads: HashMap<Query, ReadRequest>,
    /// Why no job of the batch can start.
    pub(super) blocked: Option<Cause>,
    /// What prevents the controller from doing all that the spec asks.
    pub(super) problem: Option<Readiness>,
    pub(super) warning: Option<Cause>,
    pub(super) requeue_at: Option<Timestamp>,
}

pub(super) struct JobDecision<'a> {
    pub(super) item: Item<'a>,
    pub(super) state: JobState<'a>,
    pub(super) action: Option<JobAction<'a>>,
    pub(super) create: Option<Create>,
    /// Whether the create has failed, so that the runtime delays it.
    pub(super) is_backing_off: bool,
}

/// What happens to a job's existing Job.
pub(super) enum JobAction<'a> {
    Delete(&'a JobView),
    /// The Job is deleted for a restart, but only if the API server accepts a dry run of its successor. The
    /// template may have been edited since the Job was created, and a mistake must not end a running job.
    DeleteIfReplaceable(&'a JobView, &'a JobTemplate),
    /// The Job gets `ttlSecondsAfterFinished`. The field is set only after the result is stored,
    /// because a job would run again if its Job expired before then.
    SetTtl(&'a JobView),
}

/// The child that a job gets next. The Service comes first, so that no job runs without its Service.
pub(super) enum Create {
    Service,
    Job(FieldValidation),
}

/// Fails if the status that a backup has saved cannot be parsed, because it is then unknown which jobs have run.
pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &'a [Failure],
    now: Timestamp,
) -> Result<Decision<'a>, &'a Cause> {
    observed.restored_status.as_ref()?;
    let inputs = Inputs::new(&observed.reads, observed.batch.metadata.generation, now);
    let mut items = Item::all(observed);
    for item in &mut items {
        item.outcome = outcome::of(item, &inputs);
    }
    let starts = Starts::decide(observed, &items, &inputs, failures, now);
    let mut blocked = why_batch_is_blocked(observed, &starts, failures);
    let missing_input = first_missing_input(&items, &starts);
    let mut problem = match blocked.clone() {
        Some(cause) => Some(readiness_when_blocked(observed, cause)),
        None => readiness_after_failures(&items, &starts, failures).or_else(|| {
            let (job, Cause { reason, message }) = missing_input?;
            Some(Readiness::working(reason, format!("job {job}: {message}")))
        }),
    };
    let invalid_restart = items.iter().find_map(Item::invalid_restart);
    let warning = match observed.validate() {
        Err(invalid) if !starts.is_empty() => Some(invalid),
        _ => missing_input.map(|(_, cause)| cause.clone()),
    };

    let (deadline, expiry) = (active_deadline(observed), expiry(observed, &items));
    let unfinished_items = items.iter().filter(|item| item.result().is_none());
    let mut timers: Vec<_> = unfinished_items.flat_map(timers).collect();
    timers.extend([deadline, expiry]);
    if polls_inputs(&items, &starts) {
        timers.push(inputs.next_expiry());
    }
    let needs_reads = !starts.is_empty() || items.iter().any(|item| item.outcome.is_some());
    let reads = if needs_reads {
        inputs.into_tasks()
    } else {
        HashMap::new()
    };
    let (removed_jobs, obsolete_services) = obsolete_children(observed, &items);
    let finalizer_changes = finalizer::changes(observed, &items);

    let failures_by_name: HashMap<_, _> = failures
        .iter()
        .map(|failure| (&failure.name, failure))
        .collect();
    let decide_job = |item: Item<'a>| {
        let context = JobContext {
            start: starts.of(&item),
            failure: failures_by_name.get(&item.child_name).copied(),
            batch_blocked: blocked.as_ref(),
            is_past_deadline: deadline.is_some_and(|deadline| deadline <= now),
            now,
        };
        JobDecision {
            state: JobState::of(&item, &context),
            action: action(&item, now),
            create: create(&item, &context),
            is_backing_off: matches!(context.start, Some(Start::BackingOff(_))),
            item,
        }
    };
    let jobs: Vec<_> = items.into_iter().map(decide_job).collect();
    // A restarted job shows its old result until its old Job has been deleted.
    let is_done =
        |job: &JobDecision<'_>| job.state.phase().is_done() && job.item.next_run().is_none();
    let unfinished = jobs.iter().filter(|job| !is_done(job)).count();
    if unfinished == 0 {
        (blocked, problem) = (None, None);
    }
    Ok(Decision {
        now,
        is_expired: expiry.is_some_and(|expiry| expiry <= now),
        jobs,
        unfinished,
        template: starts.template.and_then(Result::ok),
        removed_jobs,
        obsolete_services,
        finalizer_changes,
        reads,
        blocked,
        problem: invalid_restart.map(Readiness::Stalled).or(problem),
        warning,
        requeue_at: timers
            .into_iter()
            .flatten()
            .filter(|time| *time > now)
            .min(),
    })
}

/// When the batch exceeds `spec.activeDeadlineSeconds`. If a restart or a new job makes a completed batch
/// active again, the deadline counts from `status.reopenTime`, and there is none until that time is stored.
fn active_deadline(observed: &Observed) -> Option<Timestamp> {
    if observed.was_completed() {
        return None;
    }
    let reopen_time = observed.previous_status().reopen_time.as_ref();
    let start = reopen_time.or(observed.batch.metadata.creation_timestamp.as_ref())?;
    add_seconds(start, observed.batch.spec.active_deadline_seconds?)
}

/// When a batch that has nothing left to do is deleted.
fn expiry(observed: &Observed, items: &[Item<'_>]) -> Option<Timestamp> {
    let ttl = observed.batch.spec.ttl_seconds_after_finished?;
    let is_done = |item: &Item<'_>| item.result().is_some() && item.next_run().is_none();
    if !items.iter().all(is_done) {
        return None;
    }
    let condition = &observed.previous_status().condition;
    add_seconds(condition.completion_time.as_ref()?, ttl)
}

/// The times at which the decision for an unfinished job changes without any event.
fn timers(item: &Item<'_>) -> [Option<Timestamp>; 3] {
    let start = waiting::start_deadline(item).map(|(deadline, _)| deadline);
    [start, waiting::no_pod_deadline(item), earliest_rerun(item)]
}

/// Whether inputs are read again as soon as they are stale. A create that is backing off also needs
/// fresh inputs: if its retry had to wait for a read, the runtime would reset the back-off.
fn polls_inputs(items: &[Item<'_>], starts: &Starts<'_>) -> bool {
    let is_waiting = |start: &Start<'_>| {
        matches!(
            start,
            Start::Blocked(Blocked::Waiting(_)) | Start::BackingOff(_)
        )
    };
    let is_unconfirmed = |item: &Item<'_>| item.outcome_kind() == Some(OutcomeKind::Unconfirmed);
    starts.all().any(is_waiting) || items.iter().any(is_unconfirmed)
}

/// The Jobs and the Services to delete, apart from the Jobs that [`action`] deletes.
fn obsolete_children<'a>(
    observed: &'a Observed,
    items: &[Item<'a>],
) -> (Vec<&'a JobView>, Vec<&'a ServiceView>) {
    let in_spec: HashSet<_> = items.iter().map(|item| &*item.child_name).collect();
    let mut jobs: Vec<_> = observed.jobs.values().map(Arc::as_ref).collect();
    jobs.retain(|job| !in_spec.contains(job.name()) && !job.is_terminating());

    let mut services: Vec<_> = observed.services.values().map(Arc::as_ref).collect();
    services.retain(|service| !in_spec.contains(service.name()));
    let has_ended = |item: &&Item<'_>| item.result().is_some() || item.due_restart().is_some();
    services.extend(
        items
            .iter()
            .filter(has_ended)
            .filter_map(|item| item.service),
    );
    services.retain(|service| !service.is_terminating());
    (jobs, services)
}

/// What happens to the job's existing Job. Only a restart needs a valid spec, so that a job can still be
/// stopped after the RadixDeployment that defines its pods is gone.
fn action<'a>(item: &Item<'a>, now: Timestamp) -> Option<JobAction<'a>> {
    let job = item.live_job()?;
    let is_current = item.current_job().is_some();
    if item.due_restart().is_some() {
        let is_running = is_current && item.result().is_none() && !job.is_finished();
        return Some(match &item.observed.spec {
            Ok(ValidatedSpec::Inline(template)) if is_running => {
                JobAction::DeleteIfReplaceable(job, template)
            }
            _ => JobAction::Delete(job),
        });
    }
    let should_delete = match item.result() {
        _ if !is_current => true,
        Some(JobPhase::Stopped) => true,
        Some(_) => {
            !has_end_condition(job) || (item.is_stop_requested() && !item.observed.was_completed())
        }
        // A result that came before the stop is stored first, because the Job is its only record.
        None if item.is_stop_requested() && !item.has_result_from(job) => true,
        None => is_rerun_stored(item, job) && earliest_rerun(item).is_none_or(|time| time <= now),
    };
    if should_delete {
        return Some(JobAction::Delete(job));
    }
    let lacks_ttl = job.spec.ttl_seconds_after_finished.is_none();
    (item.result().is_some() && job.is_finished() && lacks_ttl).then_some(JobAction::SetTtl(job))
}

/// Whether a disruption, such as an eviction, has ended `job`, and the status holds everything that the
/// replacement Job needs.
fn is_rerun_stored(item: &Item<'_>, job: &JobView) -> bool {
    let (Some(outcome), Some(entry)) = (&item.outcome, item.entry()) else {
        return false;
    };
    outcome.kind == OutcomeKind::Rerun
        && entry.reason == outcome.cause.reason
        && entry.creation_time == job.metadata.creation_timestamp
        && entry.failed == Attempts::of(item).failures(job)
        && !entry.pod_statuses.iter().any(is_unfinished)
}

/// When the Job may be replaced, if a node has rejected its last pod.
fn earliest_rerun(item: &Item<'_>) -> Option<Timestamp> {
    let last = item.stored_attempts().last()?;
    if last.reason != reasons::REJECTED_BY_KUBELET {
        return None;
    }
    add_seconds(last.creation_time.as_ref()?, REJECTION_DELAY_SECONDS)
}

fn create(item: &Item<'_>, context: &JobContext<'_>) -> Option<Create> {
    let may_start = matches!(context.start, Some(Start::Now | Start::BackingOff(_)));
    match item.current_job() {
        _ if context.is_past_deadline => None,
        Some(job) if !item.should_run() || item.has_result_from(job) => None,
        None if !may_start => None,
        _ if item.lacks_service() => Some(Create::Service),
        Some(_) => None,
        None if item.tolerates_unknown_fields() => Some(Create::Job(FieldValidation::Warn)),
        None => Some(Create::Job(FieldValidation::Strict)),
    }
}

fn why_batch_is_blocked(
    observed: &Observed,
    starts: &Starts<'_>,
    failures: &[Failure],
) -> Option<Cause> {
    if let Err(cause) = observed.validate() {
        return Some(cause);
    }
    if let Some(Err(Blocked::Waiting(cause))) = &starts.template {
        return Some(cause.clone());
    }
    let is_reading = |start: &Start<'_>| matches!(start, Start::Blocked(Blocked::Reading));
    match start::unknown_field(failures) {
        // No create is sent while inputs are being read, so nothing new is known about the template.
        None if starts.all().any(is_reading) => observed.reported_unknown_field(),
        cause => cause.cloned(),
    }
}

/// The name of the first job that waits for an input, and the reason.
fn first_missing_input<'s>(
    items: &'s [Item<'_>],
    starts: &'s Starts<'_>,
) -> Option<(&'s str, &'s Cause)> {
    items.iter().find_map(|item| match starts.of(item)? {
        Start::Blocked(Blocked::Waiting(cause)) => Some((&*item.spec.name, cause)),
        _ => None,
    })
}

/// A blocked batch is stalled, unless the `cause` may end without an edit of the batch.
fn readiness_when_blocked(observed: &Observed, cause: Cause) -> Readiness {
    match &*cause.reason {
        // The RadixDeployment, or an object that it needs, may be about to be created.
        reasons::INVALID_DEPLOYMENT_REFERENCE => Readiness::Working(cause),
        UNKNOWN_FIELD | LIMIT_EXCEEDED => Readiness::Stalled(cause),
        _ if observed.spec.is_ok() => Readiness::Working(cause),
        _ => Readiness::Stalled(cause),
    }
}

/// What the failed writes mean for the batch. A failure that needs an edit of the batch takes
/// precedence.
fn readiness_after_failures(
    items: &[Item<'_>],
    starts: &Starts<'_>,
    failures: &[Failure],
) -> Option<Readiness> {
    let of_failure = |failure: &Failure| {
        let item = items.iter().find(|item| item.child_name == failure.name);
        let part = item.and_then(|item| invalid_part(item, failure));
        match (part, item.and_then(|item| starts.of(item))) {
            // The job fails, and the batch continues.
            (Some(InvalidPart::Job), Some(_)) => None,
            (Some(_), _) => Some(Readiness::Stalled(failure.cause.clone())),
            (None, _) => Some(Readiness::Working(failure.cause.clone())),
        }
    };
    let all = failures.iter().filter_map(of_failure);
    all.min_by_key(|readiness| !matches!(readiness, Readiness::Stalled(_)))
}

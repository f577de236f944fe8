//! Decides what a batch and each of its jobs need.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! The job's *entry* is its item in `status.jobStatuses`, and its *result* is the final phase in that entry.
//! An *input* is an object that is read before a job starts, such as a Secret.

use std::collections::HashMap;

use drover_api::batch::{ArrayStatus, ItemSource, MemoryStatus};
use drover_core::{
    conditions::{Cause, Readiness},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Failure, Write};
use jiff::Timestamp;

use super::{
    actions::{Create, JobAction, action, create, jobs_that_fill_the_quota, obsolete_children},
    array::{self, items::JobInput, progress::Progress, sources::Sources},
    deadlines::{active_deadline, expiry, timers},
    finalizer::{self, FinalizerChange},
    holds::Holds,
    item::{Item, OutcomeKind},
    job_state::{JobContext, JobState},
    memory,
    observe::Observed,
    outcome,
    problems::{
        first_missing_input, hold_on_all, readiness_after_failures, readiness_when_blocked,
        why_batch_is_blocked,
    },
    results,
    start::{Start, Starts},
};
use crate::{
    inputs::{Blocked, Inputs, Query, ReadRequest},
    model::{ServiceView, template::JobTemplate},
    reasons,
};

pub(super) struct Decision<'a> {
    pub(super) now: Timestamp,
    /// Whether the batch has outlived `spec.ttlSecondsAfterFinished`, and is deleted.
    pub(super) is_expired: bool,
    /// The decision for each job, in the order of the spec.
    pub(super) jobs: Vec<JobDecision<'a>>,
    /// How many jobs, or items of an array, have no result or have a pending restart.
    pub(super) unfinished: usize,
    /// Whether all have finished. An array has not while its items are being counted, or a request is open.
    pub(super) is_finished: bool,
    /// The template for the children that are created.
    pub(super) template: Option<JobTemplate>,
    /// The Jobs that are deleted because their job was removed from the spec.
    pub(super) removed_jobs: Vec<&'a JobView>,
    /// The Services that are deleted because their job was removed, has ended or is restarting.
    pub(super) obsolete_services: Vec<&'a ServiceView>,
    pub(super) finalizer_changes: Vec<FinalizerChange<'a>>,
    /// The background tasks that read the inputs.
    pub(super) reads: HashMap<Query, ReadRequest>,
    /// The background tasks that read an array's items.
    pub(super) source_reads: HashMap<ItemSource, Timestamp>,
    /// The input of each job of an array that starts.
    pub(super) array_inputs: HashMap<&'a str, JobInput>,
    pub(super) array: Option<Progress>,
    pub(super) result_writes: Vec<Write>,
    /// How many results are dropped, beyond those that the stored status counts.
    pub(super) dropped_results: usize,
    pub(super) has_passed_trial: bool,
    pub(super) memory: MemoryStatus,
    /// The policy that holds the batch, if it holds all of its unfinished jobs.
    pub(super) hold: Option<Readiness>,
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
    let results = results::sync(observed, &mut items);
    let created = observed.batch.metadata.creation_timestamp.as_ref();
    let sources = Sources::new(
        &observed.source_reads,
        now.duration_since(created.map_or(now, |time| time.0)),
        now,
    );
    let (array_status, uncounted) = count_items(observed, &sources);
    let holds = Holds::of(observed, &items);
    let starts = Starts::decide(observed, &items, &holds, (&inputs, &sources), failures, now);
    let mut blocked = why_batch_is_blocked(observed, &starts, failures).or(uncounted);
    let missing_input = first_missing_input(&items, &starts);
    let mut problem = match blocked.clone() {
        Some(cause) => Some(readiness_when_blocked(observed, cause)),
        None => readiness_after_failures(&items, &starts, failures).or_else(|| {
            let (job, Cause { reason, message }) = missing_input?;
            Some(Readiness::working(reason, format!("job {job}: {message}")))
        }),
    };
    let invalid_restart = items.iter().find_map(Item::invalid_restart);
    let hold = hold_on_all(&items, &starts);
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
    let (mut removed_jobs, obsolete_services) = obsolete_children(observed, &items);
    let evictable = jobs_that_fill_the_quota(&items, failures, now);
    removed_jobs.extend(&evictable);
    let finalizer_changes = finalizer::changes(observed, &items);

    let is_past_deadline = deadline.is_some_and(|deadline| deadline <= now);
    let failures_by_name: HashMap<_, _> = failures
        .iter()
        .map(|failure| (&failure.name, failure))
        .collect();
    let decide_job = |item: Item<'a>| {
        let context = JobContext {
            start: starts.of(&item),
            failure: failures_by_name.get(&item.child_name).copied(),
            batch_blocked: blocked.as_ref(),
            is_past_deadline,
            now,
        };
        JobDecision {
            state: JobState::of(&item, &context),
            action: action(&item, now)
                .filter(|_| !evictable.iter().any(|job| job.name() == item.child_name)),
            create: create(&item, &context),
            is_backing_off: matches!(context.start, Some(Start::BackingOff(_))),
            item,
        }
    };
    let mut jobs: Vec<_> = items.into_iter().map(decide_job).collect();
    // An array does not list the next jobs while retries or unstored results still hold their slots.
    jobs.retain(|job| {
        array_status.is_none() || job.item.stored_entry.is_some() || !job.state.is_queued()
    });
    // A restarted job shows its old result until its old Job has been deleted.
    let is_done =
        |job: &JobDecision<'_>| job.state.phase().is_done() && job.item.next_run().is_none();
    let array = observed.batch.spec.array.as_ref().zip(array_status);
    let array = array.map(|(array, status)| Progress::new(array, status, &jobs, is_past_deadline));
    let unfinished = match &array {
        Some(Progress { counts, .. }) => (counts.waiting + counts.active + counts.running)
            .try_into()
            .unwrap_or(0),
        None => jobs.iter().filter(|job| !is_done(job)).count(),
    };
    let is_settled = |array: &Progress| array.status.items.is_some() && !array.has_open_request;
    let is_finished = unfinished == 0 && array.as_ref().is_none_or(is_settled);
    let mut invalid = array
        .as_ref()
        .and_then(|it| it.invalid_request.clone())
        .or(holds.invalid);
    // The hold was decided from the state before the request.
    let last_request = array::status_of(observed.previous_status()).last_request;
    let has_applied_request = array
        .as_ref()
        .is_some_and(|it| it.status.last_request != last_request);
    if is_past_deadline && array.as_ref().is_some_and(|it| it.status.items.is_none()) {
        let message = "spec.activeDeadlineSeconds has passed, and the items have not been read";
        invalid = Some(Cause::new(reasons::DEADLINE_EXCEEDED, message));
    }
    if is_finished {
        (blocked, problem, invalid) = (None, None, None);
    }
    let (source_reads, next_read) = sources.into_tasks(!is_finished);
    timers.push(next_read);
    Ok(Decision {
        now,
        is_expired: expiry.is_some_and(|expiry| expiry <= now),
        memory: memory::status(observed, &jobs),
        jobs,
        unfinished,
        is_finished,
        source_reads,
        array_inputs: starts.array_inputs,
        array,
        result_writes: results.writes,
        dropped_results: results.dropped.len(),
        has_passed_trial: holds.has_passed_trial,
        hold: hold.filter(|_| !is_finished && !has_applied_request),
        template: starts.template.and_then(Result::ok),
        removed_jobs,
        obsolete_services,
        finalizer_changes,
        reads,
        blocked,
        problem: invalid_restart
            .or(invalid)
            .map(Readiness::Stalled)
            .or(problem),
        warning,
        requeue_at: timers
            .into_iter()
            .flatten()
            .filter(|time| *time > now)
            .min(),
    })
}

/// The stored status of an array with what has been counted since, and why the count cannot go on.
fn count_items<'a>(
    observed: &'a Observed,
    sources: &Sources<'a>,
) -> (Option<ArrayStatus>, Option<Cause>) {
    let Some(array) = &observed.batch.spec.array else {
        return (None, None);
    };
    let mut status = array::status_of(observed.previous_status()).clone();
    let cause = match array::items::count(array, &mut status, sources) {
        Err(Blocked::Waiting(cause) | Blocked::Terminal(cause)) => Some(cause),
        _ => None,
    };
    (Some(status), cause)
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

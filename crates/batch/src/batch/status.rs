//! Turns the decision into the status of a batch.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! The job's *entry* is its item in `status.jobStatuses`.

use std::collections::HashMap;

use drover_api::batch::{
    BatchCondition, BatchPhase, JobCounts, JobPhase, JobStatus, RadixBatch, RadixBatchStatus,
};
use drover_core::{
    conditions::{Cause, Condition, Editor, Readiness, stored_time},
    job::JobView,
    text::shorten,
};
use drover_runtime::{StatusUpdate, spec::count_i32};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    array,
    attempts::Attempts,
    budget::MESSAGE_LIMIT,
    decide::{Decision, JobDecision},
    item::{Item, has_end_condition},
    job_state::{JobState, waiting_for_create},
    observe::Observed,
};
use crate::{
    radix::takeover,
    reasons::{self, SCHEDULING_GATED, is_disruption},
};

pub(super) fn update(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<RadixBatch> {
    let status = status(observed, decision);
    let update = match &observed.batch.status {
        Some(stored) if !is_urgent(stored, &status) => StatusUpdate::debounced(status),
        _ => StatusUpdate::immediate(status),
    };
    update.ignoring_field("reconciled")
}

/// Whether a client, or a later step of the controller, waits until this change is stored.
pub(super) fn is_urgent(old: &RadixBatchStatus, new: &RadixBatchStatus) -> bool {
    let old_entries: HashMap<_, _> = old
        .job_statuses
        .iter()
        .map(|entry| (&entry.name, entry))
        .collect();
    let is_awaited = |new: &JobStatus| {
        let Some(&old) = old_entries.get(&new.name) else {
            return false;
        };
        // A job that has timed out, is refused or has failed without a Job counts against
        // `maxParallel` until its entry says so.
        let gets_reason = |reason: &str| new.reason == reason && old.reason != reason;
        let has_just_failed = new.phase == JobPhase::Failed && old.phase != new.phase;
        let frees_capacity = gets_reason(reasons::START_TIMEOUT)
            || gets_reason(reasons::JOB_REFUSED)
            || (has_just_failed && new.creation_time.is_none());
        // A restarted job cannot start until its new value of `restart` is stored.
        let is_restarted = old.restart != new.restart;
        // A disrupted pod keeps its finalizer until the disruption is stored, and so delays its node's drain.
        let records_disruption = is_disruption(&new.reason) && old != new;
        // A failed Job is replaced only once its failure is stored.
        let records_retry = gets_reason(reasons::OUT_OF_MEMORY);
        frees_capacity || is_restarted || records_disruption || records_retry
    };
    // An array goes on only once its count and its requests are stored.
    let steps = |status: &RadixBatchStatus| {
        let array = array::status_of(status);
        (array.sources.len(), array.items, array.last_request)
    };
    old.condition != new.condition
        || steps(old) != steps(new)
        || new.job_statuses.iter().any(is_awaited)
}

pub(super) fn status(observed: &Observed, decision: &Decision<'_>) -> RadixBatchStatus {
    let previous = observed.previous_status();
    // The API server stores times in whole seconds.
    let now = stored_time(decision.now);
    let array = decision.array.as_ref();
    let is_listed =
        |job: &&JobDecision<'_>| array.is_none_or(|it| it.listed.contains(&job.item.spec.name));
    let mut entries: Vec<_> = decision
        .jobs
        .iter()
        .filter(is_listed)
        .map(|job| entry(job, &now))
        .collect();
    let counts = array.map_or_else(|| counts(&entries), |array| array.counts.clone());
    let is_unfinished = !decision.is_finished;
    let dropped_results = previous
        .dropped_results
        .saturating_add(count_i32(0..decision.dropped_results));
    let phase = if !is_unfinished {
        BatchPhase::Completed
    } else if counts
        == (JobCounts {
            waiting: counts.waiting,
            ..JobCounts::default()
        })
    {
        BatchPhase::Waiting
    } else {
        BatchPhase::Active
    };
    observed.budget.fit(&mut entries);

    // A time is set when its state begins, kept while the state lasts, and cleared when the state ends.
    let time_while = |is_in_state: bool, stored: &Option<Time>| {
        is_in_state.then(|| stored.as_ref().unwrap_or(&now).clone())
    };
    let has_started = phase != BatchPhase::Waiting;
    let (blocked_reason, blocked_message) = reason_and_message(decision.blocked.as_ref());
    let (_, problem) = reason_and_message(decision.problem.as_ref().map(Readiness::cause));
    let mut status = RadixBatchStatus {
        observed_generation: observed.batch.metadata.generation,
        condition: BatchCondition {
            type_: Some(phase),
            reason: blocked_reason,
            message: shorten(&blocked_message, MESSAGE_LIMIT),
            active_time: time_while(has_started, &previous.condition.active_time),
            completion_time: time_while(!is_unfinished, &previous.condition.completion_time),
        },
        conditions: conditions(observed, decision, &counts, dropped_results),
        counts: Some(counts),
        job_statuses: entries,
        array: array.map(|array| array.status.clone()),
        completed_predecessors: observed.predecessors.completed.clone(),
        trial_passed: decision.has_passed_trial,
        memory: decision.memory.clone(),
        dropped_results,
        reopen_time: if (observed.was_completed() && is_unfinished)
            || (observed.was_suspended() && !observed.batch.spec.suspend)
        {
            Some(now.clone())
        } else {
            previous.reopen_time.clone()
        },
        first_template_hash: match &previous.first_template_hash {
            None if is_unfinished => observed.template_hash.clone(),
            hash => hash.clone(),
        },
        template_edited: observed.is_template_edited(),
        reconciled: Some(now),
        reconcile_status: match decision.problem {
            Some(_) => "Failed".into(),
            None => "Succeeded".into(),
        },
        message: shorten(&problem, MESSAGE_LIMIT),
    };
    // The CRD of the Radix platform prunes Drover's own fields, so they seem new each time that the controller
    // starts. A new `reconciled` would then change every batch, and Radix calls a user's webhook for each change.
    if let Some(stored) = &observed.batch.status
        && stored.reconciled.is_some()
        && takeover::is_equal_under_radix_crd(stored, &status)
    {
        status.reconciled.clone_from(&stored.reconciled);
    }
    status
}

/// Returns two empty strings if there is no `cause`.
fn reason_and_message(cause: Option<&Cause>) -> (String, String) {
    let both = cause.map(|cause| (cause.reason.clone(), cause.message.clone()));
    both.unwrap_or_default()
}

fn counts(entries: &[JobStatus]) -> JobCounts {
    let count = |phase| count_i32(entries.iter().filter(|entry| entry.phase == phase));
    JobCounts {
        waiting: count(JobPhase::Waiting),
        active: count(JobPhase::Active),
        running: count(JobPhase::Running),
        succeeded: count(JobPhase::Succeeded),
        failed: count(JobPhase::Failed),
        stopped: count(JobPhase::Stopped),
    }
}

fn conditions(
    observed: &Observed,
    decision: &Decision<'_>,
    counts: &JobCounts,
    dropped_results: i32,
) -> Vec<Condition> {
    let (succeeded, failed, stopped) = (counts.succeeded, counts.failed, counts.stopped);
    let (unfinished, is_finished) = (decision.unfinished, decision.is_finished);
    let results = format!("{succeeded} succeeded, {failed} failed, {stopped} stopped");
    let progress = match (is_finished, failed, stopped) {
        (true, 0, 0) => Readiness::done(reasons::JOBS_DONE, results),
        (true, 0, _) => Readiness::Stalled(Cause::new(reasons::JOBS_STOPPED, results)),
        (true, ..) => Readiness::Stalled(Cause::new(reasons::JOBS_FAILED, results)),
        _ => {
            let message = format!("{results}, {unfinished} unfinished");
            Readiness::working(reasons::JOBS_UNFINISHED, message)
        }
    };
    let mut conditions = observed.previous_status().conditions.clone();
    let generation = observed.batch.metadata.generation;
    let mut editor = Editor::standard(&mut conditions, generation, decision.now);
    let is_complete = matches!(progress, Readiness::Done(_));
    editor.set("Complete", is_complete, progress.cause());
    // The batch has also failed if its own failures hold all jobs that are left.
    let is_own_failure = |hold: &&Readiness| matches!(hold, Readiness::Stalled(_)) && failed > 0;
    match decision.hold.as_ref().filter(is_own_failure) {
        Some(hold) => editor.set("Failed", true, hold.cause()),
        None => editor.set("Failed", is_finished && failed > 0, progress.cause()),
    };
    editor.set("Finished", is_finished, progress.cause());
    let suspended = Cause::new(reasons::SUSPENDED, "spec.suspend is true");
    editor.set_while(
        "Paused",
        (observed.batch.spec.suspend && !is_finished).then_some(&suspended),
    );
    editor.set_while(
        reasons::RESULTS_DROPPED,
        dropped_cause(dropped_results).as_ref(),
    );
    editor.readiness(
        decision
            .problem
            .as_ref()
            .or(decision.hold.as_ref())
            .unwrap_or(&progress),
    );
    conditions
}

fn dropped_cause(count: i32) -> Option<Cause> {
    let message =
        format!("{count} results were not stored, because they were over a limit of spec.results");
    (count > 0).then(|| Cause::new(reasons::RESULTS_DROPPED, message))
}

fn entry(JobDecision { item, state, .. }: &JobDecision<'_>, now: &Time) -> JobStatus {
    let stored = item.entry().cloned();
    let mut entry = stored.unwrap_or_else(|| new_entry(item, item.run()));
    match state {
        JobState::Restarted(run) => {
            entry = new_entry(item, run);
            (entry.reason, entry.message) = reason_and_message(Some(&waiting_for_create()));
        }
        JobState::ResultStored(phase) => {
            // The result is final, but the end of the pod may be seen a moment after the end of its Job.
            if *phase != JobPhase::Stopped && item.current_job().is_some_and(has_end_condition) {
                entry.pod_statuses = Attempts::of(item).to_statuses(*phase);
            }
        }
        JobState::Current(phase, cause, attempts) => {
            if let Some(job) = item.current_job() {
                copy_from_job(&mut entry, job, attempts, now);
            }
            if phase.is_done() {
                let outcome = item
                    .outcome
                    .as_ref()
                    .filter(|outcome| !outcome.kind.may_run_again());
                let end_time = outcome.and_then(|outcome| outcome.time.as_ref());
                entry.end_time = Some(end_time.unwrap_or(now).clone());
            }
            (entry.reason, entry.message) = reason_and_message(cause.as_ref());
            (entry.phase, entry.pod_statuses) = (*phase, attempts.to_statuses(*phase));
        }
    }
    entry
}

/// An empty entry, for the value `run` of the job's `restart` field.
fn new_entry(item: &Item<'_>, run: &str) -> JobStatus {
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
        memory: String::new(),
        pod_statuses: Vec::new(),
    }
}

/// Copies the times and the number of failures of `job`. If the pod's scheduling gate has just been removed,
/// `startTime` records that moment, because the start timeout counts from it.
fn copy_from_job(entry: &mut JobStatus, job: &JobView, attempts: &Attempts<'_>, now: &Time) {
    let last_pod = attempts.last();
    if entry.reason == SCHEDULING_GATED
        && last_pod.is_some_and(|last| last.reason != SCHEDULING_GATED)
    {
        entry.start_time = Some(now.clone());
    }
    entry.start_time = entry.start_time.take().max(job.status.start_time.clone());
    entry.creation_time = job.metadata.creation_timestamp.clone();
    entry.failed = attempts.failures(job);
    if let Some(memory) = &attempts.raised_memory {
        entry.memory.clone_from(memory);
    }
}

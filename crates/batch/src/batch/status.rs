//! Turns the decision into the status of a batch and of its jobs.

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
    attempts::Attempts,
    budget::MESSAGE_LIMIT,
    decide::{Decision, JobDecision},
    item::{Item, has_end_condition},
    observe::Observed,
    verdict::{Verdict, waiting_for_create},
};
use crate::{
    radix::takeover,
    reasons::{self, SCHEDULING_GATED, is_disruption},
};

pub(super) fn update(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<RadixBatch> {
    let status = status(observed, decision);
    let update = if observed
        .batch
        .status
        .as_ref()
        .is_none_or(|stored| is_urgent(stored, &status))
    {
        StatusUpdate::immediate(status)
    } else {
        StatusUpdate::debounced(status)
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
        // A job that has timed out, or whose create is refused, keeps its slot until that is stored.
        let frees_slot = [reasons::START_TIMEOUT, reasons::JOB_REFUSED].contains(&&*new.reason);
        (frees_slot && old.reason != new.reason)
 || (new.phase == JobPhase::Failed && old.phase != new.phase && new.creation_time.is_none())
            // A restarted job cannot start, and its slot is idle.
            || old.restart != new.restart
            // A disrupted pod keeps its finalizer, and so holds up a drain of its node.
            || (is_disruption(&new.reason) && old != new)
    };
    old.condition != new.condition || new.job_statuses.iter().any(is_awaited)
}

pub(super) fn status(observed: &Observed, decision: &Decision<'_>) -> RadixBatchStatus {
    let (previous, now) = (observed.previous_status(), stored_time(decision.now));
    let mut entries: Vec<_> = decision.jobs.iter().map(|job| entry(job, &now)).collect();
    let counts = counts(&entries);
    let is_unfinished = decision.unfinished > 0;
    let phase = if !is_unfinished {
        BatchPhase::Completed
    } else if counts.waiting == count_i32(&entries) {
        BatchPhase::Waiting
    } else {
        BatchPhase::Active
    };
    observed.budget.fit(&mut entries);

    let earlier = previous
        .map(|status| status.condition.clone())
        .unwrap_or_default();
    let since =
        |time: Option<Time>, holds: bool| holds.then(|| time.unwrap_or_else(|| now.clone()));
    let message = |cause: Option<&Cause>| {
        cause
            .map(|cause| shorten(&cause.message, MESSAGE_LIMIT))
            .unwrap_or_default()
    };
    let mut status = RadixBatchStatus {
        observed_generation: observed.batch.metadata.generation,
        condition: BatchCondition {
            type_: Some(phase),
            reason: decision
                .blocked
                .as_ref()
                .map(|cause| cause.reason.clone())
                .unwrap_or_default(),
            message: message(decision.blocked.as_ref()),
            active_time: since(earlier.active_time, phase != BatchPhase::Waiting),
            completion_time: since(earlier.completion_time, phase == BatchPhase::Completed),
        },
        conditions: conditions(observed, decision, &counts),
        counts: Some(counts),
        job_statuses: entries,
        reopen_time: if observed.was_completed() && is_unfinished {
            Some(now.clone())
        } else {
            previous.and_then(|status| status.reopen_time.clone())
        },
        first_template_hash: match previous.and_then(|status| status.first_template_hash.clone()) {
            None if is_unfinished => observed.template_hash.clone(),
            hash => hash,
        },
        template_edited: observed.is_template_edited(),
        reconciled: Some(now),
        reconcile_status: if decision.problem.is_some() {
            "Failed"
        } else {
            "Succeeded"
        }
        .into(),
        message: message(decision.problem.as_ref().map(Readiness::cause)),
    };
    // Radix's CRD prunes the other fields, so they seem new each time that the controller starts. A new
    // time would then change every batch, and Radix's scheduler calls a user's webhook for each change.
    if let Some(stored) = &observed.batch.status
        && stored.reconciled.is_some()
        && takeover::is_equal_under_radix_crd(stored, &status)
    {
        status.reconciled.clone_from(&stored.reconciled);
    }
    status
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

fn conditions(observed: &Observed, decision: &Decision<'_>, counts: &JobCounts) -> Vec<Condition> {
    let JobCounts {
        succeeded,
        failed,
        stopped,
        ..
    } = *counts;
    let unfinished = decision.unfinished;
    let results = format!("{succeeded} succeeded, {failed} failed, {stopped} stopped");
    let progress = match (unfinished, failed, stopped) {
        (0, 0, 0) => Readiness::done(reasons::JOBS_DONE, results),
        (0, 0, _) => Readiness::Stalled(Cause::new(reasons::JOBS_STOPPED, results)),
        (0, ..) => Readiness::Stalled(Cause::new(reasons::JOBS_FAILED, results)),
        _ => Readiness::working(
            reasons::JOBS_UNFINISHED,
            format!("{results}, {unfinished} unfinished"),
        ),
    };
    let mut conditions = observed
        .previous_status()
        .map(|status| status.conditions.clone())
        .unwrap_or_default();
    let mut editor = Editor::standard(
        &mut conditions,
        observed.batch.metadata.generation,
        decision.now,
    );
    editor.set(
        "Complete",
        matches!(progress, Readiness::Done(_)),
        progress.cause(),
    );
    editor.set("Failed", unfinished == 0 && failed > 0, progress.cause());
    editor.set("Finished", unfinished == 0, progress.cause());
    editor.readiness(decision.problem.as_ref().unwrap_or(&progress));
    conditions
}

fn entry(JobDecision { item, verdict, .. }: &JobDecision<'_>, now: &Time) -> JobStatus {
    let mut entry = item
        .entry()
        .cloned()
        .unwrap_or_else(|| new_entry(item, item.run()));
    match verdict {
        Verdict::NewRun(run) => {
            let Cause { reason, message } = waiting_for_create();
            entry = JobStatus {
                reason,
                message,
                ..new_entry(item, run)
            };
        }
        Verdict::Stored(phase) => {
            // The result is final, but the end of the pod may be seen a moment after the end of its Job.
            if *phase != JobPhase::Stopped && item.current_job().is_some_and(has_end_condition) {
                entry.pod_statuses = Attempts::of(item).to_statuses(*phase);
            }
        }
        Verdict::Current {
            phase,
            cause,
            attempts,
        } => {
            if let Some(job) = item.current_job() {
                copy_from_job(&mut entry, job, attempts, now);
            }
            if phase.is_done() {
                let outcome = item
                    .outcome
                    .as_ref()
                    .filter(|outcome| !outcome.kind.may_run_again());
                entry.end_time = Some(
                    outcome
                        .and_then(|it| it.time.as_ref())
                        .unwrap_or(now)
                        .clone(),
                );
            }
            (entry.reason, entry.message) = cause
                .clone()
                .map(|cause| (cause.reason, cause.message))
                .unwrap_or_default();
            (entry.phase, entry.pod_statuses) = (*phase, attempts.to_statuses(*phase));
        }
    }
    entry
}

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
        pod_statuses: Vec::new(),
    }
}

/// Copies the times and the number of failures of `job`. If the pod's scheduling gate has just been removed,
/// `startTime` records that moment, because the start timeout counts from it.
fn copy_from_job(entry: &mut JobStatus, job: &JobView, attempts: &Attempts<'_>, now: &Time) {
    if entry.reason == SCHEDULING_GATED
        && attempts
            .last()
            .is_some_and(|last| last.reason != SCHEDULING_GATED)
    {
        entry.start_time = Some(now.clone());
    }
    entry.start_time = entry.start_time.take().max(job.status.start_time.clone());
    entry
        .creation_time
        .clone_from(&job.metadata.creation_timestamp);
    entry.failed = attempts.failures(job);
}

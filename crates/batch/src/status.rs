//! What a batch says of itself and of each job.

use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    job::JobView,
    meta::MetaExt,
    text::shorten,
};
use drover_runtime::{
    Failure, Refusal, Verb,
    spec::{self, tally},
};
use jiff::Timestamp;

use crate::{
    api::{BatchCondition, BatchPhase, JobCounts, JobPhase, JobStatus, RadixBatchStatus},
    observe::{Item, JOB_REFUSED, Observed},
    render::{INVALID_REFERENCE, RESTART_LIMIT},
};

/// Keeps the status of 500 jobs under 512 KiB.
const JOB_MESSAGE_LIMIT: usize = 400;

pub(crate) fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<RadixBatchStatus> {
    // Any status would block a later restore from a corrected annotation.
    let record = observed.record().ok().filter(|_| !observed.batch.is_terminating())?;
    let items = observed.items();
    let full = observed.free_slots() == 0;
    let entries: Vec<_> = items.iter().map(|item| entry(observed, item, full, failures, now)).collect();
    let counts = counts(&entries);
    let unfinished = counts.waiting + counts.active + counts.running;
    let phase = match unfinished {
        0 => BatchPhase::Completed,
        _ if counts.waiting == tally(&entries) => BatchPhase::Waiting,
        _ => BatchPhase::Active,
    };
    let blocked = observed.blueprint.as_ref().err().filter(|_| unfinished > 0);
    let obstacle = obstacle(observed, &items, failures)
        .filter(|_| unfinished > 0 || items.iter().any(Item::is_restart_requested));

    let generation = observed.batch.metadata.generation;
    let mut conditions = record.map(|record| record.conditions.clone()).unwrap_or_default();
    let mut editor = Editor::standard(&mut conditions, generation, now);
    let outcome = outcome(&counts, unfinished);
    editor.set("Complete", matches!(outcome, Readiness::Done(_)), outcome.cause());
    editor.set("Failed", matches!(outcome, Readiness::Stalled(_)), outcome.cause());
    editor.set("Finished", unfinished == 0, outcome.cause());
    editor.readiness(obstacle.as_ref().unwrap_or(&outcome));

    let earlier = record.map(|record| record.condition.clone()).unwrap_or_default();
    let since = |time: Option<_>, holds: bool| holds.then(|| time.unwrap_or_else(|| stored_time(now)));
    Some(RadixBatchStatus {
        observed_generation: generation,
        condition: BatchCondition {
            type_: Some(phase),
            reason: blocked.map(|cause| cause.reason.clone()).unwrap_or_default(),
            message: blocked.map(|cause| shorten(&cause.message, JOB_MESSAGE_LIMIT)).unwrap_or_default(),
            active_time: since(earlier.active_time, phase != BatchPhase::Waiting),
            completion_time: since(earlier.completion_time, phase == BatchPhase::Completed),
        },
        conditions,
        counts: Some(counts),
        job_statuses: entries,
        reconciled: record.and_then(|record| record.reconciled.clone()),
        reconcile_status: if obstacle.is_some() { "Failed" } else { "Succeeded" }.into(),
        message: obstacle
            .map(|obstacle| shorten(&obstacle.cause().message, JOB_MESSAGE_LIMIT))
            .unwrap_or_default(),
    })
}

fn entry(
    observed: &Observed,
    item: &Item<'_>,
    full: bool,
    failures: &[Failure],
    now: Timestamp,
) -> JobStatus {
    let mut entry = item.recorded.cloned().unwrap_or_else(|| JobStatus {
        name: item.spec.name.clone(),
        phase: JobPhase::Waiting,
        reason: String::new(),
        message: String::new(),
        creation_time: None,
        start_time: None,
        end_time: None,
        failed: 0,
        restart: shorten(&item.spec.restart, RESTART_LIMIT),
        pod_statuses: Vec::new(),
    });
    if entry.phase.is_done() {
        return entry;
    }
    let mut cause = item.job.and_then(|job| follow(&mut entry, job));
    let failure = failures.iter().find(|failure| failure.name == item.job_name);
    if entry.phase.is_done() {
        // The Job's own outcome wins over a stop that came too late.
    } else if item.is_stop_requested() && item.job.is_none_or(MetaExt::is_terminating) {
        (entry.phase, entry.end_time) = (JobPhase::Stopped, Some(stored_time(now)));
    } else if let Some(failure) = failure {
        let mut reported = failure.cause.clone();
        match (failure.verb, failure.refusal) {
            (Verb::Create, Refusal::Invalid) => {
                (entry.phase, entry.end_time) = (JobPhase::Failed, Some(stored_time(now)))
            }
            (Verb::Create, Refusal::Forbidden | Refusal::NameTaken) => reported.reason = JOB_REFUSED.into(),
            _ => {}
        }
        cause = Some(reported);
    } else if item.needs_job() && item.was_refused() && !full {
        return entry;
    } else if item.needs_job() {
        let queued = || full.then(|| Cause::new("Queued", "waiting for a slot under spec.maxParallel"));
        cause = observed
            .blueprint
            .as_ref()
            .ok()
            .and_then(|blueprint| blueprint.admit(item.spec).err().or_else(queued));
    }
    (entry.reason, entry.message) =
        cause.map(|c| (c.reason, shorten(&c.message, JOB_MESSAGE_LIMIT))).unwrap_or_default();
    entry
}

/// Copies a Job's progress, and returns why it ended. Between two attempts the phase is kept.
fn follow(entry: &mut JobStatus, job: &JobView) -> Option<Cause> {
    entry.creation_time.clone_from(&job.metadata.creation_timestamp);
    entry.start_time.clone_from(&job.status.start_time);
    entry.failed = job.status.failed;
    let failure = job.failure().filter(|_| job.is_finished()).map(|failure| (JobPhase::Failed, failure));
    let Some((phase, end)) = failure.or(job.success().map(|success| (JobPhase::Succeeded, success))) else {
        if job.status.active > 0 {
            entry.phase = if job.status.ready > 0 { JobPhase::Running } else { JobPhase::Active };
        }
        return None;
    };
    entry.phase = phase;
    entry.end_time.clone_from(&end.last_transition_time);
    Some(Cause::new(&end.reason, &end.message))
}

fn counts(entries: &[JobStatus]) -> JobCounts {
    let count = |phase| tally(entries.iter().filter(|entry| entry.phase == phase));
    JobCounts {
        waiting: count(JobPhase::Waiting),
        active: count(JobPhase::Active),
        running: count(JobPhase::Running),
        succeeded: count(JobPhase::Succeeded),
        failed: count(JobPhase::Failed),
        stopped: count(JobPhase::Stopped),
    }
}

fn outcome(JobCounts { succeeded, failed, stopped, .. }: &JobCounts, unfinished: i32) -> Readiness {
    let ended = format!("{succeeded} succeeded, {failed} failed, {stopped} stopped");
    match (unfinished, failed) {
        (0, 0) => Readiness::done("JobsDone", ended),
        (0, _) => Readiness::Stalled(Cause::new("JobsFailed", ended)),
        _ => Readiness::working("JobsUnfinished", format!("{ended}, {unfinished} unfinished")),
    }
}

/// What keeps the controller from doing all that the spec asks.
fn obstacle(observed: &Observed, items: &[Item<'_>], failures: &[Failure]) -> Option<Readiness> {
    let of_job = |item: &Item<'_>, cause: Cause| {
        Cause::new(cause.reason, format!("job {}: {}", item.spec.name, cause.message))
    };
    let refusal = |item: &Item<'_>| {
        let restart = spec::refuse_unsupported([("restart", item.is_restart_requested())]).err();
        let start = || observed.blueprint.as_ref().ok().filter(|_| item.needs_job())?.admit(item.spec).err();
        restart.or_else(start).map(|cause| Readiness::Stalled(of_job(item, cause)))
    };
    // A create that is invalid fails its job, not the batch.
    let retried = || {
        failures
            .iter()
            .find(|failure| failure.refusal != Refusal::Invalid)
            .map(|failure| Readiness::Working(failure.cause.clone()))
    };
    let blocked = || match observed.blueprint.as_ref().err()?.clone() {
        // The deployment may be on its way.
        cause if cause.reason == INVALID_REFERENCE => Some(Readiness::Working(cause)),
        cause => Some(Readiness::Stalled(cause)),
    };
    blocked().or_else(|| items.iter().find_map(refusal)).or_else(retried)
}

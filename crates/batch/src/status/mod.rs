//! What a batch says of itself and of each job.

mod entry;
mod refusal;
pub(crate) mod waiting;

use std::collections::HashMap;

use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    text::shorten,
};
use drover_runtime::{
    Failure, UNKNOWN_FIELD,
    spec::{count_i32, json_size},
};
use entry::Obstacles;
use jiff::Timestamp;
use refusal::Fault;

use crate::{
    api::{BatchCondition, BatchPhase, JobCounts, JobPhase, JobStatus, RadixBatchStatus},
    inputs::Hold,
    item::Item,
    observe::Observed,
    render::INVALID_REFERENCE,
    start::Start,
};

const JOB_MESSAGE_LIMIT: usize = 400;
/// With the rest, the status stays under 512 KiB.
const ENTRIES_LIMIT: usize = 500 * 1024;

pub(crate) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<RadixBatchStatus> {
    // Any status would block a later restore from a corrected annotation.
    let record = observed.record().ok()?;
    let items = observed.items();
    let by_child: HashMap<_, _> = failures
        .iter()
        .map(|failure| (&*failure.name, failure))
        .collect();
    let blocked = blocked(observed, failures);
    let entry = |item: &Item<'_>| {
        let obstacles = Obstacles {
            failure: by_child.get(&*item.child_name).copied(),
            blocked: blocked.as_ref(),
        };
        entry::entry(observed, item, obstacles, now)
    };
    let mut entries: Vec<_> = items.iter().map(entry).collect();
    fit(&mut entries);
    let counts = counts(&entries);
    // A job whose old Job is yet to be deleted still shows its old result.
    let is_open = |(item, entry): &(&Item<'_>, &JobStatus)| {
        !entry.phase.is_done() || item.next_run().is_some_and(|run| run != entry.restart)
    };
    let unfinished = count_i32(items.iter().zip(&entries).filter(is_open));
    let phase = match unfinished {
        0 => BatchPhase::Completed,
        _ if counts.waiting == count_i32(&entries) => BatchPhase::Waiting,
        _ => BatchPhase::Active,
    };
    let blocked = blocked.as_ref().filter(|_| unfinished > 0);
    let obstacle = obstacle(observed, &items, failures, blocked).filter(|_| unfinished > 0);
    let obstacle = items
        .iter()
        .find_map(Item::refused_restart)
        .map(Readiness::Stalled)
        .or(obstacle);

    let generation = observed.batch.metadata.generation;
    let mut conditions = record
        .map(|record| record.conditions.clone())
        .unwrap_or_default();
    let mut editor = Editor::standard(&mut conditions, generation, now);
    let outcome = outcome(&counts, unfinished);
    editor.set(
        "Complete",
        matches!(outcome, Readiness::Done(_)),
        outcome.cause(),
    );
    editor.set(
        "Failed",
        unfinished == 0 && counts.failed > 0,
        outcome.cause(),
    );
    editor.set("Finished", unfinished == 0, outcome.cause());
    editor.readiness(obstacle.as_ref().unwrap_or(&outcome));

    let earlier = record
        .map(|record| record.condition.clone())
        .unwrap_or_default();
    let since =
        |time: Option<_>, holds: bool| holds.then(|| time.unwrap_or_else(|| stored_time(now)));
    let mut status = RadixBatchStatus {
        observed_generation: generation,
        condition: BatchCondition {
            type_: Some(phase),
            reason: blocked
                .map(|cause| cause.reason.clone())
                .unwrap_or_default(),
            message: blocked
                .map(|cause| shorten(&cause.message, JOB_MESSAGE_LIMIT))
                .unwrap_or_default(),
            active_time: since(earlier.active_time, phase != BatchPhase::Waiting),
            completion_time: since(earlier.completion_time, phase == BatchPhase::Completed),
        },
        conditions,
        counts: Some(counts),
        job_statuses: entries,
        reopen_time: match observed.is_recorded_as_completed() && unfinished > 0 {
            true => Some(stored_time(now)),
            false => record.and_then(|record| record.reopen_time.clone()),
        },
        first_template_hash: record
            .and_then(|record| record.first_template_hash.clone())
            .or_else(|| observed.template_hash.clone().filter(|_| unfinished > 0)),
        template_edited: observed.is_template_edited(),
        reconciled: None,
        reconcile_status: if obstacle.is_some() {
            "Failed"
        } else {
            "Succeeded"
        }
        .into(),
        message: obstacle
            .map(|obstacle| shorten(&obstacle.cause().message, JOB_MESSAGE_LIMIT))
            .unwrap_or_default(),
    };
    let unchanged = observed
        .batch
        .status
        .as_ref()
        .filter(|stored| is_same_to_radix(stored, &status));
    status.reconciled = unchanged.and_then(|stored| stored.reconciled.clone());
    Some(status)
}

/// Radix's CRD prunes the other fields. A new time for their sake would change every batch at each start,
/// and Radix's scheduler calls its user's webhook for each change.
fn is_same_to_radix(a: &RadixBatchStatus, b: &RadixBatchStatus) -> bool {
    (
        a.observed_generation,
        &a.condition,
        &a.job_statuses,
        &a.reconcile_status,
        &a.message,
    ) == (
        b.observed_generation,
        &b.condition,
        &b.job_statuses,
        &b.reconcile_status,
        &b.message,
    )
}

/// Shortens messages, and then drops old attempts, as far as the size requires.
fn fit(entries: &mut [JobStatus]) {
    for (message, pods) in [
        (JOB_MESSAGE_LIMIT, 10),
        (100, 10),
        (100, 3),
        (100, 1),
        (100, 0),
        (0, 0),
    ] {
        for entry in &mut *entries {
            entry
                .pod_statuses
                .drain(..entry.pod_statuses.len().saturating_sub(pods));
            let messages = entry
                .pod_statuses
                .iter_mut()
                .map(|pod| &mut pod.message)
                .chain([&mut entry.message]);
            messages
                .filter(|text| text.len() > message)
                .for_each(|text| *text = shorten(text, message));
        }
        if json_size(&entries) <= ENTRIES_LIMIT {
            return;
        }
    }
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

fn outcome(
    JobCounts {
        succeeded,
        failed,
        stopped,
        ..
    }: &JobCounts,
    unfinished: i32,
) -> Readiness {
    let ended = format!("{succeeded} succeeded, {failed} failed, {stopped} stopped");
    match (unfinished, failed, stopped) {
        (0, 0, 0) => Readiness::done("JobsDone", ended),
        (0, 0, _) => Readiness::Stalled(Cause::new("JobsStopped", ended)),
        (0, ..) => Readiness::Stalled(Cause::new("JobsFailed", ended)),
        _ => Readiness::working(
            "JobsUnfinished",
            format!("{ended}, {unfinished} unfinished"),
        ),
    }
}

/// Why no job at all can be started.
fn blocked(observed: &Observed, failures: &[Failure]) -> Option<Cause> {
    if let (Err(cause), _) | (_, Some(Err(Hold::Waiting(cause)))) =
        (&observed.source, &observed.starts.blueprint)
    {
        return Some(cause.clone());
    }
    let refused = failures
        .iter()
        .find(|failure| failure.cause.reason == UNKNOWN_FIELD);
    // While a job's inputs are read, no Job is tried, and nothing new is known of the template.
    let untried = || {
        observed
            .recorded_unknown_field()
            .filter(|_| observed.starts.is_reading())
    };
    refused
        .map(|failure| failure.cause.clone())
        .or_else(untried)
}

/// What keeps the controller from doing all that the spec asks.
fn obstacle(
    observed: &Observed,
    items: &[Item<'_>],
    failures: &[Failure],
    blocked: Option<&Cause>,
) -> Option<Readiness> {
    if let Some(cause) = blocked.cloned() {
        // The deployment, or what it needs, may be on its way.
        let may_pass = cause.reason == INVALID_REFERENCE
            || (observed.source.is_ok() && cause.reason != UNKNOWN_FIELD);
        return Some(if may_pass {
            Readiness::Working(cause)
        } else {
            Readiness::Stalled(cause)
        });
    }
    let wait = |item: &Item<'_>| match observed.starts.of(item)? {
        Start::Held(Hold::Waiting(cause)) => Some(Cause::new(
            &cause.reason,
            format!("job {}: {}", item.spec.name, cause.message),
        )),
        _ => None,
    };
    let of_failure = |failure: &Failure| {
        let item = items.iter().find(|item| item.child_name == failure.name);
        let fails_its_job = item.is_some_and(|item| observed.starts.of(item).is_some());
        match item.and_then(|item| refusal::fault(observed, item.spec, failure)) {
            Some(Fault::Job) if fails_its_job => None,
            Some(_) => Some(Readiness::Stalled(failure.cause.clone())),
            None => Some(Readiness::Working(failure.cause.clone())),
        }
    };
    let stalled_first = |readiness: &Readiness| !matches!(readiness, Readiness::Stalled(_));
    let refused = failures
        .iter()
        .filter_map(of_failure)
        .min_by_key(stalled_first);
    refused.or_else(|| items.iter().find_map(wait).map(Readiness::Working))
}

//! The status of one job.

use std::collections::HashMap;

use drover_core::{
    conditions::{Cause, stored_time},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Failure, Refusal, Verb};
use jiff::Timestamp;

use super::pods;
use crate::{
    api::{JobPhase, JobStatus},
    inputs::Hold,
    item::{Item, JOB_REFUSED, START_TIMEOUT},
    observe::{Observed, after},
    start::Start,
};

/// How long a Job may be without a pod before that is worth telling.
const NO_POD_SECONDS: i64 = 30;

/// `failures` are by the name of the child.
pub(super) fn entry(
    observed: &Observed,
    item: &Item<'_>,
    failures: &HashMap<&str, &Failure>,
    now: Timestamp,
) -> JobStatus {
    let has_job = item.job.is_some_and(|job| !job.is_terminating());
    if let Some(next) = observed.due_restart(item).filter(|_| !has_job) {
        return blank(item, next);
    }
    let mut entry = item.entry().cloned().unwrap_or_else(|| blank(item, item.run()));
    let was_done = entry.phase.is_done();
    if !was_done {
        let outcome = item.live_job().and_then(|job| follow(&mut entry, job));
        let (end, cause) = match outcome {
            // The Job's own outcome wins over a stop or a deadline that came too late.
            Some(cause) => (None, Some(cause)),
            None if item.is_stop_requested() && !has_job => (Some(JobPhase::Stopped), None),
            None => judge(observed, item, failures.get(&*item.child_name).copied(), now),
        };
        if let Some(phase) = end {
            (entry.phase, entry.end_time) = (phase, Some(stored_time(now)));
        }
        (entry.reason, entry.message) = cause.map(|cause| (cause.reason, cause.message)).unwrap_or_default();
    }
    // A result is final, but the end of its pod may be seen a moment after that of its Job.
    match item.live_job() {
        Some(job) if job.success().or(job.failure()).is_some() && entry.phase != JobPhase::Stopped => {
            pods::update(&mut entry, item, job)
        }
        _ if was_done => {}
        job => {
            job.into_iter().for_each(|job| pods::update(&mut entry, item, job));
            pods::stop_if_done(&mut entry);
        }
    }
    entry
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

/// For a job that has no outcome of its own: whether we end it, and why it ends or waits. Its Job is
/// deleted once that is stored.
fn judge(
    observed: &Observed,
    item: &Item<'_>,
    failure: Option<&Failure>,
    now: Timestamp,
) -> (Option<JobPhase>, Option<Cause>) {
    let fail = |cause| (Some(JobPhase::Failed), Some(cause));
    let is_past = |time: Option<Timestamp>| time.is_some_and(|time| time <= now);
    if is_past(observed.deadline())
        && item.next_run().is_none()
        && item.live_job().is_none_or(|job| !item.has_outcome(job))
    {
        return fail(Cause::new("DeadlineExceeded", "the batch took longer than spec.activeDeadlineSeconds"));
    }
    let (unstarted, [give_up, tell]) = (item.unstarted_since().map(|(_, why)| why), limits(observed, item));
    let cause = match (unstarted, failure, observed.starts.of(item)) {
        (Some(why), ..) if is_past(give_up) => return fail(Cause::new(START_TIMEOUT, why)),
        (_, _, Some(Start::Held(Hold::Hopeless(cause)))) => return fail(cause.clone()),
        (_, Some(failure), start) => match (failure.verb, failure.refusal) {
            _ if is_hopeless(failure) && start.is_some() => return fail(failure.cause.clone()),
            (Verb::Create, Refusal::Forbidden | Refusal::NameTaken | Refusal::Invalid) => {
                Some(Cause::new(JOB_REFUSED, &failure.cause.message))
            }
            _ => Some(failure.cause.clone()),
        },
        (Some(why), ..) if is_past(tell) => Some(Cause::new("NoPod", why)),
        (_, _, Some(Start::Behind(cause) | Start::Held(Hold::Waiting(cause)))) => Some(cause.clone()),
        (_, _, Some(Start::Queued)) if !item.was_refused() => {
            Some(Cause::new("Queued", "waiting for a slot under maxParallel"))
        }
        // Nothing new is known of it.
        (_, _, Some(Start::Queued | Start::Now | Start::Soon | Start::Held(Hold::Reading))) => {
            item.recorded.map(|entry| Cause::new(&entry.reason, &entry.message))
        }
        (_, _, Some(Start::Blocked) | None) => None,
    };
    (None, cause)
}

/// An admission policy denies with the codes of a malformed object, but may be lifted.
pub(super) fn is_hopeless(failure: &Failure) -> bool {
    let is_by_policy = ["denied the request", "ValidatingAdmissionPolicy"]
        .iter()
        .any(|sign| failure.cause.message.contains(sign));
    (failure.verb, failure.refusal) == (Verb::Create, Refusal::Invalid) && !is_by_policy
}

/// When a job that has not started is given up, and when it is told to have no pod.
fn limits(observed: &Observed, item: &Item<'_>) -> [Option<Timestamp>; 2] {
    let Some((since, _)) = item.unstarted_since().filter(|_| item.result().is_none()) else {
        return [None; 2];
    };
    let has_no_pod = item.live_job().is_some_and(|job| item.pods_of(job).next().is_none());
    [observed.batch.spec.start_timeout_seconds, has_no_pod.then_some(NO_POD_SECONDS)]
        .map(|seconds| after(since, seconds?))
}

/// The times at which the entry changes though nothing else does.
pub(crate) fn patience_ends(observed: &Observed, item: &Item<'_>) -> impl Iterator<Item = Timestamp> + use<> {
    limits(observed, item).into_iter().flatten()
}

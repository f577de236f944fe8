//! Decides whether a job has succeeded, has failed or runs again, once its Job has ended.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! The Job's conditions are not enough to decide, because Kubernetes counts an evicted or otherwise *disrupted*
//! pod as a success if it exits with 0. So the job's *attempts*, the status's records of its pods, are read too.

use drover_api::batch::{BATCH_LABEL, POD_FINALIZER, PodPhase, PodStatus};
use drover_core::{
    conditions::{Cause, Condition},
    job::JobView,
    meta::MetaExt,
};

use super::{
    attempts::Attempts,
    item::{Item, JobOutcome, OutcomeKind},
};
use crate::{
    inputs::{Blocked, Inputs, Kind, Query},
    reasons::{self, BACKOFF_LIMIT_EXCEEDED, POD_FAILURE_POLICY, is_disruption},
};

const NO_RERUN_ADVICE: &str = "give restart a new value to run the job again, and set safeToRestart or \
                               backoffLimit to have later disruptions retried";

/// How `item` has ended. Returns `None` if it has not ended, or if its result is already stored.
pub(super) fn of(item: &Item<'_>, inputs: &Inputs<'_>) -> Option<JobOutcome> {
    if item.result().is_some() {
        return None;
    }
    let Some(job) = item.current_job() else {
        return of_pod_without_job(item);
    };
    let end = match job.failure() {
        Some(failure) if job.is_finished() => failure,
        _ => job.success()?,
    };
    let (kind, cause) = of_ended_job(item, job, end, inputs);
    let time = end.last_transition_time.clone();
    Some(JobOutcome { kind, cause, time })
}

/// `end` is the condition that says how `job` has ended.
fn of_ended_job(
    item: &Item<'_>,
    job: &JobView,
    end: &Condition,
    inputs: &Inputs<'_>,
) -> (OutcomeKind, Cause) {
    use OutcomeKind::{Failed, Rerun, Succeeded, Unconfirmed};
    let has_failed = job.failure().is_some() && job.is_finished();
    let job_cause = Cause::new(&end.reason, &end.message);
    // The pods of such a Job are not visible here. They may be in another cluster.
    if job.is_managed_externally() {
        let retry = retry(item, job, end, &Attempts::of(item)).filter(|_| has_failed);
        return retry.unwrap_or((if has_failed { Failed } else { Succeeded }, job_cause));
    }
    let unconfirmed = || {
        let message = format!("waiting to see how the pod of Job {} ended", job.name());
        (Unconfirmed, Cause::new(reasons::FINISHING, message))
    };
    let last_pod = item.pods_of(job).next_back();
    if last_pod.is_some_and(|pod| !pod.is_finished() && !pod.is_terminating()) {
        return unconfirmed();
    }

    let attempts = Attempts::of(item);
    let is_success = |attempt: &PodStatus| attempt.phase == PodPhase::Succeeded;
    if !has_failed && attempts.of_job(job).any(is_success) {
        return (Succeeded, job_cause);
    }
    let last = attempts.of_job(job).next_back();
    let had_disruption = attempts.disruptions(job) > 0;
    if !has_failed || last.is_none() || had_disruption {
        match has_seen_all_pods(item, job, inputs) {
            Ok(true) => {}
            Err(Blocked::Waiting(failed_read)) => return (Unconfirmed, failed_read),
            _ => return unconfirmed(),
        }
    }

    let is_within_limit = attempts.failures(job) <= item.backoff_limit();
    let was_ended_by_pod =
        !has_failed || matches!(&*end.reason, BACKOFF_LIMIT_EXCEEDED | POD_FAILURE_POLICY);
    match last {
        Some(last) if was_ended_by_pod && is_disruption(&last.reason) => {
            let consequence = match (item.allows_rerun(), is_within_limit) {
                (true, true) => return (Rerun, disruption_cause(last, "the job runs again")),
                (true, false) => "earlier failures have used up backoffLimit",
                (false, _) => NO_RERUN_ADVICE,
            };
            out_of_retries(item, disruption_cause(last, consequence))
        }
        _ if !has_failed => {
            let message = format!(
                "Job {} is complete, but its pod is gone, so it may have been evicted before its work was done",
                job.name()
            );
            (Failed, Cause::new(reasons::RESULT_UNKNOWN, message))
        }
        _ if let Some(retry) = retry(item, job, end, &attempts) => retry,
        // The Job controller has counted a disruption against `backoffLimit`.
        _ if end.reason == BACKOFF_LIMIT_EXCEEDED && had_disruption => {
            if !is_within_limit {
                return out_of_retries(item, job_cause);
            }
            let message = "a disruption does not count against backoffLimit, so the job runs again";
            (Rerun, Cause::new(reasons::BACK_OFF, message))
        }
        // The kubelet evicts a pod that exceeds its own storage limit. That is not a disruption.
        Some(last) if last.reason == reasons::EVICTED => {
            (Failed, Cause::new(&last.reason, &last.message))
        }
        _ => (Failed, job_cause),
    }
}

/// The outcome if the controller itself retries the failed `job`, as `spec.retry` and `spec.onOutOfMemory` ask.
fn retry(
    item: &Item<'_>,
    job: &JobView,
    end: &Condition,
    attempts: &Attempts<'_>,
) -> Option<(OutcomeKind, Cause)> {
    let (failures, limit) = (attempts.failures(job), item.backoff_limit());
    if !item.retries_with_new_jobs() || end.reason != BACKOFF_LIMIT_EXCEEDED || failures > limit {
        return None;
    }
    let cause = match &attempts.raised_memory {
        Some(memory) => Cause::new(
            reasons::OUT_OF_MEMORY,
            format!("the job ran out of memory, and runs again with {memory}"),
        ),
        None => Cause::new(
            reasons::BACK_OFF,
            format!("waiting for retry {failures} of {limit}"),
        ),
    };
    Some((OutcomeKind::Rerun, cause))
}

/// Fails a job that has no retry left, unless its missing RadixDeployment might allow it more retries.
fn out_of_retries(item: &Item<'_>, cause: Cause) -> (OutcomeKind, Cause) {
    let inherits_retries = item.observed.batch.spec.radix_deployment_job_ref.is_some()
        && (item.spec.backoff_limit.is_none() || item.spec.safe_to_restart.is_none());
    match &item.observed.spec {
        Err(Cause { reason, message }) if inherits_retries => {
            let message = format!("cannot tell whether the job may run again: {message}");
            (OutcomeKind::RetriesUnknown, Cause::new(reason, message))
        }
        _ => (OutcomeKind::Failed, cause),
    }
}

/// The cause for a job whose `attempt` was disrupted. `consequence` says what happens next.
pub(super) fn disruption_cause(attempt: &PodStatus, consequence: &str) -> Cause {
    let (pod, detail) = (&attempt.name, attempt.message.trim_end_matches('.'));
    let message = format!("pod {pod} was disrupted ({detail}); {consequence}");
    Cause::new(&attempt.reason, message)
}

/// Compares the known pods with a list from the API server, because the watch of pods may lag behind the
/// watch of Jobs. A Job that has ended creates no more pods, so the list does not have to be fresh.
fn has_seen_all_pods(item: &Item<'_>, job: &JobView, inputs: &Inputs<'_>) -> Result<bool, Blocked> {
    let is_seen = |name: &str| {
        item.pods_of(job).any(|pod| pod.name() == name) || item.stored_attempt(name).is_some()
    };
    let uid = job.uid_str();
    let selector = format!("{BATCH_LABEL},batch.kubernetes.io/controller-uid={uid}");
    let pods = inputs.get(Query::List(Kind::POD, selector))?;
    Ok(pods.iter().all(|pod| is_seen(pod.name())))
}

/// The outcome if someone has deleted the Job before its result was stored, and the finalizer has kept its pod.
fn of_pod_without_job(item: &Item<'_>) -> Option<JobOutcome> {
    let pod = item.pods_of_run().next_back()?;
    if !pod.is_finished() || !pod.has_finalizer(POD_FINALIZER) {
        return None;
    }
    let attempts = Attempts::of(item);
    let last = attempts.last()?;
    let (job, pod) = (&item.child_name, pod.name());
    let message = format!("Job {job} was deleted, and this is the result of its pod {pod}");
    let cause = Cause::new(reasons::JOB_DELETED, message);
    let (kind, cause) = match last.phase {
        _ if last.name != pod || is_disruption(&last.reason) => return None,
        PodPhase::Succeeded => (OutcomeKind::Succeeded, cause),
        _ if attempts.undisrupted_failures <= item.backoff_limit() => return None,
        _ => out_of_retries(item, cause),
    };
    let time = last.end_time.clone();
    Some(JobOutcome { kind, cause, time })
}

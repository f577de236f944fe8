//! What the end of a Job means for its job. The Job's own verdict is not enough, as Kubernetes takes a
//! disrupted pod that exits with 0 for a success.

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{
    api::{BatchJob, POD_FINALIZER, PodPhase, PodStatus},
    attempts::Attempts,
    deployment::Component,
    disruption::is_disruption,
    inputs::{Hold, Inputs, Query},
    item::Item,
    observe::Observed,
};

pub(crate) const FINISHING: &str = "Finishing";
const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";
const NO_RERUN_ADVICE: &str = "give restart a new value to run the job again, and set safeToRestart or \
                               backoffLimit to have later disruptions retried";

/// The outcome of a job's present run, until the status holds it.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) kind: OutcomeKind,
    pub(crate) cause: Cause,
    pub(crate) time: Option<Time>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum OutcomeKind {
    /// The Job has ended, and the cache has yet to show how its pods did.
    Unconfirmed,
    Succeeded,
    Failed,
    /// A disruption has ended the Job, and another Job takes its place.
    Rerun,
    /// The job's RadixDeployment says whether it runs again, and is missing.
    RetriesUnknown,
}

impl OutcomeKind {
    /// Whether the job has no result yet, so that a stop or a deadline still ends it.
    pub(crate) fn may_run_again(self) -> bool {
        matches!(self, Self::Rerun | Self::RetriesUnknown)
    }
}

/// How often a job may be tried again.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    pub(crate) backoff_limit: i32,
    pub(crate) is_safe_to_restart: bool,
}

impl Retries {
    pub(crate) fn of(job: &BatchJob, component: Option<&Component>) -> Self {
        Self {
            backoff_limit: job
                .backoff_limit
                .or_else(|| component?.backoff_limit)
                .unwrap_or(0),
            is_safe_to_restart: job
                .safe_to_restart
                .or_else(|| component?.safe_to_restart)
                .unwrap_or(false),
        }
    }

    /// Whether the job's author has said that it may run more than once.
    pub(crate) fn allow_a_rerun(self) -> bool {
        self.backoff_limit > 0 || self.is_safe_to_restart
    }
}

impl Outcome {
    pub(crate) fn of(observed: &Observed, item: &Item<'_>, inputs: &Inputs) -> Option<Self> {
        if item.result().is_some() {
            return None;
        }
        match item.live_job() {
            Some(job) => of_job(observed, item, job, inputs),
            None => of_pod_without_job(observed, item),
        }
    }
}

fn of_job<'a>(
    observed: &Observed,
    item: &Item<'a>,
    job: &'a JobView,
    inputs: &Inputs,
) -> Option<Outcome> {
    use OutcomeKind::{Failed, Rerun, Succeeded, Unconfirmed};
    let failure = job.failure().filter(|_| job.is_finished());
    let end = failure.or(job.success())?;
    let outcome = |kind, cause| {
        Some(Outcome {
            kind,
            cause,
            time: end.last_transition_time.clone(),
        })
    };
    let jobs_own = Cause::new(&end.reason, &end.message);
    // Such a Job has its pods elsewhere, as in another cluster.
    if job.is_managed_externally() {
        return outcome(if failure.is_some() { Failed } else { Succeeded }, jobs_own);
    }
    let unconfirmed = Cause::new(
        FINISHING,
        format!("waiting to see how the pod of Job {} ended", job.name()),
    );
    if item
        .pods_of(job)
        .next_back()
        .is_some_and(|pod| !pod.is_finished() && !pod.is_terminating())
    {
        return outcome(Unconfirmed, unconfirmed);
    }

    let attempts = Attempts::of(item);
    let is_disrupted = |attempt: &PodStatus| is_disruption(&attempt.reason);
    let (last, had_disruption) = (
        attempts.of_job(job).next_back(),
        attempts.of_job(job).any(is_disrupted),
    );
    if failure.is_none()
        && attempts
            .of_job(job)
            .any(|attempt| attempt.phase == PodPhase::Succeeded)
    {
        return outcome(Succeeded, jobs_own);
    }
    if failure.is_none() || last.is_none() || had_disruption {
        match has_seen_every_pod(item, job, inputs) {
            Ok(true) => {}
            Err(Hold::Waiting(unreadable)) => return outcome(Unconfirmed, unreadable),
            _ => return outcome(Unconfirmed, unconfirmed),
        }
    }

    let retries = observed.retries(item.spec);
    let is_within_limit = attempts.failures(job) <= retries.backoff_limit;
    let is_by_a_pod =
        failure.is_none() || [BACKOFF_LIMIT_EXCEEDED, "PodFailurePolicy"].contains(&&*end.reason);
    let out_of_retries = |cause| held(observed, item).or_else(|| outcome(Failed, cause));
    match last {
        Some(last) if is_by_a_pod && is_disrupted(last) => {
            match (retries.allow_a_rerun(), is_within_limit) {
                (true, true) => outcome(Rerun, disrupted(last, "the job runs again")),
                (true, false) => out_of_retries(disrupted(
                    last,
                    "earlier failures have used up backoffLimit",
                )),
                (false, _) => out_of_retries(disrupted(last, NO_RERUN_ADVICE)),
            }
        }
        _ if failure.is_none() => {
            let message = format!(
                "Job {} is complete, but its pod is gone, so it may have been evicted before its work was done",
                job.name()
            );
            outcome(Failed, Cause::new("ResultUnknown", message))
        }
        // The Job has counted a disruption as an attempt.
        _ if end.reason == BACKOFF_LIMIT_EXCEEDED && had_disruption && is_within_limit => outcome(
            Rerun,
            Cause::new(
                "BackOff",
                "a disruption uses up no attempt, so the job runs again",
            ),
        ),
        _ if end.reason == BACKOFF_LIMIT_EXCEEDED && had_disruption => out_of_retries(jobs_own),
        // The kubelet evicts a pod that exceeds its own storage limit. That is no disruption.
        Some(last) if last.reason == "Evicted" => {
            outcome(Failed, Cause::new(&last.reason, &last.message))
        }
        _ => outcome(Failed, jobs_own),
    }
}

/// The outcome of a job that seems to have no retry left, if that cannot be known now.
fn held(observed: &Observed, item: &Item<'_>) -> Option<Outcome> {
    let missing = observed.why_retries_are_unknown(item.spec)?;
    let message = format!(
        "cannot tell whether the job may run again: {}",
        missing.message
    );
    Some(Outcome {
        kind: OutcomeKind::RetriesUnknown,
        cause: Cause::new(&missing.reason, message),
        time: None,
    })
}

/// The cause of a job whose `attempt` was disrupted, with what follows from that.
pub(crate) fn disrupted(attempt: &PodStatus, consequence: &str) -> Cause {
    let detail = attempt.message.trim_end_matches('.');
    Cause::new(
        &attempt.reason,
        format!(
            "pod {} was disrupted ({detail}); {consequence}",
            attempt.name
        ),
    )
}

/// The watch of pods may lag behind that of Jobs. A Job that has ended makes no more pods, so an old
/// answer still holds.
fn has_seen_every_pod<'a>(
    item: &Item<'a>,
    job: &'a JobView,
    inputs: &Inputs,
) -> Result<bool, Hold> {
    let is_seen = |name: &str| {
        item.pods_of(job).any(|pod| pod.name() == name)
            || item
                .entry()
                .is_some_and(|entry| entry.pod_statuses.iter().any(|known| known.name == name))
    };
    let found = inputs.get(Query::PodsOfJob(job.uid_str().to_owned()))?;
    Ok(found.iter().all(|pod| is_seen(pod.name())))
}

/// Someone has deleted the Job before its result was stored, and our finalizer has kept its pod.
fn of_pod_without_job(observed: &Observed, item: &Item<'_>) -> Option<Outcome> {
    let pod = item.pods_of_run().next_back()?;
    if !pod.is_finished() || !pod.has_finalizer(POD_FINALIZER) {
        return None;
    }
    let attempts = Attempts::of(item);
    let last = attempts
        .last()
        .filter(|last| last.name == pod.name() && !is_disruption(&last.reason))?;
    let kind = match last.phase {
        PodPhase::Succeeded => OutcomeKind::Succeeded,
        _ if attempts.own_failures() <= observed.retries(item.spec).backoff_limit => return None,
        _ => match held(observed, item) {
            Some(held) => return Some(held),
            None => OutcomeKind::Failed,
        },
    };
    let message = format!(
        "Job {} was deleted, and this is the result of its pod {}",
        item.child_name, last.name
    );
    Some(Outcome {
        kind,
        cause: Cause::new("JobDeleted", message),
        time: last.end_time.clone(),
    })
}

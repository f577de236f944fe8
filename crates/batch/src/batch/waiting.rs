//! Finds out what a job that has a Job is waiting for, and when that wait times out.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! The job's *entry* is its item in `status.jobStatuses`, and an *attempt* is the entry's record of one pod.

use drover_core::{
    conditions::{self, Cause},
    job::JobView,
    meta::MetaExt,
    pod::{Failure, Phase, PodView, RestartPolicy},
};
use jiff::Timestamp;

use super::{attempts::Attempts, item::Item, outcome::disruption_cause};
use crate::{
    model::time::add_seconds,
    reasons::{self, FINISHING, SCHEDULING_GATED, STARTING, SUSPENDED, is_disruption},
};

/// If a Job has no pod after this long, the API server is probably refusing the pod.
const NO_POD_SECONDS: i64 = 30;
const KUEUE_QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

/// What the job is waiting for. Returns `None` while its first container is running in a ready pod.
pub(super) fn cause(
    item: &Item<'_>,
    job: &JobView,
    attempts: &Attempts<'_>,
    now: Timestamp,
) -> Option<Cause> {
    let name = job.name();
    let starting = || Cause::new(STARTING, format!("waiting for Job {name} to create a pod"));
    let pod = item.pods_of(job).next_back();
    let has_succeeded = pod.is_some_and(|pod| pod.status.phase == Phase::Succeeded);
    let unfinished_pod = pod.filter(|pod| !pod.is_finished());
    let cause = match (attempts.of_job(job).next_back(), unfinished_pod) {
        _ if job.spec.suspend => suspended(job),
        (Some(last), Some(_)) if is_disruption(&last.reason) => {
            disruption_cause(last, "waiting for it to end")
        }
        // The job stays Waiting until its Job has a `startTime`, so that the entry gets its new
        // phase and its `startTime` in one write.
        (_, Some(_)) if job.status.active == 0 && job.status.start_time.is_none() => starting(),
        (_, Some(pod)) => return of_unfinished_pod(pod, job),
        (Some(last), None) if last.reason == SUSPENDED => starting(),
        (Some(last), None) if is_disruption(&last.reason) => {
            let consequence = format!("waiting for Job {name} to replace it or to end");
            disruption_cause(last, &consequence)
        }
        _ if job.failure().is_some() || has_succeeded => finishing(job),
        (Some(last), None) => {
            let pod = &last.name;
            let message = format!("pod {pod} has failed; waiting for Job {name} to try again");
            Cause::new(reasons::BACK_OFF, message)
        }
        // The watch of pods lags behind the watch of Jobs.
        (None, None) if job.status.ready > 0 => return None,
        (None, None) if no_pod_deadline(item).is_some_and(|time| time <= now) => Cause::new(
            reasons::NO_POD,
            format!(
                "Job {name} has created no pod: a quota, a policy or a missing service account may prevent it, \
                 and the Job's events say which"
            ),
        ),
        (None, None) => starting(),
    };
    Some(cause)
}

fn suspended(job: &JobView) -> Cause {
    let name = job.name();
    let message = match job.label(KUEUE_QUEUE_LABEL) {
        Some(queue) => format!("waiting for Kueue to admit Job {name} from the queue {queue}"),
        None => format!("waiting for Job {name} to be resumed"),
    };
    Cause::new(SUSPENDED, message)
}

fn finishing(job: &JobView) -> Cause {
    Cause::new(FINISHING, format!("waiting for Job {} to end", job.name()))
}

fn of_unfinished_pod(pod: &PodView, job: &JobView) -> Option<Cause> {
    let (name, first) = (pod.name(), &job.spec.first_container);
    match pod.container_status(first).map(|status| &status.state) {
        Some(state) if state.terminated.is_some() => {
            let containers = pod.status.container_statuses.iter();
            let running = containers.filter(|status| status.state.terminated.is_none());
            let others = running
                .map(|status| &*status.name)
                .collect::<Vec<_>>()
                .join(", ");
            if others.is_empty() {
                return Some(finishing(job));
            }
            let message = format!(
                "container {first} of pod {name} has ended; waiting for these to end too: {others}"
            );
            Some(Cause::new(reasons::CONTAINERS_STILL_RUNNING, message))
        }
        Some(state) if state.is_running() && pod.is_ready() => None,
        Some(state) if state.is_running() => {
            let message = format!("pod {name} has started, and is not ready");
            Some(Cause::new(reasons::POD_NOT_READY, message))
        }
        _ => Some(why_not_started(pod)),
    }
}

fn why_not_started(pod: &PodView) -> Cause {
    let not_started = format!("pod {} has not started", pod.name());
    let failure = Failure::of(pod);
    // `PodView` keeps the condition `PodScheduled` only while the condition is not true.
    let unscheduled = conditions::find(&pod.status.conditions, "PodScheduled");
    let why = failure
        .as_ref()
        .map(|failure| (&failure.reason, &failure.message));
    match why.or(unscheduled.map(|condition| (&condition.reason, &condition.message))) {
        Some((reason, message)) if !reason.is_empty() => {
            Cause::new(reason, format!("{not_started}: {message}"))
        }
        _ => Cause::new(STARTING, not_started),
    }
}

/// When a job whose Job has created no pod gets the reason `NoPod`.
pub(super) fn no_pod_deadline(item: &Item<'_>) -> Option<Timestamp> {
    let job = item.current_job()?;
    if job.status.active != 0 || item.pods_of(job).next().is_some() {
        return None;
    }
    let created = job.metadata.creation_timestamp.as_ref();
    add_seconds(job.status.start_time.as_ref().or(created)?, NO_POD_SECONDS)
}

/// When the job exceeds `spec.startTimeoutSeconds` if its pod has not started, and why the pod has not.
///
/// Only the time that a pod waits for a node, an image or a volume counts. A Job that is suspended or cannot
/// create its pod, and a pod with a scheduling gate, are waiting for a queue or a quota.
pub(super) fn start_deadline(item: &Item<'_>) -> Option<(Timestamp, Cause)> {
    let timeout = item.observed.batch.spec.start_timeout_seconds?;
    let job = item.current_job()?;
    let pod = item.pods_of(job).next_back()?;
    let is_ending = item.has_result_from(job) || pod.is_finished() || pod.is_terminating();
    if job.status.ready != 0 || job.spec.suspend || is_ending {
        return None;
    }
    let is_sidecar = |name: &str| {
        let mut inits = pod.spec.init_containers.iter();
        inits.any(|init| init.name == name && init.restart_policy == Some(RestartPolicy::Always))
    };
    let inits = pod.status.init_container_statuses.iter();
    let inits: Vec<_> = inits.filter(|init| !is_sidecar(&init.name)).collect();
    let first = pod.container_status(&job.spec.first_container);
    let is_working = first
        .is_some_and(|first| first.state.is_running() || first.state.terminated.is_some())
        || inits.iter().any(|init| init.state.is_running());
    let why = why_not_started(pod);
    // A pod does not show when its gate was removed. The controller records that moment in the entry's
    // `startTime`, so there is no deadline until the entry has been updated.
    let is_gated = why.reason == SCHEDULING_GATED
        || item
            .entry()
            .is_some_and(|entry| entry.reason == SCHEDULING_GATED);
    if is_working || is_gated {
        return None;
    }
    let since = inits
        .iter()
        .filter_map(|init| init.state.terminated.as_ref()?.finished_at.as_ref())
        .chain(&pod.metadata.creation_timestamp)
        .chain(item.entry().and_then(|entry| entry.start_time.as_ref()))
        .max()?;
    Some((add_seconds(since, timeout)?, why))
}

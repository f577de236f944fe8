//! Finds out what a job that has a Job is waiting for, and when that wait times out.

use drover_core::{
    conditions::{self, Cause},
    job::JobView,
    meta::MetaExt,
    pod::{ContainerStatus, Failure, Phase, PodView, RestartPolicy},
};
use jiff::Timestamp;

use super::{attempts::Attempts, item::Item, observe::Observed, outcome::disrupted};
use crate::{
    model::time::after,
    reasons::{self, FINISHING, SCHEDULING_GATED, STARTING, SUSPENDED, is_disruption},
};

/// If a Job has no pod after this long, the API server is probably refusing the pod.
const NO_POD_SECONDS: i64 = 30;

/// What the job is waiting for. Returns `None` while its first container is running in a ready pod.
pub(super) fn cause<'a>(
    item: &Item<'a>,
    job: &'a JobView,
    attempts: &Attempts<'_>,
    now: Timestamp,
) -> Option<Cause> {
    let name = job.name();
    if job.spec.suspend {
        return Some(Cause::new(
            SUSPENDED,
            format!("waiting for Job {name} to be resumed"),
        ));
    }
    let pod = item.pods_of(job).next_back();
    let cause = match (
        attempts.of_job(job).next_back(),
        pod.filter(|pod| !pod.is_finished()),
    ) {
        (Some(last), Some(_)) if is_disruption(&last.reason) => {
            disrupted(last, "waiting for it to end")
        }
        // The job stays Waiting until its Job has a `startTime`, so that the entry gets both in one change.
        (_, Some(_)) if job.status.active == 0 && job.status.start_time.is_none() => starting(job),
        (_, Some(pod)) => return of_unfinished_pod(pod, job),
        (Some(last), None) if last.reason == SUSPENDED => starting(job),
        (Some(last), None) if is_disruption(&last.reason) => disrupted(
            last,
            &format!("waiting for Job {name} to replace it or to end"),
        ),
        _ if job.failure().is_some()
            || pod.is_some_and(|pod| pod.status.phase == Phase::Succeeded) =>
        {
            finishing(job)
        }
        (Some(last), None) => Cause::new(
            reasons::BACK_OFF,
            format!(
                "pod {} has failed; waiting for Job {name} to try again",
                last.name
            ),
        ),
        // The watch of pods lags behind the watch of Jobs.
        (None, None) if job.status.ready > 0 => return None,
        (None, None) if no_pod_deadline(item).is_some_and(|time| time <= now) => Cause::new(
            reasons::NO_POD,
            format!(
                "Job {name} has created no pod: a quota, a policy or a missing service account may prevent it, \
                 and the Job's events say which"
            ),
        ),
        (None, None) => starting(job),
    };
    Some(cause)
}

fn starting(job: &JobView) -> Cause {
    Cause::new(
        STARTING,
        format!("waiting for Job {} to create a pod", job.name()),
    )
}

fn finishing(job: &JobView) -> Cause {
    Cause::new(FINISHING, format!("waiting for Job {} to end", job.name()))
}

fn of_unfinished_pod(pod: &PodView, job: &JobView) -> Option<Cause> {
    let (name, first) = (pod.name(), &job.spec.first_container);
    let state = pod.container_status(first).map(|status| &status.state);
    if state.is_some_and(|state| state.terminated.is_some()) {
        let running = pod
            .status
            .container_statuses
            .iter()
            .filter(|status| status.state.terminated.is_none());
        let others = running
            .map(|status| &*status.name)
            .collect::<Vec<_>>()
            .join(", ");
        let message = format!(
            "container {first} of pod {name} has ended; waiting for these to end too: {others}"
        );
        return Some(if others.is_empty() {
            finishing(job)
        } else {
            Cause::new(reasons::CONTAINERS_STILL_RUNNING, message)
        });
    }
    if !state.is_some_and(|state| state.is_running()) {
        return Some(why_unstarted(pod));
    }
    (!pod.is_ready()).then(|| {
        Cause::new(
            reasons::POD_NOT_READY,
            format!("pod {name} has started, and is not ready"),
        )
    })
}

fn why_unstarted(pod: &PodView) -> Cause {
    let unscheduled = conditions::find(&pod.status.conditions, "PodScheduled");
    let why = Failure::of(pod)
        .map(|failure| (failure.reason, failure.message))
        .or_else(|| {
            unscheduled.map(|condition| (condition.reason.clone(), condition.message.clone()))
        });
    match why.filter(|(reason, _)| !reason.is_empty()) {
        Some((reason, message)) => Cause::new(
            reason,
            format!("pod {} has not started: {message}", pod.name()),
        ),
        None => Cause::new(STARTING, format!("pod {} has not started", pod.name())),
    }
}

/// When a job whose Job has created no pod gets the reason `NoPod`.
pub(super) fn no_pod_deadline(item: &Item<'_>) -> Option<Timestamp> {
    let job = item
        .current_job()
        .filter(|job| job.status.active == 0 && item.pods_of(job).next().is_none())?;
    let since = job
        .status
        .start_time
        .as_ref()
        .or(job.metadata.creation_timestamp.as_ref())?;
    after(since.0, NO_POD_SECONDS)
}

/// When the job exceeds `spec.startTimeoutSeconds` if its pod has not started, and why the pod has not.
///
/// Only the time that a pod waits by itself counts. A Job that is suspended or cannot create its pod, and a
/// pod with a scheduling gate, are waiting for a queue or a quota.
pub(super) fn start_deadline(observed: &Observed, item: &Item<'_>) -> Option<(Timestamp, Cause)> {
    let timeout = observed.batch.spec.start_timeout_seconds?;
    let job = item
        .current_job()
        .filter(|job| job.status.ready == 0 && !job.spec.suspend && !item.is_concluded_by(job))?;
    let pod = item
        .pods_of(job)
        .next_back()
        .filter(|pod| !pod.is_finished() && !pod.is_terminating())?;
    let is_sidecar = |name: &str| {
        let mut inits = pod.spec.init_containers.iter();
        inits.any(|init| init.name == name && init.restart_policy == Some(RestartPolicy::Always))
    };
    let init_statuses = || {
        pod.status
            .init_container_statuses
            .iter()
            .filter(|init| !is_sidecar(&init.name))
    };
    let has_started =
        |status: &ContainerStatus| status.state.is_running() || status.state.terminated.is_some();
    let is_working = pod
        .container_status(&job.spec.first_container)
        .is_some_and(has_started)
        || init_statuses().any(|init| init.state.is_running());
    let why = why_unstarted(pod);
    // A pod does not show when its gate was removed, so the timeout waits until the entry's `startTime` does.
    let is_gated = why.reason == SCHEDULING_GATED
        || item.entry().is_some_and(|it| it.reason == SCHEDULING_GATED);
    if is_working || is_gated {
        return None;
    }
    let init_end_times =
        init_statuses().filter_map(|init| init.state.terminated.as_ref()?.finished_at.as_ref());
    let ungated_at = item.entry().and_then(|entry| entry.start_time.as_ref());
    let since = init_end_times
        .chain(&pod.metadata.creation_timestamp)
        .chain(ungated_at)
        .max()?;
    Some((after(since.0, timeout)?, why))
}

//! What a job waits for while it has a Job, and since when.

use drover_core::{
    conditions::{self, Cause},
    job::JobView,
    meta::MetaExt,
    pod::{ContainerStatus, Failure, Phase, PodView, RestartPolicy},
};
use jiff::Timestamp;

use crate::{
    attempts::Attempts,
    disruption::{SUSPENDED, is_disruption},
    item::Item,
    observe::{Observed, after},
    outcome::{FINISHING, disrupted},
};

pub(super) const STARTING: &str = "Starting";
pub(super) const SCHEDULING_GATED: &str = "SchedulingGated";
/// How long a Job may be without a pod before something is probably refusing the pod.
const NO_POD_SECONDS: i64 = 30;

/// What the job waits for; `None` while its work runs.
pub(super) fn cause<'a>(
    item: &Item<'a>,
    job: &'a JobView,
    attempts: &Attempts,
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
        // A job's phase and its `startTime` change together.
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
            "BackOff",
            format!(
                "pod {} has failed; waiting for Job {name} to try again",
                last.name
            ),
        ),
        // The watch of pods is behind that of Jobs.
        (None, None) if job.status.ready > 0 => return None,
        (None, None) if no_pod_at(item).is_some_and(|time| time <= now) => Cause::new(
            "NoPod",
            format!(
                "Job {name} has made no pod: a quota, a policy or a missing service account may be in the way, \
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
        format!("waiting for Job {} to make a pod", job.name()),
    )
}

fn finishing(job: &JobView) -> Cause {
    Cause::new(FINISHING, format!("waiting for Job {} to end", job.name()))
}

fn of_unfinished_pod(pod: &PodView, job: &JobView) -> Option<Cause> {
    let (name, work) = (pod.name(), &job.spec.first_container);
    let state = pod.container_status(work).map(|status| &status.state);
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
            "container {work} of pod {name} has ended; waiting for these to end too: {others}"
        );
        return Some(if others.is_empty() {
            finishing(job)
        } else {
            Cause::new("ContainersStillRunning", message)
        });
    }
    if !state.is_some_and(|state| state.is_running()) {
        return Some(why_unstarted(pod));
    }
    (!pod.is_ready()).then(|| {
        Cause::new(
            "PodNotReady",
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

/// When a Job that has made no pod is reported for that.
fn no_pod_at(item: &Item<'_>) -> Option<Timestamp> {
    let job = item
        .live_job()
        .filter(|job| job.status.active == 0 && item.pods_of(job).next().is_none())?;
    let since = job
        .status
        .start_time
        .as_ref()
        .or(job.metadata.creation_timestamp.as_ref())?;
    after(since.0, NO_POD_SECONDS)
}

/// When the job's pod is given up if it has not started, and why it has not.
///
/// Only a pod's own waiting counts. A Job that is suspended or refused a pod, and a pod behind a scheduling
/// gate, wait for their turn in a queue or a quota.
pub(super) fn start_deadline(observed: &Observed, item: &Item<'_>) -> Option<(Timestamp, Cause)> {
    let timeout = observed.batch.spec.start_timeout_seconds?;
    let job = item
        .live_job()
        .filter(|job| job.status.ready == 0 && !job.spec.suspend && !item.has_outcome(job))?;
    let pod = item
        .pods_of(job)
        .next_back()
        .filter(|pod| !pod.is_finished() && !pod.is_terminating())?;
    let is_sidecar = |name: &str| {
        let mut inits = pod.spec.init_containers.iter();
        inits.any(|init| init.name == name && init.restart_policy == Some(RestartPolicy::Always))
    };
    let setup = || {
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
        || setup().any(|init| init.state.is_running());
    let why = why_unstarted(pod);
    // The pod does not say when its gate opened. The entry's `startTime` does, once that is stored.
    let is_gated = why.reason == SCHEDULING_GATED
        || item.entry().is_some_and(|it| it.reason == SCHEDULING_GATED);
    if is_working || is_gated {
        return None;
    }
    let setup_ends =
        setup().filter_map(|init| init.state.terminated.as_ref()?.finished_at.as_ref());
    let admitted = item.entry().and_then(|entry| entry.start_time.as_ref());
    let since = setup_ends
        .chain(&pod.metadata.creation_timestamp)
        .chain(admitted)
        .max()?;
    Some((after(since.0, timeout)?, why))
}

/// The times at which the job's entry changes though nothing else does.
pub(crate) fn deadlines(
    observed: &Observed,
    item: &Item<'_>,
) -> impl Iterator<Item = Timestamp> + use<> {
    let deadlines = item.result().is_none().then(|| {
        [
            start_deadline(observed, item).map(|it| it.0),
            no_pod_at(item),
        ]
    });
    deadlines.into_iter().flatten().flatten()
}

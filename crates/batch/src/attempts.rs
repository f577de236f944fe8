//! A job's attempts. What was recorded of a pod outlives it.

use std::cmp::Ordering;

use drover_core::{
    job::JobView,
    meta::MetaExt,
    pod::{Failure, Phase, PodView},
};
use drover_runtime::spec::count_i32;

use crate::{
    api::{
        EARLIER_FAILURES_ANNOTATION, ExitCodeOperator, FailureAction, FailurePolicy, JobPhase,
        POD_FINALIZER, PodPhase, PodStatus,
    },
    disruption::is_disruption,
    item::{Item, predates_radixs_job},
    pod::JobPod,
};

/// The attempts of a job's present run, oldest first: those in the status, brought up to date.
pub(crate) struct Attempts {
    all: Vec<PodStatus>,
    /// The names of the pods that the present Job controls.
    pods_of_job: Vec<String>,
    own_failures: i32,
}

pub(crate) fn is_open(attempt: &PodStatus) -> bool {
    matches!(attempt.phase, PodPhase::Pending | PodPhase::Running)
}

/// Whether the stored status says all that is known of `pod`.
pub(crate) fn is_recorded(item: &Item<'_>, pod: &JobPod) -> bool {
    let recorded = item.entry().map_or(&[][..], |entry| &entry.pod_statuses);
    match recorded.iter().find(|known| known.name == pod.name()) {
        Some(known) if known.phase == PodPhase::Stopped => true,
        // The stored message may be shortened.
        Some(known) => {
            *known
                == PodStatus {
                    message: known.message.clone(),
                    ..updated(item, pod, Some(known), 0)
                }
        }
        None => was_dropped(recorded, pod),
    }
}

/// A pod that is older than the last attempt and not recorded was dropped to save room.
fn was_dropped(recorded: &[PodStatus], pod: &JobPod) -> bool {
    let has_dropped_some = recorded.first().is_some_and(|first| first.pod_index > 0);
    recorded.last().is_some_and(|last| {
        match pod.metadata.creation_timestamp.cmp(&last.creation_time) {
            Ordering::Less => true,
            Ordering::Equal => has_dropped_some && pod.name() < &*last.name,
            Ordering::Greater => false,
        }
    })
}

impl Attempts {
    pub(crate) fn of(item: &Item<'_>) -> Self {
        let mut attempts = item
            .entry()
            .map(|entry| entry.pod_statuses.clone())
            .unwrap_or_default();
        let job = item.live_job();
        // The Job was deleted to stop the job, which is no disruption.
        if job.is_none()
            && item.is_stop_requested()
            && item.pods_of_run().all(|pod| item.disruption(pod).is_some())
        {
            return Self::new(item, attempts);
        }
        attempts
            .sort_by(|a, b| (&a.creation_time, a.pod_index).cmp(&(&b.creation_time, b.pod_index)));
        let is_gone = |known: &PodStatus| item.pods.iter().all(|pod| pod.name() != known.name);
        // After a restart, Radix's operator also lists the pods of the run before, for as long as they exist.
        if let Some(job) = job {
            let listed = attempts.len();
            attempts.retain(|known| {
                !predates_radixs_job(known.creation_time.as_ref(), job)
                    || item.pods_of(job).any(|pod| pod.name() == known.name)
            });
            if attempts.len() < listed {
                attempts
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(known, index)| known.pod_index = index);
            }
        }
        for pod in item.pods_of_run() {
            let is_new = !was_dropped(&attempts, pod);
            let next_index = attempts
                .iter()
                .map(|known| known.pod_index.saturating_add(1))
                .max()
                .unwrap_or(0);
            match attempts.iter_mut().find(|known| known.name == pod.name()) {
                Some(known) if known.phase == PodPhase::Stopped => {}
                Some(known) => *known = updated(item, pod, Some(known), next_index),
                None if is_new => attempts.push(updated(item, pod, None, next_index)),
                None => {}
            }
        }

        let last = attempts.len().saturating_sub(1);
        for (position, known) in attempts
            .iter_mut()
            .enumerate()
            .filter(|(_, it)| is_open(it) && is_gone(it))
        {
            if item.result() == Some(JobPhase::Succeeded) && position == last {
                (known.phase, known.reason, known.message) =
                    (PodPhase::Succeeded, String::new(), String::new());
                continue;
            }
            known.phase = PodPhase::Failed;
            if !is_disruption(&known.reason) {
                (known.reason, known.message) = (
                    "PodNotFound".into(),
                    "the pod is gone, and its end was not seen".into(),
                );
            }
        }
        Self::new(item, attempts)
    }

    fn new(item: &Item<'_>, all: Vec<PodStatus>) -> Self {
        let count = |attempts: &[PodStatus]| {
            count_i32(
                attempts
                    .iter()
                    .filter(|attempt| is_own_failure(attempt, item.failure_policy)),
            )
        };
        // Only the stored count still knows which of the dropped attempts were failures.
        let dropped = all.first().map_or(0, |first| first.pod_index);
        let unlisted = item.entry().map_or(0, |entry| {
            entry.failed.saturating_sub(count(&entry.pod_statuses))
        });
        let pods = item
            .live_job()
            .into_iter()
            .flat_map(|job| item.pods_of(job));
        Self {
            own_failures: count(&all).saturating_add(unlisted.min(dropped).max(0)),
            pods_of_job: pods.map(|pod| pod.name().to_owned()).collect(),
            all,
        }
    }

    pub(crate) fn last(&self) -> Option<&PodStatus> {
        self.all.last()
    }

    /// Those that `job`, the present Job, has made. A run has several Jobs if a disruption has ended one.
    /// The times alone may mislead, as they can come from the clocks of different API servers.
    pub(crate) fn of_job<'a>(
        &'a self,
        job: &'a JobView,
    ) -> impl DoubleEndedIterator<Item = &'a PodStatus> {
        self.all.iter().filter(|attempt| {
            attempt.creation_time >= job.metadata.creation_timestamp
                || self.pods_of_job.contains(&attempt.name)
        })
    }

    /// How many have failed by themselves and count against `backoffLimit`, also among those dropped to save room.
    pub(crate) fn own_failures(&self) -> i32 {
        self.own_failures
    }

    /// How many count against `backoffLimit`: what the run's Jobs have counted, less the disruptions among that.
    pub(crate) fn failures(&self, job: &JobView) -> i32 {
        let earlier = job
            .json_annotation(EARLIER_FAILURES_ANNOTATION)
            .unwrap_or(0);
        let counted = job.status.failed.saturating_add(earlier);
        let disruptions = count_i32(
            self.of_job(job)
                .filter(|attempt| is_disruption(&attempt.reason)),
        );
        // A Job does not say which of the disruptions it has counted.
        counted
            .saturating_sub(disruptions)
            .max(self.own_failures().min(counted))
    }

    /// For an entry in `phase`. A job that has ended has no open attempt.
    pub(crate) fn into_statuses(mut self, phase: JobPhase) -> Vec<PodStatus> {
        for attempt in self.all.iter_mut().filter(|attempt| is_open(attempt)) {
            attempt.phase = match phase {
                JobPhase::Succeeded => PodPhase::Succeeded,
                JobPhase::Failed if is_disruption(&attempt.reason) => PodPhase::Failed,
                JobPhase::Failed | JobPhase::Stopped => PodPhase::Stopped,
                _ => attempt.phase,
            };
        }
        self.all
    }
}

/// Whether `attempt` has failed without a disruption, and no `Ignore` rule of `policy` skips it.
fn is_own_failure(attempt: &PodStatus, policy: Option<&FailurePolicy>) -> bool {
    // As in a Job, the first rule that matches applies, and none matches the exit code 0.
    let rule = policy
        .into_iter()
        .flat_map(|policy| &policy.rules)
        .find(|rule| {
            let codes = &rule.on_exit_codes;
            attempt.exit_code != 0
                && codes.values.contains(&attempt.exit_code)
                    == (codes.operator == ExitCodeOperator::In)
        });
    attempt.phase == PodPhase::Failed
        && !is_disruption(&attempt.reason)
        && rule.is_none_or(|rule| rule.action != FailureAction::Ignore)
}

/// What the status is to say of `pod`, of which it has said `known`.
fn updated(item: &Item<'_>, pod: &JobPod, known: Option<&PodStatus>, next_index: i32) -> PodStatus {
    // The deletion of a pod whose end is recorded changes nothing.
    let is_released =
        pod.is_finished() && pod.is_terminating() && !pod.has_finalizer(POD_FINALIZER);
    if let Some(known) = known.filter(|known| is_released && !is_open(known)) {
        return known.clone();
    }
    let container = item.job.map(|job| &job.spec.first_container).or(pod
        .spec
        .containers
        .first()
        .map(|it| &it.name));
    let (index, phase) = known.map_or((next_index, PodPhase::Pending), |known| {
        (known.pod_index, known.phase)
    });
    let mut status = describe(pod, container.map_or("", |name| name), index, phase);
    let seen_earlier = known.filter(|known| is_disruption(&known.reason));
    let seen_now = || {
        item.disruption(pod)
            .filter(|_| item.result() != Some(JobPhase::Succeeded))
    };
    let disruption = seen_earlier
        .map(|known| (known.reason.clone(), known.message.clone()))
        .or_else(|| seen_now().map(|cause| (cause.reason, cause.message)));
    if let Some(disruption) = disruption {
        (status.reason, status.message) = disruption;
        if status.phase == PodPhase::Succeeded {
            status.phase = PodPhase::Failed;
        }
    }
    status
}

/// Describes `pod` by its container `name`. `before` is the phase to keep while the pod's is unknown.
fn describe(pod: &PodView, name: &str, pod_index: i32, before: PodPhase) -> PodStatus {
    let mut status = PodStatus {
        name: pod.name().to_owned(),
        phase: match pod.status.phase {
            Phase::Pending => PodPhase::Pending,
            Phase::Running => PodPhase::Running,
            Phase::Succeeded => PodPhase::Succeeded,
            Phase::Failed => PodPhase::Failed,
            Phase::Unknown => before,
        },
        pod_index,
        exit_code: 0,
        restart_count: 0,
        image: pod
            .spec
            .containers
            .iter()
            .find(|container| container.name == name)
            .map(|container| container.image.clone())
            .unwrap_or_default(),
        image_id: String::new(),
        reason: String::new(),
        message: String::new(),
        creation_time: pod.metadata.creation_timestamp.clone(),
        start_time: None,
        end_time: None,
    };
    let mut has_own_exit = false;
    if let Some(container) = pod.container_status(name) {
        (status.restart_count, status.image_id) =
            (container.restart_count, container.image_id.clone());
        status.start_time = container.state.started_at().cloned();
        if let Some(exit) = &container.state.terminated {
            has_own_exit = exit.exit_code != 0 || !exit.reason.eq_ignore_ascii_case("Completed");
            status.phase = if has_own_exit {
                PodPhase::Failed
            } else {
                PodPhase::Succeeded
            };
            let preface = (exit.reason == "OOMKilled").then_some("Out of memory.");
            let lines: Vec<_> = preface
                .into_iter()
                .chain([&*exit.message])
                .filter(|it| !it.is_empty())
                .collect();
            (status.reason, status.message) = (exit.reason.clone(), lines.join("\n"));
            (status.exit_code, status.end_time) = (exit.exit_code, exit.finished_at.clone());
        } else if let Some(wait) = &container.state.waiting {
            (status.phase, status.reason, status.message) =
                (PodPhase::Pending, wait.reason.clone(), wait.message.clone());
        } else if container.state.is_running() {
            status.phase = PodPhase::Running;
        }
    } else if let Some(latest) = pod
        .status
        .conditions
        .iter()
        .max_by_key(|condition| &condition.last_transition_time)
    {
        (status.reason, status.message) = (latest.reason.clone(), latest.message.clone());
    }

    // The cause may lie outside the container: a time limit, an eviction, or another container.
    let has_failed = pod.status.phase == Phase::Failed;
    let is_outside = if has_failed {
        !(has_own_exit && pod.status.reason.is_empty())
    } else {
        status.reason == "PodInitializing"
    };
    if let Some(failure) = Failure::of(pod).filter(|_| is_outside) {
        (status.reason, status.message) = (failure.reason, failure.message);
    }
    // A container's state may lag behind the end of its pod, or never be reported.
    match pod.status.phase {
        Phase::Failed => status.phase = PodPhase::Failed,
        Phase::Succeeded => status.phase = PodPhase::Succeeded,
        _ => {}
    }
    status
}

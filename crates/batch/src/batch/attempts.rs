//! The attempts of a job. The status keeps an attempt after its pod is gone.

use std::cmp::Ordering;

use drover_api::batch::{
    EARLIER_FAILURES_ANNOTATION, ExitCodeOperator, FailureAction, FailurePolicy, JobPhase,
    POD_FINALIZER, PodPhase, PodStatus,
};
use drover_core::{
    job::JobView,
    meta::MetaExt,
    pod::{Failure, Phase, PodView},
};
use drover_runtime::spec::count_i32;

use super::item::Item;
use crate::{
    radix::takeover,
    reasons::{self, is_disruption},
};

/// The attempts of a job's current run, oldest first: those in the status, updated from the pods.
pub(super) struct Attempts<'a> {
    all: Vec<PodStatus>,
    /// The names of the pods that the current Job controls.
    pods_of_job: Vec<&'a str>,
    own_failures: i32,
}

pub(super) fn is_unfinished(attempt: &PodStatus) -> bool {
    matches!(attempt.phase, PodPhase::Pending | PodPhase::Running)
}

/// Whether the stored status holds everything that is known about `pod`.
pub(super) fn is_stored(item: &Item<'_>, pod: &PodView) -> bool {
    let stored = item.stored_attempts();
    match stored.iter().find(|known| known.name == pod.name()) {
        Some(known) if known.phase == PodPhase::Stopped => true,
        // The stored message may be shortened.
        Some(known) => {
            *known
                == PodStatus {
                    message: known.message.clone(),
                    ..updated(item, pod, Some(known), 0)
                }
        }
        None => was_dropped(stored, pod),
    }
}

/// Whether `pod`, which is not among `attempts`, was dropped from the status to save room. That is the case
/// if it is older than the last attempt.
fn was_dropped(attempts: &[PodStatus], pod: &PodView) -> bool {
    let has_dropped_some = attempts.first().is_some_and(|first| first.pod_index > 0);
    attempts.last().is_some_and(|last| {
        match pod.metadata.creation_timestamp.cmp(&last.creation_time) {
            Ordering::Less => true,
            Ordering::Equal => has_dropped_some && pod.name() < &*last.name,
            Ordering::Greater => false,
        }
    })
}

/// Ends the unfinished attempts whose pods no longer exist.
fn end_attempts_without_pod(item: &Item<'_>, attempts: &mut [PodStatus]) {
    let count = attempts.len();
    for (attempt, number) in attempts.iter_mut().zip(1..) {
        if !is_unfinished(attempt) || item.pods.iter().any(|pod| pod.name() == attempt.name) {
            continue;
        }
        if item.result() == Some(JobPhase::Succeeded) && number == count {
            (attempt.phase, attempt.reason, attempt.message) =
                (PodPhase::Succeeded, String::new(), String::new());
            continue;
        }
        attempt.phase = PodPhase::Failed;
        if !is_disruption(&attempt.reason) {
            attempt.reason = reasons::POD_NOT_FOUND.into();
            attempt.message = "the pod is gone, and its end was not seen".into();
        }
    }
}

impl<'a> Attempts<'a> {
    pub(super) fn of(item: &Item<'a>) -> Self {
        let mut attempts = item.stored_attempts().to_vec();
        let job = item.current_job();
        let pods_of_job: Vec<_> = job
            .into_iter()
            .flat_map(|job| item.pods_of(job))
            .map(|pod| pod.name())
            .collect();
        // The controller has deleted the Job to stop the job, and that is not a disruption.
        if job.is_none()
            && item.is_stop_requested()
            && item.pods_of_run().all(|pod| item.disruption(pod).is_some())
        {
            return Self::new(item, attempts, pods_of_job);
        }
        attempts
            .sort_by(|a, b| (&a.creation_time, a.pod_index).cmp(&(&b.creation_time, b.pod_index)));
        if let Some(job) = job {
            takeover::remove_attempts_of_previous_run(&mut attempts, job, &pods_of_job);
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
        end_attempts_without_pod(item, &mut attempts);
        Self::new(item, attempts, pods_of_job)
    }

    fn new(item: &Item<'a>, all: Vec<PodStatus>, pods_of_job: Vec<&'a str>) -> Self {
        let count = |attempts: &[PodStatus]| {
            count_i32(
                attempts
                    .iter()
                    .filter(|attempt| is_own_failure(attempt, item.failure_policy())),
            )
        };
        // Only the stored count shows how many of the dropped attempts were failures.
        let dropped = all.first().map_or(0, |first| first.pod_index);
        let unlisted = item.entry().map_or(0, |entry| {
            entry.failed.saturating_sub(count(&entry.pod_statuses))
        });
        Self {
            own_failures: count(&all).saturating_add(unlisted.min(dropped).max(0)),
            pods_of_job,
            all,
        }
    }

    pub(super) fn last(&self) -> Option<&PodStatus> {
        self.all.last()
    }

    /// The attempts of `job`, which is the current Job. A run has several Jobs if a disruption has ended one.
    /// Creation times alone are not enough, because they can come from the clocks of different API servers.
    pub(super) fn of_job(&self, job: &JobView) -> impl DoubleEndedIterator<Item = &PodStatus> {
        self.all.iter().filter(|attempt| {
            attempt.creation_time >= job.metadata.creation_timestamp
                || self.pods_of_job.contains(&&*attempt.name)
        })
    }

    /// How many attempts have failed by themselves and count against `backoffLimit`, including dropped attempts.
    pub(super) fn own_failures(&self) -> i32 {
        self.own_failures
    }

    /// How many attempts count against `backoffLimit`: the failures that the run's Jobs have counted, minus the
    /// disruptions among them.
    pub(super) fn failures(&self, job: &JobView) -> i32 {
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

    /// The `podStatuses` of an entry in `phase`. A job that has ended has no unfinished attempt.
    pub(super) fn to_statuses(&self, phase: JobPhase) -> Vec<PodStatus> {
        let mut statuses = self.all.clone();
        for attempt in statuses.iter_mut().filter(|attempt| is_unfinished(attempt)) {
            attempt.phase = match phase {
                JobPhase::Succeeded => PodPhase::Succeeded,
                JobPhase::Failed if is_disruption(&attempt.reason) => PodPhase::Failed,
                JobPhase::Failed | JobPhase::Stopped => PodPhase::Stopped,
                _ => attempt.phase,
            };
        }
        statuses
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

/// The attempt for `pod`. `known` is its stored attempt, and `next_index` is its index if it has none.
fn updated(
    item: &Item<'_>,
    pod: &PodView,
    known: Option<&PodStatus>,
    next_index: i32,
) -> PodStatus {
    // Once the end of a pod is stored and its finalizer is removed, its deletion changes nothing.
    let is_released =
        pod.is_finished() && pod.is_terminating() && !pod.has_finalizer(POD_FINALIZER);
    if let Some(known) = known.filter(|known| is_released && !is_unfinished(known)) {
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
    let seen_now = || match item.result() {
        Some(JobPhase::Succeeded) => None,
        _ => item.disruption(pod),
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

/// Describes `pod` by its container `name`. `last_phase` is kept while the pod's phase is Unknown.
fn describe(pod: &PodView, name: &str, pod_index: i32, last_phase: PodPhase) -> PodStatus {
    let mut status = PodStatus {
        name: pod.name().to_owned(),
        phase: match pod.status.phase {
            Phase::Pending => PodPhase::Pending,
            Phase::Running => PodPhase::Running,
            Phase::Succeeded => PodPhase::Succeeded,
            Phase::Failed => PodPhase::Failed,
            Phase::Unknown => last_phase,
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
    let mut has_container_failed = false;
    if let Some(container) = pod.container_status(name) {
        (status.restart_count, status.image_id) =
            (container.restart_count, container.image_id.clone());
        status.start_time = container.state.started_at().cloned();
        if let Some(exit) = &container.state.terminated {
            has_container_failed =
                exit.exit_code != 0 || !exit.reason.eq_ignore_ascii_case("Completed");
            status.phase = if has_container_failed {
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
        !(has_container_failed && pod.status.reason.is_empty())
    } else {
        status.reason == "PodInitializing"
    };
    if is_outside && let Some(failure) = Failure::of(pod) {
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

//! Computes a job's `podStatuses`, and counts its failures.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! An *attempt* is the record of one pod in `podStatuses`, and stays there after the pod is gone. A *run* is a
//! job's execution for one value of its `restart` field. A pod is *disrupted* if something outside it ends it,
//! such as an eviction.

use std::cmp::Ordering;

use drover_api::batch::{
    EARLIER_FAILURES_ANNOTATION, ExitCodeOperator, FailureAction, FailureRule, JobPhase,
    POD_FINALIZER, PodPhase, PodStatus,
};
use drover_core::{
    conditions::Cause,
    job::JobView,
    meta::MetaExt,
    pod::{ContainerState, ContainerStatus, Failure, Phase, PodView, Terminated},
};
use drover_runtime::spec::count_i32;

use super::{item::Item, memory};
use crate::{
    model::pod::is_unfinished,
    radix::takeover,
    reasons::{self, is_disruption},
};

/// The attempts of a job's current run, oldest first: those in the status, updated from the pods.
pub(super) struct Attempts<'a> {
    all: Vec<PodStatus>,
    /// The names of the pods that the current Job controls.
    pods_of_job: Vec<&'a str>,
    /// How many attempts have failed without a disruption and count against `backoffLimit`. That includes the
    /// attempts that were dropped from the status to save room.
    pub(super) undisrupted_failures: i32,
    /// The memory for the next Job, if the last attempt ran out of memory and the job can get more.
    pub(super) raised_memory: Option<String>,
}

/// Whether the stored status holds everything that is known about `pod`.
pub(super) fn is_stored<'a>(item: &Item<'a>, pod: &'a PodView) -> bool {
    let Some(stored) = item.stored_attempt(pod.name()) else {
        return was_dropped(item.stored_attempts(), pod);
    };
    let mut current = attempt_for(item, pod, Some(stored));
    // The stored message may be shortened, so it is not compared.
    current.message.clone_from(&stored.message);
    stored.phase == PodPhase::Stopped || current == *stored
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
            attempt.phase = PodPhase::Succeeded;
            (attempt.reason, attempt.message) = Default::default();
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
        let pods = job.into_iter().flat_map(|job| item.pods_of(job));
        let pods_of_job: Vec<_> = pods.map(|pod| pod.name()).collect();
        // The controller has deleted the Job to stop the job, and that is not a disruption.
        if job.is_none()
            && item.is_stop_requested()
            && item.pods_of_run().all(|pod| item.disruption(pod).is_some())
        {
            return Self::new(item, attempts, pods_of_job);
        }
        attempts.sort_by_key(|attempt| (attempt.creation_time.clone(), attempt.pod_index));
        if let Some(job) = job {
            takeover::remove_attempts_of_previous_run(&mut attempts, job, &pods_of_job);
        }
        for pod in item.pods_of_run() {
            if let Some(known) = attempts.iter_mut().find(|known| known.name == pod.name()) {
                if known.phase != PodPhase::Stopped {
                    *known = attempt_for(item, pod, Some(known));
                }
            } else if !was_dropped(&attempts, pod) {
                let last_index = attempts.iter().map(|known| known.pod_index).max();
                let mut attempt = attempt_for(item, pod, None);
                attempt.pod_index = last_index.map_or(0, |index| index.saturating_add(1));
                attempts.push(attempt);
            }
        }
        end_attempts_without_pod(item, &mut attempts);
        Self::new(item, attempts, pods_of_job)
    }

    fn new(item: &Item<'a>, all: Vec<PodStatus>, pods_of_job: Vec<&'a str>) -> Self {
        // Whether a kill for lack of memory counts depends on the memory left to give, so `failures` decides that.
        let may_raise_memory = item.observed.batch.spec.on_out_of_memory.is_some();
        let counts = |attempt: &&PodStatus| {
            is_undisrupted_failure(attempt, item.failure_rules())
                && !(may_raise_memory && attempt.reason == reasons::OOM_KILLED)
        };
        let failures_in = |attempts: &[PodStatus]| count_i32(attempts.iter().filter(counts));
        // Only the stored count shows how many of the dropped attempts were failures.
        let stored_count = item.entry().map_or(0, |entry| entry.failed);
        let unlisted = stored_count.saturating_sub(failures_in(item.stored_attempts()));
        let dropped = all.first().map_or(0, |first| first.pod_index);
        Self {
            undisrupted_failures: failures_in(&all).saturating_add(unlisted.min(dropped).max(0)),
            raised_memory: all.last().and_then(|last| memory::raised(item, last)),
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

    /// How many attempts of `job` were disrupted.
    pub(super) fn disruptions(&self, job: &JobView) -> i32 {
        count_i32(
            self.of_job(job)
                .filter(|attempt| is_disruption(&attempt.reason)),
        )
    }

    /// How many attempts count against `backoffLimit`: the failures that the run's Jobs have counted, minus the
    /// disruptions among them, and minus an attempt that is repeated with more memory.
    pub(super) fn failures(&self, job: &JobView) -> i32 {
        let earlier = job.json_annotation(EARLIER_FAILURES_ANNOTATION);
        let counted = job.status.failed.saturating_add(earlier.unwrap_or(0));
        // A Job does not say which of the disruptions it has counted.
        let at_least = self.undisrupted_failures.min(counted);
        let free = self.disruptions(job) + i32::from(self.raised_memory.is_some());
        counted.saturating_sub(free).max(at_least)
    }

    /// The `podStatuses` of a job in `phase`. A job that has ended has no unfinished attempt.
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

/// Whether `attempt` has failed without a disruption, and no `Ignore` rule among `rules` skips it.
fn is_undisrupted_failure(attempt: &PodStatus, rules: &[FailureRule]) -> bool {
    // As in a Job, the first rule that matches applies, and none matches the exit code 0.
    let rule = rules.iter().find(|rule| {
        let is_listed = rule.on_exit_codes.values.contains(&attempt.exit_code);
        attempt.exit_code != 0 && is_listed == (rule.on_exit_codes.operator == ExitCodeOperator::In)
    });
    attempt.phase == PodPhase::Failed
        && !is_disruption(&attempt.reason)
        && rule.is_none_or(|rule| rule.action != FailureAction::Ignore)
}

/// The attempt for `pod`, which describes the Job's first container. `known` is the pod's attempt so far.
fn attempt_for<'a>(item: &Item<'a>, pod: &'a PodView, known: Option<&PodStatus>) -> PodStatus {
    // Once the end of a pod is stored and its finalizer is removed, its deletion changes nothing.
    let is_cleaned_up =
        pod.is_finished() && pod.is_terminating() && !pod.has_finalizer(POD_FINALIZER);
    if let Some(known) = known.filter(|known| is_cleaned_up && !is_unfinished(known)) {
        return known.clone();
    }
    let name = item.first_container(pod);
    let spec = pod.spec.containers.iter().find(|spec| spec.name == name);
    let unreported = ContainerStatus::default();
    let container = pod.container_status(name).unwrap_or(&unreported);
    let exit = container.state.terminated.as_ref();
    let disruption = match known {
        Some(known) if is_disruption(&known.reason) => {
            Some(Cause::new(&known.reason, &known.message))
        }
        _ if item.result() == Some(JobPhase::Succeeded) => None,
        _ => item.disruption(pod),
    };
    let last_phase = known.map_or(PodPhase::Pending, |known| known.phase);
    let phase = match phase_of(pod, &container.state).unwrap_or(last_phase) {
        PodPhase::Succeeded if disruption.is_some() => PodPhase::Failed,
        phase => phase,
    };
    let Cause { reason, message } = disruption.unwrap_or_else(|| cause_of(pod, name));
    PodStatus {
        name: pod.name().to_owned(),
        phase,
        pod_index: known.map_or(0, |known| known.pod_index),
        exit_code: exit.map_or(0, |exit| exit.exit_code),
        restart_count: container.restart_count,
        image: spec.map(|spec| spec.image.clone()).unwrap_or_default(),
        image_id: container.image_id.clone(),
        reason,
        message,
        creation_time: pod.metadata.creation_timestamp.clone(),
        start_time: container.state.started_at().cloned(),
        end_time: exit.and_then(|exit| exit.finished_at.clone()),
    }
}

/// The phase of an attempt whose container is in `state`. Returns `None` if neither the container
/// nor the pod shows a phase.
fn phase_of(pod: &PodView, state: &ContainerState) -> Option<PodPhase> {
    Some(match (pod.status.phase, &state.terminated) {
        // A container's state may lag behind the end of its pod, or never be reported.
        (Phase::Failed, _) => PodPhase::Failed,
        (Phase::Succeeded, _) => PodPhase::Succeeded,
        (_, Some(exit)) if is_failure(exit) => PodPhase::Failed,
        (_, Some(_)) => PodPhase::Succeeded,
        _ if state.waiting.is_some() => PodPhase::Pending,
        _ if state.is_running() => PodPhase::Running,
        (Phase::Pending, _) => PodPhase::Pending,
        (Phase::Running, _) => PodPhase::Running,
        (Phase::Unknown, _) => return None,
    })
}

fn is_failure(exit: &Terminated) -> bool {
    exit.exit_code != 0 || !exit.reason.eq_ignore_ascii_case("Completed")
}

/// Why the container `name` of `pod` is waiting, or how it has ended. The cause is empty while it runs.
fn cause_of(pod: &PodView, name: &str) -> Cause {
    let state = pod.container_status(name).map(|status| &status.state);
    let exit = state.and_then(|state| state.terminated.as_deref());
    let waiting = state.and_then(|state| state.waiting.as_deref());
    let conditions = pod.status.conditions.iter();
    let latest = conditions.max_by_key(|condition| &condition.last_transition_time);
    let cause = match (exit, waiting, latest) {
        (Some(exit), ..) if exit.reason == reasons::OOM_KILLED => match &*exit.message {
            "" => Cause::new(&exit.reason, "Out of memory."),
            message => Cause::new(&exit.reason, format!("Out of memory.\n{message}")),
        },
        (Some(exit), ..) => Cause::new(&exit.reason, &exit.message),
        (_, Some(waiting), _) => Cause::new(&waiting.reason, &waiting.message),
        (.., Some(latest)) if state.is_none() => Cause::new(&latest.reason, &latest.message),
        _ => Cause::new("", ""),
    };
    // The cause may lie outside the container: a time limit, an eviction, or another container.
    let is_outside = match pod.status.phase {
        Phase::Failed => !(exit.is_some_and(is_failure) && pod.status.reason.is_empty()),
        _ => cause.reason == "PodInitializing",
    };
    if is_outside && let Some(failure) = Failure::of(pod) {
        return Cause::new(failure.reason, failure.message);
    }
    cause
}

//! How each task has ended: either its executor has reported the end, or its container has exited.

use std::collections::{BTreeMap, HashMap};

use drover_api::sandbox::BatchSandbox;
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, PodView},
    text::shorten,
};
use drover_executor::api::START_ERROR;

use super::{
    allocated_pods::AllocatedPods,
    executors::report::{ExecutorReport, TaskState},
    pods::SandboxPod,
    restarts,
};
use crate::{
    compat::task_counts,
    model::{
        allocation::MAX_POOLED,
        containers,
        state::{StateAnnotation, TaskOutcome},
    },
    reasons::{self, FAILED, POD_FAILED},
};

/// Further failures keep only their exit code, which limits the size of the annotation.
const FAILURES_WITH_MESSAGES: usize = 10;
/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 137;

/// The numbers of running, succeeded and failed tasks in the stored status.
pub(super) fn counted(sandbox: &BatchSandbox) -> [i32; 3] {
    sandbox.status.as_ref().map_or([0; 3], |status| {
        [status.task_running, status.task_succeed, status.task_failed]
    })
}

/// The outcome of each index that has one. `pods` holds the pods that are not terminating.
pub(super) fn collect(
    sandbox: &BatchSandbox,
    stored_state: &StateAnnotation,
    pods: &BTreeMap<usize, &SandboxPod>,
    allocated: Option<&AllocatedPods>,
    reports: &HashMap<String, ExecutorReport>,
) -> BTreeMap<usize, TaskOutcome> {
    // A pod that is being saved is not released.
    let releases =
        sandbox.spec.task_resource_policy_when_completed == "Release" && !sandbox.is_suspended();
    let mut inherited = task_counts::outcomes(if stored_state.uid.is_empty() {
        counted(sandbox)
    } else {
        [0; 3]
    });
    // `kubectl replace` drops the state annotation, and keeps the status.
    let was_over = releases
        && stored_state.uid.is_empty()
        && sandbox.status.as_ref().is_some_and(|status| {
            status.replicas == 0
                && status.task_succeed.saturating_add(status.task_failed) == sandbox.spec.replicas
        });
    let (mut outcomes, mut failure_count) = (BTreeMap::new(), 0);
    for index in 0..sandbox.replicas().min(MAX_POOLED) {
        let is_released = allocated.is_some_and(|allocated| allocated.is_released_at(index));
        let member = pods.get(&index).copied();
        let report = member.and_then(|member| reports.get(member.pod.uid_str()));
        let ended_with_container = || {
            if sandbox.is_suspended() || is_released {
                return None;
            }
            match allocated.and_then(|allocated| allocated.ended.get(&index)) {
                Some(pod) => killed(pod),
                None => member
                    .filter(|member| is_killed(sandbox, member, report))
                    .and_then(|member| killed(&member.pod)),
            }
        };
        let outcome = (stored_state.outcomes.get(&index).cloned())
            .or_else(ended_with_container)
            .or_else(|| reported(index, member?, report?))
            .or_else(|| (is_released || was_over).then(|| inherited.next())?);
        let Some(mut outcome) = outcome else { continue };
        if releases || is_released {
            outcome.pod.clear();
        }
        failure_count += usize::from(outcome.code != 0);
        if failure_count > FAILURES_WITH_MESSAGES {
            (outcome.reason, outcome.message) = Default::default();
        }
        outcomes.insert(index, outcome);
    }
    outcomes
}

fn reported(index: usize, member: &SandboxPod, report: &ExecutorReport) -> Option<TaskOutcome> {
    let (task, outcome) = match &report.state {
        TaskState::Ended(task, end) => (
            task,
            outcome(&member.pod, end.exit_code, &end.reason, &end.message),
        ),
        TaskState::Lost(task) => (
            task,
            outcome(
                &member.pod,
                KILLED,
                reasons::TASK_LOST,
                "its executor no longer lists it",
            ),
        ),
        // Until the pod is ready, an executor in a sidecar may only be waiting for the main
        // container.
        TaskState::Refusing(task, message) if member.pod.is_serving() => {
            (task, outcome(&member.pod, 128, START_ERROR, message))
        }
        _ => return None,
    };
    Some(TaskOutcome {
        task: Some(*task).filter(|task| *task != index),
        ..outcome
    })
}

/// Whether the task has died with a container. On cgroup v2, the OOM killer ends the executor
/// together with the task. The task may well be the cause, so it is not sent again.
fn is_killed(sandbox: &BatchSandbox, member: &SandboxPod, report: Option<&ExecutorReport>) -> bool {
    if member.pod.is_finished() {
        return member.exits_at_handover.is_some()
            && report.is_none_or(|it| !matches!(it.state, TaskState::Ended(..)));
    }
    let is_down = || {
        member
            .pod
            .status
            .container_statuses
            .iter()
            .any(containers::is_down)
    };
    // A controller that has just started knows only from the stored counts that tasks were sent.
    let was_running = sandbox
        .status
        .as_ref()
        .is_some_and(|status| status.task_running > 0 || status.task_unknown > 0);
    let is_gone = |report: &ExecutorReport| match report.state {
        TaskState::Missing(_) | TaskState::Lost(_) => true,
        TaskState::Ended(..) => false,
        TaskState::NoTask => was_running,
        _ => was_running && report.error.is_some() && is_down(),
    };
    member.has_lost_a_container() && report.is_some_and(is_gone)
}

/// The outcome of a task that has died in `pod`. After a disruption the task has no outcome, and
/// runs in the next pod.
fn killed(pod: &PodView) -> Option<TaskOutcome> {
    if restarts::is_disrupted(pod) {
        return None;
    }
    if let Some(failure) = pod::Failure::of(pod).filter(|failure| failure.permanent) {
        let reason = if failure.reason == reasons::OOM_KILLED {
            reasons::OOM_KILLED
        } else {
            POD_FAILED
        };
        return Some(outcome(pod, KILLED, reason, &failure.message));
    }
    let (container, exit) = restarts::latest_exit(pod)?;
    Some(match exit {
        Some(exit) if exit.reason == reasons::OOM_KILLED => outcome(
            pod,
            KILLED,
            reasons::OOM_KILLED,
            &format!("container {container:?} ran out of memory"),
        ),
        _ => outcome(
            pod,
            KILLED,
            reasons::CONTAINER_RESTARTED,
            &format!("container {container:?} was restarted"),
        ),
    })
}

fn outcome(pod: &PodView, code: i32, reason: &str, message: &str) -> TaskOutcome {
    let mut outcome = TaskOutcome {
        pod: pod.uid_str().get(..8).unwrap_or(pod.uid_str()).into(),
        code,
        ..TaskOutcome::default()
    };
    // The pod's user can make its executor say anything.
    if code != 0 {
        outcome.reason = reason
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(40)
            .collect();
        outcome.message = shorten(&message.replace(char::is_control, " "), 300);
    }
    outcome
}

pub(super) fn failure(sandbox: &BatchSandbox, index: usize, outcome: &TaskOutcome) -> Cause {
    let reason = if outcome.reason.is_empty() {
        FAILED
    } else {
        &outcome.reason
    };
    let message = format!(
        "task {}-{} ended with code {} ({reason}): {}",
        sandbox.name(),
        outcome.task.unwrap_or(index),
        outcome.code,
        outcome.message
    );
    Cause::new(reason, message.trim_end_matches([':', ' ']))
}

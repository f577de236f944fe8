//! Decides what to ask of each pod's executor, and whether a pod's task has stopped.
//!
//! A task is a user's command, and the executor is the HTTP server in the pod that runs it. A task's
//! outcome says how the task has ended, and is stored in an annotation of the sandbox.

use drover_api::sandbox::TASK_FINALIZER;
use drover_core::meta::MetaExt;

use super::{
    assessment::Assessment,
    executor_access,
    executors::report::{ExecutorId, ExecutorRequest, TaskState},
    pause::step::PauseStep,
    pods::SandboxPod,
    tasks::TaskPhase,
};

/// Whether the task has stopped, in a pod that is no longer wanted or that a pause is about to save.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum StopProgress {
    Pending,
    Confirmed,
    /// The executor has not confirmed the stop in time. Only deleting the pod is certain to stop
    /// the task.
    Abandoned,
}

pub(super) fn stop_progress(assessed: &Assessment<'_>, pod: &SandboxPod) -> StopProgress {
    let has_ended = assessed.stored_state.outcomes.contains_key(&pod.index)
        && !assessed.is_unwanted(pod)
        && !must_delete_for_pause(assessed, pod);
    if has_ended || !may_have_task(assessed, pod) || is_stop_stored(assessed, pod) {
        return StopProgress::Confirmed;
    }
    match assessed.report(pod) {
        Some(report) if report.state == TaskState::Stopped => StopProgress::Confirmed,
        Some(report) if report.is_stop_abandoned => StopProgress::Abandoned,
        _ => StopProgress::Pending,
    }
}

/// A task starts only after the sandbox has its finalizer and has published the pod. A pod that a
/// user has removed from the sandbox's annotations is published again, unless the sandbox is being
/// deleted.
fn may_have_task(assessed: &Assessment<'_>, pod: &SandboxPod) -> bool {
    let (sandbox, is_terminating) = (&assessed.sandbox, assessed.sandbox.is_terminating());
    // `--cascade=orphan` leaves the pods that the sandbox has created running, and their tasks too.
    let is_orphaned = pod.pool_pod.is_none() && sandbox.has_finalizer("orphan") && is_terminating;
    let may_have_been_published =
        pod.is_published || assessed.allocated.error.is_some() || is_terminating;
    sandbox.has_finalizer(TASK_FINALIZER)
        && !is_orphaned
        && may_have_been_published
        && pod.has_usable_ip()
}

/// A pause leaves a finished task as it is, with the processes that it has started in the
/// background. But an executor that accepts unsigned calls keeps the task's environment on disk,
/// which must not be saved.
fn must_delete_for_pause(assessed: &Assessment<'_>, pod: &SandboxPod) -> bool {
    matches!(assessed.step, PauseStep::StoppingTasks)
        && executor_access::is_unprotected(assessed, pod)
}

fn is_stop_stored(assessed: &Assessment<'_>, pod: &SandboxPod) -> bool {
    pod.is_released && assessed.stored_state.stopped.contains(&pod.index)
}

/// What to ask of each executor. An executor whose task has a stored outcome is not called.
pub(super) fn requests(assessed: &Assessment<'_>) -> Vec<(ExecutorId, ExecutorRequest)> {
    let request = |pod: &SandboxPod| Some((ExecutorId::of(pod)?, desired(assessed, pod)?));
    assessed.pods.iter().filter_map(request).collect()
}

/// Returns `None` if the pod needs no [worker](super::executors::worker).
fn desired(assessed: &Assessment<'_>, pod: &SandboxPod) -> Option<ExecutorRequest> {
    let (sandbox, report) = (&assessed.sandbox, assessed.report(pod));
    let outcome = assessed.tasks.outcomes.get(&pod.index);
    let stored_outcome = assessed.stored_state.outcomes.get(&pod.index);
    if !may_have_task(assessed, pod) {
        // The worker's report is the only record of how a task has ended, so the worker outlives
        // its pod's containers until the outcome is stored. The worker makes no further call.
        let has_ended = matches!(report?.state, TaskState::Ended(..));
        return (has_ended && stored_outcome.is_none()).then_some(ExecutorRequest::Idle);
    }
    if !pod.is_published && !sandbox.is_terminating() {
        return Some(ExecutorRequest::Poll);
    }
    if assessed.is_unwanted(pod) {
        return (!is_stop_stored(assessed, pod)).then_some(ExecutorRequest::Stop);
    }
    if assessed.tasks.results.unstored.contains(&pod.index) {
        return Some(ExecutorRequest::Idle);
    }
    if outcome.is_some() && outcome == stored_outcome {
        return must_delete_for_pause(assessed, pod).then_some(ExecutorRequest::Stop);
    }
    if sandbox.is_pausing_or_paused() {
        // A stop deletes the task, so a task that has ended since the last poll must first have its
        // outcome stored.
        let is_refreshed = report.is_some_and(|it| {
            it.is_refreshed || matches!(it.state, TaskState::Stopping | TaskState::Stopped)
        });
        let request = if is_refreshed && outcome.is_none() {
            ExecutorRequest::Stop
        } else {
            ExecutorRequest::Refresh
        };
        return assessed.step.stops_tasks().then_some(request);
    }
    Some(match assessed.tasks.phases.get(pod.index) {
        Some(TaskPhase::ReadyToStart(task, process)) if !assessed.allocated.awaits_adoption => {
            ExecutorRequest::Run(*task, process.clone())
        }
        Some(TaskPhase::Failed(_) | TaskPhase::Unknown) => ExecutorRequest::Idle,
        _ => ExecutorRequest::Poll,
    })
}

//! Decides what to ask of each pod's executor, and whether a pod's task has stopped.

use drover_api::sandbox::TASK_FINALIZER;
use drover_core::meta::MetaExt;

use super::{
    assessment::Assessment,
    executors::{
        report::{Desired, TaskState},
        worker::ExecutorId,
    },
    pause::step::PauseStep,
    pods::SandboxPod,
    protection,
    tasks::TaskPhase,
};

/// Whether the task has stopped, in a pod that is leaving or about to be saved.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum StopProgress {
    Pending,
    Confirmed,
    /// The executor has not confirmed the stop in time. Only deleting the pod is certain to stop
    /// the task.
    Abandoned,
}

pub(super) fn stop(assessed: &Assessment<'_>, member: &SandboxPod) -> StopProgress {
    let report = assessed.report(member);

    let has_ended = assessed.stored_state.outcomes.contains_key(&member.index)
        && !assessed.is_leaving(member)
        && !must_delete_for_pause(assessed, member);
    if !may_have_task(assessed, member)
        || is_stop_stored(assessed, member)
        || has_ended
        || report.is_some_and(|report| report.state == TaskState::Stopped)
    {
        StopProgress::Confirmed
    } else if report.is_some_and(|report| report.is_stop_abandoned) {
        StopProgress::Abandoned
    } else {
        StopProgress::Pending
    }
}

/// A task starts only after the finalizer is stored and the pod is listed. A pod that a user has
/// removed from the list is listed again, unless the sandbox is being deleted.
fn may_have_task(assessed: &Assessment<'_>, member: &SandboxPod) -> bool {
    let lists_are_unreadable = assessed
        .allocated
        .as_ref()
        .is_some_and(|allocated| allocated.stored.is_err());
    // `--cascade=orphan` leaves the sandbox's own pods running, and their tasks too.
    let is_orphaned = member.pool_pod.is_none()
        && assessed.sandbox.has_finalizer("orphan")
        && assessed.sandbox.is_terminating();
    assessed.sandbox.has_finalizer(TASK_FINALIZER)
        && !is_orphaned
        && (member.is_listed || lists_are_unreadable || assessed.sandbox.is_terminating())
        && member.executor_address().is_some()
}

/// A pause leaves a finished task as it is, with the processes that it has started in the
/// background. But an executor that accepts unsigned calls keeps the task's environment on disk,
/// which must not be saved.
fn must_delete_for_pause(assessed: &Assessment<'_>, member: &SandboxPod) -> bool {
    matches!(assessed.step, PauseStep::Quiescing) && protection::is_open(assessed, &member.pod)
}

/// A stop deletes the task, so a task that has ended since the last poll must first have its
/// outcome stored.
fn desired_for_pause(assessed: &Assessment<'_>, member: &SandboxPod) -> Desired {
    let report = assessed.report(member);
    let is_refreshed = report.is_some_and(|it| {
        it.is_refreshed || matches!(it.state, TaskState::Stopping | TaskState::Stopped)
    });
    if is_refreshed && !assessed.tasks.outcomes.contains_key(&member.index) {
        Desired::Stop
    } else {
        Desired::Refresh
    }
}

/// What to ask of each executor. An executor whose task has a stored outcome is not called.
pub(super) fn requests(assessed: &Assessment<'_>) -> Vec<(ExecutorId, Desired)> {
    let request = |member: &SandboxPod| {
        let id = ExecutorId {
            pod_uid: member.pod.uid_str().to_owned(),
            address: member.last_executor_address()?,
        };
        if may_have_task(assessed, member) {
            return Some((id, desired(assessed, member)?));
        }
        // The worker's report is the only record of how a task has ended, so the worker outlives its pod's
        // containers until the outcome is stored. It makes no further call.
        let has_ended = matches!(assessed.report(member)?.state, TaskState::Ended(..));
        let is_stored = assessed.stored_state.outcomes.contains_key(&member.index);
        (has_ended && !is_stored).then_some((id, Desired::Idle))
    };
    assessed.pods.iter().filter_map(request).collect()
}

fn desired(assessed: &Assessment<'_>, member: &SandboxPod) -> Option<Desired> {
    if !member.is_listed && !assessed.sandbox.is_terminating() {
        return Some(Desired::Poll);
    }
    if assessed.is_leaving(member) {
        return (!is_stop_stored(assessed, member)).then_some(Desired::Stop);
    }
    let outcome = assessed.tasks.outcomes.get(&member.index);
    if outcome.is_some() && outcome == assessed.stored_state.outcomes.get(&member.index) {
        return must_delete_for_pause(assessed, member).then_some(Desired::Stop);
    }
    if assessed.sandbox.is_suspended() {
        return matches!(assessed.step, PauseStep::Quiescing)
            .then(|| desired_for_pause(assessed, member));
    }
    Some(match assessed.tasks.phases.get(member.index) {
        Some(TaskPhase::ReadyToStart(task, process)) if !assessed.awaits_adoption() => {
            Desired::Run(*task, process.clone())
        }
        Some(TaskPhase::Failed(_) | TaskPhase::Unknown) => Desired::Idle,
        _ => Desired::Poll,
    })
}

fn is_stop_stored(assessed: &Assessment<'_>, member: &SandboxPod) -> bool {
    member.is_released && assessed.stored_state.stopped.contains(&member.index)
}

//! Decides a sandbox's phase, and whether it is too early to report one. The phase `Succeed` means
//! that the sandbox is running.

use std::collections::HashSet;

use drover_api::sandbox::{ENDPOINTS_ANNOTATION, SandboxPhase};
use drover_core::meta::MetaExt;
use drover_runtime::Failure;

use super::{assessment::Assessment, pause::step::PauseStep, problems::Problems};
use crate::model::pod_records::PodRecord;

/// Whether the status may be updated now.
pub(super) fn is_reportable(
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    failures: &[Failure],
) -> bool {
    let sandbox = &assessed.sandbox;
    let awaits_first_pod = sandbox.stored_phase().is_none()
        && assessed.pods.is_empty()
        && assessed.wanted_pods() > 0
        && !assessed.step.is_saved();
    // Until the pod records are stored, only the stored status shows that a pod or a container was
    // lost, so that status must not be overwritten.
    let would_hide_loss = assessed.stored_state.pods.is_none()
        && !sandbox.is_pooled()
        && (problems.restart.is_some() || !assessed.lost.is_empty())
        && failures.iter().any(|failure| failure.reason.is_transient());

    !(sandbox.is_terminating()
        || assessed.allocated.awaits_adoption
        || would_hide_loss
        || (awaits_first_pod && problems.error.is_none() && problems.pool_wait.is_none()))
}

pub(super) fn of(assessed: &Assessment<'_>, problems: &Problems<'_>) -> SandboxPhase {
    let has_failed = problems.failed_pods.is_some()
        || problems.lost_during_pause.is_some()
        || problems.restart.is_some();
    let has_no_pod = assessed.active_pods().next().is_none();
    let stored = assessed.sandbox.stored_phase();
    match &assessed.step {
        PauseStep::Saved(_) => stored.unwrap_or(SandboxPhase::Pausing),
        PauseStep::Accepted
        | PauseStep::StoppingTasks
        | PauseStep::RemovingPods(_)
        | PauseStep::Saving
        | PauseStep::LeavingPool(_) => SandboxPhase::Pausing,
        PauseStep::Paused(_) => SandboxPhase::Paused,
        PauseStep::ResumeAccepted | PauseStep::Resuming(Some(_)) => SandboxPhase::Resuming,
        _ if has_failed => SandboxPhase::Failed,
        _ if has_completed(assessed) => SandboxPhase::Completed,
        _ if assessed.needs_no_more_pods() && !assessed.tasks.outcomes.is_empty() => {
            SandboxPhase::Succeed
        }
        _ if is_running(assessed) => SandboxPhase::Succeed,
        PauseStep::Resuming(None) => SandboxPhase::Resuming,
        _ if has_no_pod && problems.permanent_error().is_some() => SandboxPhase::Failed,
        _ => SandboxPhase::Pending,
    }
}

/// A client that sees the phase `Succeed` connects at once. So a sandbox enters that phase only once
/// its endpoints annotation has the address of a ready pod.
fn is_running(assessed: &Assessment<'_>) -> bool {
    let mut ready = assessed.active_pods().filter(|pod| pod.is_serving());
    if assessed.sandbox.stored_phase() == Some(SandboxPhase::Succeed) {
        return ready.next().is_some();
    }
    let published = assessed.sandbox.json_annotation(ENDPOINTS_ANNOTATION);
    let published: HashSet<&str> = published.unwrap_or_default();
    ready.any(|pod| published.contains(&*pod.status.pod_ip))
}

/// Whether the sandbox needs no more pods, and at least one of its pods has completed.
pub(super) fn has_completed(assessed: &Assessment<'_>) -> bool {
    let mut records = assessed.records.0.values();
    assessed.needs_no_more_pods() && records.any(|record| *record == PodRecord::Completed)
}

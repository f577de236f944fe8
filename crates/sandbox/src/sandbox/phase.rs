//! Decides a sandbox's phase, and whether it is too early to report one.

use drover_api::sandbox::SandboxPhase;
use drover_core::{conditions::Readiness, meta::MetaExt, pod::PodView};
use drover_runtime::Failure;
use jiff::{SignedDuration, Timestamp};

use super::{assessment::Assessment, pause::step::PauseStep, problems::Problems};

pub(super) fn is_reportable(
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    failures: &[Failure],
) -> bool {
    let sandbox = &*assessed.sandbox;
    let is_untouched = sandbox.stored_phase().is_none()
        && assessed.pods.is_empty()
        && assessed.wanted() > 0
        && !assessed.step.is_saved();
    // Until the pod records are stored, the stored status is the only evidence of a loss.
    let would_forget = assessed.stored_state.pods.is_none()
        && !sandbox.is_pooled()
        && (problems.restart.is_some() || !assessed.lost.is_empty())
        && failures.iter().any(|failure| failure.reason.is_transient());

    !(sandbox.is_terminating()
        || assessed.awaits_adoption()
        || would_forget
        || (is_untouched && problems.blocker.is_none() && problems.wait.is_none()))
}

pub(super) fn of(assessed: &Assessment<'_>, problems: &Problems<'_>) -> SandboxPhase {
    let stored = assessed.sandbox.stored_phase();
    let has_failed = problems.failed_pods.is_some()
        || problems.lost_unsaved.is_some()
        || problems.restart.is_some();
    match &assessed.step {
        PauseStep::Accepted
        | PauseStep::Quiescing
        | PauseStep::Saving
        | PauseStep::Detaching(_) => SandboxPhase::Pausing,
        PauseStep::Saved(_) => stored.unwrap_or(SandboxPhase::Pausing),
        PauseStep::Paused(_) => SandboxPhase::Paused,
        PauseStep::ResumeAccepted | PauseStep::Resuming(Some(_)) => SandboxPhase::Resuming,
        _ if has_failed => SandboxPhase::Failed,
        _ if has_completed(assessed) => SandboxPhase::Completed,
        _ if assessed.is_over() && !assessed.tasks.outcomes.is_empty() => SandboxPhase::Succeed,
        // A client that sees this phase connects at once, so the address must be published first.
        _ if assessed.views().any(PodView::is_serving)
            && (stored == Some(SandboxPhase::Succeed) || assessed.is_reachable()) =>
        {
            SandboxPhase::Succeed
        }
        PauseStep::Resuming(None) => SandboxPhase::Resuming,
        _ if assessed.views().next().is_none()
            && matches!(problems.blocker, Some(Readiness::Stalled(_))) =>
        {
            SandboxPhase::Failed
        }
        _ => SandboxPhase::Pending,
    }
}

/// Whether `spec.pause` has been answered. A request that arrives while another is in progress
/// stays unanswered until that one has ended.
pub(super) fn is_answered(assessed: &Assessment<'_>) -> bool {
    let pause = assessed.sandbox.spec.pause;
    match &assessed.step {
        PauseStep::Running(_)
        | PauseStep::Refused(_)
        | PauseStep::Accepted
        | PauseStep::ResumeAccepted
        | PauseStep::Paused(Some(_)) => true,
        PauseStep::Requested(_)
        | PauseStep::Quiescing
        | PauseStep::Saving
        | PauseStep::Saved(_)
        | PauseStep::Detaching(_) => false,
        PauseStep::Paused(None) => pause != Some(false),
        PauseStep::Resuming(_) => pause != Some(true),
    }
}

fn has_completed(assessed: &Assessment<'_>) -> bool {
    assessed.is_over()
        && assessed
            .records
            .0
            .keys()
            .any(|index| assessed.has_completed(*index))
}

/// When to check whether the installed CRD has kept the phase `Completed`.
pub(super) fn next_check(assessed: &Assessment<'_>, now: Timestamp) -> Option<Timestamp> {
    let is_stored = matches!(
        assessed.sandbox.stored_phase(),
        Some(SandboxPhase::Completed | SandboxPhase::Failed)
    );
    if is_stored || !has_completed(assessed) {
        return None;
    }
    now.checked_add(SignedDuration::from_secs(1)).ok()
}

//! What a sandbox's stored status says about its pause.

use drover_api::sandbox::{BatchSandbox, SandboxPhase, SandboxSnapshot, SnapshotPhase};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};

use crate::reasons::RESUME_FAILED;

/// Whether `snapshot` may hold the only copy of the files of `sandbox`.
pub(crate) fn depends_on(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    let is_paused = matches!(
        sandbox.stored_phase(),
        Some(SandboxPhase::Pausing | SandboxPhase::Paused)
    ) || is_resuming(sandbox);
    is_paused && !sandbox.is_terminating() && is_own(sandbox, snapshot) && has_succeeded(snapshot)
}

/// The name is not enough, because anyone may create a snapshot with that name, of any sandbox.
pub(crate) fn is_own(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    snapshot
        .controller()
        .is_some_and(|owner| owner.uid == sandbox.uid_str())
        && snapshot.spec.sandbox_name == sandbox.name()
}

pub(crate) fn has_succeeded(snapshot: &SandboxSnapshot) -> bool {
    snapshot.stored_phase() == Some(SnapshotPhase::Succeed)
}

pub(crate) fn is_resuming(sandbox: &BatchSandbox) -> bool {
    match sandbox.stored_phase() {
        Some(SandboxPhase::Failed) => stored_condition(sandbox, RESUME_FAILED).is_some(),
        phase => phase == Some(SandboxPhase::Resuming),
    }
}

pub(crate) fn stored_condition(sandbox: &BatchSandbox, type_: &str) -> Option<Cause> {
    let condition = conditions::find_true(&sandbox.status.as_ref()?.conditions, type_)?;
    Some(Cause::new(&condition.reason, &condition.message))
}

//! What a sandbox's stored status says about its pause. To pause, a sandbox saves its files in a
//! SandboxSnapshot and deletes its pod. To resume, it creates a pod from that snapshot.

use drover_api::sandbox::{BatchSandbox, SandboxPhase, SandboxSnapshot, SnapshotPhase};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};

use crate::reasons::RESUME_FAILED;

/// Whether `snapshot` may hold the only copy of the files of `sandbox`.
pub(crate) fn depends_on(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    let is_paused = sandbox.is_pausing_or_paused() || is_resuming(sandbox);
    is_paused
        && !sandbox.is_terminating()
        && is_own_snapshot(sandbox, snapshot)
        && has_succeeded(snapshot)
}

/// Whether `sandbox` has created `snapshot`. The snapshot's name does not show that, because anyone
/// may create a snapshot with that name, of any sandbox.
pub(crate) fn is_own_snapshot(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    let owner = snapshot.controller();
    owner.is_some_and(|owner| owner.uid == sandbox.uid_str())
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

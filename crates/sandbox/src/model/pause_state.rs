//! What a sandbox's stored status says about its pause. To pause, a sandbox saves its files in a
//! SandboxSnapshot and deletes its pod. To resume, it creates a pod from that snapshot.

use drover_api::sandbox::{
    BatchSandbox, PauseMode, PauseStatus, SandboxPhase, SandboxSnapshot, SnapshotPhase,
};
use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};

use crate::reasons::RESUME_FAILED;

/// Whether `snapshot` may hold the only copy of the files of `sandbox`.
pub(crate) fn depends_on(sandbox: &BatchSandbox, snapshot: &SandboxSnapshot) -> bool {
    is_in_pause(sandbox)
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

/// Whether a pause has begun, and the sandbox does not run again yet.
pub(crate) fn is_in_pause(sandbox: &BatchSandbox) -> bool {
    sandbox.is_pausing_or_paused() || is_resuming(sandbox)
}

/// How the pause that is in progress has begun.
pub(crate) fn current(sandbox: &BatchSandbox) -> Option<PauseStatus> {
    let stored = sandbox.status.as_ref()?.pause;
    is_in_pause(sandbox).then(|| stored.unwrap_or_default())
}

/// The mode of the pause that is in progress, or else of the next one.
pub(crate) fn mode(sandbox: &BatchSandbox) -> PauseMode {
    current(sandbox)
        .map(|pause| pause.mode)
        .or(sandbox.spec.pause_mode)
        .unwrap_or_default()
}

pub(crate) fn stored_condition(sandbox: &BatchSandbox, type_: &str) -> Option<Cause> {
    let condition = conditions::find_true(&sandbox.status.as_ref()?.conditions, type_)?;
    Some(Cause::new(&condition.reason, &condition.message))
}

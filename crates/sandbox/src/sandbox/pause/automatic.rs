//! The pauses and resumes that the controller starts by itself, for an idle sandbox and for a node drain.
//!
//! They leave the spec alone. `status.pause` says why the sandbox is paused, and so when to resume it.

use drover_api::sandbox::{PauseReason, SandboxPhase};
use drover_core::conditions;
use drover_runtime::{deadline::after, drain::NAME_REUSE_DELAY};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{
    model::pause_state,
    reasons::{PAUSE_FAILED, PAUSED},
    sandbox::spec::ParsedSandbox,
};

/// The reasons for a pause that hold now, each with the time since when it holds.
pub(in crate::sandbox) struct DuePauses<'a> {
    pub(in crate::sandbox) idle: Option<&'a Time>,
    pub(in crate::sandbox) node_drain: Option<&'a Time>,
}

impl DuePauses<'_> {
    /// Why a running sandbox should be paused. A pause freezes the pod, so one that has failed is not tried again
    /// for the same idle period or the same drain.
    pub(in crate::sandbox) fn reason_to_pause(
        &self,
        sandbox: &ParsedSandbox,
    ) -> Option<PauseReason> {
        let has_started = matches!(
            sandbox.stored_phase(),
            Some(SandboxPhase::Succeed | SandboxPhase::Failed)
        );
        if !has_started || pause_state::is_in_pause(sandbox) {
            return None;
        }
        let failure = conditions::find_true(&sandbox.stored_status().conditions, PAUSE_FAILED);
        let failed_at = failure.and_then(|it| it.last_transition_time.as_ref());
        [
            (PauseReason::Idle, self.idle),
            (PauseReason::NodeDrain, self.node_drain),
        ]
        .into_iter()
        .find_map(|(reason, since)| (failed_at < Some(since?)).then_some(reason))
    }

    /// Whether a paused sandbox should be resumed.
    pub(in crate::sandbox) fn should_resume(
        &self,
        sandbox: &ParsedSandbox,
        now: Timestamp,
    ) -> bool {
        let is_over = pause_state::current(sandbox).is_some_and(|pause| match pause.reason {
            PauseReason::Requested => false,
            PauseReason::Idle => self.idle.is_none(),
            PauseReason::NodeDrain => move_resumes_at(sandbox).is_none_or(|time| time <= now),
        });
        is_over
            && sandbox.stored_phase() == Some(SandboxPhase::Paused)
            && sandbox.spec.pause != Some(true)
    }
}

/// When a sandbox that is paused for a drain may create its pods again.
pub(in crate::sandbox) fn move_resumes_at(sandbox: &ParsedSandbox) -> Option<Timestamp> {
    pause_state::current(sandbox).filter(|pause| pause.reason == PauseReason::NodeDrain)?;
    let paused = conditions::find_true(&sandbox.stored_status().conditions, PAUSED)?;
    after(&paused.last_transition_time, NAME_REUSE_DELAY)
}

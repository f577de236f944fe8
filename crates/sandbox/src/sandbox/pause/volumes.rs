//! The steps of a pause with `pauseMode: Volumes`, which deletes the pods and keeps their persistent volumes.

use drover_api::sandbox::SandboxPhase;
use drover_core::{conditions::Cause, meta::MetaExt};

use super::{
    edits,
    step::{PauseStep, not_resumable},
};
use crate::{
    reasons::{self, PAUSE_FAILED},
    sandbox::{observe::Observed, render, spec::ParsedSandbox},
};

/// The sandbox as it will be when it creates its next pods.
pub(super) fn resumed(observed: &Observed) -> ParsedSandbox {
    if observed.sandbox.is_pooled() {
        edits::without_pool(observed, None)
    } else {
        observed.sandbox.clone()
    }
}

/// Refuses a pause that would keep nothing of a pod, or that could not be resumed.
pub(super) fn check(observed: &Observed) -> Result<(), Cause> {
    if let Some(pod) = observed.live_pods().find(|pod| pod.spec.claims.is_empty()) {
        let message = format!(
            "pod {} has no persistent volume, so pauseMode: Volumes would keep none of its files; add volumeClaimTemplates",
            pod.name()
        );
        return Err(Cause::new(reasons::NO_VOLUMES, message));
    }
    let template = render::full_template(&resumed(observed), 0);
    template.map(drop).map_err(|cause| not_resumable(&cause))
}

/// The step of a pause that has begun. `request` is the request that has not been handled yet.
pub(super) fn step(observed: &Observed, request: Option<bool>) -> PauseStep {
    let (sandbox, has_pod) = (&observed.sandbox, observed.live_pods().next().is_some());
    match sandbox.stored_phase() {
        Some(SandboxPhase::Pausing) if has_pod => match sandbox.condition(PAUSE_FAILED) {
            Some(refusal) => PauseStep::Refused(refusal),
            None => PauseStep::RemovingPods(resumed(observed)),
        },
        // `kubectl replace` can put a paused sandbox back into its Pool.
        Some(SandboxPhase::Pausing | SandboxPhase::Paused) if sandbox.is_pooled() && !has_pod => {
            PauseStep::LeavingPool(resumed(observed))
        }
        Some(SandboxPhase::Pausing) if observed.may_have_running_containers => {
            PauseStep::Saved(None)
        }
        Some(SandboxPhase::Pausing) => PauseStep::Paused(None),
        Some(SandboxPhase::Paused) if request == Some(false) => PauseStep::ResumeAccepted,
        // The create of this pod was sent before the pause, and was applied late.
        Some(SandboxPhase::Paused) if has_pod => PauseStep::Saved(None),
        Some(SandboxPhase::Paused) => PauseStep::Paused(None),
        Some(SandboxPhase::Failed) if request == Some(true) => PauseStep::Accepted,
        _ => PauseStep::Resuming(None),
    }
}

//! Decides what a CNClaim's phase and `Ready` condition say.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::Failure;
use kube::ResourceExt;

use super::{
    observe::{HeldPod, Observed},
    state::{BindingState, pod_gone},
};
use crate::reasons;

pub(super) enum StatusChange {
    /// The stored status stays as it is.
    Unchanged,
    /// The claim has lost its pod, and never gets another.
    Lost(Cause),
    /// The claim is pending or bound.
    Active(Readiness),
}

pub(super) fn status_change(
    observed: &Observed,
    state: &BindingState<'_>,
    serving: Option<&HeldPod>,
    failures: &[Failure],
) -> StatusChange {
    let claim = &*observed.claim;
    if claim.is_terminating() && !matches!(state, BindingState::Unmanaged) {
        // Another finalizer can keep the claim in existence while its pod already serves another tenant.
        if !claim.finalizers().is_empty() && claim.is_ready() && observed.held.is_empty() {
            let message = "the claim is deleted, and has released its pod";
            return StatusChange::Lost(Cause::new(reasons::RELEASED, message));
        }
        return StatusChange::Unchanged;
    }
    let binding = |pod| Readiness::working(reasons::BINDING, format!("binding to pod {pod}"));
    let serving = serving.map(|serving| serving.pod.name());
    let progress = match state {
        BindingState::Unmanaged | BindingState::Delayed(_) => return StatusChange::Unchanged,
        BindingState::Lost(cause) => return StatusChange::Lost(cause.clone()),
        BindingState::Bound(held) if serving == Some(held.pod.name()) => bound_readiness(held),
        BindingState::Bound(held) => binding(held.pod.name()),
        BindingState::Bindable(idle) => binding(idle.pod.name()),
        BindingState::Waiting(cause) => Readiness::Working(cause.clone()),
        BindingState::NamedPodMissing(_) => Readiness::Working(pod_gone(claim)),
        BindingState::InvalidSpec(cause) => Readiness::Stalled(cause.clone()),
    };
    StatusChange::Active(match failure_readiness(state, failures) {
        // A CNClaimSet halts its rollout when a claim has this reason, so a failure must not replace it.
        Some(failed) if progress.cause().reason == reasons::POD_NOT_READY => {
            let message = format!("{}; {}", progress.cause().message, failed.cause().message);
            Readiness::working(reasons::POD_NOT_READY, message)
        }
        failed => failed.unwrap_or(progress),
    })
}

/// What failed writes mean for the claim. The reason `BindRefused` takes a claim out of the queue
/// of pending claims, so a transient failure must not get that reason.
fn failure_readiness(state: &BindingState<'_>, failures: &[Failure]) -> Option<Readiness> {
    let mut readiness = Failure::readiness(failures)?;
    let is_refused_binding =
        |it: &Failure| it.reason.is_refusal() && ["Pod", "CNClaim"].contains(&&*it.kind);
    if matches!(state, BindingState::Bindable(_))
        && failures.iter().any(is_refused_binding)
        && let Readiness::Working(cause) | Readiness::Stalled(cause) = &mut readiness
    {
        cause.reason = reasons::BIND_REFUSED.into();
    }
    Some(readiness)
}

fn bound_readiness(held: &HeldPod) -> Readiness {
    let bound = format!("bound to pod {}", held.pod.name());
    if !held.pod.view.is_ready() {
        let message = format!("{bound}, which is not ready");
        Readiness::working(reasons::POD_NOT_READY, message)
    } else if let Some(error) = &held.rollout_error {
        let message = format!("{bound}, which is outdated; of the new template, {error}");
        Readiness::done(reasons::OUTDATED, message)
    } else if held.is_outdated {
        Readiness::done(reasons::OUTDATED, format!("{bound}, which is outdated"))
    } else {
        Readiness::done(reasons::BOUND, bound)
    }
}

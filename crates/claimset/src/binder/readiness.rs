//! The part of the decision that the claim's phase and `Ready` condition report.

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

pub(super) enum Report {
    /// The stored status stays as it is.
    Unchanged,
    Lost(Cause),
    /// The claim is pending or bound.
    Active(Readiness),
}

pub(super) fn report(
    observed: &Observed,
    state: &BindingState<'_>,
    serving: Option<&HeldPod>,
    failures: &[Failure],
) -> Report {
    let claim = &*observed.claim;
    if claim.is_terminating() && !matches!(state, BindingState::Unmanaged) {
        // Another finalizer can keep the claim in existence while its pod already serves another tenant.
        if !claim.finalizers().is_empty() && claim.is_ready() && observed.held.is_empty() {
            let message = "the claim is deleted, and has released its pod";
            return Report::Lost(Cause::new(reasons::RELEASED, message));
        }
        return Report::Unchanged;
    }
    let binding =
        |name: &str| Readiness::working(reasons::BINDING, format!("binding to pod {name}"));
    let progress = match state {
        BindingState::Unmanaged | BindingState::Delayed(_) => return Report::Unchanged,
        BindingState::Lost(cause) => return Report::Lost(cause.clone()),
        BindingState::Bound(held) => match serving {
            Some(serving) if serving.pod.name() == held.pod.name() => of_bound_pod(held),
            _ => binding(held.pod.name()),
        },
        BindingState::Bindable(idle) => binding(idle.pod.name()),
        BindingState::Waiting(cause) => Readiness::Working(cause.clone()),
        BindingState::NamedPodMissing(_) => Readiness::Working(pod_gone(claim)),
        BindingState::InvalidSpec(cause) => Readiness::Stalled(cause.clone()),
    };
    Report::Active(of_failures(state, failures).unwrap_or(progress))
}

/// The reason `BindRefused` takes a claim out of the pending queue, so a transient failure must not have it.
fn of_failures(state: &BindingState<'_>, failures: &[Failure]) -> Option<Readiness> {
    let mut readiness = Failure::readiness(failures)?;
    if matches!(state, BindingState::Bindable(_))
        && failures.iter().any(|it| it.reason.is_refusal())
        && let Readiness::Working(cause) | Readiness::Stalled(cause) = &mut readiness
    {
        cause.reason = reasons::BIND_REFUSED.into();
    }
    Some(readiness)
}

fn of_bound_pod(held: &HeldPod) -> Readiness {
    let bound = format!("bound to pod {}", held.pod.name());
    if !held.pod.view.is_ready() {
        Readiness::working(
            reasons::POD_NOT_READY,
            format!("{bound}, which is not ready"),
        )
    } else if let Some(error) = &held.rollout_error {
        let message = format!("{bound}, which is outdated; of the new template, {error}");
        Readiness::done(reasons::OUTDATED, message)
    } else if held.is_outdated() {
        Readiness::done(reasons::OUTDATED, format!("{bound}, which is outdated"))
    } else {
        Readiness::done(reasons::BOUND, bound)
    }
}

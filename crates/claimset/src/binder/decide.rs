//! Decides the next step for a CNClaim. Each step is taken only once the one before it is stored:
//!
//! 1. Add the finalizer, without which a deletion could leave the pod bound.
//! 2. Bind the pod, by labelling it with the claim's name.
//! 3. Set the claim's `podName`.
//! 4. Store the status, so that it never directs the tenant to a pod that has been released.
//! 5. Release any other pod, such as `spec.sourcePod`, from which the claim is migrating.
//! 6. When that pod has finished its work, remove `status.migrate` and then `spec.sourcePod`.

use drover_api::claimset::{CNClaim, ClaimPhase};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Failure, Write};
use jiff::Timestamp;

use super::{
    observe::{HeldPod, Observed},
    readiness::{self, StatusChange},
    render,
    spec::ValidatedSpec,
    state::{self, BindingState, SourceState},
};
use crate::{
    compat,
    model::{PoolPod, claim::FINALIZER, pod_patch},
};

pub(super) struct Decision<'a> {
    pub(super) step: Step,
    /// The pod that the tenant should use.
    pub(super) serving: Option<&'a HeldPod>,
    /// The pod from which the claim is migrating, if any.
    pub(super) source: Option<SourceState<'a>>,
    pub(super) status_change: StatusChange,
    pub(super) now: Timestamp,
}

/// What to do next. The writes do not depend on each other.
#[derive(Default)]
pub(super) struct Step {
    pub(super) writes: Vec<Write>,
    pub(super) requeue_at: Option<Timestamp>,
    pub(super) warning: Option<Cause>,
}

impl Step {
    fn write(writes: impl IntoIterator<Item = Write>) -> Self {
        Self {
            writes: writes.into_iter().collect(),
            ..Self::default()
        }
    }
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let state = BindingState::of(observed, failures, now);
    let serving = state.serving_pod(observed);
    Decision {
        step: next_step(observed, &state, now),
        status_change: readiness::status_change(observed, &state, serving, failures),
        serving,
        source: state::source_state(observed),
        now,
    }
}

fn next_step(observed: &Observed, state: &BindingState<'_>, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    if claim.is_terminating() {
        return finalize(observed, now);
    }
    match (state, render::finalizer_and_pool_label(claim)) {
        (BindingState::Unmanaged, _) => Step::default(),
        (BindingState::InvalidSpec(cause), _) => Step {
            warning: Some(cause.clone()),
            ..Step::default()
        },
        // An ended pod is released only once the stored status no longer directs the tenant to it.
        (BindingState::Lost(_), _) if claim.phase() != ClaimPhase::Lost => Step::default(),
        (BindingState::Lost(_), _) => release_ended_pods(observed, now),
        (_, Some(patch)) => Step::write([patch]),
        (BindingState::Bindable(idle), None) => {
            Step::write([pod_patch::bind(&idle.pod, claim, idle.deployment.as_ref())])
        }
        (BindingState::Bound(HeldPod { pod, .. }), None) => {
            let sync = pod_patch::sync(pod, claim, observed.held.len());
            match sync.or_else(|| render::record_pod(claim, pod)) {
                Some(patch) => Step::write([patch]),
                None => release_other_pods(observed, pod, now),
            }
        }
        (BindingState::NamedPodMissing(time) | BindingState::Delayed(time), None) => Step {
            requeue_at: Some(*time),
            ..Step::default()
        },
        (BindingState::Waiting(_), None) => release_ended_pods(observed, now),
    }
}

/// Releases the pods of a deleted claim, and then removes its finalizer.
fn finalize(observed: &Observed, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    if observed.held.is_empty() {
        return Step::write(Write::remove_finalizer(claim, FINALIZER));
    }
    let is_managed = |held: &&HeldPod| !compat::is_database_pod(&held.pod);
    let managed = observed.held.iter().filter(is_managed);
    Step::write(managed.map(|held| transfer_or_release(held, claim, now)))
}

/// Releases the pods that have ended, so that neither their controller nor a PodDisruptionBudget counts them.
/// The pod that the stored status names is kept until the status has changed.
fn release_ended_pods(observed: &Observed, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    let pods = observed.held.iter().map(|held| &*held.pod);
    let ended = pods
        .filter(|pod| pod.view.is_permanently_down() && !pod.is_terminating())
        .filter(|pod| claim.bound_pod() != Some(pod.name()));
    Step::write(ended.map(|pod| pod_patch::release(pod, Some(claim), now)))
}

/// Releases every pod but `kept`, once the stored status names that pod, and ends a finished migration.
fn release_other_pods(observed: &Observed, kept: &PoolPod, now: Timestamp) -> Step {
    let claim = &*observed.claim;
    let stored = match &claim.status {
        Some(status) if claim.bound_pod() == Some(kept.name()) => &status.binding,
        _ => return Step::default(),
    };
    let bound_at = stored.store.bound_time.as_ref();
    let delay_end = bound_at.and_then(|time| time.0.checked_add(observed.migration_delay).ok());
    let (mut step, mut kept) = (Step::default(), vec![kept.name()]);
    match state::source_state(observed) {
        Some(SourceState::Held(pod)) if delay_end.is_some_and(|end| end > now) => {
            kept.push(pod.name());
            step.requeue_at = delay_end;
        }
        Some(SourceState::Done) if stored.migrate.is_none() => {
            step.writes.push(render::remove_source_pod(claim))
        }
        _ => {}
    }
    for held in &observed.held {
        if !kept.contains(&held.pod.name()) {
            step.writes.push(transfer_or_release(held, claim, now));
        }
    }
    step
}

fn transfer_or_release(held: &HeldPod, claim: &CNClaim, now: Timestamp) -> Write {
    match next_claim(held, claim) {
        Some(next) => pod_patch::transfer(&held.pod, claim, next),
        None => pod_patch::release(&held.pod, Some(claim), now),
    }
}

/// The claim that gets the pod after `claim`: the oldest other one that has it in `spec.podName`. A pod that is
/// outdated, or that may serve only one claim, is not passed on.
fn next_claim<'a>(held: &'a HeldPod, claim: &CNClaim) -> Option<&'a CNClaim> {
    let pod = &*held.pod;
    let has_newest_template = pod.former_deployment().is_none() || held.can_rejoin_replica_set;
    let is_current = has_newest_template && !pod.is_labelled_outdated();
    if !(is_current && pod.is_alive() && pod.is_reusable()) {
        return None;
    }
    held.named_by
        .iter()
        .map(|other| &**other)
        .filter(|other| other.uid_str() != claim.uid_str() && ValidatedSpec::of(other).is_ok())
        .min_by_key(|other| &other.metadata.creation_timestamp)
}

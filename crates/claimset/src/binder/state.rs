//! The first part of the decision: how a claim relates to the pod that it should have.

use drover_api::claimset::{CNClaim, ClaimPhase, Workload, keys};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Phase},
};
use drover_runtime::{Failure, names};
use jiff::{SignedDuration, Timestamp};

use super::{
    idle_pods::IdlePod,
    observe::{HeldPod, Observed},
    spec::ValidatedSpec,
};
use crate::{
    compat,
    model::{PoolPod, phase},
    reasons,
};

/// How long a pod that a client has named may take to reach the cache.
const NAMED_POD_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);

/// How long a refused claim stays out of the pending queue if it has no pod to try.
///
/// The runtime's back-off cannot provide this delay, because it lasts only while a write is planned. Without
/// the delay, a pod that admission lets no claim bind would be reserved for one claim after another, endlessly.
const REFUSAL_DELAY: SignedDuration = SignedDuration::from_secs(5);

pub(super) enum BindingState<'a> {
    /// The claim holds this pod.
    Bound(&'a HeldPod),
    /// The claim can bind this pod now.
    Bindable(&'a IdlePod),
    /// The claim cannot have its pod yet.
    Waiting(Cause),
    /// The claim's binding was refused, and it has no other pod to try. It rejoins the queue at this time.
    Delayed(Timestamp),
    /// The named pod is not in the cache. The claim is lost if that lasts until this time.
    NamedPodMissing(Timestamp),
    Lost(Cause),
    InvalidSpec(Cause),
    /// The claim is for a database pod, which only MatrixOne's operator can manage.
    Unmanaged,
}

/// The state of the pod in `spec.sourcePod`, from which the claim is migrating.
pub(super) enum SourceState<'a> {
    /// The claim still holds the pod.
    Held(&'a PoolPod),
    Draining(&'a PoolPod, Workload),
    /// The pod is gone, idle, bound to another claim, or the migration's own target.
    Done,
}

pub(super) fn binding_state<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> BindingState<'a> {
    let claim = &*observed.claim;
    let held = observed.held.iter().map(|held| &*held.pod);
    if compat::is_database_claim(claim, held, observed.named.as_deref()) {
        return BindingState::Unmanaged;
    }
    if claim.phase() == ClaimPhase::Lost {
        return BindingState::Lost(match claim.ready_condition() {
            Some(stored) => Cause::new(&stored.reason, &stored.message),
            None => pod_gone(claim),
        });
    }
    if claim.spec.pod_name.is_empty() {
        return without_named_pod(observed, failures, now);
    }
    match (
        with_named_pod(observed),
        pod_in_use(observed),
        ValidatedSpec::of(claim),
    ) {
        // A migration to an unusable pod must not cost the claim the pod that it has.
        (BindingState::Lost(cause), Some(_), _) => BindingState::Waiting(cause),
        (BindingState::NamedPodMissing(_), Some(_), _) => BindingState::Waiting(pod_gone(claim)),
        // A claim that has lost its pod must stop counting as ready, even if its spec is invalid.
        (lost @ BindingState::Lost(_), None, _) => lost,
        (_, _, Err(cause)) => BindingState::InvalidSpec(cause),
        (BindingState::NamedPodMissing(deadline), ..) if deadline <= now => {
            BindingState::Lost(pod_gone(claim))
        }
        (state, ..) => state,
    }
}

/// The pod that the tenant should use. In a migration, that is the old pod until the new one is bound.
pub(super) fn serving_pod<'a>(
    observed: &'a Observed,
    state: &BindingState<'a>,
) -> Option<&'a HeldPod> {
    match state {
        BindingState::Bound(held) if held.pod.name() == observed.claim.spec.pod_name => Some(held),
        BindingState::Lost(_) | BindingState::Unmanaged => None,
        _ => pod_in_use(observed),
    }
}

/// Returns `None` if the claim has no `spec.sourcePod`.
pub(super) fn source_state(observed: &Observed) -> Option<SourceState<'_>> {
    let claim = &*observed.claim;
    let is_target = claim.spec.source_pod.as_ref()?.pod_name == claim.spec.pod_name;
    Some(match observed.source.as_deref() {
        Some(pod) if is_target || !pod.is_alive() => SourceState::Done,
        Some(pod) if pod.is_held_by(claim) => SourceState::Held(pod),
        Some(pod) if pod.phase() == phase::DRAINING => {
            SourceState::Draining(pod, pod.remaining_work().unwrap_or_default())
        }
        _ => SourceState::Done,
    })
}

pub(super) fn pod_gone(claim: &CNClaim) -> Cause {
    let name = &claim.spec.pod_name;
    let message = format!("there is no pod {name} with the label {}", keys::PHASE);
    Cause::new(reasons::POD_GONE, message)
}

/// The live, held pod that the stored status names, or else the one that `spec.sourcePod` names.
fn pod_in_use(observed: &Observed) -> Option<&HeldPod> {
    let claim = &*observed.claim;
    let alive = |name: &str| {
        observed
            .held
            .iter()
            .find(|held| held.pod.name() == name && held.pod.is_alive())
    };
    claim
        .bound_pod()
        .and_then(alive)
        .or_else(|| alive(&claim.spec.source_pod.as_ref()?.pod_name))
}

fn without_named_pod<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> BindingState<'a> {
    let spec = match ValidatedSpec::of(&observed.claim) {
        Ok(spec) => spec,
        Err(cause) => return BindingState::InvalidSpec(cause),
    };
    // The claim already holds a pod if its binding was interrupted before `podName` was written.
    if let Some(held) = pod_in_use(observed).or(observed.held.first()) {
        return BindingState::Bound(held);
    }
    if let Some(idle) = choose(&observed.candidates, failures, now) {
        return BindingState::Bindable(idle);
    }
    match end_of_refusal_delay(observed) {
        Some(end) if end > now => BindingState::Delayed(end),
        _ => BindingState::Waiting(no_idle_pod(&spec, observed)),
    }
}

/// Chooses the pod to bind. Only a refused claim can have several candidates.
///
/// A failed patch stays planned until its retry is due, so that the runtime's back-off limits the attempts.
/// Each retry then picks a pod by a hash of the time, because the refusal may concern only one pod.
fn choose<'a>(
    candidates: &'a [IdlePod],
    failures: &[Failure],
    now: Timestamp,
) -> Option<&'a IdlePod> {
    if candidates.len() < 2 {
        return candidates.first();
    }
    let has_failed = |idle: &&IdlePod| {
        failures
            .iter()
            .any(|failure| failure.kind == "Pod" && failure.name == idle.pod.name())
    };
    let time = now.to_string();
    let hash = |idle: &&IdlePod| names::suffix([idle.pod.name(), &time]);
    candidates
        .iter()
        .find(has_failed)
        .or_else(|| candidates.iter().min_by_key(hash))
}

fn end_of_refusal_delay(observed: &Observed) -> Option<Timestamp> {
    let claim = &*observed.claim;
    // An edit of the spec may have removed the cause of the refusal.
    if claim.status.as_ref()?.observed_generation != claim.metadata.generation {
        return None;
    }
    observed.refused_at?.checked_add(REFUSAL_DELAY).ok()
}

fn no_idle_pod(spec: &ValidatedSpec, observed: &Observed) -> Cause {
    let wanted = if spec.accepts_outdated {
        "ready, idle pod"
    } else {
        "ready, idle and current pod"
    };
    let mut message = if spec.selector.selects_all() {
        format!("no {wanted} matches the empty selector")
    } else {
        format!("no {wanted} matches {}", spec.selector)
    };
    let failing = observed.failing_pods.iter().find(|pod| spec.selects(pod));
    if let Some(error) = failing.and_then(|pod| pod.start_error()) {
        message += &format!("; {error}");
    }
    Cause::new(reasons::NO_IDLE_POD, message)
}

fn with_named_pod(observed: &Observed) -> BindingState<'_> {
    let claim = &*observed.claim;
    let name = &claim.spec.pod_name;
    let was_bound_to_it = claim.bound_pod() == Some(name);
    let Some(pod) = &observed.named else {
        return match named_pod_deadline(claim) {
            Some(deadline) if !was_bound_to_it => BindingState::NamedPodMissing(deadline),
            _ => BindingState::Lost(pod_gone(claim)),
        };
    };
    let cause = |reason: &str, what: &str| Cause::new(reason, format!("pod {name} {what}"));
    if pod.is_terminating() {
        BindingState::Lost(cause(reasons::POD_GONE, "was deleted"))
    } else if !pod.is_alive() {
        BindingState::Lost(cause(reasons::POD_ENDED, &describe_end(pod)))
    } else if let Some(held) = observed.held.iter().find(|held| held.pod.name() == name) {
        BindingState::Bound(held)
    } else if let Some(other) = pod.claim_name() {
        BindingState::Waiting(cause(
            reasons::POD_CLAIMED,
            &format!("is held by claim {other}"),
        ))
    } else if was_bound_to_it {
        BindingState::Lost(cause(
            reasons::POD_GONE,
            "was replaced, or relabelled as not bound",
        ))
    } else if let Some(idle) = observed.candidates.first() {
        BindingState::Bindable(idle)
    } else {
        BindingState::Waiting(cause(
            reasons::POD_UNAVAILABLE,
            "is not ready and idle, or is being replaced",
        ))
    }
}

fn named_pod_deadline(claim: &CNClaim) -> Option<Timestamp> {
    let bound = claim
        .status
        .as_ref()
        .and_then(|status| status.binding.bound_time.as_ref());
    let since = bound.or(claim.metadata.creation_timestamp.as_ref())?;
    since.0.checked_add(NAMED_POD_TIMEOUT).ok()
}

fn describe_end(pod: &PoolPod) -> String {
    let state = match pod.view.status.phase {
        Phase::Running => "can never be ready again".to_owned(),
        phase => format!("is in phase {phase:?}"),
    };
    match pod::Failure::of(&pod.view) {
        Some(failure) => format!("{state}: {}", failure.message),
        None => state,
    }
}

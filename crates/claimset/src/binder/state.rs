//! Works out whether a CNClaim holds a pod, can bind one, has to wait or has lost its pod.
//!
//! A claim binds the pod in `spec.podName`, or any matching idle pod if that field is empty. To migrate a claim
//! to another pod, a client puts the new pod in `spec.podName` and the old one in `spec.sourcePod`.

use drover_api::claimset::{CNClaim, ClaimPhase, Workload, keys};
use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Phase},
};
use drover_runtime::{Failure, names};
use jiff::{SignedDuration, Timestamp};

use super::{
    expiry,
    idle_pods::IdlePod,
    observe::{HeldPod, Observed},
    shortage::Shortage,
    spec::ValidatedSpec,
};
use crate::{
    compat,
    model::{PoolPod, claim::first_bound_at, phase},
    reasons,
};

/// How long a pod that a client has named may take to reach the cache.
const NAMED_POD_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);

/// How long a claim whose binding the API server has refused stays out of the queue of pending claims, if it
/// has no other pod to try.
///
/// The runtime's back-off cannot provide this delay, because it lasts only while a write is planned. Without
/// the delay, a pod that an admission policy protects would be tried by one claim after another, endlessly.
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
    /// The claim's pod is gone or has ended, or the claim has expired. This state is final.
    Lost(Cause),
    InvalidSpec(Cause),
    /// The claim is for a pod of a MatrixOne database, which Drover [leaves alone](compat).
    Unmanaged,
}

/// The state of the pod in `spec.sourcePod`, from which the claim is migrating.
pub(super) enum SourceState<'a> {
    /// The claim still holds the pod.
    Held(&'a PoolPod),
    /// The claim has released the pod, which still has this much work to finish.
    Draining(&'a PoolPod, Workload),
    /// The pod is gone, idle, bound to another claim, or the migration's own target.
    Done,
}

impl<'a> BindingState<'a> {
    pub(super) fn of(observed: &'a Observed, failures: &[Failure], now: Timestamp) -> Self {
        let claim = &*observed.claim;
        let is_database_claim = match &*observed.held {
            [] => compat::names_database_pod(claim, observed.named.as_deref()),
            held => held.iter().any(|held| compat::is_database_pod(&held.pod)),
        };
        if is_database_claim {
            return Self::Unmanaged;
        }
        if claim.phase() == ClaimPhase::Lost {
            return Self::Lost(match claim.ready_condition() {
                Some(stored) => Cause::new(&stored.reason, &stored.message),
                None => pod_gone(claim),
            });
        }
        if let Some(cause) = expiry::cause(observed, now) {
            return Self::Lost(cause);
        }
        if claim.spec.pod_name.is_empty() {
            return Self::without_named_pod(observed, failures, now);
        }
        let has_pod = pod_in_use(observed).is_some();
        match (Self::with_named_pod(observed), ValidatedSpec::of(claim)) {
            // A migration to an unusable pod must not cost the claim the pod that it has.
            (Self::Lost(cause), _) if has_pod => Self::Waiting(cause),
            (Self::NamedPodMissing(_), _) if has_pod => Self::Waiting(pod_gone(claim)),
            // A claim that has lost its pod must stop counting as ready, even if its spec is invalid.
            (lost @ Self::Lost(_), _) => lost,
            (_, Err(cause)) => Self::InvalidSpec(cause),
            (Self::NamedPodMissing(deadline), _) if deadline <= now => Self::Lost(pod_gone(claim)),
            (state, _) => state,
        }
    }

    fn without_named_pod(observed: &'a Observed, failures: &[Failure], now: Timestamp) -> Self {
        let spec = match ValidatedSpec::of(&observed.claim) {
            Ok(spec) => spec,
            Err(cause) => return Self::InvalidSpec(cause),
        };
        // The claim already holds a pod if its binding was interrupted before `podName` was written.
        if let Some(held) = pod_in_use(observed).or(observed.held.first()) {
            return Self::Bound(held);
        }
        if let Some(idle) = choose(&observed.candidates, failures, now) {
            return Self::Bindable(idle);
        }
        let shortage = observed.shortage.as_ref().unwrap_or(&Shortage::Unknown);
        match end_of_refusal_delay(observed) {
            Some(end) if end > now => Self::Delayed(end),
            _ => Self::Waiting(shortage.cause(&observed.claim, &spec)),
        }
    }

    fn with_named_pod(observed: &'a Observed) -> Self {
        let claim = &*observed.claim;
        let name = &claim.spec.pod_name;
        let was_bound_to_it = claim.bound_pod() == Some(name);
        let Some(pod) = &observed.named else {
            return match named_pod_deadline(claim) {
                Some(deadline) if !was_bound_to_it => Self::NamedPodMissing(deadline),
                _ => Self::Lost(pod_gone(claim)),
            };
        };
        let cause = |reason: &str, what: &str| Cause::new(reason, format!("pod {name} {what}"));
        let is_usable = |it: &&IdlePod| it.pod.name() == name && it.class.is_for_any_claim;
        let gone = |what| Self::Lost(cause(reasons::POD_GONE, what));
        if pod.is_terminating() {
            gone("was deleted")
        } else if !pod.is_alive() {
            Self::Lost(cause(reasons::POD_ENDED, &describe_end(pod)))
        } else if let Some(held) = held_pod(observed, name) {
            Self::Bound(held)
        } else if let Some(other) = pod.claim_name() {
            let what = format!("is held by claim {other}");
            Self::Waiting(cause(reasons::POD_CLAIMED, &what))
        } else if was_bound_to_it {
            gone("was replaced, or relabelled as not bound")
        } else if let Some(idle) = observed.candidates.iter().find(is_usable) {
            Self::Bindable(idle)
        } else {
            let what = "is not ready and idle, or is being replaced";
            Self::Waiting(cause(reasons::POD_UNAVAILABLE, what))
        }
    }

    /// The pod that the tenant should use. In a migration, that is the old pod until the new one is bound.
    pub(super) fn serving_pod(&self, observed: &'a Observed) -> Option<&'a HeldPod> {
        match self {
            Self::Bound(held) if held.pod.name() == observed.claim.spec.pod_name => Some(held),
            Self::Lost(_) | Self::Unmanaged => None,
            _ => pod_in_use(observed),
        }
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
    let message = format!(
        "there is no pod {name} with the label {}",
        keys::PHASE_LABEL
    );
    Cause::new(reasons::POD_GONE, message)
}

fn held_pod<'a>(observed: &'a Observed, name: &str) -> Option<&'a HeldPod> {
    observed.held.iter().find(|held| held.pod.name() == name)
}

/// The pod that the stored status names, or else the one in `spec.sourcePod`. Only a pod that is alive and
/// still bound to the claim counts.
fn pod_in_use(observed: &Observed) -> Option<&HeldPod> {
    let alive = |name: &str| held_pod(observed, name).filter(|held| held.pod.is_alive());
    let source = || alive(&observed.claim.spec.source_pod.as_ref()?.pod_name);
    observed.claim.bound_pod().and_then(alive).or_else(source)
}

/// Chooses the pod to bind. A claim has several candidates only after the API server has refused its binding.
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
    let is_about = |failure: &Failure, pod: &str| failure.kind == "Pod" && failure.name == pod;
    let has_failed = |idle: &&IdlePod| failures.iter().any(|it| is_about(it, idle.pod.name()));
    let time = now.to_string();
    let hash = |idle: &&IdlePod| names::suffix([idle.pod.name(), &time]);
    let failed = candidates.iter().find(has_failed);
    failed.or_else(|| candidates.iter().min_by_key(hash))
}

fn end_of_refusal_delay(observed: &Observed) -> Option<Timestamp> {
    let claim = &*observed.claim;
    // An edit of the spec may have removed the cause of the refusal.
    if claim.status.as_ref()?.observed_generation != claim.metadata.generation {
        return None;
    }
    observed.refused_at?.checked_add(REFUSAL_DELAY).ok()
}

fn named_pod_deadline(claim: &CNClaim) -> Option<Timestamp> {
    let since = first_bound_at(claim).or(claim.metadata.creation_timestamp.as_ref())?;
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

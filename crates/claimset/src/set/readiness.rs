//! Decides what a CNClaimSet's conditions say.

use drover_core::{conditions::Readiness, meta::MetaExt};
use drover_runtime::Failure;

use super::{members::Replica, observe::Observed, spec::ValidatedSpec};
use crate::reasons;

/// `surplus` are the CNClaims that the set no longer needs.
pub(super) fn readiness(
    observed: &Observed,
    spec: &ValidatedSpec<'_>,
    surplus: &[&Replica],
    failures: &[Failure],
) -> Readiness {
    if let Some(error) = spec.error() {
        return Readiness::Stalled(error.clone());
    }
    Failure::readiness_ignoring_names(failures)
        .unwrap_or_else(|| progress(observed, spec.replicas, surplus))
}

fn progress(observed: &Observed, replicas: usize, surplus: &[&Replica]) -> Readiness {
    let (bound, updated) = (observed.members.bound, observed.members.updated);
    let with_cause = |counts: String| match unready_claim(observed) {
        Some(cause) => format!("{counts}; {cause}"),
        None => counts,
    };
    let bound_count = format!("{bound} of {replicas} claims are bound");
    if bound < replicas {
        Readiness::working(reasons::CLAIMS_PENDING, with_cause(bound_count))
    } else if let Some(migrating) = surplus.iter().find(|replica| replica.is_migrating()) {
        let name = migrating.claim.name();
        let message = format!("claim {name} will be deleted once its migration has ended");
        Readiness::working(reasons::AWAITING_MIGRATION, message)
    } else if updated < replicas {
        let counts = format!("{updated} of {replicas} claims hold current pods");
        let reason = if observed.set.spec.paused {
            reasons::PAUSED
        } else {
            reasons::ROLLING_OUT
        };
        Readiness::working(reason, with_cause(counts))
    } else if observed.members.active.len() > replicas {
        Readiness::working(reasons::SCALING_IN, "surplus claims are being deleted")
    } else if let Some(cause) = unready_claim(observed) {
        Readiness::working(reasons::CLAIMS_NOT_READY, cause)
    } else {
        Readiness::done(reasons::CLAIMS_BOUND, bound_count)
    }
}

/// Why one of the claims is not ready. The first claim without a pod is preferred to any that holds one.
fn unready_claim(observed: &Observed) -> Option<String> {
    let (claim, ready) = observed
        .unready_claims()
        .filter_map(|claim| Some((claim, claim.ready_condition()?)))
        .filter(|(_, ready)| !ready.is_true())
        .min_by_key(|(claim, _)| claim.is_ready())?;
    Some(format!("claim {}: {}", claim.name(), ready.message))
}

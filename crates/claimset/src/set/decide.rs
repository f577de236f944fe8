//! Decides which claims a set creates, adopts and deletes.

use std::{borrow::Cow, collections::HashSet, sync::Arc};

use drover_api::claimset::{CNClaim, ClaimPhase, keys};
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FailureReason, WRITES_PER_RECONCILE, names};
use jiff::Timestamp;

use super::{
    disruption_budget::{self, Recount},
    observe::{Observed, Replica},
    order, readiness,
    render::NewClaim,
    spec::ValidatedSpec,
};
use crate::{model::claim::has_ready_reason, reasons};

/// The finalizer that keeps a deleted set until its claims are gone or orphaned.
pub(super) const FINALIZER: &str = "matrixorigin.io/cn-claimset-manager";

#[derive(Default)]
pub(super) struct Decision<'a> {
    pub(super) changes: Changes<'a>,
    pub(super) spec_error: Option<Cause>,
    /// This is `None` for a terminating set, whose status is left as it is.
    pub(super) readiness: Option<Readiness>,
    pub(super) now: Timestamp,
}

/// The changes to make now. They do not depend on each other.
#[derive(Default)]
pub(super) struct Changes<'a> {
    pub(super) add_finalizer: bool,
    pub(super) remove_finalizer: bool,
    pub(super) create: Vec<NewClaim<'a>>,
    /// Whether each create must first confirm that the set is not being deleted.
    pub(super) confirm_set_exists: bool,
    /// Whether new claims need other names, because the next name is taken.
    pub(super) renew_salt: bool,
    pub(super) adopt: Vec<&'a CNClaim>,
    pub(super) orphan: Vec<&'a CNClaim>,
    pub(super) delete: Vec<&'a CNClaim>,
    /// The pending claims whose annotation [`keys::ACCEPTS_OUTDATED`] changes, with the new value.
    pub(super) accept_outdated: Vec<(&'a CNClaim, Option<&'static str>)>,
    pub(super) recount: Option<Recount<'a>>,
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let set = &*observed.set;
    if set.is_terminating() {
        return Decision {
            changes: finalize(observed),
            now,
            ..Decision::default()
        };
    }
    let mut changes = Changes {
        delete: not_terminating(observed.inactive_claims()),
        ..Changes::default()
    };
    let (spec_error, readiness) = match ValidatedSpec::of(set) {
        Ok(spec) => {
            let target = target_count(observed, spec.replicas);
            let surplus = surplus(observed, target);
            scale(&mut changes, observed, &spec, target, &surplus, failures);
            let readiness = readiness::readiness(observed, &spec, &surplus, failures);
            (spec.error().cloned(), readiness)
        }
        Err(cause) => (Some(cause.clone()), Readiness::Stalled(cause)),
    };
    if !set.has_finalizer(FINALIZER) {
        changes = Changes {
            add_finalizer: true,
            ..Changes::default()
        };
    }
    Decision {
        changes,
        spec_error,
        readiness: Some(readiness),
        now,
    }
}

fn finalize(observed: &Observed) -> Changes<'_> {
    let claims = observed.active_claims().chain(observed.inactive_claims());
    let mut changes = Changes::default();
    if observed.active.is_empty() && observed.inactive.is_empty() {
        changes.remove_finalizer = true;
    } else if observed.set.has_finalizer("orphan") {
        // The garbage collector orphans only the claims that it has seen so far, and later deletes the rest.
        changes.orphan = claims.collect();
    } else {
        changes.delete = not_terminating(claims);
    }
    changes
}

fn not_terminating<'a>(claims: impl Iterator<Item = &'a CNClaim>) -> Vec<&'a CNClaim> {
    claims.filter(|claim| !claim.is_terminating()).collect()
}

/// The number of claims to have. A rollout adds one surge claim while all claims are bound and some are
/// outdated. Once the surge claim is bound, there is one claim too many, and an outdated one is deleted.
fn target_count(observed: &Observed, replicas: usize) -> usize {
    // A current pod that has become unready halts the rollout. Otherwise a template that crashes soon after
    // its start would replace every working pod.
    let halts_rollout = |claim: &CNClaim| {
        claim.phase() == ClaimPhase::Bound && has_ready_reason(claim, reasons::POD_NOT_READY)
    };
    let surges = observed.bound == replicas
        && observed.updated < observed.bound
        && !observed.active_claims().any(halts_rollout);
    replicas + usize::from(surges)
}

/// The claims beyond `target`, in deletion order.
fn surplus(observed: &Observed, target: usize) -> Vec<&Replica> {
    let count = observed.active.len().saturating_sub(target);
    if count == 0 {
        return Vec::new();
    }
    let mut replicas: Vec<_> = observed.active.iter().collect();
    if count < replicas.len() {
        replicas.select_nth_unstable_by(count, |a, b| order::compare(a, b));
        replicas.truncate(count);
    }
    replicas.sort_by(|a, b| order::compare(a, b));
    replicas
}

fn scale<'a>(
    changes: &mut Changes<'a>,
    observed: &'a Observed,
    spec: &ValidatedSpec<'a>,
    target: usize,
    surplus: &[&'a Replica],
    failures: &[Failure],
) {
    // Adoptions change the number of claims, so they come before any scaling.
    let orphans = observed.orphans.iter().map(Arc::as_ref);
    changes.adopt = orphans.filter(|orphan| spec.adopts(orphan)).collect();
    if !changes.adopt.is_empty() {
        return;
    }
    if !surplus.is_empty() {
        // The set waits for a migrating claim. The next claim in the order may be its newly bound replacement.
        let deletable = surplus.iter().filter(|replica| !replica.is_migrating());
        return changes
            .delete
            .extend(deletable.map(|replica| &*replica.claim));
    }
    changes.accept_outdated = accept_outdated(observed, spec.replicas);
    changes.create = new_claims(observed, spec, target - observed.active.len());
    if is_any_name_taken(&changes.create, observed, failures) {
        changes.create.clear();
        changes.renew_salt = true;
    }
    // The claims that the set's deletion has orphaned can reach the cache before that deletion does.
    let set_name = Some(observed.set.name());
    changes.confirm_set_exists = observed
        .orphans
        .iter()
        .any(|orphan| orphan.label(keys::SET_NAME) == set_name);
    // Each round of a scale-out would change the hash, so the recount waits for the other writes, unless they fail.
    let is_settled = changes.create.is_empty()
        && changes.delete.is_empty()
        && changes.accept_outdated.is_empty()
        && !changes.renew_salt;
    if is_settled || !failures.is_empty() {
        changes.recount = disruption_budget::recount(observed);
    }
}

/// Lets as many pending claims accept an outdated pod as the set lacks pods. One more would only replace an
/// outdated claim with another outdated claim, again and again.
fn accept_outdated(observed: &Observed, replicas: usize) -> Vec<(&CNClaim, Option<&'static str>)> {
    let mut pending: Vec<_> = observed
        .active_claims()
        .filter(|claim| !claim.is_ready())
        .map(|claim| (claim, claim.annotation(keys::ACCEPTS_OUTDATED)))
        .collect();
    pending.sort_by_key(|(_, stored)| *stored != Some("true"));
    let lacking = replicas.saturating_sub(observed.bound);
    let updates = pending
        .into_iter()
        .enumerate()
        .filter_map(|(position, (claim, stored))| {
            let desired = (position < lacking).then_some("true");
            (stored != desired).then_some((claim, desired))
        });
    updates.take(WRITES_PER_RECONCILE).collect()
}

/// The IDs are the first unused ones of a fixed sequence, so a retry picks the same IDs.
fn new_claims<'a>(
    observed: &Observed,
    spec: &ValidatedSpec<'a>,
    count: usize,
) -> Vec<NewClaim<'a>> {
    let template = match spec.template {
        Ok(template) if count > 0 => template,
        _ => return Vec::new(),
    };
    let set = &*observed.set;
    let mut used: HashSet<Cow<'_, str>> = observed
        .active_claims()
        .map(|claim| claim.name().into())
        .collect();
    (0_u64..)
        .map(|position| names::suffix([set.uid_str(), names::salt(set), &position.to_string()]))
        .map(|id| (format!("{}-{id}", set.name()), id))
        .filter(|(name, _)| !used.contains(&**name) && used.insert(name.clone().into()))
        .take(count.min(WRITES_PER_RECONCILE))
        .zip(observed.active.len()..)
        .map(|((name, id), claims_before)| NewClaim {
            name,
            id,
            template,
            accepts_outdated: claims_before < spec.replicas,
        })
        .collect()
}

/// Whether a new claim has the name of one of the set's inactive claims, or of a claim that is not the set's.
fn is_any_name_taken(new: &[NewClaim<'_>], observed: &Observed, failures: &[Failure]) -> bool {
    if new.is_empty() {
        return false;
    }
    let conflicts = failures
        .iter()
        .filter(|failure| failure.reason == FailureReason::NameTaken);
    let inactive = observed.inactive_claims().map(MetaExt::name);
    let taken: HashSet<_> = inactive
        .chain(conflicts.map(|failure| &*failure.name))
        .collect();
    new.iter().any(|claim| taken.contains(&*claim.name))
}

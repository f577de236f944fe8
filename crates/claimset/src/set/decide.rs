//! Decides which CNClaims a CNClaimSet creates, adopts and deletes.
//!
//! Each claim binds one pod. A claim is outdated if its pod has an old template, and the set then replaces the
//! claim. Like a Deployment, the set surges: it creates the new claim before it deletes the old one.

use std::{
    collections::HashSet,
    iter::{repeat, repeat_n, zip},
    sync::Arc,
};

use drover_api::claimset::{CNClaim, ClaimPhase, keys};
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FailureReason, WRITES_PER_RECONCILE, Write, names};
use jiff::Timestamp;

use super::{
    disruption_budget, ids,
    members::Replica,
    observe::Observed,
    order, readiness, render,
    spec::{Template, ValidatedSpec},
    zones,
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
    /// These are references rather than writes, because there can be thousands and a plan takes only some.
    pub(super) delete: Vec<&'a CNClaim>,
    pub(super) creates: Vec<Write>,
    /// The patches of the set and of its claims.
    pub(super) patches: Vec<Write>,
    /// The patch that makes Kubernetes [update a PodDisruptionBudget](disruption_budget).
    pub(super) pod_patch: Option<Write>,
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let set = &*observed.set;
    let mut decision = Decision {
        now,
        ..Decision::default()
    };
    let changes = &mut decision.changes;
    if set.is_terminating() {
        finalize(changes, observed);
        return decision;
    }
    changes.delete = not_terminating(observed.inactive_claims());
    match ValidatedSpec::of(set) {
        Ok(spec) => {
            let surge = surge_count(observed, &spec);
            let (target, surplus) = (
                spec.replicas + surge,
                surplus(observed, spec.replicas, surge),
            );
            scale(changes, observed, &spec, target, &surplus, failures);
            decision.spec_error = spec.error().cloned();
            decision.readiness = Some(readiness::readiness(observed, &spec, &surplus, failures));
        }
        Err(cause) => {
            decision.spec_error = Some(cause.clone());
            decision.readiness = Some(Readiness::Stalled(cause));
        }
    }
    // Nothing else is written until the finalizer is stored.
    if let Some(patch) = Write::add_finalizer(set, FINALIZER) {
        *changes = Changes::default();
        changes.patches.push(patch);
    }
    decision
}

fn finalize<'a>(changes: &mut Changes<'a>, observed: &'a Observed) {
    let set = &*observed.set;
    let claims = observed.active_claims().chain(observed.inactive_claims());
    if observed.members.active.is_empty() && observed.members.inactive.is_empty() {
        changes.patches = Vec::from_iter(Write::remove_finalizer(set, FINALIZER));
    } else if set.has_finalizer("orphan") {
        // The garbage collector orphans only the claims that it has seen so far, and later deletes the rest.
        let patches = claims.map(|claim| render::orphan(set, claim));
        changes.patches = patches.take(WRITES_PER_RECONCILE).collect();
    } else {
        changes.delete = not_terminating(claims);
    }
}

fn not_terminating<'a>(claims: impl Iterator<Item = &'a CNClaim>) -> Vec<&'a CNClaim> {
    claims.filter(|claim| !claim.is_terminating()).collect()
}

/// The number of pending claims that a rollout may have beyond `replicas`. Each one that is bound makes one bound
/// claim too many, and an outdated one is deleted.
fn surge_count(observed: &Observed, spec: &ValidatedSpec<'_>) -> usize {
    // A pod of the new template that has become unready halts the rollout. Otherwise a template that
    // crashes soon after its start would replace every working pod.
    let halts_rollout = |claim: &CNClaim| {
        claim.phase() == ClaimPhase::Bound && has_ready_reason(claim, reasons::POD_NOT_READY)
    };
    let to_replace = spec.replicas.saturating_sub(observed.members.updated);
    let surges = to_replace > 0
        && observed.members.bound >= spec.replicas
        && !observed.set.spec.paused
        && !observed.unready_claims().any(halts_rollout);
    if surges {
        to_replace.min(spec.max_surge)
    } else {
        0
    }
}

/// The claims beyond `replicas` and `surge` pending ones, in deletion order.
fn surplus(observed: &Observed, replicas: usize, surge: usize) -> Vec<&Replica> {
    let kept_pending = surge.min(observed.members.active.len() - observed.members.bound);
    let count = observed
        .members
        .active
        .len()
        .saturating_sub(replicas + kept_pending);
    if count == 0 {
        return Vec::new();
    }
    let members = &*observed.members;
    if observed.spreads_over_zones() {
        let mut all = Vec::from_iter(members.active.values().map(Arc::as_ref));
        order::sort(&mut all);
        let kept = last_pending(&all, kept_pending);
        all.retain(|it| !kept.contains(it.claim.name()));
        all.truncate(count);
        return all;
    }
    let mut unready = Vec::from_iter(members.unready.values().map(Arc::as_ref));
    order::sort(&mut unready);
    let kept = last_pending(&unready, kept_pending);
    let candidates = members.in_deletion_order();
    let candidates = candidates.filter(|it| !kept.contains(it.claim.name()));
    candidates.take(count).collect()
}

/// The names of the last `count` pending claims of `sorted`.
fn last_pending<'a>(sorted: &[&'a Replica], count: usize) -> HashSet<&'a str> {
    let pending = sorted.iter().rev().filter(|it| !it.claim.is_ready());
    pending.take(count).map(|it| it.claim.name()).collect()
}

/// Adds the adoptions, deletions or creates that bring the set to `target` claims.
fn scale<'a>(
    changes: &mut Changes<'a>,
    observed: &'a Observed,
    spec: &ValidatedSpec<'a>,
    target: usize,
    surplus: &[&'a Replica],
    failures: &[Failure],
) {
    let set = &*observed.set;
    // Adoptions change the number of claims, so they come before any scaling.
    let adopted = observed.orphans.iter().filter(|orphan| spec.adopts(orphan));
    let adoptions = adopted.map(|orphan| render::adopt(set, orphan));
    changes.patches = adoptions.take(WRITES_PER_RECONCILE).collect();
    if !changes.patches.is_empty() {
        return;
    }
    if !surplus.is_empty() {
        // A claim that is migrating to another pod is deleted later. No other claim is deleted in its place,
        // because the next one in the order may be its newly bound replacement.
        let deletable = surplus.iter().filter(|replica| !replica.is_migrating());
        return changes.delete.extend(deletable.map(|it| &*it.claim));
    }
    if let Ok(template) = &spec.template {
        let ids = ids::unused(observed, target - observed.members.active.len());
        if is_any_name_taken(&ids, observed, failures) {
            // The salt is an annotation of the set that goes into the IDs, so a new salt gives other names.
            changes.patches.push(names::renew_salt(set));
        } else {
            changes.creates = new_claims(observed, &ids, template, spec.replicas);
        }
    }
    changes
        .patches
        .extend(accept_outdated(observed, spec.replicas));
    // The pod annotation that refreshes a PodDisruptionBudget is a hash of the claims, so each
    // round of a scale-out would change it. Its patch therefore waits for the other writes, unless
    // they fail.
    let writes = changes.delete.len() + changes.creates.len() + changes.patches.len();
    if writes == 0 || !failures.is_empty() {
        changes.pod_patch = disruption_budget::update_annotation(observed);
    }
}

/// Annotates as many pending claims to accept an outdated pod as the set lacks pods, and removes
/// the annotation from the rest. With one more annotated claim, the set would replace an outdated
/// claim with another outdated claim, again and again.
fn accept_outdated(observed: &Observed, replicas: usize) -> Vec<Write> {
    let mut pending = Vec::from_iter(observed.unready_claims().filter(|claim| !claim.is_ready()));
    pending.sort_by_cached_key(|claim| {
        claim.annotation(keys::ACCEPTS_OUTDATED_ANNOTATION) != Some("true")
    });
    let lacking = replicas.saturating_sub(observed.members.bound);
    let desired = repeat_n(Some("true"), lacking).chain(repeat(None));
    zip(pending, desired)
        .filter(|(claim, desired)| claim.annotation(keys::ACCEPTS_OUTDATED_ANNOTATION) != *desired)
        .map(|(claim, desired)| Write::annotate(claim, keys::ACCEPTS_OUTDATED_ANNOTATION, desired))
        .take(WRITES_PER_RECONCILE)
        .collect()
}

/// Whether a new claim would have the name of one of the set's inactive claims, or of a claim that is not
/// the set's.
fn is_any_name_taken(ids: &[String], observed: &Observed, failures: &[Failure]) -> bool {
    if ids.is_empty() {
        return false;
    }
    let is_conflict = |failure: &&Failure| failure.reason == FailureReason::NameTaken;
    let refused: HashSet<_> = failures
        .iter()
        .filter(is_conflict)
        .map(|it| &*it.name)
        .collect();
    let mut names = ids.iter().map(|id| render::claim_name(&observed.set, id));
    names.any(|name| refused.contains(&*name) || observed.members.inactive.contains_key(&*name))
}

/// Creates a claim for each ID. Only the claims that the set needs to reach `replicas` accept an outdated pod.
fn new_claims(
    observed: &Observed,
    ids: &[String],
    template: &Template<'_>,
    replicas: usize,
) -> Vec<Write> {
    let set = &*observed.set;
    // If the set is deleted with orphaning, the cache can show the orphaned claims before it shows
    // the deletion. The creates are then guarded by a live read of the set.
    let was_ours = |orphan: &Arc<CNClaim>| orphan.label(keys::SET_NAME_LABEL) == Some(set.name());
    let may_be_deleted = observed.orphans.iter().any(was_ours);
    let mut zones = zones::for_new_claims(observed, &template.selector);
    zip(ids, observed.members.active.len()..)
        .map(|(id, claims_before)| {
            render::create(
                observed,
                id,
                template.spec,
                claims_before < replicas,
                zones.next(),
            )
        })
        .map(|write| {
            if may_be_deleted {
                write.if_alive(set)
            } else {
                write
            }
        })
        .collect()
}

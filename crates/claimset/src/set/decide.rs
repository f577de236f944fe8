//! The writes that a set needs.

use std::{borrow::Cow, collections::HashSet};

use drover_core::meta::MetaExt;
use drover_runtime::{Plan, WRITES_PER_RECONCILE, Write, names, template::controlled_by};
use kube::{ResourceExt, core::SelectorExt};
use serde_json::json;

use super::{
    budget,
    observe::{Goal, Member, Observed, claim_labels},
};
use crate::api::{CNClaim, CNClaimSet, keys};

const FINALIZER: &str = "matrixorigin.io/cn-claimset-manager";

pub(super) fn plan(observed: &Observed) -> Plan {
    let set = &*observed.set;
    if set.is_terminating() {
        return finalize(observed);
    }
    if let Some(protect) = Write::add_finalizer(set, FINALIZER) {
        return Plan::default().write([protect]);
    }
    let plan = Plan::default().write(deletions(observed.lost.iter().map(|member| &*member.claim)));
    let goal = match &observed.goal {
        Ok(goal) => goal,
        Err(cause) => return plan.warn([cause.clone()]),
    };
    let plan = plan.warn(goal.fault().cloned());

    let mut adoptable = observed
        .orphans
        .iter()
        .filter(|orphan| goal.adopts(orphan))
        .peekable();
    if adoptable.peek().is_some() {
        return plan.write(adoptable.map(|orphan| adoption(set, orphan)));
    }
    let missing = observed.target(goal).saturating_sub(observed.owned.len());
    // A claim that is moving is waited for. The next in the order may be the one just bound to replace it.
    let surplus = observed
        .surplus()
        .into_iter()
        .filter(|member| !member.is_migrating());
    let plan = plan
        .slow_start(creations(observed, goal, missing))
        .write(deletions(surplus.map(|member| &*member.claim)))
        .write(outdated_pod_permissions(observed, goal));
    // A pass ends at a refused write, so the write to a pod comes when no other is left.
    if plan.writes().next().is_some() {
        plan
    } else {
        plan.write(budget::recount(observed))
    }
}

/// Lets as many waiting claims take a pod of an older template as the set lacks pods. One more would only
/// replace an outdated claim with another, over and over.
fn outdated_pod_permissions(observed: &Observed, goal: &Goal) -> Vec<Write> {
    if observed.surplus_count() > 0 {
        return Vec::new();
    }
    let mut waiting: Vec<_> = observed
        .owned
        .iter()
        .map(|member| &*member.claim)
        .filter(|claim| !claim.is_ready())
        .collect();
    waiting.sort_by_key(|claim| claim.annotation(keys::ACCEPTS_OUTDATED) != Some("true"));
    let lacking = goal.replicas.saturating_sub(observed.ready);
    let update = |(position, claim): (usize, &CNClaim)| {
        let wanted = (position < lacking).then_some("true");
        (claim.annotation(keys::ACCEPTS_OUTDATED) != wanted).then(|| {
            Write::patch(
                claim,
                json!({"metadata": {"annotations": {keys::ACCEPTS_OUTDATED: wanted}}}),
            )
        })
    };
    waiting
        .into_iter()
        .enumerate()
        .filter_map(update)
        .take(WRITES_PER_RECONCILE)
        .collect()
}

fn adoption(set: &CNClaimSet, orphan: &CNClaim) -> Write {
    let owners: Vec<_> = orphan
        .owner_references()
        .iter()
        .cloned()
        .chain([controlled_by(set)])
        .collect();
    let metadata = json!({"ownerReferences": owners, "labels": {keys::SET_NAME: set.name()}});
    Write::patch(orphan, json!({"metadata": metadata})).if_alive(set)
}

fn finalize(observed: &Observed) -> Plan {
    let (set, plan) = (&*observed.set, Plan::default());
    if observed.claims().next().is_none() {
        return plan.write(Write::remove_finalizer(set, FINALIZER));
    }
    if !set.has_finalizer("orphan") {
        return plan.write(deletions(observed.claims()));
    }
    // The garbage collector orphans only the claims that it has seen so far, and later deletes the rest.
    plan.write(observed.claims().map(|claim| {
        let owners: Vec<_> = claim
            .owner_references()
            .iter()
            .filter(|owner| owner.uid != set.uid_str())
            .collect();
        Write::patch(claim, json!({"metadata": {"ownerReferences": owners}}))
    }))
}

fn deletions<'a>(claims: impl Iterator<Item = &'a CNClaim>) -> impl Iterator<Item = Write> {
    claims
        .filter(|claim| !claim.is_terminating())
        .map(Write::delete)
}

/// The ids are the first free ones of a fixed sequence, so a retry picks the same ones.
fn creations<'a>(observed: &'a Observed, goal: &Goal, count: usize) -> Vec<Write> {
    let (set, Ok(claim)) = (&*observed.set, &goal.claim) else {
        return Vec::new();
    };
    let names_of = |members: &'a [Member]| -> HashSet<Cow<'a, str>> {
        members
            .iter()
            .filter(|_| count > 0)
            .map(|member| member.claim.name().into())
            .collect()
    };
    let (mut taken, leaving) = (names_of(&observed.owned), names_of(&observed.lost));
    let ids = (0_u64..)
        .map(|position| names::suffix([set.uid_str(), names::salt(set), &position.to_string()]));
    let named = ids.map(|id| (format!("{}-{id}", set.name()), id));
    let free = named
        .filter(|(name, _)| !taken.contains(&**name) && taken.insert(name.clone().into()))
        .take(count.min(WRITES_PER_RECONCILE));
    // The claims that a deletion has orphaned can be seen before that deletion is.
    let may_be_deleted = observed
        .orphans
        .iter()
        .any(|orphan| orphan.label(keys::SET_NAME) == Some(set.name()));
    let creations = free
        .zip(observed.owned.len()..)
        .map(|((name, id), claims_before)| {
            let mut annotations = set.spec.template.metadata.annotations.clone();
            annotations.remove(keys::ACCEPTS_OUTDATED);
            annotations.extend(
                (claims_before < goal.replicas)
                    .then(|| (keys::ACCEPTS_OUTDATED.into(), "true".into())),
            );
            let labels = claim_labels(set, &id);
            // It saves the binder a write, but only a binder takes it off again.
            let is_ours_to_bind = observed
                .binder
                .as_ref()
                .is_some_and(|shard| shard.matches(&labels));
            let metadata = json!({
                "labels": labels,
                "annotations": annotations,
                "ownerReferences": [controlled_by(set)],
                "finalizers": is_ours_to_bind.then_some([crate::binder::FINALIZER]),
            });
            (!leaving.contains(&*name)).then(|| {
                let create =
                    Write::create::<CNClaim>(&name, json!({"metadata": metadata, "spec": claim}))
                        .if_name_taken(names::renew_salt(set));
                if may_be_deleted {
                    create.if_alive(set)
                } else {
                    create
                }
            })
        });
    creations
        .collect::<Option<_>>()
        .unwrap_or_else(|| vec![names::renew_salt(set)])
}

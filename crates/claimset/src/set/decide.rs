//! The writes that a set needs.

use std::{cmp::Ordering, collections::HashSet};

use drover_core::{meta::MetaExt, pod};
use drover_runtime::{Plan, WRITES_PER_PASS, Write, names, template::controlled_by};
use serde_json::json;

use super::observe::{Goal, Member, Observed, claim_labels};
use crate::api::{CNClaim, ClaimPhase};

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

    // One claim more than asked for, while all are ready and some outdated. Once it is bound, one is
    // too many, and the deletion order picks an outdated one.
    let surge = observed.ready() == goal.replicas && observed.updated() < goal.replicas;
    let target = goal.replicas + usize::from(surge);
    let mut owned: Vec<_> = observed.owned.iter().collect();
    if let Some(missing) = target.checked_sub(owned.len()) {
        return plan.write_alike(creations(observed, goal, missing));
    }
    owned.sort_by(|a, b| deletion_order(a, b));
    plan.write(deletions(owned[..owned.len() - target].iter().map(|member| &*member.claim)))
}

fn finalize(observed: &Observed) -> Plan {
    // `kubectl delete --cascade=orphan` leaves this finalizer until the claims have lost their owner.
    if observed.set.holds_finalizer("orphan") || observed.claims().next().is_none() {
        return Plan::default().write(Write::remove_finalizer(&*observed.set, FINALIZER));
    }
    Plan::default().write(deletions(observed.claims()))
}

fn deletions<'a>(claims: impl Iterator<Item = &'a CNClaim>) -> impl Iterator<Item = Write> {
    claims.filter(|claim| !claim.is_terminating()).map(Write::delete)
}

/// The ids are the first free ones of a fixed sequence, so a retry picks the same ones.
fn creations(observed: &Observed, goal: &Goal, count: usize) -> Vec<Write> {
    let set = &*observed.set;
    let names_of = |members: &[Member]| -> HashSet<_> {
        members.iter().filter(|_| count > 0).map(|member| member.claim.name().to_owned()).collect()
    };
    let (mut taken, leaving) = (names_of(&observed.owned), names_of(&observed.lost));
    let ids = (0_u64..).map(|position| names::suffix([set.id(), names::salt(set), &position.to_string()]));
    let named = ids.map(|id| (format!("{}-{id}", set.name()), id));
    let free = named.filter(|(name, _)| taken.insert(name.clone())).take(count.min(WRITES_PER_PASS));
    let creations = free.map(|(name, id)| {
        let metadata = json!({
            "labels": claim_labels(set, &id),
            "annotations": set.spec.template.metadata.annotations,
            "ownerReferences": [controlled_by(set)],
        });
        (!leaving.contains(&name)).then(|| {
            Write::create::<CNClaim>(&name, json!({"metadata": metadata, "spec": goal.claim}))
                .if_name_taken(names::renew_salt(set))
        })
    });
    creations.collect::<Option<_>>().unwrap_or_else(|| vec![names::renew_salt(set)])
}

/// The lesser claim is deleted first.
fn deletion_order(a: &Member, b: &Member) -> Ordering {
    let rank = |member: &Member| {
        let phase = match member.claim.phase() {
            ClaimPhase::Pending => 0,
            ClaimPhase::Lost => 1,
            ClaimPhase::Outdated => 2,
            ClaimPhase::Bound => 3,
        };
        (member.pod.is_some(), phase)
    };
    let by_pod_or_age = || match (&a.pod, &b.pod) {
        (Some(a), Some(b)) => pod::compare(pod::DELETION_ORDER, a, b),
        _ => b.claim.metadata.creation_timestamp.cmp(&a.claim.metadata.creation_timestamp),
    };
    rank(a).cmp(&rank(b)).then_with(by_pod_or_age).then_with(|| a.claim.name().cmp(b.claim.name()))
}

//! The writes that a set needs.

use std::collections::{HashMap, HashSet};

use drover_core::{conditions::Readiness, meta::MetaExt, pod::PvcVolume};
use drover_runtime::{Plan, Write};
use jiff::Timestamp;
use serde_json::json;

use super::{
    membership,
    observe::{Observed, Stage},
    readiness,
    roster::{Course, Extra, Roster},
    steps::Steps,
    teardown,
};
use crate::{
    api::keys, claim::Claim, context::Context, operation::LabelChanges, pod::Pod, revision::Variant,
};

pub(crate) fn plan(observed: &Observed) -> Plan {
    let plan = Plan::for_children(observed.pods.len()).write(observed.preparations.clone());
    match &observed.stage {
        Stage::Terminating => teardown::plan(observed),
        Stage::Preparing => plan.write(observed.claims.policy_changes()),
        Stage::Invalid(cause) => {
            let mut steps = Steps::new(observed);
            observed
                .pods
                .iter()
                .for_each(|pod| steps.rest(pod, LabelChanges::new()));
            steps
                .add_to(plan)
                .write(observed.claims.policy_changes())
                .warn([cause.clone()])
        }
        Stage::Running(roster) => run(plan, observed, roster)
            .requeue_at(progress_deadline(observed, roster))
            .requeue_at(roster.update_checks.next_retry(observed.now)),
    }
}

fn run(plan: Plan, observed: &Observed, roster: &Roster) -> Plan {
    let (set, changes) = (&*observed.set, roster.changes(observed));
    let mut mounts = HashMap::new();
    for volume in observed
        .pods
        .iter()
        .filter(|pod| !pod.is_terminating())
        .flat_map(|pod| &pod.view.spec.claims)
    {
        *mounts.entry(&*volume.claim_name).or_default() += 1;
    }
    let (mut steps, mut claims, mut vacancies) = (Steps::new(observed), Vec::new(), Vec::new());
    let mut claim_updates = Vec::new();
    for (id, slot) in &roster.slots {
        // Nothing is done for an id that a crash could make us forget the reason for.
        if changes.contains_key(id) {
            let is_idle = matches!(
                slot.course,
                Course::Rest
                    | Course::Wait(_)
                    | Course::Blocked(_)
                    | Course::Replace
                    | Course::PatchClaims(_)
            );
            slot.live()
                .filter(|_| is_idle)
                .into_iter()
                .for_each(|pod| steps.rest(pod, LabelChanges::new()));
            continue;
        }
        steps.follow(roster, *id, slot);
        if let Course::PatchClaims(writes) = &slot.course {
            claim_updates.extend(writes);
        }
        match (&slot.course, slot.live()) {
            _ if slot.has_departed() => claims.extend(observed.claims.leaving_with(*id)),
            (Course::Fill(rendered), _) => vacancies.push((*id, slot, &**rendered)),
            (Course::Seat | Course::Exclude, _) | (_, None) => {}
            (_, Some(pod)) => {
                claims.extend(claim_writes(observed, &mounts, *id, pod, &slot.target))
            }
        }
    }
    for (pod, extra) in &roster.extras {
        match extra {
            Extra::Stray => steps.writes.push(membership::release(pod, set, json!({}))),
            // It is adopted first, so that only the set writes to it while it drains.
            Extra::Double if pod.controller().is_none() && pod.is_live() => {
                steps
                    .writes
                    .extend(pod.instance.map(|id| membership::seat(pod, set, id)));
            }
            Extra::Double | Extra::Unnumbered => steps.delete(pod),
        }
    }

    let plan = plan.write(Context::store(
        observed.context.as_deref(),
        set.context_name(),
        &changes,
    ));
    // A second patch of one claim would be for a version that the first has replaced.
    let mut planned = HashSet::new();
    let mut is_first = |write: &Write| planned.insert(write.to_string());
    let plan = steps.add_to(plan).write(
        claims
            .into_iter()
            .chain(observed.claims.policy_changes())
            .filter(&mut is_first),
    );
    let plan = plan.slow_start(
        claim_updates
            .into_iter()
            .filter(|write| is_first(write))
            .cloned(),
    );
    let pods = observed.pods.iter().map(|pod| &*pod.variant.revision);
    let in_use = pods
        .chain(
            roster
                .slots
                .values()
                .map(|slot| &*slot.entry.variant.revision),
        )
        .chain([set.current_revision()]);
    let pruning = observed.updated.as_ref().map(|updated| {
        observed
            .history
            .tend(updated, set.spec.history_limit, in_use)
    });
    roster
        .fill(plan, observed, vacancies.into_iter(), changes.is_empty())
        .write(pruning.unwrap_or_default())
        .write(roster.update_checks.next_write(set))
        .warn(roster.goal.faults.iter().chain(&roster.warnings).cloned())
}

/// `mounts` has the number of the set's pods that mount each claim.
fn claim_writes(
    observed: &Observed,
    mounts: &HashMap<&str, usize>,
    id: i64,
    pod: &Pod,
    target: &Variant,
) -> Vec<Write> {
    // The revision of a pod that was taken in is another set's.
    let own = observed.history.get(&pod.variant.revision);
    let Some(blueprint) = own
        .or(observed.updated.as_ref())
        .and_then(|revision| revision.blueprint())
    else {
        return Vec::new();
    };
    let is_per_pod = |volume: &PvcVolume, claim: &Claim| {
        let came_along = own.is_none() && claim.label(keys::ORPHANED).is_some();
        mounts.get(&*volume.claim_name) == Some(&1)
            && (came_along || blueprint.has_claim(&volume.name))
    };
    let mut writes: Vec<_> = observed.claims.followers(id, pod, is_per_pod).collect();
    writes.extend(observed.claims.superseded_patches(id, pod));
    if own.is_some() && pod.variant == *target {
        writes.extend(
            observed
                .claims
                .outdated(id, blueprint, mounts, &observed.history),
        );
    }
    writes
}

/// When to see whether the set has stalled.
fn progress_deadline(observed: &Observed, roster: &Roster) -> Option<Timestamp> {
    let patience = readiness::patience(&observed.set)?;
    if !matches!(readiness::of(observed, roster), Readiness::Working(_)) {
        return None;
    }
    let stored = observed
        .set
        .status
        .as_ref()
        .and_then(|status| status.last_progress_time.as_ref());
    let ends = stored
        .map(|time| time.0)
        .into_iter()
        .chain([observed.now])
        .filter_map(|since| since.checked_add(patience).ok());
    ends.filter(|end| *end > observed.now).min()
}

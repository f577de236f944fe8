//! The writes that a set needs.

use std::collections::HashMap;

use drover_core::{conditions::Readiness, meta::MetaExt, pod::ClaimVolume};
use drover_runtime::{Plan, Verb, Write};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    membership,
    observe::{Observed, Stage},
    readiness,
    roster::{Course, Extra, Roster, Slot},
    teardown,
};
use crate::{
    api::keys,
    claim::Claim,
    context::Context,
    operation::{Intent, LabelChanges, UPDATE},
    pod::Pod,
    revision::Variant,
};

/// A pod that ends younger than this keeps its place until then, since its successor may end too.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_secs(10);

pub(crate) fn plan(observed: &Observed) -> Plan {
    let plan = Plan::for_children(observed.pods.len()).write(observed.preparations.clone());
    match &observed.stage {
        Stage::Terminating => teardown::plan(observed),
        Stage::Preparing => plan,
        Stage::Invalid(cause) => {
            let mut steps = Steps::new(observed);
            observed.pods.iter().for_each(|pod| steps.rest(pod, LabelChanges::new()));
            steps.add_to(plan).warn([cause.clone()])
        }
        Stage::Running(roster) => run(plan, observed, roster).wake_at(progress_deadline(observed, roster)),
    }
}

fn run(plan: Plan, observed: &Observed, roster: &Roster) -> Plan {
    let (set, changes) = (&*observed.set, roster.changes(observed));
    let mut mounts = HashMap::new();
    for volume in
        observed.pods.iter().filter(|pod| !pod.is_terminating()).flat_map(|pod| &pod.view.spec.claims)
    {
        *mounts.entry(&*volume.claim_name).or_default() += 1;
    }
    let (mut steps, mut claims, mut vacancies) = (Steps::new(observed), Vec::new(), Vec::new());
    for (id, slot) in &roster.slots {
        // Nothing is done for an id that a crash could make us forget the reason for.
        if changes.contains_key(id) {
            let is_idle =
                matches!(slot.course, Course::Rest | Course::Wait(_) | Course::Blocked(_) | Course::Replace);
            slot.live().filter(|_| is_idle).into_iter().for_each(|pod| steps.rest(pod, LabelChanges::new()));
            continue;
        }
        steps.follow(roster, *id, slot);
        match (&slot.course, slot.live()) {
            _ if slot.has_departed() => claims.extend(observed.claims.leaving_with(*id).map(Write::delete)),
            (Course::Fill(rendered), _) => vacancies.push((*id, slot, &**rendered)),
            (Course::Seat | Course::Exclude, _) | (_, None) => {}
            (_, Some(pod)) => claims.extend(claim_writes(observed, &mounts, *id, pod, &slot.target)),
        }
    }
    for (pod, extra) in &roster.extras {
        match extra {
            Extra::Stray => steps.writes.push(membership::release(pod, set, json!({}))),
            Extra::Double | Extra::Unnumbered => steps.delete(pod),
        }
    }

    let plan = plan.write(Context::store(observed.context.as_deref(), set.context_name(), &changes));
    let plan = steps.add_to(plan).write(claims).write(observed.claims.policy_changes());
    let pods = observed.pods.iter().map(|pod| &*pod.variant.revision);
    let in_use = pods
        .chain(roster.slots.values().map(|slot| &*slot.entry.variant.revision))
        .chain([set.current_revision()]);
    let pruning = observed
        .updated
        .as_ref()
        .map(|updated| observed.history.tend(updated, set.spec.history_limit, in_use));
    roster
        .fill(plan, observed, vacancies.into_iter(), changes.is_empty())
        .write(pruning.unwrap_or_default())
        .warn(roster.warnings.clone())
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
    let Some(blueprint) = own.or(observed.updated.as_ref()).and_then(|revision| revision.blueprint()) else {
        return Vec::new();
    };
    let is_per_pod = |volume: &ClaimVolume, claim: &Claim| {
        let came_along = own.is_none() && claim.label(keys::ORPHANED).is_some();
        mounts.get(&*volume.claim_name) == Some(&1)
            && (came_along || blueprint.claims.iter().any(|template| template.name == volume.name))
    };
    let mut writes: Vec<_> = observed.claims.followers(id, pod, is_per_pod).collect();
    if own.is_some() && pod.variant == *target {
        writes.extend(observed.claims.outdated(id, blueprint, mounts, &observed.history));
    }
    writes
}

/// When to see whether the set has stalled.
fn progress_deadline(observed: &Observed, roster: &Roster) -> Option<Timestamp> {
    let patience = readiness::patience(&observed.set)?;
    if !matches!(readiness::of(observed, roster), Readiness::Working(_)) {
        return None;
    }
    let stored = observed.set.status.as_ref().and_then(|status| status.last_progress_time.as_ref());
    let ends = stored
        .map(|time| time.0)
        .into_iter()
        .chain([observed.now])
        .filter_map(|since| since.checked_add(patience).ok());
    ends.filter(|end| *end > observed.now).min()
}

/// The next write to each pod.
pub(super) struct Steps<'a> {
    observed: &'a Observed,
    writes: Vec<Write>,
    /// Those that wait for a dry run of a pod, which the API server may refuse for all alike.
    on_trial: Vec<Write>,
    wake_at: Option<Timestamp>,
    /// The most writes that the plan takes.
    share: usize,
}

impl<'a> Steps<'a> {
    pub(super) fn new(observed: &'a Observed) -> Self {
        let share = Plan::for_children(observed.pods.len()).share();
        Self { observed, writes: Vec::new(), on_trial: Vec::new(), wake_at: None, share }
    }

    pub(super) fn add_to(self, plan: Plan) -> Plan {
        plan.write(self.writes).write_alike(self.on_trial).wake_at(self.wake_at)
    }

    fn next(&mut self, pod: &Pod, intent: Intent<'_>, labels: LabelChanges) -> Option<Write> {
        let next = self.observed.surroundings.next(pod, intent, labels, self.observed.now);
        self.wake_at = self.wake_at.into_iter().chain(next.wake_at).min();
        next.write
    }

    fn rest(&mut self, pod: &Pod, labels: LabelChanges) {
        let write = self.next(pod, Intent::Rest, labels);
        self.writes.extend(write);
    }

    /// Drains the pod first, if it is live.
    pub(super) fn delete(&mut self, pod: &Pod) {
        if pod.is_live() {
            let request = (!pod.has(keys::TO_DELETE))
                .then(|| (keys::TO_DELETE.into(), Some(crate::lifecycle::stamp(self.observed.now))));
            self.rest(pod, request.into_iter().collect());
        } else if !pod.is_terminating() {
            self.writes.push(Write::delete(pod));
        }
    }

    fn follow(&mut self, roster: &Roster, id: i64, slot: &Slot) {
        let Some(pod) = slot.pod.as_deref() else { return };
        if !pod.is_live() {
            let old_enough = pod
                .view
                .metadata
                .creation_timestamp
                .as_ref()
                .and_then(|born| born.0.checked_add(SHORTEST_LIFE).ok());
            match old_enough
                .filter(|time| *time > self.observed.now && !slot.entry.is_leaving && !pod.is_terminating())
            {
                Some(time) => self.wake_at = self.wake_at.into_iter().chain([time]).min(),
                None => self.delete(pod),
            }
            return;
        }
        let (to, delay) = (&slot.target, roster.goal.update_delay);
        let (intent, trial) = match &slot.course {
            Course::Seat => return self.writes.push(membership::seat(pod, &roster.set, id)),
            Course::Exclude => return self.writes.extend(membership::exclusion(pod, self.observed)),
            Course::ScaleIn => {
                (Intent::ScaleIn { is_recorded: slot.entry.is_leaving, delay: roster.goal.scale_delay }, None)
            }
            Course::InPlace(change, trial) => (Intent::InPlace { change, to, delay }, trial.as_ref()),
            Course::Recreate(why, successor) => (Intent::Recreate { why, delay }, Some(successor)),
            Course::Rest | Course::Fill(_) | Course::Replace | Course::Wait(_) | Course::Blocked(_) => {
                (Intent::Rest, None)
            }
        };
        // The plan would leave it out, and the next pass follows at once.
        if trial.is_none() && self.writes.len() >= self.share {
            return;
        }
        let Some(write) = self.next(pod, intent, slot.labels.clone()) else { return };
        // No pod is drained or deleted for one that cannot exist.
        match trial.filter(|_| slot.operation() != Some(UPDATE) || write.verb() == Verb::Delete) {
            Some(rendered) => {
                let write = rendered.guard(&roster.set, write);
                let write = match self.next(pod, Intent::Rest, slot.labels.clone()) {
                    Some(back_into_service) => write.if_refused(back_into_service, |_, _| ()),
                    None => write,
                };
                self.on_trial.push(write);
            }
            None => self.writes.push(write),
        }
    }
}

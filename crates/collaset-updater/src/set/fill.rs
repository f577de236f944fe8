//! Claims and a pod for each id that lacks them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{FieldValidation, Plan, WRITES_PER_RECONCILE, Write, names};
use kube::ResourceExt;

use super::{
    Observed, claim_template,
    render::{Rendered, Renderer},
    roster::{Course, Roster, Slot},
};
use crate::{
    api::keys,
    caches::Namespace,
    claim::{Claim, Fit},
    context::{Changes, Context, Entry},
    lifecycle::Lifecycle,
    pod::Pod,
    revision::{ClaimTemplate, Variant},
};

impl Roster {
    pub(super) fn prepare_vacancies(
        &mut self,
        renderer: &Renderer<'_, impl Namespace>,
        observed: &Observed,
    ) {
        let seed = self.seed();
        for (id, slot) in &mut self.slots {
            if slot.pod.as_ref().is_some_and(|pod| !pod.is_terminating()) {
                (slot.entry.is_new, slot.entry.suffix) = (false, None);
            }
            if slot.pod.is_some()
                || slot.is_surplus
                || slot.entry.is_leaving
                || !matches!(slot.course, Course::Rest)
            {
                continue;
            }
            let is_taken = |suffix: &str| {
                renderer
                    .namespace
                    .pod(&names::join(self.set.name(), suffix))
                    .is_some()
            };
            if slot.entry.suffix.as_deref().is_none_or(is_taken) {
                slot.entry.suffix = Some(new_suffix(&seed, *id, &slot.entry));
            }
            slot.course = renderer
                .target(&slot.entry.variant)
                .map_or_else(Course::Blocked, Course::Fill);
        }
        self.wait_for_claims_in_use(observed);
    }

    /// Two pods never use one claim. A pod that is being deleted may run on, for ever if its node is lost.
    fn wait_for_claims_in_use(&mut self, observed: &Observed) {
        let vacancies = self
            .slots
            .iter()
            .filter_map(|(id, slot)| match &slot.course {
                Course::Fill(rendered) => Some((*id, slot, rendered)),
                _ => None,
            });
        let mut wanted = HashMap::new();
        for (id, slot, rendered) in vacancies {
            let claims = rendered
                .blueprint
                .claims
                .iter()
                .filter_map(|template| self.existing_claim(observed, id, slot, template));
            wanted.extend(claims.map(|claim| (claim.name(), id)));
        }
        let running = observed
            .pods
            .iter()
            .chain(&observed.ownerless)
            .filter(|pod| !pod.view.is_finished());
        for pod in running.take_while(|_| !wanted.is_empty()) {
            for claim in pod
                .view
                .spec
                .claims
                .iter()
                .map(|volume| &*volume.claim_name)
            {
                if let Some(slot) = wanted.get(claim).and_then(|id| self.slots.get_mut(id)) {
                    let state = if pod.is_terminating() {
                        "terminating"
                    } else {
                        "ownerless"
                    };
                    let message =
                        format!("the {state} pod {} still uses its PVC {claim}", pod.name());
                    slot.course = Course::Wait(Cause::new("PVCInUse", message));
                }
            }
        }
    }

    /// The claim that the next pod of `id` mounts for `template`, or `None` if it gets a new one.
    fn existing_claim<'a>(
        &self,
        observed: &'a Observed,
        id: i64,
        slot: &Slot,
        template: &ClaimTemplate,
    ) -> Option<&'a Claim> {
        let updater = observed.claim_updater(&self.goal.selector, &self.revisions);
        let is_updated = slot.entry.variant.revision == self.revisions.updated;
        let is_usable = |claim: &Claim| {
            let may_be_replaced =
                is_updated && (observed.claims.may_recreate || !claim.has_been_bound());
            !(may_be_replaced && matches!(updater.fit(claim, template), Fit::Incompatible(_)))
        };
        observed
            .claims
            .best(id, template, &observed.history, is_usable)
    }

    /// Differs each time that an id can have become vacant.
    fn seed(&self) -> String {
        let context = self
            .context
            .as_ref()
            .and_then(|context| context.resource_version());
        format!(
            "{}/{:?}/{context:?}",
            self.set.uid_str(),
            self.set.resource_version()
        )
    }

    /// Adds the writes for the `vacancies`, whose entries are stored. `is_settled` says that no other
    /// write to the context is planned.
    pub(super) fn fill<'a>(
        &self,
        mut plan: Plan,
        observed: &Observed,
        vacancies: impl Iterator<Item = (i64, &'a Slot, &'a Rendered)>,
        is_settled: bool,
    ) -> Plan {
        let mut by_variant = BTreeMap::<&Variant, Vec<_>>::new();
        vacancies.for_each(|vacancy| {
            by_variant
                .entry(&vacancy.1.entry.variant)
                .or_default()
                .push(vacancy)
        });
        let store = |changes: Changes| {
            Context::store(self.context.as_deref(), self.set.context_name(), &changes)
                .filter(|_| is_settled)
        };

        for (variant, vacancies) in by_variant {
            let (mut claims, mut pods) = (Vec::new(), Vec::new());
            for (id, slot, rendered) in vacancies.iter().take(WRITES_PER_RECONCILE) {
                let (writes, group) = match self.supply(observed, *id, slot, rendered) {
                    Ok(names) => (vec![self.pod(*id, slot, rendered, &names)], &mut pods),
                    Err(writes) => (writes, &mut claims),
                };
                group.extend(writes.into_iter().map(|write| (*id, &slot.entry, write)));
            }
            // So that correcting the template helps an id whose revision never worked.
            let movable = vacancies.iter().filter(|(_, slot, _)| {
                slot.entry.is_new || slot.entry.is_recreating || slot.in_scope
            });
            let moved = |entry: &Entry| Entry {
                variant: entry.variant.on(&self.revisions.updated),
                ..entry.clone()
            };
            let moves = movable
                .filter(|(_, slot, _)| slot.entry.origin.is_none() && !slot.keeps_revision)
                .map(|(id, slot, _)| (*id, Some(moved(&slot.entry))));
            let may_move = variant.revision != self.revisions.updated && !self.revisions.is_frozen;
            let moving = may_move.then(|| store(moves.collect())).flatten();

            for (group, can_be_renamed) in [(claims, true), (pods, !self.set.has_sequence_names())]
            {
                // Each of these holds the whole context, and the refusal of the first speaks for the rest.
                let writes =
                    group
                        .into_iter()
                        .enumerate()
                        .map(|(position, (id, entry, mut write))| {
                            let renamed = || Entry {
                                suffix: Some(new_suffix(&self.seed(), id, entry)),
                                ..entry.clone()
                            };
                            if let Some(renaming) = (position == 0 && can_be_renamed)
                                .then(|| store([(id, Some(renamed()))].into()))
                                .flatten()
                            {
                                write = write.if_name_taken(renaming);
                            }
                            match &moving {
                                Some(moving) if position == 0 => {
                                    write.if_refused(moving.clone(), |_, _| ())
                                }
                                _ => write,
                            }
                        });
                plan = plan.slow_start(writes);
            }
        }
        plan
    }

    /// The names of the claims for the pod of `id`, or the writes that bring them about.
    fn supply<'a>(
        &self,
        observed: &'a Observed,
        id: i64,
        slot: &Slot,
        rendered: &Rendered,
    ) -> Result<Vec<&'a str>, Vec<Write>> {
        let (mut names, mut writes) = (Vec::new(), Vec::new());
        for template in &rendered.blueprint.claims {
            match self.existing_claim(observed, id, slot, template) {
                Some(claim) if observed.claims.is_ours(claim) => names.push(claim.name()),
                Some(claim) => writes.push(observed.claims.hold(claim, Some(id))),
                None => {
                    let suffix = names::suffix([
                        slot.entry.suffix.as_deref().unwrap_or_default(),
                        &template.hash,
                    ]);
                    let name =
                        names::join(&format!("{}-{}", self.set.name(), template.name), &suffix);
                    let claim =
                        claim_template::render(&self.set, &self.goal.selector, template, id);
                    writes.push(
                        Write::create::<Claim>(&name, claim)
                            .with_field_validation(FieldValidation::Warn),
                    );
                }
            }
        }
        if writes.is_empty() {
            Ok(names)
        } else {
            Err(writes)
        }
    }

    fn pod(&self, id: i64, slot: &Slot, rendered: &Rendered, claims: &[&str]) -> Write {
        let name = match &slot.entry.suffix {
            Some(suffix) if !self.set.has_sequence_names() => names::join(self.set.name(), suffix),
            _ => format!("{}-{id}", self.set.name()),
        };
        let (birthmark, stamp) = (Lifecycle::birthmark(slot.entry.is_new), self.stamp());
        let origin = slot.entry.origin.and_then(|id| self.slots.get(&id)?.live());
        let labels: Vec<_> = origin
            .map(|pod| (keys::PAIR_ORIGIN_NAME, pod.name()))
            .into_iter()
            .chain([(&*birthmark, &*stamp)])
            .collect();
        // A revision that was stored without strict validation must go on replacing lost pods.
        Write::create::<Pod>(&name, rendered.pod(&self.set, id, &labels, claims))
            .with_field_validation(FieldValidation::Warn)
    }
}

fn new_suffix(seed: &str, id: i64, entry: &Entry) -> Arc<str> {
    names::suffix([
        seed,
        &id.to_string(),
        entry.suffix.as_deref().unwrap_or_default(),
    ])
    .into()
}

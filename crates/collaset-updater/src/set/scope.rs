//! Which ids a rollout reaches, and what each is to run.

use std::{cmp::Ordering, sync::Arc};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Criterion},
};
use kube::ResourceExt;

use super::{
    claim_update::ClaimUpdater,
    render::Renderer,
    roster::{Course, Roster, Slot},
};
use crate::{
    api::{UpgradePolicy, keys},
    caches::Namespace,
    context::Entry,
    decoration::{Decorations, Place},
    operation::UPDATE,
    pod::Pod,
    revision::{History, Variant},
};

/// How often to follow decorations that select the labels which others add.
const DECORATION_ROUNDS: usize = 3;

impl Roster {
    /// The ids that stay, in the order in which they are updated.
    pub(super) fn update_order(&self) -> Vec<i64> {
        let updated = &self.revisions.updated;
        let grounds = |slot: &Slot| {
            let replacement = slot.entry.replacement.and_then(|id| self.slots.get(&id));
            [
                slot.held().revision == *updated,
                slot.operation() == Some(UPDATE),
                slot.has(keys::REPLACED_BY_UPDATE)
                    || replacement.is_some_and(|new| new.entry.variant.revision == *updated),
                slot.entry.variant.revision == *updated,
                slot.live().is_some(),
                // A pod that was the canary of an earlier template goes before the pods on the current one.
                slot.held().revision != self.revisions.current,
                slot.live().is_some_and(|pod| !pod.view.is_ready()),
                slot.target.decorations() != slot.held().decorations(),
            ]
        };
        let mut slots: Vec<_> = self
            .slots
            .iter()
            .filter(|(_, slot)| slot.stays())
            .map(|(id, slot)| (grounds(slot), slot, *id))
            .collect();
        slots.sort_by(|(a_grounds, a, _), (b_grounds, b, _)| {
            b_grounds
                .cmp(a_grounds)
                .then_with(|| match (a.live(), b.live()) {
                    (Some(a), Some(b)) => pod::compare(
                        &[Criterion::RecentlyReady, Criterion::Newer],
                        &a.view,
                        &b.view,
                    ),
                    _ => Ordering::Equal,
                })
        });
        slots.into_iter().map(|(_, _, id)| id).collect()
    }

    /// Whether `maxUnavailable` pods are unavailable on the latest revisions, where those have not yet
    /// been rolled out to all pods.
    pub(super) fn has_reached_its_limit(&self, decorations: &Decorations) -> bool {
        let is_failing = |pod: &&Arc<Pod>| {
            let is_new = pod.variant.revision == self.revisions.updated
                && !self.revisions.updated_is_current;
            !pod.is_available() && (is_new || decorations.is_rolling_out(&pod.variant))
        };
        self.slots
            .values()
            .filter_map(Slot::live)
            .filter(is_failing)
            .count()
            >= self.goal.max_unavailable.max(1)
    }

    /// Whether some id cannot go to the updated revision without losing a claim.
    pub(super) fn is_held_for_data(&self, claims: &ClaimUpdater<'_>) -> bool {
        let old = self
            .slots
            .iter()
            .filter(|(_, slot)| slot.held().revision != self.revisions.updated);
        old.filter(|(_, slot)| !slot.entry.is_new)
            .any(|(id, slot)| {
                !keeps_its_data(claims, *id, &slot.held().revision, &self.revisions.updated)
            })
    }

    /// Gives each slot its target. Decorations go by their own rollouts, whatever the set's scope.
    pub(super) fn aim(
        &mut self,
        renderer: &Renderer<'_, impl Namespace>,
        decorations: &Decorations,
        claims: &ClaimUpdater<'_>,
    ) {
        for (id, slot) in self.slots.iter_mut().filter(|(_, slot)| slot.stays()) {
            let Some(pod) = slot.live() else { continue };
            let place = Place {
                set: self.set.name(),
                id: *id,
                labels: pod.labels(),
                held: &pod.variant,
                is_vacant: false,
            };
            slot.target = Variant::new(pod.variant.revision.clone(), decorations.wanted(place));
        }
        self.choose_scope(claims.history);

        let is_held =
            self.slots.values().any(|slot| slot.pod.is_none()) && self.is_held_for_data(claims);
        let replaces = self.set.spec.update_strategy.pod_upgrade_policy == UpgradePolicy::Replace;
        for (id, slot) in self.slots.iter_mut().filter(|(_, slot)| slot.stays()) {
            if slot.live().is_some() {
                if slot.in_scope {
                    slot.target = slot.target.on(&self.revisions.updated);
                }
                continue;
            }
            slot.keeps_revision = if slot.entry.is_new {
                is_held
            } else {
                !keeps_its_data(
                    claims,
                    *id,
                    &slot.entry.variant.revision,
                    &self.revisions.updated,
                )
            };
            // Under Replace, a new revision never runs on an old id's claims.
            let moves = slot.in_scope
                && !slot.keeps_revision
                && !self.is_rollout_stuck
                && !self.revisions.is_frozen
                && (slot.entry.is_new || !replaces);
            let is_lost = renderer
                .target(&Variant::new(slot.entry.variant.revision.clone(), []))
                .is_err();
            let revision = if moves || is_lost {
                &self.revisions.updated
            } else {
                &slot.entry.variant.revision
            };
            // The recorded decorations hold if the last pod was deleted to get them, perhaps for a label
            // that admission adds, or if the newer ones have not worked so far.
            let keeps_decorations =
                slot.entry.is_recreating || (self.is_rollout_stuck && !slot.entry.is_new);
            let recorded = slot.entry.variant.on(revision);
            let variant = if keeps_decorations && renderer.target(&recorded).is_ok() {
                Ok(recorded)
            } else {
                decorate_vacancy(
                    self.set.name(),
                    *id,
                    Variant::new(revision.clone(), []),
                    &slot.entry,
                    renderer,
                    decorations,
                )
            };
            match variant {
                Ok(variant) => (slot.target, slot.entry.variant) = (variant.clone(), variant),
                Err(cause) => slot.course = Course::Wait(cause),
            }
        }
    }

    fn choose_scope(&mut self, history: &History) {
        let reached = self.goal.replicas.saturating_sub(self.goal.partition);
        if self
            .set
            .spec
            .update_strategy
            .rolling_update
            .by_label
            .is_some()
        {
            self.slots
                .values_mut()
                .for_each(|slot| slot.in_scope = slot.has(keys::UPDATE_INCLUDED));
        } else if self.goal.partition == 0 {
            self.slots
                .values_mut()
                .for_each(|slot| slot.in_scope = true);
        } else {
            for id in self.update_order().into_iter().take(reached) {
                self.slots.entry(id).and_modify(|slot| slot.in_scope = true);
            }
        }
        // Reverting the template ends a canary. A pod that was included from another set is no canary.
        if self.revisions.updated_is_current {
            for slot in self.slots.values_mut().filter(|slot| !slot.in_scope) {
                slot.in_scope = history.get(&slot.held().revision).is_some();
            }
        }
    }
}

/// Whether `id` may go from the revision `old` to `new`, as far as its claims are concerned.
fn keeps_its_data(claims: &ClaimUpdater<'_>, id: i64, old: &str, new: &str) -> bool {
    let [old, new] = [old, new].map(|name| {
        claims
            .history
            .get(name)
            .and_then(|revision| revision.blueprint())
    });
    claims.claims.may_recreate
        || old
            .zip(new)
            .is_none_or(|(old, new)| claims.carries_over(id, old, new))
}

/// The decorations that the next pod of `id` would be found to need as soon as it had them.
fn decorate_vacancy(
    set: &str,
    id: i64,
    mut variant: Variant,
    entry: &Entry,
    renderer: &Renderer<'_, impl Namespace>,
    decorations: &Decorations,
) -> Result<Variant, Cause> {
    for _ in (0..DECORATION_ROUNDS).take_while(|_| !decorations.is_empty()) {
        let Ok(rendered) = renderer.render(&variant) else {
            break;
        };
        let mut labels = rendered.template.labels.clone();
        labels.insert(keys::INSTANCE_ID.into(), id.to_string());
        if let Some(cause) = decorations.awaited(&labels).filter(|_| entry.is_new) {
            return Err(cause);
        }
        let wanted = decorations.wanted(Place {
            set,
            id,
            labels: &labels,
            held: &entry.variant,
            is_vacant: true,
        });
        let wanted = Variant::new(variant.revision.clone(), wanted);
        if wanted == variant {
            break;
        }
        variant = wanted;
    }
    Ok(variant)
}

//! Takes ids until there are `replicas`, and chooses those to give up.

use std::{
    cmp::Ordering,
    collections::{BTreeSet, HashSet},
};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, Criterion},
};

use super::{
    Observed,
    claim_update::ClaimUpdater,
    roster::{Course, Roster, Slot},
};
use crate::{api::keys, drain_delay::Purpose, operation::SCALE_IN, revision::Variant};

/// Stands for a pod's UID where `podToDelete` named no pod that existed.
const NOBODY: &str = "-";

impl Roster {
    pub(super) fn scale(&mut self, observed: &Observed, claims: &ClaimUpdater<'_>) {
        let listed = if self.goal.has_valid_lists {
            self.listed_for_deletion()
        } else {
            HashSet::new()
        };
        let counted = self.slots.values().filter(|slot| slot.counts()).count();
        // A sequence name is not to be skipped because its last pod is still there.
        let lingering = self
            .slots
            .values()
            .filter(|slot| slot.has_departed() && slot.pod.is_some())
            .count();
        if !self.set.spec.paused {
            self.grow(
                self.goal.replicas.saturating_sub(counted + lingering),
                claims,
            );
        }

        // A pod that is being taken in competes for a place once it has an id.
        let mut candidates: Vec<_> = self
            .slots
            .iter()
            .filter(|(_, slot)| slot.counts() && !matches!(slot.course, Course::Seat))
            .collect();
        let surplus = candidates.len().saturating_sub(self.goal.replicas);
        if surplus > 0 {
            let has_claims = observed.claims.ids();
            candidates.sort_by(|a, b| deletion_order(*a, *b, self, &listed, &has_claims));
        }
        let victims = candidates[..surplus]
            .iter()
            .flat_map(|(id, slot)| [Some(**id), slot.entry.replacement]);
        let victims: HashSet<_> = victims.flatten().collect();

        let stamp = self.stamp();
        for (id, slot) in self
            .slots
            .iter_mut()
            .filter(|(_, slot)| !slot.has_departed())
        {
            slot.is_surplus = victims.contains(id);
            slot.entry.is_leaving = false;
            if matches!(slot.course, Course::Exclude | Course::Seat) {
                continue;
            }
            let has_begun = slot.operation() == Some(SCALE_IN);
            if let Some(cause) = slot.held_exclusion.as_ref().filter(|_| slot.is_surplus) {
                slot.course = Course::Wait(cause.clone());
            } else if slot.is_surplus && self.set.spec.paused && !has_begun {
                slot.course = Course::Wait(Cause::new("Paused", "it is to be scaled in"));
            } else if slot.is_surplus && !self.goal.may_scale_in {
                slot.course = Course::Wait(Cause::new(
                    "Scaling",
                    "it is to be scaled in once the spec is valid",
                ));
            } else if slot.is_surplus {
                slot.course = Course::ScaleIn;
                slot.entry.is_leaving = slot.live().is_none_or(|pod| {
                    has_begun
                        && observed
                            .surroundings
                            .delay_ends(pod, &pod.lifecycle, Purpose::ScaleIn)
                            .is_some_and(|end| end <= self.now)
                });
            } else if listed.contains(id) {
                slot.request(keys::TO_DELETE, &stamp);
            }
        }
    }

    fn grow(&mut self, missing: usize, claims: &ClaimUpdater<'_>) {
        if missing == 0 {
            return;
        }
        let (updated, current) = (
            self.revisions.updated.clone(),
            self.revisions.current.clone(),
        );
        let recorded = self
            .slots
            .values()
            .filter(|slot| slot.counts() && slot.entry.variant.revision == updated)
            .count();
        // A new pod is the cheapest way to the number that is to be updated.
        let to_update = match self.set.spec.update_strategy.rolling_update.by_label {
            Some(_) => 0,
            None if self.is_rollout_stuck || self.is_held_for_data(claims) => 0,
            None => self
                .goal
                .replicas
                .saturating_sub(self.goal.partition + recorded),
        };
        // Retained claims are used again first. With sequence names, the name says which id comes next.
        let mut with_claims: BTreeSet<_> = claims
            .claims
            .ids()
            .into_iter()
            .filter(|id| !self.set.has_sequence_names() && self.is_free(*id))
            .collect();
        for remaining in (0..missing).rev() {
            let revision = if remaining < to_update {
                &updated
            } else {
                &current
            };
            let wanted = with_claims.pop_first();
            self.allocate(Variant::new(revision.clone(), []), |id| {
                wanted.is_none_or(|wanted| wanted == id)
            });
        }
    }

    /// The ids whose pods `podToDelete` means.
    fn listed_for_deletion(&mut self) -> HashSet<i64> {
        let names: HashSet<_> = self
            .set
            .spec
            .scale_strategy
            .pod_to_delete
            .iter()
            .map(String::as_str)
            .collect();
        let mut ids = HashSet::new();
        for (id, slot) in &mut self.slots {
            let pod = slot.live().cloned();
            let in_sequence = (!names.is_empty() && self.set.has_sequence_names())
                .then(|| format!("{}-{id}", self.set.name()));
            let is_listed = pod
                .iter()
                .map(|pod| pod.name())
                .chain(in_sequence.as_deref())
                .any(|name| names.contains(name));
            // Each pod of the id has this name, and the request is for one.
            let first = || pod.as_ref().map_or(NOBODY, |pod| pod.uid_str()).into();
            slot.entry.doomed = (is_listed && in_sequence.is_some())
                .then(|| slot.entry.doomed.take().unwrap_or_else(first));
            if is_listed
                && pod.is_some_and(|pod| {
                    slot.entry
                        .doomed
                        .as_deref()
                        .is_none_or(|uid| uid == pod.uid_str())
                })
            {
                ids.insert(*id);
            }
        }
        ids
    }
}

/// The lesser goes first.
fn deletion_order(
    a: (&i64, &Slot),
    b: (&i64, &Slot),
    roster: &Roster,
    listed: &HashSet<i64>,
    has_claims: &HashSet<i64>,
) -> Ordering {
    // As in a StatefulSet, the highest id goes, whatever state the pods are in. The same ids, and so the
    // same claims, then come back when the set grows or is created again.
    let goes_by_ordinal =
        roster.set.has_sequence_names() || !roster.set.spec.volume_claim_templates.is_empty();
    let grounds = |(id, slot): (&i64, &Slot)| {
        // A pair counts once, under its origin, so a request for its new pod is one for the pair.
        let new = slot
            .entry
            .replacement
            .and_then(|new| roster.slots.get_key_value(&new));
        let pair = || [(id, slot)].into_iter().chain(new);
        [
            pair().any(|(id, _)| listed.contains(id)),
            slot.entry.is_leaving,
            pair().any(|(_, slot)| {
                matches!(slot.course, Course::Exclude) || slot.held_exclusion.is_some()
            }),
            !roster.set.has_sequence_names() && slot.live().is_none() && !has_claims.contains(id),
            slot.operation() == Some(SCALE_IN),
            !goes_by_ordinal && (slot.live().is_none() || slot.is_doomed()),
        ]
    };
    grounds(b)
        .cmp(&grounds(a))
        .then_with(|| match (a.1.live(), b.1.live()) {
            (Some(a), Some(b)) if !goes_by_ordinal => pod::compare(
                &[
                    Criterion::NotReady,
                    Criterion::RecentlyReady,
                    Criterion::Newer,
                ],
                &a.view,
                &b.view,
            ),
            _ => b.0.cmp(a.0),
        })
}

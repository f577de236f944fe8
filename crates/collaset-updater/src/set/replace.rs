//! Pairs: a pod, and the new one under another id that is to take its place.
//!
//! The new id's entry names its origin, and is stored before anything else is done. All other marks follow it.

use std::collections::HashSet;

use drover_core::meta::MetaExt;

use super::roster::{Course, Roster, Slot};
use crate::api::keys;

impl Roster {
    /// Dissolves the pairs that make no sense or whose origin is gone.
    pub(super) fn end_pairs(&mut self) {
        self.slots
            .values_mut()
            .for_each(|slot| slot.entry.replacement = None);
        for (new_id, origin_id) in self.pairs() {
            let Some(mut new) = self.slots.remove(&new_id) else {
                continue;
            };
            let is_origin = |slot: &&mut Slot| slot.counts() && slot.entry.replacement.is_none();
            match self
                .slots
                .get_mut(&origin_id)
                .filter(is_origin)
                .filter(|_| !new.has_departed())
            {
                None => new.entry.origin = None,
                // Until the new pod works, the origin's claims may be all that there is to go back to.
                Some(origin) if origin.live().is_none() && new.is_serving() => {
                    (new.entry.origin, origin.entry.is_leaving) = (None, true);
                }
                Some(origin) => origin.entry.replacement = Some(new_id),
            }
            self.slots.insert(new_id, new);
        }
    }

    /// The new id and the origin's, of each.
    pub(super) fn pairs(&self) -> Vec<(i64, i64)> {
        self.slots
            .iter()
            .filter_map(|(id, slot)| Some((*id, slot.entry.origin?)))
            .collect()
    }

    /// Begins the pairs that are wanted, and takes each a step further. `has_claims` are the ids that a
    /// new pod must not get, since it would find another's data.
    pub(super) fn tend_pairs(&mut self, has_claims: &HashSet<i64>) {
        let is_single = |(_, slot): &(&i64, &Slot)| {
            matches!(slot.course, Course::Replace) && slot.entry.replacement.is_none()
        };
        let singles: Vec<_> = self
            .slots
            .iter()
            .filter(is_single)
            .map(|(id, slot)| (*id, slot.target.clone()))
            .collect();
        for (origin_id, target) in singles {
            self.allocate(target, |id| !has_claims.contains(&id))
                .1
                .entry
                .origin = Some(origin_id);
        }
        let stamp = self.stamp();
        for (new_id, origin_id) in self.pairs() {
            if let Some(mut new) = self.slots.remove(&new_id) {
                self.slots
                    .get_mut(&origin_id)
                    .into_iter()
                    .for_each(|origin| advance(origin, &mut new, new_id, &stamp));
                self.slots.insert(new_id, new);
            }
        }
        self.slots.values_mut().for_each(|slot| mark(slot, &stamp));
    }
}

fn advance(origin: &mut Slot, new: &mut Slot, new_id: i64, stamp: &str) {
    origin.entry.replacement = Some(new_id);
    let origin_name = origin.live().map(|pod| pod.name().to_owned());
    new.set_label(keys::PAIR_ORIGIN_NAME, origin_name.as_deref());
    if origin.is_surplus {
        return;
    }
    let is_wanted = matches!(origin.course, Course::Replace);
    match new.live().cloned() {
        Some(_) if new.is_doomed() || origin.is_doomed() || origin.live().is_none() => {}
        Some(_) if new.is_serving() => origin.request(keys::TO_DELETE, stamp),
        Some(pod) if !is_wanted || pod.variant != origin.target => {
            new.request(keys::TO_DELETE, stamp)
        }
        Some(_) => {}
        None if is_wanted => new.entry.variant.clone_from(&origin.target),
        None => {
            (new.entry.origin, new.entry.is_leaving) = (None, true);
            origin.entry.replacement = None;
        }
    }
    new.target.clone_from(&origin.target);
}

/// The labels that show a replacement to users and to KusionStack.
fn mark(slot: &mut Slot, stamp: &str) {
    if slot.is_doomed() {
        return;
    }
    slot.set_label(
        keys::PAIR_NEW_ID,
        slot.entry.replacement.map(|id| id.to_string()).as_deref(),
    );
    if slot.entry.origin.is_none() {
        slot.set_label(keys::PAIR_ORIGIN_NAME, None);
    }
    if slot.is_to_be_replaced_by_hand() {
        return;
    }
    if matches!(slot.course, Course::Replace) {
        slot.request(keys::TO_REPLACE, stamp);
        slot.set_label(
            keys::REPLACED_BY_UPDATE,
            Some(&slot.target.revision.clone()),
        );
    } else {
        [keys::TO_REPLACE, keys::REPLACED_BY_UPDATE]
            .into_iter()
            .for_each(|key| slot.set_label(key, None));
    }
}

impl Slot {
    pub(super) fn is_to_be_replaced_by_hand(&self) -> bool {
        self.has(keys::TO_REPLACE) && !self.has(keys::REPLACED_BY_UPDATE)
    }

    fn is_serving(&self) -> bool {
        self.live().is_some_and(|pod| pod.is_available()) && !self.is_doomed()
    }

    pub(super) fn is_paired(&self) -> bool {
        self.entry.origin.or(self.entry.replacement).is_some()
    }
}

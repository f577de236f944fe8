//! A set's instance ids, the pod of each, and what is to become of them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::Write;
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};

use super::{Observed, goal::Goal, membership, render::Rendered, update_checks::UpdateChecks};
use crate::{
    api::{CollaSet, keys},
    context::{Changes, Context, Entry},
    lifecycle,
    operation::{self, LabelChanges},
    pod::Pod,
    revision::Variant,
    updater::InPlace,
};

pub(super) struct Roster {
    pub(super) set: Arc<CollaSet>,
    pub(super) goal: Goal,
    pub(super) revisions: Revisions,
    pub(super) update_checks: UpdateChecks,
    /// As many pods as `maxUnavailable` allows have got a new revision and are not available on it. No
    /// further pod gets it, not even one that is unready, lost or new.
    pub(super) is_rollout_stuck: bool,
    pub(super) now: Timestamp,
    pub(super) context: Option<Arc<Context>>,
    pub(super) slots: BTreeMap<i64, Slot>,
    /// The set's other pods, but for those that are being deleted.
    pub(super) extras: Vec<(Arc<Pod>, Extra)>,
    pub(super) warnings: Vec<Cause>,
    /// No id below this is free.
    next_id: i64,
}

pub(super) struct Revisions {
    pub(super) updated: Arc<str>,
    pub(super) current: Arc<str>,
    /// The template is that of the last revision that all pods were ready on.
    pub(super) updated_is_current: bool,
    /// No update starts.
    pub(super) is_frozen: bool,
}

/// Why a pod has no slot.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extra {
    /// The selector does not match it.
    Stray,
    /// Another pod has its id.
    Double,
    /// It has no id, or one that is another set's.
    Unnumbered,
}

pub(super) struct Slot {
    /// As it is to be stored.
    pub(super) entry: Entry,
    /// Live; or finished and not yet deleted; or being deleted, if its successor needs its name.
    pub(super) pod: Option<Arc<Pod>>,
    pub(super) course: Course,
    pub(super) labels: LabelChanges,
    /// Whether the rollout has reached it.
    pub(super) in_scope: bool,
    pub(super) target: Variant,
    /// It has no pod, and one of the updated revision would not get its claims.
    pub(super) keeps_revision: bool,
    /// It is one more than `replicas` allows.
    pub(super) is_surplus: bool,
    /// Why its pod cannot be excluded yet, as is asked. It must not be scaled in instead.
    pub(super) held_exclusion: Option<Cause>,
}

#[derive(Clone)]
pub(super) enum Course {
    Rest,
    /// It gets claims, and then a pod.
    Fill(Arc<Rendered>),
    /// Its pod is new to it, and gets its id.
    Seat,
    Exclude,
    ScaleIn,
    /// These writes to its claims come before the update of its pod.
    PatchClaims(Vec<Write>),
    /// Dry runs have yet to tell whether its pod can be updated in place.
    AwaitDryRuns,
    /// With a rendering to try first, if the API server has not seen its like.
    InPlace(Arc<InPlace>, Option<Arc<Rendered>>),
    /// Why, and the successor.
    Recreate(Arc<str>, Arc<Rendered>),
    Replace,
    /// Something is due, but not yet.
    Wait(Cause),
    /// Something is due, and cannot be done.
    Blocked(Cause),
}

impl Roster {
    pub(super) fn gather(
        observed: &Observed,
        goal: Goal,
        revisions: Revisions,
        update_checks: UpdateChecks,
    ) -> Self {
        let (set, context) = (observed.set.clone(), observed.context.clone());
        let entries = context
            .iter()
            .flat_map(|context| context.entries_of(set.name()));
        let slots = entries
            .map(|(id, entry)| (id, Slot::new(entry.clone())))
            .collect();
        let (extras, warnings) = (Vec::new(), Vec::new());
        let mut roster = Self {
            set,
            goal,
            revisions,
            update_checks,
            is_rollout_stuck: false,
            now: observed.now,
            context,
            slots,
            extras,
            warnings,
            next_id: 0,
        };

        let mut pods: Vec<_> = observed
            .pods
            .iter()
            .chain(membership::adoptable(observed))
            .collect();
        pods.sort_by_cached_key(|pod| {
            (
                !pod.is_live(),
                pod.has(keys::TO_DELETE),
                pod.controller().is_none(),
                !pod.is_available(),
                &pod.view.metadata.creation_timestamp,
            )
        });
        for pod in pods {
            if let Some(extra) = roster
                .place(pod, observed)
                .filter(|_| !pod.is_terminating())
            {
                roster.extras.push((pod.clone(), extra));
            }
        }
        roster.relink_rebuilt();
        roster
    }

    fn place(&mut self, pod: &Arc<Pod>, observed: &Observed) -> Option<Extra> {
        if pod.is_terminating() && !self.set.has_sequence_names() {
            return None;
        }
        // KusionStack's CRD lets the selector change. The pods from before that stay, and are updated.
        let predates_selector = || {
            let blueprint = observed
                .history
                .get(&pod.variant.revision)
                .and_then(|revision| revision.blueprint());
            blueprint.is_some_and(|blueprint| !blueprint.is_selected_by(&self.goal.selector))
        };
        if !self.goal.selector.matches(pod.labels()) && !predates_selector() {
            return Some(Extra::Stray);
        }
        let Some(id) = pod
            .instance
            .filter(|id| self.slots.contains_key(id) || self.stored(*id).is_none())
        else {
            return Some(Extra::Unnumbered);
        };
        if pod.is_terminating() && !self.slots.contains_key(&id) {
            return None;
        }
        let rebuilt = || {
            Slot::new(Entry {
                owner: self.set.name().into(),
                variant: pod.variant.clone(),
                ..Entry::default()
            })
        };
        let slot = self.slots.entry(id).or_insert_with(rebuilt);
        if slot.pod.is_some() {
            return Some(Extra::Double);
        }
        slot.pod = Some(pod.clone());
        if pod.controller().is_none() && pod.is_live() {
            slot.course = Course::Seat;
        }
        None
    }

    /// Where an entry was lost, labels tell its pair.
    fn relink_rebuilt(&mut self) {
        let by_new_id: HashMap<i64, _> = (self.slots.iter())
            .filter_map(|(id, slot)| {
                Some((
                    slot.live()?.label(keys::PAIR_NEW_ID)?.parse().ok()?,
                    (*id, slot.live()?.clone()),
                ))
            })
            .collect();
        for (new_id, (id, origin)) in by_new_id {
            let is_rebuilt = self.stored(new_id).is_none();
            let names_it = |slot: &&mut Slot| {
                slot.live()
                    .and_then(|pod| pod.label(keys::PAIR_ORIGIN_NAME))
                    == Some(origin.name())
            };
            if let Some(slot) = self
                .slots
                .get_mut(&new_id)
                .filter(|slot| is_rebuilt && names_it(slot))
            {
                slot.entry.origin = Some(id);
            }
        }
    }

    pub(super) fn stored(&self, id: i64) -> Option<&Entry> {
        self.context.as_ref()?.get(id)
    }

    /// Whether no set that shares the context has `id`.
    pub(super) fn is_free(&self, id: i64) -> bool {
        !self.slots.contains_key(&id) && self.stored(id).is_none()
    }

    /// Takes the lowest free id that `suits`.
    pub(super) fn allocate(
        &mut self,
        variant: Variant,
        suits: impl Fn(i64) -> bool,
    ) -> (i64, &mut Slot) {
        let is_free = |id: &i64| self.is_free(*id);
        let lowest = (self.next_id..).find(is_free).unwrap_or_default();
        let id = (lowest..)
            .filter(is_free)
            .find(|id| suits(*id))
            .unwrap_or_default();
        self.next_id = lowest;
        let entry = Entry {
            owner: self.set.name().into(),
            variant,
            is_new: true,
            ..Entry::default()
        };
        (id, self.slots.entry(id).or_insert(Slot::new(entry)))
    }

    /// What has to be stored. An id is freed when nothing of it is left to delete.
    pub(super) fn changes(&self, observed: &Observed) -> Changes {
        let next = self.slots.iter().map(|(id, slot)| {
            let is_over = slot.entry.is_leaving
                && slot.pod.is_none()
                && observed.claims.leaving_with(*id).next().is_none();
            (*id, Some(&slot.entry).filter(|_| !is_over))
        });
        next.filter(|(id, entry)| *entry != self.stored(*id))
            .map(|(id, entry)| (id, entry.cloned()))
            .collect()
    }

    pub(super) fn stamp(&self) -> String {
        lifecycle::stamp(self.now)
    }
}

impl Slot {
    fn new(entry: Entry) -> Self {
        let (target, labels) = (entry.variant.clone(), LabelChanges::new());
        Self {
            entry,
            pod: None,
            course: Course::Rest,
            labels,
            in_scope: false,
            target,
            keeps_revision: false,
            is_surplus: false,
            held_exclusion: None,
        }
    }

    pub(super) fn live(&self) -> Option<&Arc<Pod>> {
        self.pod.as_ref().filter(|pod| pod.is_live())
    }

    /// That of its pod, or of the next one.
    pub(super) fn held(&self) -> &Variant {
        self.live().map_or(&self.entry.variant, |pod| &pod.variant)
    }

    /// Its pod has been deleted, and no other will come.
    pub(super) fn has_departed(&self) -> bool {
        self.entry.is_leaving && self.live().is_none()
    }

    /// Whether it stands for one of `replicas`. A pair does once.
    pub(super) fn counts(&self) -> bool {
        self.entry.origin.is_none() && !self.has_departed()
    }

    pub(super) fn stays(&self) -> bool {
        self.counts() && !self.is_surplus
    }

    /// The type of the set's operation on its pod.
    pub(super) fn operation(&self) -> Option<&str> {
        self.live()?.lifecycle.running(operation::SET)
    }

    /// Whether its pod has the label, once it has been written.
    pub(super) fn has(&self, key: &str) -> bool {
        self.labels.get(key).map_or_else(
            || self.live().is_some_and(|pod| pod.has(key)),
            Option::is_some,
        )
    }

    pub(super) fn is_doomed(&self) -> bool {
        self.has(keys::TO_DELETE)
    }

    pub(super) fn set_label(&mut self, key: &str, value: Option<&str>) {
        if self.live().is_some_and(|pod| pod.label(key) != value) {
            self.labels.insert(key.into(), value.map(str::to_owned));
        }
    }

    /// Adds a label whose presence is all that counts.
    pub(super) fn request(&mut self, key: &str, stamp: &str) {
        if !self.has(key) {
            self.set_label(key, Some(stamp));
        }
    }
}

//! Pairs the pending claims of one namespace with its idle pods, oldest claim first.
//!
//! Claims that accept the same pods form a group, and only the oldest claim of each group is examined. The
//! cost of a change therefore grows with the number of groups and of idle pods that do not match, but not
//! with the number of claims.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use jiff::Timestamp;

use super::{
    idle_pods::{IdlePod, IdlePodIndex},
    spec::ValidatedSpec,
};
use crate::model::PoolPod;

/// A claim that neither holds a pod nor names one.
#[derive(Clone, Debug)]
pub(super) struct PendingClaim {
    pub(super) uid: String,
    pub(super) created: Option<Timestamp>,
    /// This orders the claims that were created in the same second. The queue keeps the first value it gets.
    pub(super) resource_version: u64,
    pub(super) spec: ValidatedSpec,
    pub(super) owner: Option<String>,
}

/// The claim with the lowest position is served first.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
struct Position {
    created: Option<Timestamp>,
    resource_version: u64,
    name: String,
}

impl Position {
    fn of(name: &str, claim: &PendingClaim) -> Self {
        Self {
            created: claim.created,
            resource_version: claim.resource_version,
            name: name.to_owned(),
        }
    }
}

struct ClaimEntry {
    claim: PendingClaim,
    /// The pod that is reserved for the claim. A claim is in its group only while this is `None`.
    reserved_pod: Option<String>,
}

struct PodEntry {
    idle: IdlePod,
    reserved_for: Option<String>,
}

/// After [`pair`](Self::pair), no claim without a reservation matches an unreserved pod. The next call
/// therefore only has to examine the groups and the pods that are new.
#[derive(Default)]
pub(super) struct PendingQueue {
    claims: HashMap<String, ClaimEntry>,
    /// The claims without a reservation, by [`ValidatedSpec::key`]. No group is empty.
    groups: HashMap<String, BTreeSet<Position>>,
    pods: HashMap<String, PodEntry>,
    unreserved_pods: IdlePodIndex,
    new_groups: BTreeSet<String>,
    new_pods: IdlePodIndex,
}

impl PendingQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.claims.is_empty() && self.pods.is_empty()
    }

    /// Adds or updates the claim called `name`, or removes it if `claim` is `None`.
    pub(super) fn set_claim(&mut self, name: &str, mut claim: Option<PendingClaim>) {
        if let (Some(ClaimEntry { claim: old, .. }), Some(new)) =
            (self.claims.get_mut(name), &mut claim)
            && old.uid == new.uid
        {
            new.resource_version = old.resource_version;
            if old.spec == new.spec {
                return old.owner.clone_from(&new.owner);
            }
        }
        if let Some(old) = self.claims.remove(name) {
            match old.reserved_pod {
                Some(pod) => self.mark_unreserved(&pod),
                None => {
                    self.remove_from_group(&old.claim.spec.key(), &Position::of(name, &old.claim))
                }
            }
        }
        if let Some(claim) = claim {
            self.add_to_group(name, claim);
        }
    }

    /// Adds or updates the pod called `name`, or removes it if `idle` is `None`.
    pub(super) fn set_pod(&mut self, name: &str, idle: Option<IdlePod>) {
        let mut reserved_for = self.pods.remove(name).and_then(|old| {
            self.unreserved_pods.remove(&old.idle.pod);
            self.new_pods.remove(&old.idle.pod);
            old.reserved_for
        });
        let still_matches = |claim: &str| {
            let both = self.claims.get(claim).zip(idle.as_ref());
            both.is_some_and(|(entry, idle)| idle.matches(&entry.claim.spec))
        };
        if let Some(claim) = reserved_for.take_if(|claim| !still_matches(claim))
            && let Some(entry) = self.claims.remove(&claim)
        {
            self.add_to_group(&claim, entry.claim);
        }
        let Some(idle) = idle else { return };
        let is_reserved = reserved_for.is_some();
        self.pods
            .insert(name.to_owned(), PodEntry { idle, reserved_for });
        if !is_reserved {
            self.mark_unreserved(name);
        }
    }

    /// Makes every possible reservation, and returns the names of the claims that got one.
    pub(super) fn pair(&mut self) -> Vec<String> {
        let new_groups = std::mem::take(&mut self.new_groups);
        let mut new_pods = std::mem::take(&mut self.new_pods);
        let affected: Vec<_> = if new_pods.is_empty() {
            new_groups.iter().collect()
        } else {
            self.groups.keys().collect()
        };
        // This maps the oldest claim of each affected group to the group's key.
        let mut heads: BTreeMap<_, _> = affected
            .into_iter()
            .filter_map(|group| Some((self.groups.get(group)?.first()?.clone(), group.clone())))
            .collect();

        let mut paired = Vec::new();
        while let Some((head, group)) = heads.pop_first() {
            let Some(entry) = self.claims.get_mut(&head.name) else {
                continue;
            };
            let unexamined = if new_groups.contains(&group) {
                &self.unreserved_pods
            } else {
                &new_pods
            };
            let best = unexamined.best(&entry.claim.spec, entry.claim.owner.as_deref());
            let Some(pod) = best.cloned() else { continue };
            self.unreserved_pods.remove(&pod);
            new_pods.remove(&pod);
            if let Some(reserved) = self.pods.get_mut(pod.name()) {
                reserved.reserved_for = Some(head.name.clone());
            }
            entry.reserved_pod = Some(pod.name().to_owned());
            self.remove_from_group(&group, &head);
            paired.push(head.name);
            if let Some(next) = self.groups.get(&group).and_then(BTreeSet::first) {
                heads.insert(next.clone(), group);
            }
        }
        paired
    }

    pub(super) fn has_pod(&self, name: &str) -> bool {
        self.pods.contains_key(name)
    }

    /// The pod that is reserved for the claim called `name`.
    pub(super) fn reserved_pod(&self, name: &str) -> Option<Arc<PoolPod>> {
        let pod = self.claims.get(name)?.reserved_pod.as_ref()?;
        Some(self.pods.get(pod)?.idle.pod.clone())
    }

    /// The pods that match `spec`, and that no claim in the queue can use.
    pub(super) fn unreserved_pods(&self, spec: &ValidatedSpec) -> Vec<Arc<PoolPod>> {
        self.unreserved_pods.all_matching(spec)
    }

    /// The names of the claims that select `pod` and have no reservation.
    pub(super) fn claims_selecting(&self, pod: &PoolPod) -> impl Iterator<Item = &str> {
        let selects_pod = move |group: &&BTreeSet<Position>| {
            let head = group.first().and_then(|head| self.claims.get(&head.name));
            head.is_some_and(|head| head.claim.spec.selects(pod))
        };
        let positions = self.groups.values().filter(selects_pod).flatten();
        positions.map(|position| &*position.name)
    }

    fn mark_unreserved(&mut self, name: &str) {
        if let Some(entry) = self.pods.get_mut(name) {
            entry.reserved_for = None;
            self.unreserved_pods.insert(&entry.idle);
            self.new_pods.insert(&entry.idle);
        }
    }

    fn add_to_group(&mut self, name: &str, claim: PendingClaim) {
        let group = self.groups.entry(claim.spec.key());
        let group = group.or_insert_with_key(|key| {
            self.new_groups.insert(key.clone());
            BTreeSet::new()
        });
        group.insert(Position::of(name, &claim));
        self.claims.insert(
            name.to_owned(),
            ClaimEntry {
                claim,
                reserved_pod: None,
            },
        );
    }

    fn remove_from_group(&mut self, key: &str, position: &Position) {
        if let Some(group) = self.groups.get_mut(key)
            && group.remove(position)
            && group.is_empty()
        {
            self.groups.remove(key);
        }
    }
}

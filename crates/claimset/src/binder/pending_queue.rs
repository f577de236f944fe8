//! Reserves the idle pods of one namespace for its pending CNClaims, oldest claim first.
//!
//! Claims that accept the same pods form a group, and only the oldest claim of each group is examined. The
//! cost of a change therefore grows with the number of groups, and with the number of idle pods that a group
//! does not accept, but not with the number of claims.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use jiff::Timestamp;

use super::{
    idle_pods::{IdlePod, IdlePodIndex, Preference},
    spec::ValidatedSpec,
};
use crate::model::PoolPod;

/// A claim that needs an idle pod, and does not name it.
pub(super) struct PendingClaim {
    pub(super) uid: String,
    pub(super) position: Position,
    pub(super) spec: ValidatedSpec,
    /// The most important one comes first.
    pub(super) preferences: Vec<Preference>,
}

/// The claim with the lowest position is served first. A claim keeps the position with which it was added.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Position {
    pub(super) created: Option<Timestamp>,
    /// This orders the claims that were created in the same second.
    pub(super) resource_version: u64,
    pub(super) name: String,
}

/// A namespace's pending claims, idle pods and reservations. [`pair`](Self::pair) makes every possible
/// reservation, so the next call only has to examine the groups and the pods that are new.
#[derive(Default)]
pub(super) struct PendingQueue {
    claims: HashMap<String, PendingClaim>,
    pods: HashMap<String, IdlePod>,
    /// The reservations, by name. Each one is in both maps.
    pod_by_claim: HashMap<String, String>,
    claim_by_pod: HashMap<String, String>,
    /// The claims without a reservation, by [`ValidatedSpec::key`]. No group is empty.
    groups: HashMap<String, BTreeSet<Position>>,
    unreserved_pods: IdlePodIndex,
    /// The groups and the unreserved pods that were added since the last call to [`pair`](Self::pair).
    new_groups: BTreeSet<String>,
    new_pods: IdlePodIndex,
}

impl PendingQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.claims.is_empty() && self.pods.is_empty()
    }

    /// Adds or updates the claim called `name`, or removes it if `claim` is `None`.
    pub(super) fn set_claim(&mut self, name: &str, mut claim: Option<PendingClaim>) {
        if let Some((old, new)) = self.claims.get_mut(name).zip(claim.as_mut())
            && old.uid == new.uid
        {
            if old.spec == new.spec {
                return old.preferences.clone_from(&new.preferences);
            }
            new.position = old.position.clone();
        }
        if let Some(old) = self.claims.remove(name) {
            match self.pod_by_claim.remove(name) {
                Some(pod) => self.mark_unreserved(&pod),
                None => self.remove_from_group(&old.spec.key(), &old.position),
            }
        }
        if let Some(claim) = claim {
            self.claims.insert(name.to_owned(), claim);
            self.add_to_group(name);
        }
    }

    /// Adds or updates the pod called `name`, or removes it if `idle` is `None`. The pod keeps its reservation
    /// only if it still matches the claim.
    pub(super) fn set_pod(&mut self, name: &str, idle: Option<IdlePod>) {
        if let Some(old) = self.pods.remove(name) {
            self.unreserved_pods.remove(&old);
            self.new_pods.remove(&old);
        }
        self.pods.extend(idle.map(|idle| (name.to_owned(), idle)));
        if let Some(claim) = self.claim_by_pod.get(name).cloned() {
            let both = self.pods.get(name).zip(self.claims.get(&claim));
            if both.is_some_and(|(idle, claim)| idle.matches(&claim.spec)) {
                return;
            }
            self.pod_by_claim.remove(&claim);
            self.add_to_group(&claim);
        }
        self.mark_unreserved(name);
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
        // The head of a group is its oldest claim. This maps the head of each affected group to the group's
        // key.
        let mut heads: BTreeMap<_, _> = affected
            .into_iter()
            .filter_map(|group| Some((self.groups.get(group)?.first()?.clone(), group.clone())))
            .collect();

        let mut paired = Vec::new();
        while let Some((head, group)) = heads.pop_first() {
            let Some(claim) = self.claims.get(&head.name) else {
                continue;
            };
            let unexamined = if new_groups.contains(&group) {
                &self.unreserved_pods
            } else {
                &new_pods
            };
            let best = unexamined.best(&claim.spec, &claim.preferences);
            let Some(idle) = best.cloned() else { continue };
            self.unreserved_pods.remove(&idle);
            new_pods.remove(&idle);
            let (claim, pod) = (&head.name, idle.pod.name());
            self.claim_by_pod.insert(pod.to_owned(), claim.clone());
            self.pod_by_claim.insert(claim.clone(), pod.to_owned());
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
        Some(self.pods.get(self.pod_by_claim.get(name)?)?.pod.clone())
    }

    /// The pods that match `spec`, and that no claim in the queue can use.
    pub(super) fn unreserved_pods(&self, spec: &ValidatedSpec) -> Vec<Arc<PoolPod>> {
        self.unreserved_pods.all_matching(spec)
    }

    /// The names of the claims that select `pod` and have no reservation.
    pub(super) fn claims_selecting(&self, pod: &PoolPod) -> impl Iterator<Item = &str> {
        let selects_pod = move |group: &&BTreeSet<Position>| {
            let head = group.first().and_then(|head| self.claims.get(&head.name));
            head.is_some_and(|head| head.spec.selects(pod))
        };
        let positions = self.groups.values().filter(selects_pod).flatten();
        positions.map(|position| &*position.name)
    }

    fn mark_unreserved(&mut self, pod: &str) {
        self.claim_by_pod.remove(pod);
        if let Some(idle) = self.pods.get(pod) {
            self.unreserved_pods.insert(idle);
            self.new_pods.insert(idle);
        }
    }

    fn add_to_group(&mut self, claim: &str) {
        if let Some(PendingClaim { spec, position, .. }) = self.claims.get(claim) {
            let group = self.groups.entry(spec.key()).or_default();
            if group.is_empty() {
                self.new_groups.insert(spec.key());
            }
            group.insert(position.clone());
        }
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

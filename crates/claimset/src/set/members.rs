//! The CNClaims of each CNClaimSet, counted and sorted as they change.
//!
//! A rollout replaces one claim at a time, with several reconciles for each. If each reconcile looked at all claims, a
//! rollout would take quadratic time.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use drover_api::claimset::{CNClaim, CNClaimSet, ClaimPhase, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Key, names};
use parking_lot::Mutex;

use super::{ids::UsedIds, order};
use crate::model::{PoolPod, claim::has_ended};

/// A claim of a set.
pub(super) struct Replica {
    pub(super) claim: Arc<CNClaim>,
    pub(super) pod: Option<Arc<PoolPod>>,
    /// The zone of the pod, or else the one that the claim prefers. It is read only with `spec.spreadOverZones`.
    pub(super) zone: Option<String>,
}

impl Replica {
    /// Whether the claim serves its tenant while it migrates to another pod.
    pub(super) fn is_migrating(&self) -> bool {
        self.claim.spec.source_pod.is_some() && self.claim.is_ready()
    }

    /// Whether the claim has no pod yet, or says that its pod is not ready.
    fn is_unready(&self) -> bool {
        !self.claim.is_ready() || self.claim.ready_condition().is_some_and(|it| !it.is_true())
    }

    /// Only a pod that came from a Deployment or a CNPool has the set as its controller.
    fn controlled_pod(&self) -> Option<&Arc<PoolPod>> {
        let pod = self
            .pod
            .as_ref()
            .filter(|_| self.claim.bound_pod().is_some())?;
        (pod.is_held_by(&self.claim) && pod.leaves_its_controller() && pod.is_alive())
            .then_some(pod)
    }
}

/// The claims of one set. The maps have the claims' names as keys.
#[derive(Clone, Default)]
pub(super) struct Members {
    /// The claims that count as replicas.
    pub(super) active: BTreeMap<Arc<str>, Arc<Replica>>,
    /// The other claims, which are lost, are terminating or have no instance ID.
    pub(super) inactive: BTreeMap<Arc<str>, Arc<CNClaim>>,
    /// The active claims that have no pod, or whose pod is not ready.
    pub(super) unready: BTreeMap<Arc<str>, Arc<Replica>>,
    /// The pods of active claims that have the set as their controller.
    pub(super) controlled_pods: BTreeMap<Arc<str>, Arc<PoolPod>>,
    /// How many active claims hold a pod.
    pub(super) bound: usize,
    /// How many active claims hold a pod that is not outdated.
    pub(super) updated: usize,
    /// A hash of the active claims' UIDs, which does not depend on their order.
    pub(super) uids_hash: u64,
    deletion_order: BTreeSet<InDeletionOrder>,
}

impl Members {
    /// The active claims, with the first to be deleted first. This order ignores zones.
    pub(super) fn in_deletion_order(&self) -> impl Iterator<Item = &Replica> {
        self.deletion_order.iter().map(|it| &*it.0)
    }

    fn insert(&mut self, replica: Replica) {
        let replica = Arc::new(replica);
        let (name, claim) = (Arc::<str>::from(replica.claim.name()), &replica.claim);
        self.remove(&name);
        if has_ended(claim) || !has_id(claim) {
            self.inactive.insert(name, claim.clone());
            return;
        }
        self.bound += usize::from(claim.is_ready());
        self.updated += usize::from(claim.phase() == ClaimPhase::Bound);
        self.uids_hash ^= names::number([claim.uid_str()]);
        self.unready.extend(
            replica
                .is_unready()
                .then(|| (name.clone(), replica.clone())),
        );
        self.controlled_pods.extend(
            replica
                .controlled_pod()
                .map(|pod| (name.clone(), pod.clone())),
        );
        self.deletion_order.insert(InDeletionOrder(replica.clone()));
        self.active.insert(name, replica);
    }

    fn remove(&mut self, name: &str) {
        self.inactive.remove(name);
        let Some(replica) = self.active.remove(name) else {
            return;
        };
        self.bound -= usize::from(replica.claim.is_ready());
        self.updated -= usize::from(replica.claim.phase() == ClaimPhase::Bound);
        self.uids_hash ^= names::number([replica.claim.uid_str()]);
        self.unready.remove(name);
        self.controlled_pods.remove(name);
        self.deletion_order.remove(&InDeletionOrder(replica));
    }
}

#[cfg(test)]
impl FromIterator<Replica> for Members {
    fn from_iter<I: IntoIterator<Item = Replica>>(replicas: I) -> Self {
        let mut members = Self::default();
        replicas.into_iter().for_each(|it| members.insert(it));
        members
    }
}

/// Whether the claim has the instance ID that a set gives to each claim that it creates.
pub(super) fn has_id(claim: &CNClaim) -> bool {
    matches!(claim.label(keys::INSTANCE_ID_LABEL), Some(id) if !id.is_empty())
}

#[derive(Clone)]
struct InDeletionOrder(Arc<Replica>);

impl Ord for InDeletionOrder {
    fn cmp(&self, other: &Self) -> Ordering {
        order::compare(&self.0, &other.0)
    }
}

impl PartialOrd for InDeletionOrder {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for InDeletionOrder {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for InDeletionOrder {}

#[derive(Default)]
struct Tracked {
    members: Arc<Members>,
    used_ids: UsedIds,
}

/// The members of all sets, by the set's namespace and UID.
#[derive(Clone, Default)]
pub(super) struct MembersBySet(Arc<Mutex<HashMap<Key, Tracked>>>);

impl MembersBySet {
    pub(super) fn track(claims: &Cache<CNClaim>, pods: &Cache<PoolPod>) -> Self {
        let tracked = Self::default();
        let claims_by_pod = claims.index(|claim| claim.controller().and_then(|_| pod_name(claim)));
        let (sets, pod_cache) = (tracked.clone(), pods.clone());
        claims.on_change(move |old, new| {
            if let Some(claim) = old {
                sets.edit(claim, |members| members.remove(claim.name()));
            }
            if let Some(claim) = new {
                let pod = pod_name(claim)
                    .and_then(|name| pod_cache.get(&Key::in_namespace_of(&**claim, name)));
                sets.insert(claim, pod);
            }
            if let Some(claim) = old {
                sets.release_id_if_inactive(claim);
            }
        });
        let sets = tracked.clone();
        pods.on_change(move |old, new| {
            let Some(pod) = new.or(old) else { return };
            for claim in claims_by_pod.get(&**pod, pod.name()) {
                sets.insert(&claim, new.cloned());
            }
        });
        tracked
    }

    /// Returns the members as they are now, and the position of the set's first unused ID.
    pub(super) fn of(&self, set: &CNClaimSet) -> (Arc<Members>, u64) {
        let key = Key::in_namespace_of(set, set.uid_str());
        match self.0.lock().get_mut(&key) {
            Some(Tracked { members, used_ids }) => {
                (members.clone(), used_ids.first_unused(set, members))
            }
            None => Default::default(),
        }
    }

    fn release_id_if_inactive(&self, claim: &CNClaim) {
        if let Some(key) = set_key(claim)
            && let Some(tracked) = self.0.lock().get_mut(&key)
            && !tracked.members.active.contains_key(claim.name())
        {
            tracked.used_ids.release(claim.name());
        }
    }

    fn insert(&self, claim: &Arc<CNClaim>, pod: Option<Arc<PoolPod>>) {
        let replica = Replica {
            claim: claim.clone(),
            pod,
            zone: None,
        };
        self.edit(claim, |members| members.insert(replica));
    }

    /// Edits the members of the set that controls `claim`. They are copied only if a reconcile still uses them.
    fn edit(&self, claim: &CNClaim, edit: impl FnOnce(&mut Members)) {
        let Some(key) = set_key(claim) else { return };
        let mut sets = self.0.lock();
        let members = Arc::make_mut(&mut sets.entry(key.clone()).or_default().members);
        edit(members);
        if members.active.is_empty() && members.inactive.is_empty() {
            sets.remove(&key);
        }
    }
}

fn set_key(claim: &CNClaim) -> Option<Key> {
    Some(Key::in_namespace_of(claim, &claim.controller()?.uid))
}

fn pod_name(claim: &CNClaim) -> Option<&str> {
    Some(claim.bound_pod().unwrap_or(&claim.spec.pod_name)).filter(|name| !name.is_empty())
}

//! Works out which pods a sandbox holds from Pools, and at which indexes.
//!
//! A Pool grants a pod to a sandbox by an entry in its [`Ledger`] annotation. Later it marks the
//! pod, which moves that entry to the pod's holder annotation. The ledger and the holder annotation
//! say who holds a pod. The sandbox's own lists of pods ([`Allocation`]) can be edited by users, so
//! they only give each pod its index and say which pods the sandbox releases.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use drover_api::sandbox::{BatchSandbox, Pool};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};

use super::pods::{NO_INDEX, SandboxPod};
use crate::model::{
    allocation::Allocation, containers, ledger::Ledger, pool_pod::PoolPod, state::StateAnnotation,
};

/// The cached Pools and pool pods, as one sandbox sees them.
pub(super) struct PoolLookup<'a> {
    /// The Pool that the sandbox takes new pods from.
    pub(super) pool: Option<Arc<Pool>>,
    /// The ledger of that Pool.
    pub(super) ledger: Arc<Ledger>,
    /// The pods whose holder annotation names the sandbox.
    pub(super) marked: Vec<Arc<PoolPod>>,
    pub(super) find_pod: &'a dyn Fn(&str) -> Option<Arc<PoolPod>>,
    /// Finds any Pool with its ledger. After an edit of `poolRef`, the sandbox still holds pods of
    /// other Pools.
    pub(super) find_pool: &'a dyn Fn(&str) -> Option<PoolAndLedger>,
}

type PoolAndLedger = (Arc<Pool>, Arc<Ledger>);

#[derive(Default)]
pub(super) struct AllocatedPods {
    /// The Pool that new pods come from, or `None` if that Pool is missing or being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// Why the stored lists cannot be read.
    pub(super) error: Option<Cause>,
    /// The stored lists, updated with the pods that the Pool has granted or taken back since.
    pub(super) lists: Allocation,
    /// The pods that the sandbox no longer holds, although it did not release them.
    pub(super) lost: Vec<String>,
    /// The lost pods that have ended and still exist, by index.
    pub(super) ended: BTreeMap<usize, Arc<PodView>>,
    /// Whether the sandbox lists a pod that has no holder. The Pool reconciler has yet to decide
    /// who adopts that pod. Until then, nothing may be concluded from a pod that seems to be missing.
    pub(super) awaits_adoption: bool,
}

impl AllocatedPods {
    /// Returns the state of the allocation, and the pods that the sandbox holds.
    pub(super) fn new(
        sandbox: &BatchSandbox,
        stored: Result<Allocation, Cause>,
        stored_state: &StateAnnotation,
        pools: &PoolLookup<'_>,
    ) -> (Self, Vec<SandboxPod>) {
        let (replicas, uid) = (sandbox.replicas(), sandbox.uid_str());
        let mut allocated = Self {
            pool: pools.pool.clone().filter(|pool| !pool.is_terminating()),
            error: stored.as_ref().err().cloned(),
            lists: stored.unwrap_or_default(),
            ..Self::default()
        };
        let (pool, lists) = (allocated.pool.as_deref(), &mut allocated.lists);
        let mut held = held_pods(sandbox, lists, pools);
        let held_names: HashSet<String> = held.keys().cloned().collect();
        let is_adoptable = |pod: &PoolPod| {
            pod.is_alive()
                && pool.is_some_and(|pool| pod.is_controlled_by(pool))
                && pod.is_adoptable_by(uid)
                && !pools.ledger.mentions(pod)
        };

        let mut pods = Vec::new();
        for (index, name) in lists.pods.clone().into_iter().enumerate() {
            if let Some(mut pod) = held.remove(&name) {
                (pod.index, pod.is_published) = (index, true);
                pods.push(pod);
                continue;
            }
            let (found, is_duplicate) = ((pools.find_pod)(&name), held_names.contains(&name));
            allocated.awaits_adoption |=
                !lists.released.contains(&name) && found.as_deref().is_some_and(is_adoptable);
            if lists.releases(&name) && index < replicas {
                lists.released.extend((!is_duplicate).then_some(name));
                continue;
            }
            lists.pods[index].clear();
            // If this controller has written the lists, the sandbox did hold every listed pod.
            let was_held = !stored_state.uid.is_empty();
            let is_gone = found.as_ref().is_none_or(|pod| !pod.is_alive());
            if name.is_empty() || is_duplicate || index >= replicas || !(was_held || is_gone) {
                continue;
            }
            if let Some(pod) = found.filter(|pod| pod.view.is_finished())
                && pools.ledger.holder_of(&pod).is_some_and(|it| it.uid == uid)
            {
                let view = containers::without_injected(pod.view.clone());
                allocated.ended.insert(index, view);
            }
            allocated.lost.push(name);
        }

        let unlisted = held.into_values().collect();
        pods.extend(assign_indexes(unlisted, lists, replicas));
        for pod in pods.iter().filter(|pod| pod.is_released) {
            lists.release.insert(pod.name().to_owned());
        }
        let listed: HashSet<_> = lists.pods.iter().collect();
        for list in [&mut lists.release, &mut lists.released] {
            list.retain(|pod| listed.contains(pod) || held_names.contains(pod));
        }
        (allocated, pods)
    }

    pub(super) fn is_released_at(&self, index: usize) -> bool {
        let name = self.lists.pods.get(index);
        name.is_some_and(|name| self.lists.releases(name))
    }
}

/// The live pods that Pools have granted to the sandbox, by name. They have no index yet.
fn held_pods(
    sandbox: &BatchSandbox,
    lists: &Allocation,
    pools: &PoolLookup<'_>,
) -> BTreeMap<String, SandboxPod> {
    let uid = sandbox.uid_str();
    let if_held = |pod: Arc<PoolPod>| {
        let (pool, ledger, pod) = match pod.controller() {
            // Anyone can create a pod with a holder annotation, but only the controller creates
            // pods that a Pool controls.
            Some(owner) if owner.kind != "Pool" => return None,
            None if !lists.pods.iter().any(|listed| listed == pod.name()) => return None,
            Some(owner) if owner.name != sandbox.pool() => {
                let (pool, ledger) = (pools.find_pool)(&owner.name).unzip();
                // A grant leaves the ledger only once its pod is marked, so the pod is read again
                // after the ledger.
                let pod = (pools.find_pod)(pod.name())?;
                (pool, ledger.unwrap_or_default(), pod)
            }
            _ => (pools.pool.clone(), pools.ledger.clone(), pod),
        };
        let holder = ledger.holder_of(&pod);
        let holder = holder.filter(|holder| holder.uid == uid && pod.is_alive())?;
        let held = SandboxPod {
            index: NO_INDEX,
            view: containers::without_injected(pod.view.clone()),
            exits_at_handover: Some(holder.restarts),
            pool: pool.filter(|pool| pod.is_controlled_by(pool) && !pool.is_terminating()),
            is_published: false,
            is_released: lists.releases(pod.name()) || pod.restart_record(uid).is_some(),
            pool_pod: Some(pod),
        };
        Some((held.name().to_owned(), held))
    };
    let mut all: BTreeMap<_, _> = pools.marked.iter().cloned().filter_map(if_held).collect();
    let grant = pools.ledger.entries.grants.get(uid);
    let granted = grant.into_iter().flat_map(|grant| grant.pods.keys());
    for name in granted.chain(&lists.pods) {
        if !all.contains_key(name) {
            all.extend((pools.find_pod)(name).and_then(if_held));
        }
    }
    all
}

/// Lists each of `pods` at a free index, and releases the pods for which there is none.
fn assign_indexes(
    mut pods: Vec<SandboxPod>,
    lists: &mut Allocation,
    replicas: usize,
) -> Vec<SandboxPod> {
    // If a user has removed the lists, the pods that are already marked are the ones in use.
    pods.sort_by_key(|pod| pod.pool_pod.as_ref().is_some_and(|it| it.holder.is_none()));
    let (mut indexes, names) = (0..replicas, &mut lists.pods);
    for pod in pods.iter_mut().filter(|pod| !pod.is_released) {
        match indexes.find(|index| names.get(*index).is_none_or(String::is_empty)) {
            Some(index) => {
                pod.index = index;
                names.resize(names.len().max(index + 1), String::new());
                names[index] = pod.name().to_owned();
            }
            None => pod.is_released = true,
        }
    }
    pods
}

//! Which pool pods a sandbox holds, and at which indexes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use drover_api::sandbox::{BatchSandbox, Pool};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};

use super::pods::SandboxPod;
use crate::model::{allocation::Allocation, containers, ledger::Ledger, pool_pod::PoolPod};

pub(super) struct PoolView<'a> {
    /// The Pool that the sandbox takes new pods from, and its ledger.
    pub(super) pool: Option<Arc<Pool>>,
    pub(super) ledger: Arc<Ledger>,
    /// The pods whose holder annotation names the sandbox.
    pub(super) marked: Vec<Arc<PoolPod>>,
    pub(super) find_pod: &'a dyn Fn(&str) -> Option<Arc<PoolPod>>,
    /// Finds any Pool with its ledger. After an edit of `poolRef`, the sandbox still holds pods of
    /// other Pools.
    pub(super) find_pool: &'a dyn Fn(&str) -> Option<PoolAndLedger>,
}

type PoolAndLedger = (Arc<Pool>, Arc<Ledger>);

pub(super) struct AllocatedPods {
    /// The Pool that new pods come from, or `None` if that Pool is missing or being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// The lists as they are stored, or why they cannot be read.
    pub(super) stored: Result<Allocation, Cause>,
    /// The lists with the pods that were granted or recycled since, and without the pods that the
    /// sandbox does not hold.
    pub(super) current: Allocation,
    /// The pods that the sandbox no longer holds, although it did not release them.
    pub(super) lost: Vec<String>,
    /// The lost pods that have ended and still exist, by index.
    pub(super) ended: BTreeMap<usize, Arc<PodView>>,
    /// Whether the sandbox lists a pod that has no holder. The pool reconciler has yet to decide
    /// who adopts that pod.
    pub(super) awaits_adoption: bool,
}

impl AllocatedPods {
    /// `has_state` says that this controller has written the lists, so that the sandbox did hold
    /// every listed pod.
    pub(super) fn new(
        sandbox: &BatchSandbox,
        stored: Result<Allocation, Cause>,
        has_state: bool,
        pools: &PoolView<'_>,
    ) -> (Self, Vec<SandboxPod>) {
        let replicas = sandbox.replicas();
        let mut current = stored.clone().unwrap_or_default();
        let mut held = held_pods(sandbox, &current, pools);
        let names: HashSet<String> = held.keys().cloned().collect();
        let pool = pools.pool.clone().filter(|pool| !pool.is_terminating());
        let is_adoptable = |pod: &PoolPod| {
            pod.is_alive()
                && pool.as_ref().is_some_and(|pool| pod.is_controlled_by(pool))
                && pod.is_adoptable_by(sandbox.uid_str())
                && !pools.ledger.mentions(pod)
        };
        let member =
            |index, is_listed, lists: &Allocation, GrantedPod { pod, pool, exits }| SandboxPod {
                index,
                pod: containers::without_injected(pod.view.clone()),
                is_listed,
                is_released: lists.releases(pod.name())
                    || pod.restart_record(sandbox.uid_str()).is_some(),
                exits_at_handover: Some(exits),
                pool_pod: Some(pod),
                pool,
            };

        let (mut active_pods, mut lost, mut ended, mut awaits_adoption) =
            (Vec::new(), Vec::new(), BTreeMap::new(), false);
        for index in 0..current.pods.len() {
            let name = current.pods[index].clone();
            if let Some(pod) = held.remove(&name) {
                active_pods.push(member(index, true, &current, pod));
                continue;
            }
            let found = (pools.find_pod)(&name);
            awaits_adoption |=
                !current.released.contains(&name) && found.as_deref().is_some_and(is_adoptable);
            if current.releases(&name) && index < replicas {
                current
                    .released
                    .extend((!names.contains(&name)).then_some(name));
                continue;
            }
            current.pods[index].clear();
            let is_gone = found.as_ref().is_none_or(|pod| !pod.is_alive());
            if name.is_empty()
                || names.contains(&name)
                || index >= replicas
                || !(has_state || is_gone)
            {
                continue;
            }
            let was_held = |pod: &Arc<PoolPod>| {
                pools
                    .ledger
                    .holder_of(pod)
                    .is_some_and(|it| it.uid == sandbox.uid_str())
            };
            if let Some(pod) = found.filter(|pod| pod.view.is_finished() && was_held(pod)) {
                ended.insert(index, containers::without_injected(pod.view.clone()));
            }
            lost.push(name);
        }

        let unlisted = held
            .into_values()
            .map(|pod| member(usize::MAX, false, &current, pod))
            .collect();
        active_pods.extend(assign_indexes(unlisted, &mut current, replicas));
        let released = active_pods.iter().filter(|member| member.is_released);
        current
            .release
            .extend(released.map(|member| member.pod.name().to_owned()));
        let listed: HashSet<_> = current.pods.iter().collect();
        for list in [&mut current.release, &mut current.released] {
            list.retain(|pod| listed.contains(pod) || names.contains(pod));
        }
        (
            Self {
                pool,
                stored,
                current,
                lost,
                ended,
                awaits_adoption,
            },
            active_pods,
        )
    }

    pub(super) fn is_released_at(&self, index: usize) -> bool {
        self.current
            .pods
            .get(index)
            .is_some_and(|pod| self.current.releases(pod))
    }
}

struct GrantedPod {
    pod: Arc<PoolPod>,
    /// The Pool that recycles the pod, or `None` if that Pool is gone or being deleted.
    pool: Option<Arc<Pool>>,
    /// How often the pod's containers had exited before the grant.
    exits: i32,
}

/// The live pods that pools have granted to the sandbox, by name.
fn held_pods(
    sandbox: &BatchSandbox,
    lists: &Allocation,
    pools: &PoolView<'_>,
) -> BTreeMap<String, GrantedPod> {
    let held = |pod: Arc<PoolPod>| {
        let (pool, ledger, pod) = match pod.controller() {
            // Anyone can create a pod with a holder annotation, but only the controller creates
            // pods that a Pool controls.
            Some(owner) if owner.kind != "Pool" => return None,
            None if !lists.pods.iter().any(|listed| listed == pod.name()) => return None,
            Some(owner) if owner.name != sandbox.pool() => {
                let (pool, ledger) = (pools.find_pool)(&owner.name).unzip();
                // A grant leaves the ledger only once its pod is marked, so the pod is read after
                // the ledger.
                (
                    pool,
                    ledger.unwrap_or_default(),
                    (pools.find_pod)(pod.name())?,
                )
            }
            _ => (pools.pool.clone(), pools.ledger.clone(), pod),
        };
        let exits = ledger
            .holder_of(&pod)
            .filter(|holder| holder.uid == sandbox.uid_str())?
            .restarts;
        let pool = pool.filter(|pool| pod.is_controlled_by(pool) && !pool.is_terminating());
        pod.is_alive()
            .then(|| (pod.name().to_owned(), GrantedPod { pod, pool, exits }))
    };
    let mut all: BTreeMap<_, _> = pools.marked.iter().cloned().filter_map(held).collect();
    let granted = pools
        .ledger
        .entries
        .grants
        .get(sandbox.uid_str())
        .into_iter()
        .flat_map(|grant| grant.pods.keys());
    for name in granted.chain(&lists.pods) {
        if !all.contains_key(name) {
            all.extend((pools.find_pod)(name).and_then(held));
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
    // If the lists were removed, the pods that are already marked are the ones in use.
    pods.sort_by_key(|member| {
        member
            .pool_pod
            .as_ref()
            .is_some_and(|pod| pod.holder.is_none())
    });
    let mut indexes = 0..replicas;
    for member in pods.iter_mut().filter(|member| !member.is_released) {
        let Some(index) = indexes.find(|index| lists.pods.get(*index).is_none_or(String::is_empty))
        else {
            member.is_released = true;
            continue;
        };
        member.index = index;
        lists
            .pods
            .resize(lists.pods.len().max(index + 1), String::new());
        lists.pods[index] = member.pod.name().to_owned();
    }
    pods
}

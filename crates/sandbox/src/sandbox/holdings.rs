//! Which pool pods a sandbox has, and at which indexes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};

use super::observe::Member;
use crate::{
    api::{BatchSandbox, Pool},
    containers,
    grant::{Allocation, Ledger, PoolPod},
};

pub(super) struct PoolSight<'a> {
    /// The Pool that the sandbox takes new pods from, and its ledger.
    pub(super) pool: Option<Arc<Pool>>,
    pub(super) ledger: Arc<Ledger>,
    /// The pods that are marked as the sandbox's.
    pub(super) marked: Vec<Arc<PoolPod>>,
    pub(super) find_pod: &'a dyn Fn(&str) -> Option<Arc<PoolPod>>,
    /// After an edit of `poolRef`, the sandbox still has pods of other Pools.
    pub(super) find_pool: &'a dyn Fn(&str) -> Option<PoolAndLedger>,
}

type PoolAndLedger = (Arc<Pool>, Arc<Ledger>);

pub(super) struct Holdings {
    /// The Pool that new pods come from; `None` if it is missing or being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// The lists as they are stored, or why they cannot be read.
    pub(super) stored: Result<Allocation, Cause>,
    /// The lists with what has been granted and recycled since, and without what is not the sandbox's.
    pub(super) current: Allocation,
    /// The pods that it had until now, and did not give back.
    pub(super) lost: Vec<String>,
    /// Those of them that have ended and still exist, by index.
    pub(super) ended: BTreeMap<usize, Arc<PodView>>,
    /// It lists a pod that nobody is known to hold, and the pool's controller has yet to say whose it is.
    pub(super) undecided: bool,
}

impl Holdings {
    /// `has_notes` says that this controller has written the lists, so that all in them was the sandbox's.
    pub(super) fn new(
        sandbox: &BatchSandbox,
        stored: Result<Allocation, Cause>,
        has_notes: bool,
        sight: &PoolSight<'_>,
    ) -> (Self, Vec<Member>) {
        let replicas = sandbox.replicas();
        let mut current = stored.clone().unwrap_or_default();
        let mut held = held_pods(sandbox, &current, sight);
        let names: HashSet<String> = held.keys().cloned().collect();
        let pool = sight.pool.clone().filter(|pool| !pool.is_terminating());
        let is_undecided = |pod: &PoolPod| {
            pod.is_alive()
                && pool.as_ref().is_some_and(|pool| pod.is_of(pool))
                && pod.is_open_to(sandbox.uid_str())
                && !sight.ledger.mentions(pod)
        };
        let member = |index, is_listed, lists: &Allocation, Held { pod, pool, exits }| Member {
            index,
            pod: containers::without_injected(pod.view.clone()),
            is_listed,
            is_given_back: lists.gives_back(pod.name())
                || pod.restart_record(sandbox.uid_str()).is_some(),
            exits_at_handover: Some(exits),
            grant: Some(pod),
            pool,
        };

        let (mut members, mut lost, mut ended, mut undecided) =
            (Vec::new(), Vec::new(), BTreeMap::new(), false);
        for index in 0..current.pods.len() {
            let name = current.pods[index].clone();
            if let Some(pod) = held.remove(&name) {
                members.push(member(index, true, &current, pod));
                continue;
            }
            let found = (sight.find_pod)(&name);
            undecided |=
                !current.released.contains(&name) && found.as_deref().is_some_and(is_undecided);
            if current.gives_back(&name) && index < replicas {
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
                || !(has_notes || is_gone)
            {
                continue;
            }
            let was_held = |pod: &Arc<PoolPod>| {
                sight
                    .ledger
                    .holder_of(pod)
                    .is_some_and(|it| it.uid == sandbox.uid_str())
            };
            if let Some(pod) = found.filter(|pod| pod.view.is_finished() && was_held(pod)) {
                ended.insert(index, containers::without_injected(pod.view.clone()));
            }
            lost.push(name);
        }

        let mut vacancies =
            (0..replicas).filter(|index| current.pods.get(*index).is_none_or(String::is_empty));
        let mut fresh: Vec<_> = held
            .into_values()
            .map(|pod| member(usize::MAX, false, &current, pod))
            .collect();
        // If the lists were removed, the pods that are marked already are the ones in use.
        fresh.sort_by_key(|member| member.grant.as_ref().is_some_and(|pod| pod.mark.is_none()));
        let first_fresh = members.len();
        for mut member in fresh {
            member.index = if member.is_given_back {
                None
            } else {
                vacancies.next()
            }
            .unwrap_or(usize::MAX);
            member.is_given_back |= member.index == usize::MAX;
            members.push(member);
        }
        for member in members[first_fresh..]
            .iter()
            .filter(|member| !member.is_given_back)
        {
            current
                .pods
                .resize(current.pods.len().max(member.index + 1), String::new());
            current.pods[member.index] = member.pod.name().to_owned();
        }
        let given_back = members.iter().filter(|member| member.is_given_back);
        current
            .release
            .extend(given_back.map(|member| member.pod.name().to_owned()));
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
                undecided,
            },
            members,
        )
    }

    pub(super) fn has_given_back(&self, index: usize) -> bool {
        self.current
            .pods
            .get(index)
            .is_some_and(|pod| self.current.gives_back(pod))
    }
}

struct Held {
    pod: Arc<PoolPod>,
    /// The Pool that recycles it; `None` if that is gone or being deleted.
    pool: Option<Arc<Pool>>,
    /// How often its containers had exited at its grant.
    exits: i32,
}

/// The living pods that pools have given to the sandbox, by name.
fn held_pods(
    sandbox: &BatchSandbox,
    lists: &Allocation,
    sight: &PoolSight<'_>,
) -> BTreeMap<String, Held> {
    let held = |pod: Arc<PoolPod>| {
        let (pool, ledger, pod) = match pod.controller() {
            // Anyone can make a pod with a mark, but only a pool's controller one that a pool controls.
            Some(owner) if owner.kind != "Pool" => return None,
            None if !lists.pods.iter().any(|listed| listed == pod.name()) => return None,
            Some(owner) if owner.name != sandbox.pool() => {
                let (pool, ledger) = (sight.find_pool)(&owner.name).unzip();
                // A grant leaves the ledger only once its pod is marked, so the pod is read after the ledger.
                (
                    pool,
                    ledger.unwrap_or_default(),
                    (sight.find_pod)(pod.name())?,
                )
            }
            _ => (sight.pool.clone(), sight.ledger.clone(), pod),
        };
        let exits = ledger
            .holder_of(&pod)
            .filter(|holder| holder.uid == sandbox.uid_str())?
            .restarts;
        let pool = pool.filter(|pool| pod.is_of(pool) && !pool.is_terminating());
        pod.is_alive()
            .then(|| (pod.name().to_owned(), Held { pod, pool, exits }))
    };
    let mut all: BTreeMap<_, _> = sight.marked.iter().cloned().filter_map(held).collect();
    let granted = sight
        .ledger
        .entries
        .grants
        .get(sandbox.uid_str())
        .into_iter()
        .flat_map(|grant| grant.pods.keys());
    for name in granted.chain(&lists.pods) {
        if !all.contains_key(name) {
            all.extend((sight.find_pod)(name).and_then(held));
        }
    }
    all
}

//! Which of a pool's pods a sandbox has, and at which indexes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use drover_core::{conditions::Cause, meta::MetaExt};

use super::observe::Member;
use crate::{
    api::{BatchSandbox, Pool},
    grant::{Allocation, Ledger, PoolPod},
};

pub(super) struct PoolSight<'a> {
    pub(super) pool: Option<Arc<Pool>>,
    pub(super) ledger: Arc<Ledger>,
    /// The pods that are marked as the sandbox's.
    pub(super) marked: Vec<Arc<PoolPod>>,
    pub(super) find_pod: &'a dyn Fn(&str) -> Option<Arc<PoolPod>>,
}

pub(super) struct Holdings {
    /// `None` if it is missing or being deleted, so that nobody recycles what is given back.
    pub(super) pool: Option<Arc<Pool>>,
    /// The lists as they are stored, or why they cannot be read.
    pub(super) stored: Result<Allocation, Cause>,
    /// The lists with what has been granted and recycled since, and without what is not the sandbox's.
    pub(super) current: Allocation,
    /// The pods that it had until now, and did not give back.
    pub(super) lost: Vec<String>,
    /// It lists a pod that nobody is known to hold, and the pool's controller has yet to say whose it is.
    pub(super) undecided: bool,
}

impl Holdings {
    /// `has_notes` says that this controller has written the lists, so that all in them was the sandbox's.
    pub(super) fn new(
        sandbox: &BatchSandbox,
        stored: Result<Allocation, Cause>,
        has_notes: bool,
        sight: PoolSight<'_>,
    ) -> (Self, Vec<Member>) {
        let replicas = sandbox.replicas();
        let mut current = stored.clone().unwrap_or_default();
        let mut held = held_pods(sandbox, &current, &sight);
        let names: HashSet<String> = held.keys().cloned().collect();
        let pool = sight.pool.clone().filter(|pool| !pool.is_terminating());
        let is_undecided = |pod: &PoolPod| {
            pod.controller().is_some_and(|owner| pool.as_ref().is_some_and(|pool| pool.id() == owner.uid))
                && pod.is_open_to(sandbox.id())
                && !sight.ledger.mentions(pod)
        };
        let member = |index, is_listed, lists: &Allocation, (pod, restarts): (Arc<PoolPod>, i32)| Member {
            index,
            pod: pod.view.clone(),
            is_listed,
            is_given_back: lists.gives_back(pod.name()) || pod.restart_record(sandbox.id()).is_some(),
            grant: Some((pod, restarts)),
        };

        let (mut members, mut lost, mut undecided) = (Vec::new(), Vec::new(), false);
        for index in 0..current.pods.len() {
            let name = current.pods[index].clone();
            if let Some(pod) = held.remove(&name) {
                members.push(member(index, true, &current, pod));
                continue;
            }
            let found = (sight.find_pod)(&name).filter(|pod| pod.is_alive());
            undecided |= !current.released.contains(&name) && found.as_deref().is_some_and(is_undecided);
            if current.gives_back(&name) && index < replicas {
                current.released.extend((!names.contains(&name)).then_some(name));
                continue;
            }
            current.pods[index].clear();
            let was_ours = !name.is_empty() && !names.contains(&name) && (has_notes || found.is_none());
            lost.extend((was_ours && index < replicas).then_some(name));
        }

        let mut vacancies =
            (0..replicas).filter(|index| current.pods.get(*index).is_none_or(String::is_empty));
        let fresh: Vec<_> = held.into_values().map(|pod| member(usize::MAX, false, &current, pod)).collect();
        let first_fresh = members.len();
        for mut member in fresh {
            member.index = if member.is_given_back { None } else { vacancies.next() }.unwrap_or(usize::MAX);
            member.is_given_back |= member.index == usize::MAX;
            members.push(member);
        }
        for member in members[first_fresh..].iter().filter(|member| !member.is_given_back) {
            current.pods.resize(current.pods.len().max(member.index + 1), String::new());
            current.pods[member.index] = member.pod.name().to_owned();
        }
        let given_back = members.iter().filter(|member| member.is_given_back);
        current.release.extend(given_back.map(|member| member.pod.name().to_owned()));
        let listed: HashSet<_> = current.pods.iter().collect();
        for list in [&mut current.release, &mut current.released] {
            list.retain(|pod| listed.contains(pod) || names.contains(pod));
        }
        (Self { pool, stored, current, lost, undecided }, members)
    }
}

/// The living pods that the pool has given to the sandbox, by name, each with its restarts at that time.
fn held_pods(
    sandbox: &BatchSandbox,
    lists: &Allocation,
    sight: &PoolSight<'_>,
) -> BTreeMap<String, (Arc<PoolPod>, i32)> {
    let grant = sight.ledger.entries.grants.get(sandbox.id());
    let granted = grant.iter().flat_map(|grant| grant.pods.keys()).filter_map(|name| (sight.find_pod)(name));
    // Anyone can make a pod with a mark, but only a pool's controller one that a pool controls.
    let is_the_pools = |pod: &PoolPod| match pod.controller() {
        Some(owner) => owner.kind == "Pool" && owner.name == sandbox.pool(),
        None => lists.pods.iter().any(|listed| listed == pod.name()),
    };
    let entry = |pod: Arc<PoolPod>| {
        let restarts = sight.ledger.holder_of(&pod).filter(|holder| holder.uid == sandbox.id())?.restarts;
        (pod.is_alive() && is_the_pools(&pod)).then(|| (pod.name().to_owned(), (pod, restarts)))
    };
    granted.chain(sight.marked.iter().cloned()).filter_map(entry).collect()
}

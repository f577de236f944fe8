//! Reads a CNPool's pods, and the CNClaims that wait for one, from the caches.

use std::{collections::HashSet, sync::Arc};

use drover_api::claimset::{CNClaim, CNPool, CNPoolStatus};
use drover_core::meta::MetaExt;
use drover_demand::{Demand, Recorder};

use super::revision::Revisions;
use crate::model::{Caches, PoolPod, claim};

pub(super) struct Observed {
    pub(super) pool: Arc<CNPool>,
    /// The stored status.
    pub(super) stored: CNPoolStatus,
    pub(super) revisions: Revisions,
    /// The pods that the pool controls, whether or not they are ready.
    pub(super) idle: Vec<Arc<PoolPod>>,
    /// The pods that a claim holds or has released.
    pub(super) in_use: Vec<Arc<PoolPod>>,
    pub(super) terminating: Vec<Arc<PoolPod>>,
    /// The number of claims that wait for a pod.
    pub(super) waiting: usize,
    /// How many of those [replace an outdated claim](claim::is_surge).
    pub(super) waiting_surge: usize,
    /// The names of the idle pods that a claim cannot move to, because their node is being drained too. It is empty
    /// unless such a claim waits.
    pub(super) on_drained_nodes: HashSet<String>,
    /// This is `None` unless the pool has a target.
    pub(super) demand: Option<Demand>,
}

impl Observed {
    pub(super) fn pods(&self) -> impl Iterator<Item = &PoolPod> {
        let all = [&self.idle, &self.in_use, &self.terminating];
        all.into_iter().flatten().map(Arc::as_ref)
    }
}

pub(super) fn observe(pool: Arc<CNPool>, caches: &Caches, demand: &Recorder) -> Observed {
    // The claims are read before the pods. A claim that binds a pod in between is then recognised by that pod.
    let mut claims = waiting_claims(&pool, caches);
    let mut pods = caches.pods_by_pool.get(&*pool, pool.name());
    pods.retain(|pod| pod.pool_revision().is_some());
    let named: HashSet<_> = claims
        .iter()
        .map(|claim| claim.spec.pod_name.clone())
        .collect();
    let newly_bound = pods.iter().filter(|pod| !named.contains(pod.name()));
    let served: HashSet<_> = newly_bound.filter_map(|pod| pod.claim_uid()).collect();
    claims.retain(|claim| !served.contains(claim.uid_str()));

    let [mut idle, mut in_use, mut terminating] = [const { Vec::new() }; 3];
    for pod in pods {
        if pod.is_terminating() {
            terminating.push(pod);
        } else if pod.binding_record.is_some() || !pod.is_idle_or_starting() {
            in_use.push(pod);
        } else if pod.is_controlled_by(&*pool) {
            idle.push(pod);
        }
    }
    Observed {
        stored: pool.status.clone().unwrap_or_default(),
        revisions: Revisions::of(&pool),
        on_drained_nodes: on_drained_nodes(&idle, &claims, caches),
        idle,
        in_use,
        terminating,
        waiting: claims.len(),
        waiting_surge: claims.iter().filter(|it| claim::is_surge(it)).count(),
        demand: demand.demand(&*pool),
        pool,
    }
}

/// A pod that was created after the drain began tolerates it, and so would its replacement. It is left out.
fn on_drained_nodes(
    idle: &[Arc<PoolPod>],
    claims: &[Arc<CNClaim>],
    caches: &Caches,
) -> HashSet<String> {
    let drains = claims
        .iter()
        .filter_map(|it| it.status.as_ref()?.node_drain.as_ref());
    let Some(start) = drains.map(|drain| &drain.start_time).max() else {
        return HashSet::new();
    };
    idle.iter()
        .filter(|pod| pod.view.metadata.creation_timestamp.as_ref() < Some(start))
        .filter(|pod| caches.node_of(pod).is_some_and(|node| node.is_draining()))
        .map(|pod| pod.name().to_owned())
        .collect()
}

/// The claims that want a pod, and for which [`Caches::pool_for`] returns `pool`.
fn waiting_claims(pool: &CNPool, caches: &Caches) -> Vec<Arc<CNClaim>> {
    let mut claims = [pool.name(), ""]
        .map(|name| caches.waiting_claims.get(pool, name))
        .concat();
    claims.retain(|claim| matches!(caches.pool_for(claim), Some(it) if it.name() == pool.name()));
    claims
}

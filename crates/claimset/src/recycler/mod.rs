//! Reconciles the pods of a pool that no CNClaim holds. It labels started pods as idle, and deletes
//! pods that have ended. A pod that its claim has released gets time to finish its work, and is
//! then reused or deleted.

mod decide;
mod observe;
mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use decide::Decision;
use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Key, Manager, Plan};
use jiff::Timestamp;
use observe::Observed;

use crate::{
    model::{Caches, PoolPod, ReplicaSetView},
    options::DrainLimits,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, drain: DrainLimits) {
    let keys = |pods: Vec<Arc<PoolPod>>| Vec::from_iter(pods.iter().map(|pod| Key::of(&**pod)));
    let by_claim = caches.pods_by_claim.clone();
    let for_replica_sets = caches.clone();
    let recycler = Recycler {
        caches: caches.clone(),
        drain,
    };
    manager
        .controller("poolpod", &caches.pods)
        // `--watch-label-selector` splits the claims between replicas, but their pods come from the same pools.
        // If two replicas send the same write, one gets a conflict.
        .unsharded()
        .watches_changes(&caches.claims, move |old, new| match old {
            Some(gone) if new.is_none_or(|new| new.uid_str() != gone.uid_str()) => {
                keys(by_claim.get(&**gone, gone.name()))
            }
            _ => Vec::new(),
        })
        .watches_changes(&caches.replica_sets, move |old, new| match new {
            Some(changed) if ReplicaSetView::is_revision_change(old, new) => {
                keys(for_replica_sets.pods_of(changed))
            }
            _ => Vec::new(),
        })
        .build(manager, recycler);
}

struct Recycler {
    caches: Caches,
    drain: DrainLimits,
}

impl Controller for Recycler {
    type Object = PoolPod;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, pod: Arc<PoolPod>) -> Observed {
        observe::observe(pod, &self.caches, self.drain)
    }

    fn decide<'a>(observed: &'a Observed, _: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, now)
    }

    fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(&observed.pod, decision)
    }
}

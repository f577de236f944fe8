//! Reconciles the pods that no claim holds. It marks started pods as idle, deletes pods that have ended,
//! and ends the drain of released pods.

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
    options::Drain,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, drain: Drain) {
    let keys = |pods: Vec<Arc<PoolPod>>| Vec::from_iter(pods.iter().map(|pod| Key::of(&**pod)));
    let by_claim = caches.pods_by_claim.clone();
    let by_controller = caches.pods_by_controller.clone();
    let recycler = Recycler {
        caches: caches.clone(),
        drain,
    };
    manager
        .controller("poolpod", &caches.pods)
        // A pool serves the claims of every shard. If two shards send the same write, one gets a conflict.
        .unsharded()
        .watches_changes(&caches.claims, move |old, new| match old {
            Some(gone) if new.is_none_or(|new| new.uid_str() != gone.uid_str()) => {
                keys(by_claim.get(&**gone, gone.name()))
            }
            _ => Vec::new(),
        })
        .watches_changes(&caches.replica_sets, move |old, new| match new {
            Some(changed) if ReplicaSetView::is_revision_change(old, new) => {
                keys(by_controller.get(&**changed, changed.uid_str()))
            }
            _ => Vec::new(),
        })
        .build(manager, recycler);
}

struct Recycler {
    caches: Caches,
    drain: Drain,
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

//! Looks after the pods that no claim holds: offers those that have started, deletes those that have
//! ended, and sees drains through.

mod decide;
mod observe;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Key, Manager, Plan};
use jiff::Timestamp;
use observe::Observed;

use crate::{caches::Caches, deployment::ReplicaSetView, options::Drain, pod::PoolPod};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, drain: Drain) {
    let keys = |pods: Vec<Arc<PoolPod>>| pods.iter().map(|pod| Key::of(&**pod)).collect();
    let (by_claim, by_controller) = (
        caches.pods_by_claim.clone(),
        caches.pods_by_controller.clone(),
    );
    manager
        .control(
            &caches.pods,
            Recycler {
                caches: caches.clone(),
                drain,
            },
        )
        .wake_on_difference(&caches.claims, move |old, new| {
            let gone = old.filter(|old| new.is_none_or(|new| new.uid_str() != old.uid_str()));
            gone.map(|claim| keys(by_claim.get(&**claim, claim.name())))
                .unwrap_or_default()
        })
        .wake_on_difference(&caches.replica_sets, move |old, new| {
            let changed = new.filter(|_| ReplicaSetView::differs(old, new));
            changed
                .map(|set| keys(by_controller.get(&**set, set.uid_str())))
                .unwrap_or_default()
        });
}

struct Recycler {
    caches: Caches,
    drain: Drain,
}

impl Controller for Recycler {
    type Object = PoolPod;
    type Observed = Observed;
    const NAME: &'static str = "poolpod";
    /// A pool's pods serve the claims of every shard. Of two shards that send a write, one meets a conflict.
    const IS_SHARDED: bool = false;

    fn observe(&self, pod: Arc<PoolPod>) -> Observed {
        Observed::new(pod.clone(), &self.caches.beside(&*pod), self.drain)
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(_: &Observed, _: &[Failure], _: Timestamp) -> Option<()> {
        None
    }
}

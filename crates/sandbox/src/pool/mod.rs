//! The controller for Pool. It writes only the pool and its pods, never a sandbox.

mod decide;
mod metrics;
mod observe;
mod recycle;
mod restarter;
mod size;
mod status;
#[cfg(test)]
mod tests;
mod update;

use std::{collections::BTreeSet, sync::Arc};

use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Controller, Failure, Index, Key, Manager, Plan};
use jiff::Timestamp;
use metrics::Metrics;
use observe::{Observed, Surroundings};
use restarter::Restarter;

use crate::{
    Caches,
    api::{Pool, PoolStatus},
    grant::PoolPod,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let restarter = Restarter::new(manager.client());
    let pools = Pools {
        pods: caches.pool_pods.index_by_controller(),
        caches: caches.clone(),
        restarter: restarter.clone(),
        metrics: Metrics::new(manager.registry()),
    };
    let queue = manager.control(&caches.pools, pools);
    let by_holder = caches.by_holder.clone();
    queue
        .wake_controller_of(&caches.pool_pods)
        .wake_on(&caches.sandboxes, move |sandbox| {
            // After an edit of `poolRef`, it also has pods of other pools.
            let held = by_holder.get(sandbox, sandbox.uid_str());
            let pools = held
                .iter()
                .filter_map(|pod| Some(&*pod.controller()?.name))
                .chain([sandbox.pool()]);
            let pools: BTreeSet<_> = pools.filter(|pool| !pool.is_empty()).collect();
            pools
                .into_iter()
                .map(|pool| Key::beside(sandbox, pool))
                .collect()
        });
    caches.keys.wake_all_on_change(&queue, &caches.pools);
    restarter.report_to(queue);
}

struct Pools {
    caches: Caches,
    pods: Index<PoolPod>,
    restarter: Restarter,
    metrics: Metrics,
}

impl Controller for Pools {
    type Object = Pool;
    type Observed = Observed;
    const NAME: &'static str = "pool";

    fn observe(&self, pool: Arc<Pool>) -> Observed {
        let key = Key::of(&*pool);
        let surroundings = Surroundings {
            ledger: self.caches.ledgers.of(&pool),
            // Before the pods: an attempt that ends in between must not look as if it had no effect.
            restarting: self.restarter.busy(&key),
            pods: self.pods.get(&*pool, pool.uid_str()),
            sandboxes: self.caches.by_pool.get(&*pool, pool.name()),
            arrivals: self.metrics.arrivals(&key),
            find_sandbox: &|name| self.caches.sandboxes.lookup(&Key::beside(&*pool, name)),
            keys: self.caches.keys.get(),
            find_pod: &|name| self.caches.pool_pods.get(&Key::beside(&*pool, name)),
        };
        Observed::new(pool.clone(), surroundings)
    }

    fn direct(&self, observed: &Observed) {
        self.restarter
            .direct(Key::of(&*observed.pool), recycle::attempts(observed));
        self.metrics.record(observed);
    }

    fn forget(&self, key: &Key) {
        self.restarter.direct(key.clone(), Vec::new());
        self.metrics.forget(key);
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<PoolStatus> {
        status::status(observed, failures, now)
    }

    fn is_milestone(old: &PoolStatus, new: &PoolStatus) -> bool {
        // Waiting sandboxes go by whether any pod is available. Another CRD may store no conditions.
        (old.available == 0) != (new.available == 0)
            || old.observed_generation != new.observed_generation
            || !(old.conditions.is_empty()
                || conditions::same_verdicts(&old.conditions, &new.conditions))
    }
}

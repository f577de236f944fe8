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

use std::sync::Arc;

use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Controller, Failure, Index, Key, Manager, Plan};
use jiff::Timestamp;
use metrics::Metrics;
use observe::{Observed, Standing, Surroundings};
use restarter::Restarter;

use crate::{
    Caches,
    api::{Pool, PoolStatus},
    grant::{Holder, PoolPod},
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
    queue.wake_controller_of(&caches.pool_pods).wake_on(&caches.sandboxes, |sandbox| {
        let pool = sandbox.pool();
        (!pool.is_empty()).then(|| Key::beside(sandbox, pool)).into_iter().collect()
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
        let judge_stranger =
            |holder: &Holder| match self.caches.sandboxes.lookup(&Key::beside(&*pool, &holder.name)) {
                Some(Err(unreadable)) if unreadable.uid() == holder.uid => Standing::InUse,
                Some(Ok(sandbox)) if sandbox.id() == holder.uid && sandbox.pool() == pool.name() => {
                    Standing::InUse
                }
                Some(Ok(sandbox)) if sandbox.id() == holder.uid => Standing::Spent,
                _ => Standing::Orphaned,
            };
        let surroundings = Surroundings {
            ledger: self.caches.ledgers.of(&pool),
            // Before the pods: an attempt that ends in between must not look as if it had no effect.
            restarting: self.restarter.busy(&key),
            pods: self.pods.get(&*pool, pool.id()),
            sandboxes: self.caches.by_pool.get(&*pool, pool.name()),
            arrivals: self.metrics.arrivals(&key),
            judge_stranger: &judge_stranger,
            keys: self.caches.keys.get(),
        };
        Observed::new(pool.clone(), surroundings)
    }

    fn direct(&self, observed: &Observed) {
        self.restarter.direct(Key::of(&*observed.pool), recycle::attempts(observed));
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
            || !(old.conditions.is_empty() || conditions::same_verdicts(&old.conditions, &new.conditions))
    }
}

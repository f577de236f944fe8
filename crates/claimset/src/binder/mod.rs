//! Binds each claim to an idle pod, moves it to another when asked, and releases the pod when it goes.
//!
//! The lock is the write that labels the pod: it is guarded by the pod's `resourceVersion`, so of
//! two claims only one can win. The claim's own `podName` follows, and is rebuilt from that label.

mod decide;
mod line;
mod metrics;
mod observe;
mod offers;
mod shelf;
mod status;
#[cfg(test)]
mod tests;
mod wake;

use std::{sync::Arc, time::Duration};

pub(crate) use decide::FINALIZER;
use drover_runtime::{Controller, Failure, Key, Manager, Plan};
use jiff::Timestamp;
use metrics::Metrics;
use observe::{Observed, Standing};
use offers::Offers;
pub(crate) use status::POD_NOT_READY;

use crate::{
    api::{CNClaim, CNClaimStatus},
    caches::Caches,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, migration_delay: Duration) {
    let offers = Arc::new(Offers::new(caches.clone(), manager.shard()));
    let metrics = Metrics::new(manager.registry());
    let binder = Binder {
        caches: caches.clone(),
        offers: offers.clone(),
        metrics,
        migration_delay,
    };
    wake::register(&manager.control(&caches.claims, binder), caches, offers);
}

struct Binder {
    caches: Caches,
    offers: Arc<Offers>,
    metrics: Metrics,
    migration_delay: Duration,
}

impl Controller for Binder {
    type Object = CNClaim;
    type Observed = Observed;
    const NAME: &'static str = "cnclaim";

    fn observe(&self, claim: Arc<CNClaim>) -> Observed {
        let neighbours = self.caches.beside(&*claim);
        let mut observed =
            Observed::new(claim.clone(), &neighbours, self.migration_delay, |demand| {
                self.offers.pod_for(&claim, demand)
            });
        let is_in_vain =
            matches!(observed.standing, Standing::Waits(_)) && claim.spec.pod_name.is_empty();
        if let Some(end) = self
            .offers
            .rest(&claim, Timestamp::now())
            .filter(|_| is_in_vain)
        {
            observed.standing = Standing::Rests(end);
        }
        observed
    }

    fn direct(&self, observed: &Observed) {
        self.metrics.record(observed);
    }

    fn forget(&self, key: &Key) {
        self.metrics.forget(key);
        self.offers.forget(key);
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<CNClaimStatus> {
        status::status(observed, failures, now)
    }
}

//! Binds each CNClaim to an idle pod, migrates it to another pod on request, and releases the pod when the
//! claim is deleted.
//!
//! The patch that labels the pod is the lock. It has a `resourceVersion` precondition, so only one of two
//! competing claims can succeed. The claim's `podName` is written afterwards, and can be restored from
//! the pod's label.

mod decide;
mod idle_pods;
mod metrics;
mod observe;
mod pending_queue;
mod plan;
mod readiness;
mod render;
mod reservations;
mod spec;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod watches;

use std::{sync::Arc, time::Duration};

use decide::Decision;
use drover_api::claimset::CNClaim;
use drover_runtime::{Controller, Failure, Key, Manager, Plan, StatusUpdate};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};
use metrics::Metrics;
use observe::Observed;
use reservations::Reservations;

use crate::model::Caches;

pub(crate) fn register(manager: &mut Manager, caches: &Caches, migration_delay: Duration) {
    let builder = manager.controller("cnclaim", &caches.claims);
    let reservations = Arc::new(Reservations::new(caches, manager.shard(), builder.queue()));
    watches::register(caches, &reservations, builder.queue(), manager.clock());
    let to_start = reservations.clone();
    manager.before_reconciling(async move {
        to_start.start();
        Ok(())
    });

    let metrics = Arc::new(Metrics::new(manager.registry()));
    let (to_clean, shard) = (metrics.clone(), manager.shard());
    caches.claims.on_change(move |old, new| {
        if let Some(old) = old
            && new.is_none_or(|new| !shard.matches(new.labels()))
        {
            to_clean.remove(&Key::of(&**old));
        }
    });

    let binder = Binder {
        caches: caches.clone(),
        reservations,
        metrics,
        migration_delay,
    };
    builder.build(manager, binder);
}

struct Binder {
    caches: Caches,
    reservations: Arc<Reservations>,
    metrics: Arc<Metrics>,
    migration_delay: Duration,
}

impl Controller for Binder {
    type Object = CNClaim;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, claim: Arc<CNClaim>) -> Observed {
        observe::observe(
            claim,
            &self.caches,
            &self.reservations,
            self.migration_delay,
        )
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(_: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(decision)
    }

    fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNClaim> {
        status::status(&observed.claim, decision)
    }

    fn record_metrics(&self, observed: &Observed, decision: &Decision<'_>) {
        let has_pod = decision.serving.is_some();
        self.metrics.record(&observed.claim, has_pod, decision.now);
    }
}

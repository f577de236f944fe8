//! Binds each CNClaim to an idle pod, migrates it to another pod on request or for a node drain, and releases the
//! pod when the claim expires or is deleted.
//!
//! The patch that labels the pod is the lock. It has a `resourceVersion` precondition, so only one of two
//! competing claims can succeed. The claim's `podName` is written afterwards, and can be restored from
//! the pod's label.

mod children;
mod decide;
mod expiry;
mod idle_pods;
mod lease;
mod metrics;
mod node_drain;
mod observe;
mod pending_queue;
mod plan;
mod readiness;
mod render;
mod reservations;
mod shortage;
mod shortage_watches;
mod spec;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod watches;

use std::{sync::Arc, time::Duration};

use decide::Decision;
use drover_api::claimset::{CNClaim, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{
    Controller, Failure, Key, Manager, Plan, StatusUpdate, Watch,
    service::{self, ServiceView},
};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};
use lease::LeaseTimer;
use metrics::Metrics;
use observe::{Observed, Sources};
use reservations::Reservations;

use crate::model::{Caches, LeaseView, MislabelledPod};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, migration_delay: Duration) {
    let services = manager.watch::<ServiceView>(Watch::labelled(service::LABEL));
    let leases = manager.watch::<LeaseView>(Watch::labelled(keys::LEASE_LABEL));
    let mislabelled = Watch::labelled(keys::POOL_NAME_LABEL).without_label(keys::PHASE_LABEL);
    let mislabelled = manager.watch::<MislabelledPod>(mislabelled);
    let mut builder = manager
        .controller("cnclaim", &caches.claims)
        .owns(&services)
        .owns(&leases)
        .watches_drains(caches.drains.as_ref(), CNClaim::moves_on_node_drain);
    let reservations = Arc::new(Reservations::new(caches, manager.shard(), builder.queue()));
    watches::register(caches, &reservations, builder.queue(), manager.clock());
    let mislabelled_pods = mislabelled.index(|pod| pod.label(keys::POOL_NAME_LABEL));
    shortage_watches::register(
        caches,
        &mislabelled,
        mislabelled_pods.clone(),
        builder.queue(),
    );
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

    let sources = Sources {
        caches: caches.clone(),
        reservations,
        mislabelled_pods,
        services: services.index_by_controller(),
        leases: leases.index_by_controller(),
        lease_timers: builder.tasks(LeaseTimer(manager.client())),
        migration_delay,
    };
    builder.build(manager, Binder { sources, metrics });
}

struct Binder {
    sources: Sources,
    metrics: Arc<Metrics>,
}

impl Controller for Binder {
    type Object = CNClaim;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, claim: Arc<CNClaim>) -> Observed {
        observe::observe(claim, &self.sources)
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(observed, decision)
    }

    fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNClaim> {
        status::status(observed, decision)
    }

    fn record_metrics(&self, observed: &Observed, decision: &Decision<'_>) {
        let has_pod = decision.serving.is_some();
        self.metrics.record(&observed.claim, has_pod, decision.now);
    }
}

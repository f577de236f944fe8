//! Maintains the pods of a CNPool: one for each CNClaim that holds a pod or waits for one, and some spare ones.
//!
//! The reconciler creates pods and deletes idle ones. A binding takes a pod away from the pool, which then only
//! counts it. Both the binding and the deletion have the pod's `resourceVersion` as their precondition, so only one
//! of them can succeed.

mod decide;
mod observe;
mod plan;
mod readiness;
mod revision;
mod spec;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use decide::Decision;
use drover_api::claimset::{CNClaim, CNPool};
use drover_core::meta::MetaExt;
use drover_demand::Recorder;
use drover_runtime::{Controller, Failure, Key, Manager, Plan, StatusUpdate};
use jiff::Timestamp;
use observe::Observed;

use crate::model::{
    Caches,
    claim::{is_surge, wants_pod},
    cn_pool,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    // The handlers that record the demand come first, so that a reconcile sees the claim that has enqueued it.
    let demand = record_demand(manager, caches);
    let (for_claims, managed_pools) = (caches.clone(), caches.managed_pools.clone());
    let reconciler = PoolReconciler {
        caches: caches.clone(),
        demand,
    };
    manager
        .controller("cnpool", &caches.pools)
        .with_predicate(cn_pool::is_managed)
        .watches(&caches.pods, |pod| {
            Some(Key::in_namespace_of(pod, pod.cn_pool_name()?))
        })
        .watches(&caches.claims, move |claim| {
            Some(Key::of(&*waited_for(claim, &for_claims)?))
        })
        // A claim that names no pool counts for the first one that it selects.
        .watches_changes(&caches.pools, move |old, new| {
            let [before, after] = [old, new].map(|pool| pool.map(|it| it.metadata.generation));
            let changed = new.or(old).filter(|_| before != after);
            let pools = changed.map(|pool| managed_pools.all(&**pool));
            Vec::from_iter(pools.iter().flatten().map(|pool| Key::of(&**pool)))
        })
        .build(manager, reconciler);
}

/// The pool from which `claim` wants a pod.
fn waited_for(claim: &CNClaim, caches: &Caches) -> Option<Arc<CNPool>> {
    wants_pod(claim).then(|| caches.pool_for(claim))?
}

/// Records the new claims, and the start times of the pools' pods. A surge claim is no demand, since nobody waits
/// for it.
fn record_demand(manager: &mut Manager, caches: &Caches) -> Recorder {
    let recorder = Recorder::new(manager, &caches.pools);
    let (for_claims, known) = (recorder.clone(), caches.clone());
    caches.claims.on_change(move |old, new| {
        if let Some(new) = new
            && old.is_none_or(|old| old.uid_str() != new.uid_str())
            && !is_surge(new)
            && let Some(pool) = waited_for(new, &known)
        {
            for_claims.record_request(&*pool, 1);
        }
    });
    let (for_pods, known) = (recorder.clone(), caches.clone());
    caches.pods.on_change(move |old, new| {
        if let Some((old, new)) = old.zip(new)
            && let Some(pool) = known.pool_of(new)
        {
            for_pods.record_pod_change(&*pool, &old.view, &new.view);
        }
    });
    recorder
}

struct PoolReconciler {
    caches: Caches,
    demand: Recorder,
}

impl Controller for PoolReconciler {
    type Object = CNPool;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, pool: Arc<CNPool>) -> Observed {
        observe::observe(pool, &self.caches, &self.demand)
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(observed, decision)
    }

    fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNPool> {
        status::status(observed, decision)
    }
}

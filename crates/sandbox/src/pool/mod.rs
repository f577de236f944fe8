//! The reconciler for Pool. A Pool keeps pods running ahead of demand, and assigns them to the
//! BatchSandboxes that name it in `poolRef`. [`crate::model`] describes the steps of such a grant.
//!
//! The reconciler writes only the pool, its pods, their workspaces and their NetworkPolicy, never a sandbox.

mod backoff;
mod decide;
mod demand;
mod grants;
mod holders;
mod metrics;
mod observe;
mod plan;
mod recycle;
mod render;
mod restarter;
mod sandboxes;
mod scale;
mod size;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod update;

use std::{collections::BTreeSet, sync::Arc};

use drover_api::sandbox::{BatchSandbox, POOL_LABEL, Pool};
use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Index, Key, Manager, Plan, StatusUpdate};
use jiff::Timestamp;
use kube::{ResourceExt, core::SelectorExt};

use self::{
    decide::Decision,
    metrics::Metrics,
    observe::{Observed, Sources},
    restarter::Restarter,
    sandboxes::PoolSandboxes,
};
use crate::{
    caches::Caches,
    model::{network::Subject, pool_pod::PoolPod},
    options::Options,
};

const NAME: &str = "pool";

pub(crate) fn register(manager: &mut Manager, caches: &Caches, options: &Options) {
    // The handlers that record the demand come first, so that a reconcile sees the request that has enqueued it.
    let demand = demand::record(manager, caches);
    let pods_by_holder = caches.pods_by_holder.clone();
    let to_pools = move |sandbox: &BatchSandbox| pools_of(sandbox, &pods_by_holder);
    let policies = caches.policies.clone();
    let mut builder = manager
        .controller(NAME, &caches.pools)
        .with_workers(options.workers(NAME))
        .owns(&caches.pool_pods)
        .watches(&caches.sandboxes, to_pools)
        .watches_referenced(&caches.snapshots, caches.pools_by_snapshot.clone())
        .watches(&caches.workspaces, |it| {
            Some(Key::in_namespace_of(it, it.label(POOL_LABEL)?))
        })
        .watches(&caches.policies.own, |policy| Subject::Pool.key_of(policy))
        .watches(&caches.policies.all, move |policy| {
            policies.affected_by(Subject::Pool, policy)
        });
    let (keys, client) = (&caches.keys, manager.client());
    keys.enqueue_all_on_change(builder.queue(), &caches.pools);

    let metrics = Arc::new(Metrics::new(manager.registry()));
    let (series, shard) = (metrics.clone(), manager.shard());
    caches.pools.on_change(move |old, new| {
        if let Some(old) = old
            && new.is_none_or(|pool| !shard.matches(pool.labels()))
        {
            series.remove(&Key::of(&**old));
        }
    });
    let reconciler = PoolReconciler {
        sources: Sources {
            caches: caches.clone(),
            pods: caches.pool_pods.index_by_controller(),
            workspaces: caches.workspaces.index(|it| it.label(POOL_LABEL)),
            options: Arc::new(options.snapshots.clone()),
            sandboxes: PoolSandboxes::track(&caches.sandboxes),
            demand,
            restarts: builder.tasks(Restarter { client }),
        },
        metrics,
    };
    builder.build(manager, reconciler);
}

/// The pools to reconcile when `sandbox` changes. After an edit of `poolRef`, a sandbox still holds
/// pods of other pools.
fn pools_of(sandbox: &BatchSandbox, pods_by_holder: &Index<PoolPod>) -> BTreeSet<Key> {
    let held = pods_by_holder.get(sandbox, sandbox.uid_str());
    held.iter()
        .filter_map(|pod| Some(&*pod.controller()?.name))
        .chain([sandbox.pool()])
        .filter(|pool| !pool.is_empty())
        .map(|pool| Key::in_namespace_of(sandbox, pool))
        .collect()
}

struct PoolReconciler {
    sources: Sources,
    metrics: Arc<Metrics>,
}

impl Controller for PoolReconciler {
    type Object = Pool;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, pool: Arc<Pool>) -> Observed {
        observe::observe(pool, &self.sources)
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(observed, decision)
    }

    fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<Pool> {
        status::update(observed, decision)
    }

    fn record_metrics(&self, observed: &Observed, _: &Decision<'_>) {
        self.metrics.record(observed);
    }
}

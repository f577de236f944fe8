//! The reconciler for BatchSandbox.
//!
//! A sandbox is a number of isolated pods. It either creates them from its template, or takes them
//! from a Pool of running pods; [`crate::model`] describes how a Pool grants a pod. A sandbox can
//! run a task in each pod through an [executor](executors), and can be [paused](pause).

mod allocated_pods;
mod assessment;
mod assign;
mod children;
mod completion;
mod conditions;
mod decide;
mod executor_access;
mod executors;
mod field_checks;
mod idle;
mod image_pulls;
mod lost_files;
mod metadata;
mod node_drain;
mod observe;
mod own_pods;
mod ownership;
mod pause;
mod phase;
mod plan;
mod pods;
mod pool_spec;
mod problems;
mod readiness;
mod render;
mod restarts;
mod source;
mod spec;
mod status;
mod task_control;
mod task_outcomes;
mod task_results;
mod task_spec;
mod tasks;
#[cfg(test)]
mod tests;
mod waiting;
mod workspaces;

use std::sync::Arc;

use drover_api::{
    results::OWNER_LABEL,
    sandbox::{ANY_POOL, BatchSandbox, NAME_LABEL, Pool},
};
use drover_core::meta::MetaExt;
use drover_runtime::{
    Controller, Failure, Key, Manager, Plan, StatusUpdate, Watch,
    drain::DrainCaches,
    service::{self, ServiceView},
};
use jiff::Timestamp;

use self::{
    decide::Decision,
    executors::{access_check::AccessCheck, client::ExecutorClient, worker::ExecutorWorker},
    idle::probe::IdleProber,
    observe::{Observed, Sources},
    waiting::PoolAvailability,
};
use crate::{
    caches::Caches,
    model::{network::Subject, pool_pod::PoolPod, source::SourceLookup, workspace::Workspace},
    options::Options,
};

const NAME: &str = "batchsandbox";

/// Returns the function with which the snapshot reconciler finds the pods of a sandbox.
pub(crate) fn register(manager: &mut Manager, caches: &Caches, options: &Options) -> SourceLookup {
    let own_pods = &caches.own_pods;
    let pages = manager.watch::<task_results::Page>(Watch::labelled(OWNER_LABEL));
    let services = manager.watch::<ServiceView>(Watch::labelled(service::LABEL));
    let profiles = options.profiles_namespace.as_deref().map(|namespace| {
        let cache = manager.watch(Watch::named(assign::CONFIG_MAP).in_namespace(Some(namespace)));
        (cache, Key::new(namespace, assign::CONFIG_MAP))
    });
    let [for_pools, for_pool_pods, for_workspaces] = [(); 3].map(|()| caches.clone());
    let policies = caches.policies.clone();
    let mut builder = manager
        .controller(NAME, &caches.sandboxes)
        .with_workers(options.workers(NAME))
        .owns(own_pods)
        .owns(&pages)
        .owns(&services)
        .owns(&caches.workspaces)
        .watches(&caches.workspaces, move |workspace| {
            future_owner(&for_workspaces, workspace)
        })
        .watches(&caches.policies.own, |policy| {
            Subject::Sandbox.key_of(policy)
        })
        .watches(&caches.policies.all, move |policy| {
            policies.affected_by(Subject::Sandbox, policy)
        })
        .watches_referenced(&caches.snapshots, caches.sandboxes_by_snapshot.clone())
        .watches(own_pods, |pod| {
            Some(Key::in_namespace_of(pod, orphan_of(pod)?))
        })
        .watches(&caches.snapshots, |snapshot| {
            let sandbox = snapshot.name().strip_suffix("-pause")?;
            Some(Key::in_namespace_of(snapshot, sandbox))
        })
        .watches_changes(&caches.pools, move |old, new| {
            affected_by_pool(&for_pools, old, new)
        })
        .watches(&caches.pool_pods, move |pod| {
            holder_key(&for_pool_pods, pod)
        });
    if let Some((profiles, _)) = &profiles {
        let sandboxes = caches.sandboxes.clone();
        builder = builder.watches(profiles, move |_| {
            sandboxes.scan(|sandbox| sandbox.pool() == ANY_POOL)
        });
    }
    let drains = DrainCaches::watch(&options.nodes, manager);
    let mut builder = builder.watches_drains(drains.as_ref(), node_drain::should_move);
    let keys = &caches.keys;
    keys.enqueue_all_on_change(builder.queue(), &caches.sandboxes);

    let client = ExecutorClient::new(manager.fence(), keys.clone());
    let reconciler = SandboxReconciler(Sources {
        caches: caches.clone(),
        own_pods: own_pods.index_by_controller(),
        orphans: own_pods.index(orphan_of),
        all_pools: caches.pools.index_by_namespace(),
        profiles,
        pages: pages.index_by_controller(),
        services: services.index_by_controller(),
        workspaces: caches.workspaces.index_by_controller(),
        orphaned_workspaces: caches.workspaces.index(orphan_of),
        drains,
        probes: builder.tasks(IdleProber::new()),
        workers: builder.tasks(ExecutorWorker(client.clone())),
        access_checks: builder.tasks(AccessCheck(client)),
        options: Arc::new(options.snapshots.clone()),
    });
    builder.build(manager, reconciler.clone());
    Box::new(move |key| {
        let sandbox = reconciler.0.caches.sandboxes.get(key)?;
        Some(source::of(&reconciler.observe(sandbox)))
    })
}

/// The sandbox that a pod or a workspace without a controller names in its label.
fn orphan_of(child: &impl MetaExt) -> Option<&str> {
    if child.controller().is_some() {
        return None;
    }
    child.label(NAME_LABEL)
}

/// The sandbox that should take over `workspace`, which is an orphan or belongs to a pool pod.
fn future_owner(caches: &Caches, workspace: &Workspace) -> Option<Key> {
    if let Some(sandbox) = orphan_of(workspace) {
        return Some(Key::in_namespace_of(workspace, sandbox));
    }
    let pod = caches.pool_pods.get(&Key::in_namespace_of(
        workspace,
        &workspace.controller()?.name,
    ))?;
    holder_key(caches, &pod)
}

/// The sandboxes to enqueue for a change of a Pool. A Pool can have thousands of sandboxes, and it
/// changes whenever it grants a pod, so the sandboxes that the change does not concern are left out.
fn affected_by_pool(caches: &Caches, old: Option<&Arc<Pool>>, new: Option<&Arc<Pool>>) -> Vec<Key> {
    let Some(pool) = new.or(old).map(Arc::as_ref) else {
        return Vec::new();
    };
    let mut sandboxes = caches.sandboxes_by_pool.get(pool, ANY_POOL);
    let [before, after] = [old, new].map(|pool| PoolAvailability::of(pool.map(Arc::as_ref)));
    if before != after {
        let concerns_all = [before, after].contains(&PoolAvailability::Missing);
        for sandbox in caches.sandboxes_by_pool.get(pool, pool.name()) {
            let status = sandbox.status.as_ref();
            if concerns_all || status.is_none_or(|it| it.allocated < sandbox.spec.replicas) {
                sandboxes.push(sandbox);
            }
        }
    }
    let [before, after] =
        [old, new].map(|pool| pool.map(|pool| caches.ledgers.of(pool)).unwrap_or_default());
    let (before, after) = (&before.entries.grants, &after.entries.grants);
    let grants = after.iter().chain(before);
    let changed = grants.filter(|(uid, _)| before.get(*uid) != after.get(*uid));
    let holders = changed.map(|(_, grant)| Key::in_namespace_of(pool, &grant.name));
    let keys = sandboxes.iter().map(|sandbox| Key::of(&**sandbox));
    keys.chain(holders).collect()
}

/// The sandbox to which a Pool has granted `pod`.
fn holder_key(caches: &Caches, pod: &PoolPod) -> Option<Key> {
    let pool_key = pod
        .controller()
        .map(|pool| Key::in_namespace_of(pod, &pool.name));
    let pool = pool_key.and_then(|key| caches.pools.get(&key));
    let ledger = pool.map(|it| caches.ledgers.of(&it)).unwrap_or_default();
    Some(Key::in_namespace_of(pod, &ledger.holder_of(pod)?.name))
}

#[derive(Clone)]
struct SandboxReconciler(Sources);

impl Controller for SandboxReconciler {
    type Object = BatchSandbox;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, object: Arc<BatchSandbox>) -> Observed {
        observe::observe(object, &self.0)
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(_: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(decision)
    }

    fn status(_: &Observed, decision: &Decision<'_>) -> StatusUpdate<BatchSandbox> {
        status::update(decision)
    }
}

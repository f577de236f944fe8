//! Collects a sandbox, its pods, and everything else that its decision depends on.
//!
//! A sandbox either creates its own pods from its template, or is pooled: it holds pods that a Pool
//! has granted to it, until it releases them back to that Pool.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_api::sandbox::{ANY_POOL, BatchSandbox, Pool, SandboxSnapshot, SnapshotReference};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{
    Cache, Index, Key, TaskStatus, Tasks,
    drain::{BudgetView, DrainCaches},
    service::ServiceView,
};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{
    allocated_pods::{AllocatedPods, PoolLookup},
    executors::{
        access_check::{AccessCheck, AccessCheckId},
        report::ExecutorReport,
        worker::ExecutorWorker,
    },
    idle::probe::IdleProber,
    node_drain,
    pods::SandboxPod,
    spec::ParsedSandbox,
    task_results::Page,
};
use crate::{
    caches::Caches,
    model::{
        allocation::Allocation,
        fork::Fork,
        network::{ObservedPolicies, Subject},
        state::StateAnnotation,
        workspace::{self, Workspace},
    },
    options::SnapshotOptions,
    signing_keys::keyring::Keyring,
};

/// The caches, indexes and background tasks that [`observe`] reads.
#[derive(Clone)]
pub(super) struct Sources {
    pub(super) caches: Caches,
    pub(super) own_pods: Index<PodView>,
    /// The pods without a controller, by the sandbox that their label names.
    pub(super) orphans: Index<PodView>,
    pub(super) all_pools: Index<Pool>,
    /// The ConfigMap that says how to choose a Pool, if one is configured.
    pub(super) profiles: Option<(Cache<ConfigMap>, Key)>,
    pub(super) pages: Index<Page>,
    pub(super) services: Index<ServiceView>,
    pub(super) workspaces: Index<Workspace>,
    /// The workspaces without a controller, by the sandbox that their label names.
    pub(super) orphaned_workspaces: Index<Workspace>,
    /// `None` if Nodes are not watched.
    pub(super) drains: Option<DrainCaches>,
    pub(super) probes: Arc<Tasks<IdleProber>>,
    pub(super) workers: Arc<Tasks<ExecutorWorker>>,
    pub(super) access_checks: Arc<Tasks<AccessCheck>>,
    pub(super) options: Arc<SnapshotOptions>,
}

/// The objects, and the outputs of background tasks, that the decision uses just as they were read.
pub(super) struct Inputs {
    /// The pods that have the sandbox's name in their label, and no controller.
    pub(super) orphans: Vec<Arc<PodView>>,
    /// The Pools of the namespace, if `spec.poolRef` is `*`.
    pub(super) candidate_pools: Vec<Arc<Pool>>,
    /// The ConfigMap that says how to choose among those Pools.
    pub(super) profiles: Option<Arc<ConfigMap>>,
    /// The last report about each pod's [executor](super::executors), by the UID of the pod.
    pub(super) reports: HashMap<String, ExecutorReport>,
    pub(super) access_checks: HashMap<AccessCheckId, TaskStatus<AccessCheck>>,
    /// The keys with which calls to executors are signed.
    pub(super) keys: Arc<Keyring>,
    /// The snapshot that has the name of this sandbox's pause snapshot. It may belong to someone
    /// else.
    pub(super) snapshot: Option<Arc<SandboxSnapshot>>,
    pub(super) options: Arc<SnapshotOptions>,
    pub(super) related: Related,
}

/// The objects that a sandbox has only if it or its Pool uses an optional field.
#[derive(Default)]
pub(super) struct Related {
    /// The snapshot that the sandbox's `snapshotRef` names.
    pub(super) base_snapshot: Option<Arc<SandboxSnapshot>>,
    /// The snapshot that the `snapshotRef` of the sandbox's Pool names.
    pub(super) pool_snapshot: Option<Arc<SandboxSnapshot>>,
    /// The ConfigMaps with the results of the tasks.
    pub(super) pages: Vec<Arc<Page>>,
    /// The workspaces that the sandbox controls.
    pub(super) workspaces: Vec<Arc<Workspace>>,
    pub(super) orphaned_workspaces: Vec<Arc<Workspace>>,
    /// The workspaces that the sandbox's pool pods mount, whoever controls them, by name.
    pub(super) pool_workspaces: HashMap<String, Arc<Workspace>>,
    pub(super) service: Option<Arc<ServiceView>>,
    pub(super) policies: ObservedPolicies,
    pub(super) budget: Option<Arc<BudgetView>>,
    /// The names of the nodes that are being drained. It is `None` if Nodes are not watched.
    pub(super) draining_nodes: Option<HashSet<String>>,
    /// Whether each pod that has been probed is idle, by its UID.
    pub(super) probes: HashMap<String, bool>,
}

impl Related {
    fn of(sandbox: &BatchSandbox, pool: Option<&Pool>, sources: &Sources) -> Self {
        let (caches, uid) = (&sources.caches, sandbox.uid_str());
        let snapshot = |reference: Option<&SnapshotReference>| {
            caches
                .snapshots
                .get(&Key::in_namespace_of(sandbox, &reference?.name))
        };
        let drains = sources.drains.as_ref();
        let probes = sources.probes.of(&Key::of(sandbox)).into_iter();
        Self {
            base_snapshot: snapshot(sandbox.spec.snapshot_ref.as_ref()),
            pool_snapshot: snapshot(pool.and_then(|pool| pool.spec.snapshot_ref.as_ref())),
            pages: sources.pages.get(sandbox, uid),
            workspaces: sources.workspaces.get(sandbox, uid),
            orphaned_workspaces: sources.orphaned_workspaces.get(sandbox, sandbox.name()),
            pool_workspaces: HashMap::new(),
            service: sources.services.get(sandbox, uid).pop(),
            policies: caches.policies.observe(
                Subject::Sandbox,
                sandbox,
                &caches.pods_by_sandbox_name,
            ),
            budget: drains.and_then(|it| it.budget(sandbox)),
            draining_nodes: drains
                .filter(|_| node_drain::should_move(sandbox))
                .map(|it| it.draining_nodes(sandbox)),
            probes: probes
                .filter_map(|(id, task)| {
                    Some((
                        id.pod_uid,
                        task.output.filter(|_| task.output_matches_input)?,
                    ))
                })
                .collect(),
        }
    }
}

pub(super) struct Observed {
    pub(super) sandbox: ParsedSandbox,
    pub(super) stored_state: StateAnnotation,
    /// The sandbox's pods, in order of index and then of name.
    pub(super) pods: Vec<SandboxPod>,
    /// The pool pods that the sandbox still holds, although it no longer takes pods from a Pool.
    pub(super) pods_from_former_pool: Vec<SandboxPod>,
    /// Whether a container may still run in a pod that the sandbox has or had, even in a
    /// terminating pod.
    pub(super) may_have_running_containers: bool,
    /// Whether such a container is in a pool pod.
    pub(super) may_have_running_pool_pod: bool,
    /// This is empty unless the sandbox is pooled.
    pub(super) allocated: AllocatedPods,
    /// The Pool that the sandbox names, even if that Pool is being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    pub(super) inputs: Inputs,
}

/// The name of the snapshot that a pause of `sandbox` takes.
pub(super) fn snapshot_name(sandbox: &BatchSandbox) -> String {
    format!("{}-pause", sandbox.name())
}

pub(super) fn observe(object: Arc<BatchSandbox>, sources: &Sources) -> Observed {
    let (sandbox, caches, key) = (&*object, &sources.caches, Key::of(&*object));
    let find_pool = |name: &str| {
        let pool = caches.pools.get(&Key::in_namespace_of(sandbox, name))?;
        Some((pool.clone(), caches.ledgers.of(&pool)))
    };
    // The Pool's ledger of grants is read before the pods, because a grant leaves the ledger
    // only once it is recorded on its pod.
    let (pool, ledger) = find_pool(sandbox.pool()).unzip();
    let workers = sources.workers.of(&key).into_iter();
    let reports = workers.map(|(id, task)| (id.pod_uid, ExecutorWorker::report(task)));
    let related = Related::of(sandbox, pool.as_deref(), sources);
    let pools = PoolLookup {
        pool,
        ledger: ledger.unwrap_or_default(),
        marked: caches.pods_by_holder.get(sandbox, sandbox.uid_str()),
        find_pod: &|name| caches.pool_pods.get(&Key::in_namespace_of(sandbox, name)),
        find_pool: &find_pool,
    };
    let orphans = sources.orphans.get(sandbox, sandbox.name());
    let own_pods = sources.own_pods.get(sandbox, sandbox.uid_str());
    let snapshot_key = Key::in_namespace_of(sandbox, &snapshot_name(sandbox));
    let profiles = sources.profiles.as_ref();
    let inputs = Inputs {
        orphans,
        candidate_pools: match sandbox.pool() {
            ANY_POOL => sources.all_pools.all(sandbox),
            _ => Vec::new(),
        },
        profiles: profiles.and_then(|(cache, key)| cache.get(key)),
        snapshot: caches.snapshots.get(&snapshot_key),
        options: sources.options.clone(),
        reports: reports.collect(),
        access_checks: sources.access_checks.of(&key),
        keys: caches.keys.get(),
        related,
    };
    let mut observed = Observed::new(object.clone(), own_pods, pools, inputs);
    let pool_pods = observed
        .pods
        .iter()
        .filter_map(|pod| pod.pool_pod.as_deref());
    let mounted = pool_pods
        .flat_map(workspace::names_of_pool_pod)
        .filter_map(|name| {
            let workspace = caches
                .workspaces
                .get(&Key::in_namespace_of(sandbox, &name))?;
            Some((name, workspace))
        });
    observed.inputs.related.pool_workspaces = mounted.collect();
    observed
}

impl Observed {
    pub(super) fn new(
        object: Arc<BatchSandbox>,
        own_pods: Vec<Arc<PodView>>,
        pools: PoolLookup<'_>,
        inputs: Inputs,
    ) -> Self {
        let (reference, related) = (object.spec.snapshot_ref.as_ref(), &inputs.related);
        let fork = Fork::resolve(reference, related.base_snapshot.as_deref(), &inputs.options);
        let sandbox = ParsedSandbox::new(object)
            .with_fork(fork)
            .with_workspaces(&related.workspaces);
        let (lists, stored_state) = Allocation::of(&sandbox);
        let may_have_running_pool_pod = pools.marked.iter().any(|pod| !pod.view.is_finished());
        let may_have_running_containers =
            may_have_running_pool_pod || own_pods.iter().any(|pod| !pod.is_finished());
        let (allocated, pool_pods) = AllocatedPods::new(&sandbox, lists, &stored_state, &pools);
        let (allocated, mut pods, pods_from_former_pool) = if sandbox.is_pooled() {
            (allocated, pool_pods, Vec::new())
        } else {
            (AllocatedPods::default(), Vec::new(), pool_pods)
        };
        for pod in own_pods {
            let report = inputs.reports.get(pod.uid_str());
            pods.push(SandboxPod::own(&sandbox, &stored_state, pod, report));
        }
        pods.sort_by(|a, b| (a.index, a.name()).cmp(&(b.index, b.name())));
        Self {
            sandbox,
            stored_state,
            pods,
            pods_from_former_pool,
            may_have_running_containers,
            may_have_running_pool_pod,
            allocated,
            pool: pools.pool,
            inputs,
        }
    }

    /// The pods that are not released.
    pub(super) fn active_pods(&self) -> impl Iterator<Item = &SandboxPod> {
        self.pods.iter().filter(|pod| !pod.is_released)
    }

    /// The pods that are neither released nor terminating.
    pub(super) fn live_pods(&self) -> impl Iterator<Item = &SandboxPod> {
        self.active_pods().filter(|pod| !pod.is_terminating())
    }

    /// The last report about the executor of `pod`.
    pub(super) fn report(&self, pod: &PodView) -> Option<&ExecutorReport> {
        self.inputs.reports.get(pod.uid_str())
    }

    /// Whether the stored sandbox no longer wants `pod`.
    pub(super) fn is_unwanted(&self, pod: &SandboxPod) -> bool {
        let outcome = self.stored_state.outcomes.get(&pod.index);
        self.sandbox.is_terminating()
            || pod.is_released
            || pod.index >= self.sandbox.replicas()
            || outcome.is_some_and(|outcome| outcome.is_pod_released())
    }
}

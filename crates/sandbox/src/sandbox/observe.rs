//! Collects a sandbox, its pods, and everything else that its decision depends on.
//!
//! A sandbox either creates its own pods from its template, or is pooled: it holds pods that a Pool
//! has granted to it, until it releases them back to that Pool.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::{ANY_POOL, BatchSandbox, Pool, SandboxSnapshot};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Index, Key, TaskStatus, Tasks};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{
    allocated_pods::{AllocatedPods, PoolLookup},
    executors::{
        access_check::{AccessCheck, AccessCheckId},
        report::ExecutorReport,
        worker::ExecutorWorker,
    },
    pods::SandboxPod,
    spec::ParsedSandbox,
};
use crate::{
    caches::Caches,
    model::{allocation::Allocation, state::StateAnnotation},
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
    };
    Observed::new(object.clone(), own_pods, pools, inputs)
}

impl Observed {
    pub(super) fn new(
        object: Arc<BatchSandbox>,
        own_pods: Vec<Arc<PodView>>,
        pools: PoolLookup<'_>,
        inputs: Inputs,
    ) -> Self {
        let sandbox = ParsedSandbox::new(object);
        let (lists, stored_state) = Allocation::of(&sandbox);
        let marked = pools.marked.iter().map(|pod| &pod.view);
        let may_have_running_containers = marked.chain(&own_pods).any(|pod| !pod.is_finished());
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

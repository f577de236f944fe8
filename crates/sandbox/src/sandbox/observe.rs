//! Collects a sandbox, its pods, and everything else that its decision depends on.
//!
//! A sandbox either creates its own pods from its template, or is pooled: it holds pods that a Pool
//! has granted to it, until it releases them back to that Pool.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::{BatchSandbox, Pool, SandboxSnapshot};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::TaskStatus;
use k8s_openapi::api::core::v1::ConfigMap;

use super::{
    allocated_pods::{AllocatedPods, PoolLookup},
    executors::{
        access_check::{AccessCheck, AccessCheckId},
        report::ExecutorReport,
    },
    pods::SandboxPod,
    spec::ParsedSandbox,
};
use crate::{
    model::{allocation::Allocation, state::StateAnnotation},
    options::SnapshotOptions,
    signing_keys::keyring::Keyring,
};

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

//! A sandbox, its pods, and everything else that its decision depends on.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use drover_api::sandbox::{BatchSandbox, ENDPOINTS_ANNOTATION, Pool, SandboxSnapshot};
use drover_core::{meta::MetaExt, pod::PodView};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{
    allocated_pods::{AllocatedPods, PoolView},
    executors::{
        access_check::{AccessStatus, Target},
        report::ExecutorReport,
    },
    pods::SandboxPod,
    spec::ParsedSandbox,
};
use crate::{
    model::{
        allocation::Allocation,
        state::{StateAnnotation, TaskOutcome},
    },
    options::SnapshotOptions,
    signing_keys::keyring::Keyring,
};

/// What [`Observed::new`] reads from the caches and the tasks.
pub(super) struct Inputs<'a> {
    pub(super) own_pods: Vec<Arc<PodView>>,
    pub(super) orphans: Vec<Arc<PodView>>,
    pub(super) pool: PoolView<'a>,
    pub(super) candidate_pools: Vec<Arc<Pool>>,
    pub(super) profiles: Option<Arc<ConfigMap>>,
    pub(super) reports: HashMap<String, ExecutorReport>,
    pub(super) access_checks: HashMap<Target, AccessStatus>,
    pub(super) keys: Arc<Keyring>,
    pub(super) snapshot: Option<Arc<SandboxSnapshot>>,
    pub(super) options: Arc<SnapshotOptions>,
}

pub(super) struct Observed {
    pub(super) sandbox: ParsedSandbox,
    pub(super) stored_state: StateAnnotation,
    /// In order of index, and then of name.
    pub(super) pods: Vec<SandboxPod>,
    /// The pool pods that a sandbox still holds although it is not pooled.
    pub(super) stray_pool_pods: Vec<SandboxPod>,
    /// The pods that have the sandbox's name in their label, and no controller.
    pub(super) orphans: Vec<Arc<PodView>>,
    /// Whether a container may still run in a pod that the sandbox has or had, even in a
    /// terminating pod.
    pub(super) has_containers: bool,
    /// `None` unless the sandbox is pooled.
    pub(super) allocated: Option<AllocatedPods>,
    /// The Pool that the sandbox names, even if that is being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// The pools of the namespace, if the sandbox takes any pool.
    pub(super) candidate_pools: Vec<Arc<Pool>>,
    pub(super) profiles: Option<Arc<ConfigMap>>,
    /// The last report about each pod's executor, by the UID of the pod.
    pub(super) reports: HashMap<String, ExecutorReport>,
    pub(super) access_checks: HashMap<Target, AccessStatus>,
    pub(super) keys: Arc<Keyring>,
    /// The snapshot that has the name of this sandbox's pause snapshot. It may belong to someone
    /// else.
    pub(super) snapshot: Option<Arc<SandboxSnapshot>>,
    pub(super) options: Arc<SnapshotOptions>,
}

impl Observed {
    pub(super) fn new(sandbox: Arc<BatchSandbox>, inputs: Inputs<'_>) -> Self {
        let (allocation, stored_state) = Allocation::of(&sandbox);
        let (allocated, pool_pods) = AllocatedPods::new(
            &sandbox,
            allocation,
            !stored_state.uid.is_empty(),
            &inputs.pool,
        );
        let marked = inputs.pool.marked.iter().map(|pod| &pod.view);
        let has_containers = inputs
            .own_pods
            .iter()
            .chain(marked)
            .any(|pod| !pod.is_finished());
        let (allocated, mut pods, stray_pool_pods) = if sandbox.is_pooled() {
            (Some(allocated), pool_pods, Vec::new())
        } else {
            (None, Vec::new(), pool_pods)
        };
        pods.extend(inputs.own_pods.into_iter().map(|pod| {
            let has_task = inputs
                .reports
                .get(pod.uid_str())
                .is_some_and(|report| report.state.task().is_some());
            SandboxPod::own(&sandbox, &stored_state, pod, has_task)
        }));
        pods.sort_by(|a, b| (a.index, a.pod.name()).cmp(&(b.index, b.pod.name())));
        Self {
            sandbox: ParsedSandbox::new(sandbox),
            stored_state,
            pods,
            stray_pool_pods,
            orphans: inputs.orphans,
            has_containers,
            allocated,
            pool: inputs.pool.pool,
            candidate_pools: inputs.candidate_pools,
            profiles: inputs.profiles,
            reports: inputs.reports,
            access_checks: inputs.access_checks,
            keys: inputs.keys,
            snapshot: inputs.snapshot,
            options: inputs.options,
        }
    }

    /// The pods that are neither released nor terminating.
    pub(super) fn live_pods(&self) -> impl Iterator<Item = &SandboxPod> {
        self.active_pods()
            .filter(|member| !member.pod.is_terminating())
    }

    pub(super) fn report(&self, member: &SandboxPod) -> Option<&ExecutorReport> {
        self.reports.get(member.pod.uid_str())
    }

    /// Whether the stored sandbox no longer wants this pod.
    pub(super) fn is_leaving(&self, member: &SandboxPod) -> bool {
        self.sandbox.is_terminating()
            || member.is_released
            || member.index >= self.sandbox.replicas()
            || self
                .stored_state
                .outcomes
                .get(&member.index)
                .is_some_and(TaskOutcome::is_pod_released)
    }

    /// The pods that are not released.
    pub(super) fn active_pods(&self) -> impl Iterator<Item = &SandboxPod> {
        self.pods.iter().filter(|member| !member.is_released)
    }

    pub(super) fn views(&self) -> impl Iterator<Item = &PodView> {
        self.active_pods().map(|member| &*member.pod)
    }

    /// Whether the pool has yet to decide if the sandbox adopts a pod that it lists. Until then,
    /// nothing may be concluded from a pod that seems to be missing.
    pub(super) fn awaits_adoption(&self) -> bool {
        self.allocated
            .as_ref()
            .is_some_and(|allocated| allocated.awaits_adoption)
    }

    /// Whether a client that reads the annotation finds a pod that is ready.
    pub(super) fn is_reachable(&self) -> bool {
        let published: HashSet<&str> = self
            .sandbox
            .json_annotation(ENDPOINTS_ANNOTATION)
            .unwrap_or_default();
        self.views()
            .any(|pod| pod.is_serving() && published.contains(&*pod.status.pod_ip))
    }
}

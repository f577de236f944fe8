//! Finds out why a CNClaim gets no idle pod.

use std::sync::Arc;

use drover_api::claimset::{
    CNClaim, CNPool,
    keys::{PHASE_LABEL, POOL_NAME_LABEL},
};
use drover_core::{
    conditions::{self, Cause, Condition},
    meta::MetaExt,
};
use drover_runtime::{Index, Key};

use super::spec::ValidatedSpec;
use crate::{
    model::{Caches, MislabelledPod, PoolPod, claim::pool_name, cn_pool, phase},
    reasons,
};

/// What is known about the pool of a claim that waits.
pub(super) enum Shortage {
    /// This CNPool starts a pod for the claim.
    InPool(Arc<CNPool>),
    /// The claim names a CNPool whose pods it does not select.
    NotSelected,
    /// The claim's pool is some other workload, which may have one of these pods that cannot start.
    InWorkload(Vec<Arc<PoolPod>>),
    /// This pod has the pool's name, but no valid phase label.
    WithoutPhase(String),
    /// A Deployment has the pool's name, but its pods lack the label with that name.
    WithoutPoolName,
    /// The pool is a CNPool of MatrixOne's operator, and has no pods.
    WithoutTemplate,
    Unknown,
}

impl Shortage {
    pub(super) fn observe(
        claim: &CNClaim,
        caches: &Caches,
        mislabelled_pods: &Index<MislabelledPod>,
    ) -> Self {
        if let Some(pool) = caches.pool_for(claim) {
            return Self::InPool(pool);
        }
        let name = pool_name(claim);
        let pool = caches.pools.get(&Key::in_namespace_of(claim, name));
        let pod = caches.pods_by_pool.first(claim, name);
        if pool.as_deref().is_some_and(cn_pool::is_managed) {
            Self::NotSelected
        } else if let Some(pod) = pod.as_ref().filter(|it| !phase::ALL.contains(&it.phase())) {
            Self::WithoutPhase(pod.name().to_owned())
        } else if name.is_empty()
            || pod.is_some()
            || caches.replica_sets_by_pool.first(claim, name).is_some()
        {
            Self::InWorkload(caches.failing_pods.all(claim))
        } else if let Some(pod) = mislabelled_pods.first(claim, name) {
            Self::WithoutPhase(pod.name().to_owned())
        } else if caches
            .replica_sets_by_deployment
            .first(claim, name)
            .is_some()
        {
            Self::WithoutPoolName
        } else if pool.is_some_and(|pool| pool.spec.pod_template.is_none()) {
            Self::WithoutTemplate
        } else {
            Self::Unknown
        }
    }

    pub(super) fn cause(&self, claim: &CNClaim, spec: &ValidatedSpec) -> Cause {
        let name = pool_name(claim);
        let (reason, message) = match self {
            Self::InPool(pool) => return cause_in_pool(pool),
            Self::InWorkload(failing_pods) => return cause_in_workload(spec, failing_pods),
            Self::NotSelected => (
                reasons::POOL_MISLABELLED,
                format!("the pods of CNPool {name} do not match {}", spec.selector),
            ),
            Self::WithoutPhase(pod) => (
                reasons::POOL_MISLABELLED,
                format!("pod {pod} of pool {name} lacks the label {PHASE_LABEL}=Idle"),
            ),
            Self::WithoutPoolName => (
                reasons::POOL_MISLABELLED,
                format!(
                    "the pods of Deployment {name} do not have the label {POOL_NAME_LABEL}={name}"
                ),
            ),
            Self::WithoutTemplate => (
                reasons::UNKNOWN_POOL,
                format!("CNPool {name} has no spec.podTemplate, so Drover starts no pods for it"),
            ),
            Self::Unknown => (
                reasons::UNKNOWN_POOL,
                format!(
                    "there is no CNPool {name}, and no pod has the label {POOL_NAME_LABEL}={name}"
                ),
            ),
        };
        Cause::new(reason, message)
    }
}

/// The true conditions of `pool` that its waiting claims report: `Exhausted` and `PodsCannotStart`.
pub(super) fn pool_problems(pool: &CNPool) -> [Option<&Condition>; 2] {
    [reasons::EXHAUSTED, reasons::PODS_CANNOT_START]
        .map(|type_| conditions::find_true(&pool.status.as_ref()?.conditions, type_))
}

fn cause_in_pool(pool: &CNPool) -> Cause {
    let name = pool.name();
    match pool_problems(pool) {
        [_, Some(failure)] => Cause::new(
            reasons::PODS_CANNOT_START,
            format!("CNPool {name}: {}", failure.message),
        ),
        [Some(_), None] => Cause::new(
            reasons::POOL_EXHAUSTED,
            format!("CNPool {name} has reached its maxPods"),
        ),
        [None, None] => Cause::new(
            reasons::NO_IDLE_POD,
            format!("waiting for a pod of CNPool {name} to start"),
        ),
    }
}

fn cause_in_workload(spec: &ValidatedSpec, failing_pods: &[Arc<PoolPod>]) -> Cause {
    let wanted = if spec.is_surge {
        "ready, idle and current pod"
    } else {
        "ready, idle pod"
    };
    let message = if spec.selector.selects_all() {
        format!("no {wanted} matches the empty selector")
    } else {
        format!("no {wanted} matches {}", spec.selector)
    };
    let failing = failing_pods.iter().find(|pod| spec.selects(pod));
    match failing.and_then(|pod| pod.start_error()) {
        Some(error) => Cause::new(reasons::PODS_CANNOT_START, format!("{message}; {error}")),
        None => Cause::new(reasons::NO_IDLE_POD, message),
    }
}

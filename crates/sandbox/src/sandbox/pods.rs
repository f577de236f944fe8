//! A pod of a sandbox. It is either an own pod, which the sandbox has created from its template, or
//! a pool pod, which a Pool has granted to the sandbox.

use std::{net::IpAddr, ops::Deref, sync::Arc};

use drover_api::sandbox::{INDEX_LABEL, Pool};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::Write;
use serde_json::Value;

use super::{executors::report::ExecutorReport, restarts, spec::ParsedSandbox};
use crate::model::{containers, pool_pod::PoolPod, state::StateAnnotation};

/// The index of a pod that has none. It is above any `spec.replicas`, so the pod is surplus.
pub(super) const NO_INDEX: usize = usize::MAX;

pub(super) struct SandboxPod {
    /// The pod's position among the sandbox's replicas, or [`NO_INDEX`].
    pub(super) index: usize,
    /// The pod without the containers that admission has injected.
    pub(super) view: Arc<PodView>,
    /// How often the pod's containers had exited at the [handover](restarts), when the user got the
    /// pod. It is `None` until then.
    pub(super) exits_at_handover: Option<i32>,
    /// The cached pool pod, or `None` for an own pod.
    pub(super) pool_pod: Option<Arc<PoolPod>>,
    /// The Pool of a pool pod, unless that Pool is gone or being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// Whether the stored sandbox lists the pod in its `alloc-status` annotation, which is the
    /// first write of publishing. An own pod always counts as published.
    pub(super) is_published: bool,
    /// Whether the sandbox is giving the pod back to its Pool.
    pub(super) is_released: bool,
}

impl Deref for SandboxPod {
    type Target = PodView;

    fn deref(&self) -> &PodView {
        &self.view
    }
}

impl SandboxPod {
    /// A pod that the sandbox has created. `report` is the last report about the pod's executor.
    pub(super) fn own(
        sandbox: &ParsedSandbox,
        state: &StateAnnotation,
        pod: Arc<PodView>,
        report: Option<&ExecutorReport>,
    ) -> Self {
        let index = if sandbox.is_pooled() {
            NO_INDEX
        } else {
            index_of(&pod)
        };
        let view = containers::without_injected(pod);
        Self {
            exits_at_handover: restarts::exits_at_handover(sandbox, state, index, &view, report),
            index,
            view,
            pool_pod: None,
            pool: None,
            is_published: true,
            is_released: false,
        }
    }

    /// A merge patch of the pod. This and the next two methods address the cache that holds the pod.
    pub(super) fn patch(&self, patch: Value) -> Write {
        match self.pool_pod.as_deref() {
            Some(pod) => Write::patch(pod, patch),
            None => Write::patch(&*self.view, patch),
        }
    }

    /// A strategic merge patch of the pod's `resize` subresource.
    pub(super) fn resize(&self, patch: Value) -> Write {
        let write = match self.pool_pod.as_deref() {
            Some(pod) => Write::strategic_patch(pod, patch),
            None => Write::strategic_patch(&*self.view, patch),
        };
        write.to_subresource("resize")
    }

    /// Lets `fill` complete `write` from a live read of the whole pod.
    pub(super) fn filled(&self, write: Write, fill: fn(&mut Value, Value)) -> Write {
        match self.pool_pod.as_deref() {
            Some(pod) => write.filled_from(pod, fill),
            None => write.filled_from(&*self.view, fill),
        }
    }

    /// Whether a call to the pod's IP reaches this pod. The IP of a pod that has ended may belong
    /// to another pod.
    pub(super) fn has_usable_ip(&self) -> bool {
        let has_ip = self.status.pod_ip.parse::<IpAddr>().is_ok();
        has_ip && !self.is_finished() && !self.is_terminating()
    }

    /// Whether one of the template's containers has exited since the user got the pod.
    pub(super) fn has_lost_a_container(&self) -> bool {
        self.exits_at_handover
            .is_some_and(|before| containers::exits(self) > before)
    }

    /// Describes the latest container exit, if a container has exited since the handover.
    pub(super) fn lost_container(&self) -> Option<Cause> {
        if !self.has_lost_a_container() {
            return None;
        }
        let (container, exit) = restarts::latest_exit(self)?;
        let how = exit.map(|exit| format!(" after exit code {} ({})", exit.exit_code, exit.reason));
        let (pod, how) = (self.name(), how.unwrap_or_default());
        let message = format!(
            "pod {pod}: container {container:?} was restarted{how}, and has lost its files and memory"
        );
        Some(Cause::new(restarts::reason(exit), message))
    }
}

/// The index of an own pod, from its label or else from the end of its name.
pub(super) fn index_of(pod: &PodView) -> usize {
    let from_label = pod.label(INDEX_LABEL).and_then(|index| index.parse().ok());
    let from_name = || pod.name().rsplit_once('-')?.1.parse().ok();
    from_label.or_else(from_name).unwrap_or(NO_INDEX)
}

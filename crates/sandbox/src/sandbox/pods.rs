//! A pod of a sandbox, whether the sandbox has created it or holds it from a pool.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use drover_api::sandbox::{BatchSandbox, INDEX_LABEL, Pool};
use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_executor::api::PORT;

use super::restarts;
use crate::{
    model::{containers, pool_pod::PoolPod, state::StateAnnotation},
    reasons,
};

pub(super) struct SandboxPod {
    /// A pod that has no index gets `usize::MAX`, which makes it a surplus pod.
    pub(super) index: usize,
    /// The pod without the containers that admission has injected.
    pub(super) pod: Arc<PodView>,
    /// How often the pod's containers had exited when the pod was handed over to the user. It is
    /// `None` until then.
    pub(super) exits_at_handover: Option<i32>,
    /// The cached pool pod, unless the sandbox has created the pod itself.
    pub(super) pool_pod: Option<Arc<PoolPod>>,
    /// The Pool of a pool pod, unless that Pool is gone or being deleted.
    pub(super) pool: Option<Arc<Pool>>,
    /// Whether the stored sandbox lists the pod. An own pod always counts as listed.
    pub(super) is_listed: bool,
    pub(super) is_released: bool,
}

impl SandboxPod {
    /// A pod that the sandbox has created. `has_task` says whether its executor has been seen with
    /// a task.
    pub(super) fn own(
        sandbox: &BatchSandbox,
        stored_state: &StateAnnotation,
        pod: Arc<PodView>,
        has_task: bool,
    ) -> Self {
        let index = if sandbox.is_pooled() {
            usize::MAX
        } else {
            index_of(&pod)
        };
        let pod = containers::without_injected(pod);
        Self {
            exits_at_handover: restarts::exits_at_handover(
                sandbox,
                stored_state,
                index,
                &pod,
                has_task,
            ),
            index,
            pod,
            pool_pod: None,
            pool: None,
            is_listed: true,
            is_released: false,
        }
    }

    /// The address of the pod's executor. The IP of a pod that has ended may belong to another pod
    /// by now.
    pub(super) fn executor_address(&self) -> Option<SocketAddr> {
        if self.pod.is_finished() || self.pod.is_terminating() {
            return None;
        }
        self.last_executor_address()
    }

    /// The executor's address even if the pod has ended, when another pod may have its IP.
    pub(super) fn last_executor_address(&self) -> Option<SocketAddr> {
        Some((self.pod.status.pod_ip.parse::<IpAddr>().ok()?, PORT).into())
    }

    /// Whether one of the template's containers has exited since the pod was handed over.
    pub(super) fn has_lost_a_container(&self) -> bool {
        self.exits_at_handover
            .is_some_and(|before| containers::exits(&self.pod) > before)
    }

    /// Describes that exit, if there is one.
    pub(super) fn lost_container(&self) -> Option<Cause> {
        if !self.has_lost_a_container() {
            return None;
        }
        let (container, exit) = restarts::latest_exit(&self.pod)?;
        let is_oom = exit.is_some_and(|exit| exit.reason == reasons::OOM_KILLED);
        let how = exit.map(|exit| format!(" after exit code {} ({})", exit.exit_code, exit.reason));
        let (pod, how) = (self.pod.name(), how.unwrap_or_default());
        Some(Cause::new(
            if is_oom {
                reasons::OOM_KILLED
            } else {
                reasons::CONTAINER_RESTARTED
            },
            format!(
                "pod {pod}: container {container:?} was restarted{how}, and has lost its files and memory"
            ),
        ))
    }
}

pub(super) fn index_of(pod: &PodView) -> usize {
    let from_name = || pod.name().rsplit_once('-')?.1.parse().ok();
    pod.label(INDEX_LABEL)
        .and_then(|index| index.parse().ok())
        .or_else(from_name)
        .unwrap_or(usize::MAX)
}

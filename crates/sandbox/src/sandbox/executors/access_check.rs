//! Finds out who may call a pod's executor, the HTTP server that runs the sandbox's task. The check
//! makes one unsigned call after each start of a container, and sees whether the executor refuses it.

use std::time::Duration;

use drover_core::pod::PodView;
use drover_runtime::{Task, TaskContext};

use super::{
    client::{Access, ExecutorClient},
    report::ExecutorId,
};

/// An executor may start some time after its container. The waits double, and add up to 205 s.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const RETRIES: u32 = 11;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(in crate::sandbox) struct AccessCheckId {
    executor: ExecutorId,
    /// The restarts of all containers of the pod. A restarted container may run another executor.
    restarts: i32,
}

impl AccessCheckId {
    /// Returns `None` if the pod has no IP.
    pub(in crate::sandbox) fn of(pod: &PodView) -> Option<Self> {
        let executor = ExecutorId::of(pod)?;
        let init_statuses = pod.status.init_container_statuses.iter();
        let init_restarts = init_statuses.map(|status| status.restart_count);
        let restarts = init_restarts.fold(pod.restarts(), i32::saturating_add);
        Some(Self { executor, restarts })
    }
}

pub(in crate::sandbox) struct AccessCheck(pub(in crate::sandbox) ExecutorClient);

impl Task for AccessCheck {
    type Id = AccessCheckId;
    /// Whether the executor is known to be up. A check without an answer starts again when this
    /// input becomes true.
    type Input = bool;
    type Output = Access;

    async fn run(&self, context: &TaskContext<Self>) {
        let address = context.id().executor.address;
        let mut access = self.0.access(address).await;
        for retry in 0..RETRIES {
            if access.is_some() {
                break;
            }
            let wait = tokio::time::timeout(FIRST_WAIT * (1 << retry), context.input_changed());
            if wait.await.is_ok() {
                // The runtime runs this check again, because the check has not read the new input.
                return;
            }
            access = self.0.access(address).await;
        }
        if access.is_some() {
            // Reading the input keeps a change during the last call from causing another call.
            context.input();
        }
        context.report(access.unwrap_or(Access::NoAnswer));
    }
}

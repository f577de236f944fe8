//! Finds out whom a pod's executor serves, with one unsigned call for each start of a container.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use drover_core::{meta::MetaExt, pod::PodView};
use drover_executor::api::PORT;
use drover_runtime::{Task, TaskContext};

use super::client::{Access, ExecutorClient};

/// An executor may start some time after its container. The waits double, and add up to 205 s.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const RETRIES: u32 = 11;

/// The executor to check.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(in crate::sandbox) struct Target {
    pod_uid: String,
    address: SocketAddr,
    /// The restarts of all containers of the pod. A restarted container may run another executor.
    restarts: i32,
}

impl Target {
    /// Returns `None` if the pod has no IP.
    pub(in crate::sandbox) fn of(pod: &PodView) -> Option<Self> {
        let statuses = pod
            .status
            .container_statuses
            .iter()
            .chain(&pod.status.init_container_statuses);
        Some(Self {
            address: (pod.status.pod_ip.parse::<IpAddr>().ok()?, PORT).into(),
            pod_uid: pod.uid_str().to_owned(),
            restarts: statuses
                .map(|status| status.restart_count)
                .fold(0, i32::saturating_add),
        })
    }
}

#[derive(Clone, Debug)]
pub(in crate::sandbox) struct AccessStatus {
    /// The input of the check.
    pub(in crate::sandbox) executor_was_up: bool,
    /// `None` until the check has a result.
    pub(in crate::sandbox) access: Option<Access>,
}

pub(in crate::sandbox) struct AccessCheck(pub(in crate::sandbox) ExecutorClient);

impl Task for AccessCheck {
    type Id = Target;
    /// Whether the executor is known to be up. A check without an answer starts again when that
    /// becomes true.
    type Input = bool;
    type Output = Access;

    async fn run(&self, context: &TaskContext<Self>) {
        let address = context.id().address;
        let mut access = self.0.access(address).await;
        for retry in 0..RETRIES {
            if access.is_some() {
                break;
            }
            // The runtime runs the task again, because it has not read the new input.
            if tokio::time::timeout(FIRST_WAIT * (1 << retry), context.input_changed())
                .await
                .is_ok()
            {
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

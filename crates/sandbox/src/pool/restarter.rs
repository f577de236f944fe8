//! Restarts the containers of a pool pod that a sandbox has given back, by running a command in each
//! of them. This is a background task, so that a slow command does not delay the pool's reconcile.

use std::time::Duration;

use drover_core::text::error_chain;
use drover_runtime::{Task, TaskContext};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::AttachParams};
use tracing::warn;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) struct RestartAttempt {
    pub(super) pod_name: String,
    /// The UID of the sandbox that used the pod last.
    pub(super) holder_uid: String,
    pub(super) number: u32,
    pub(super) containers: Vec<String>,
    pub(super) command: Vec<String>,
}

/// A background task runs again when its input changes. An attempt must run only once, although its
/// list of containers shrinks as they restart.
impl PartialEq for RestartAttempt {
    fn eq(&self, other: &Self) -> bool {
        (&self.holder_uid, self.number) == (&other.holder_uid, other.number)
    }
}

pub(super) struct Restarter {
    pub(super) client: Client,
}

impl Task for Restarter {
    /// The UID of the pod.
    type Id = String;
    type Input = RestartAttempt;
    type Output = ();

    /// A command that was sent cannot be taken back, and the pod must not be reused until the
    /// command has ended.
    const IS_CANCELLABLE: bool = false;

    async fn run(&self, context: &TaskContext<Self>) {
        let attempt = context.input();
        let pods = Api::<Pod>::namespaced(self.client.clone(), context.object().namespace());
        let containers = attempt.containers.iter();
        join_all(containers.map(|container| restart(&pods, &attempt, container))).await;
    }
}

async fn restart(pods: &Api<Pod>, attempt: &RestartAttempt, container: &str) {
    let result = tokio::time::timeout(TIMEOUT, exec(pods, attempt, container)).await;
    // Only the container's restart counts as success, and the next attempt follows if the container
    // does not restart.
    if let Err(error) = result.unwrap_or_else(|_| Err(format!("no answer in {TIMEOUT:?}"))) {
        let pod = &attempt.pod_name;
        warn!(pod, container, error, "the restart command failed");
    }
}

async fn exec(pods: &Api<Pod>, attempt: &RestartAttempt, container: &str) -> Result<(), String> {
    // The API server requires at least one stream.
    let params = AttachParams::default().container(container).stdout(false);
    let mut process = pods
        .exec(&attempt.pod_name, &attempt.command, &params)
        .await
        .map_err(|error| error_chain(&error))?;
    if let Some(mut stderr) = process.stderr() {
        let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
    }
    let Some(status) = process.take_status() else {
        return Ok(());
    };
    match status.await {
        Some(end) if end.status.as_deref() == Some("Failure") => {
            Err(end.message.unwrap_or_default())
        }
        _ => Ok(()),
    }
}

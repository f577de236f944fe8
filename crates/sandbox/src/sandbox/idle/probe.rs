//! The background task that asks a pod whether it is idle.

use std::{net::SocketAddr, time::Duration};

use drover_api::sandbox::IdleProbe;
use drover_core::meta::MetaExt;
use drover_runtime::{Task, TaskContext};
use http::Request;
use http_body_util::Empty;
use hyper::body::Bytes;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{sync::Semaphore, time::timeout};

use crate::sandbox::observe::Observed;

const TIMEOUT: Duration = Duration::from_secs(3);
const DEFAULT_PERIOD_SECONDS: u32 = 10;
/// Each call takes a file descriptor.
const CALLS_AT_ONCE: usize = 128;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(in crate::sandbox) struct ProbeId {
    pub(in crate::sandbox) pod_uid: String,
    address: SocketAddr,
}

/// The probes that should run. The pods of a sandbox that is being paused are not probed.
pub(in crate::sandbox) fn requests(
    observed: &Observed,
) -> impl Iterator<Item = (ProbeId, IdleProbe)> {
    let sandbox = &observed.sandbox;
    let probe = sandbox
        .spec
        .idle_policy
        .as_ref()
        .and_then(|it| it.probe.as_ref());
    probe
        .filter(|_| sandbox.wants_pods())
        .into_iter()
        .flat_map(|probe| {
            observed
                .live_pods()
                .filter(|pod| pod.has_usable_ip())
                .filter_map(|pod| {
                    let address = SocketAddr::new(
                        pod.status.pod_ip.parse().ok()?,
                        probe.port.try_into().ok()?,
                    );
                    Some((
                        ProbeId {
                            pod_uid: pod.uid_str().to_owned(),
                            address,
                        },
                        probe.clone(),
                    ))
                })
        })
}

pub(in crate::sandbox) struct IdleProber {
    http: Client<HttpConnector, Empty<Bytes>>,
    calls: Semaphore,
}

impl IdleProber {
    pub(in crate::sandbox) fn new() -> Self {
        Self {
            http: Client::builder(TokioExecutor::new())
                .pool_max_idle_per_host(0)
                .build_http(),
            calls: Semaphore::new(CALLS_AT_ONCE),
        }
    }

    async fn is_idle(&self, address: SocketAddr, path: &str) -> bool {
        let _permit = self.calls.acquire().await;
        let Ok(request) = Request::get(format!("http://{address}{path}")).body(Empty::new()) else {
            return false;
        };
        let response = timeout(TIMEOUT, self.http.request(request)).await;
        matches!(response, Ok(Ok(response)) if response.status().is_success())
    }
}

impl Task for IdleProber {
    type Id = ProbeId;
    type Input = IdleProbe;
    /// Whether the pod has said that it is idle.
    type Output = bool;

    async fn run(&self, context: &TaskContext<Self>) {
        loop {
            let probe = context.input();
            context.report(self.is_idle(context.id().address, &probe.path).await);
            let period = probe
                .period_seconds
                .map_or(DEFAULT_PERIOD_SECONDS, i32::unsigned_abs);
            let _ = timeout(Duration::from_secs(period.into()), context.input_changed()).await;
        }
    }
}

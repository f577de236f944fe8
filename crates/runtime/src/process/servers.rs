//! Serves the metrics and the probes.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{Router, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::{net::TcpListener, task::JoinSet};
use tracing::debug;

use crate::metrics::Metrics;
use crate::{Error, Flags};

/// The HTTP servers for metrics and probes. They run until this value is dropped.
pub(crate) struct Servers {
    ready: Arc<AtomicBool>,
    tasks: JoinSet<io::Result<()>>,
}

impl Servers {
    pub(crate) async fn serve(flags: &Flags, metrics: Metrics) -> Result<Self, Error> {
        let mut servers = Self {
            ready: Arc::default(),
            tasks: JoinSet::new(),
        };
        let render = async move || match metrics.render() {
            Ok(text) => Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        };
        let ready = servers.ready.clone();
        let readiness = async move || match ready.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ok\n"),
            false => (
                StatusCode::SERVICE_UNAVAILABLE,
                "the caches have not synced\n",
            ),
        };
        let metrics = Router::new().route("/metrics", get(render));
        let probes = Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness));
        servers
            .listen(
                "--metrics-bind-address",
                &flags.metrics_bind_address,
                metrics,
            )
            .await?;
        servers
            .listen(
                "--health-probe-bind-address",
                &flags.health_probe_bind_address,
                probes,
            )
            .await?;
        Ok(servers)
    }

    pub(crate) fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    async fn listen(&mut self, flag: &str, address: &str, routes: Router) -> Result<(), Error> {
        if matches!(address, "0" | "") {
            return Ok(());
        }
        let bound = match address.strip_prefix(':') {
            // As in Go, no host means every address: both families where the machine has IPv6.
            Some(port) => match TcpListener::bind(format!("[::]:{port}")).await {
                Err(_) => TcpListener::bind(format!("0.0.0.0:{port}")).await,
                bound => bound,
            },
            None => TcpListener::bind(address).await,
        };
        let listener = bound.map_err(Error::system(format!(
            "listen on {address} (set {flag} to another address, or to 0)"
        )))?;
        if let Ok(address) = listener.local_addr() {
            debug!(flag, %address, "listening");
        }
        self.tasks
            .spawn(axum::serve(listener, routes).into_future());
        Ok(())
    }
}

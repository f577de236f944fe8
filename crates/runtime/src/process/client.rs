//! The connection to the API server.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use drover_core::text::error_chain;
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Request, Response, header::USER_AGENT};
use kube::{
    Client, Config,
    client::Body,
    config::{KubeConfigOptions, Kubeconfig},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{BoxError, Service};
use tracing::trace;

use super::{dry_run, metrics::Metrics, transport};
use crate::{Error, Flags, Program, error::status_code};

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// The time after which no request may start, because another replica may lead by then. It is
/// checked on each request, since a process that was frozen wakes all of its tasks at once.
#[derive(Clone, Default)]
pub struct Fence {
    deadline: Arc<Mutex<Option<Instant>>>,
    is_dry_run: bool,
}

impl Fence {
    pub(crate) fn new(flags: &Flags) -> Self {
        Self {
            is_dry_run: flags.dry_run,
            ..Self::default()
        }
    }

    pub(super) fn move_to(&self, deadline: Instant) {
        *self.deadline.lock() = Some(deadline);
    }

    /// Whether another replica may lead now.
    pub fn is_passed(&self) -> bool {
        self.deadline
            .lock()
            .is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Whether this process may only look.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }
}

pub(crate) async fn connect(
    program: &Program,
    flags: &Flags,
    metrics: &Metrics,
    fence: Fence,
) -> Result<Client, Error> {
    let mut config = configuration(flags)
        .await
        .map_err(|error| Error::NoCluster(error_chain(&*error)))?;
    let agent = HeaderValue::try_from(format!("{}/{}", program.name, env!("CARGO_PKG_VERSION")));
    config
        .headers
        .extend(agent.map(|agent| (USER_AGENT, agent)));
    let url = config.cluster_url.to_string();
    let host: Arc<str> = config
        .cluster_url
        .authority()
        .map_or("", |authority| authority.as_str())
        .into();

    let requests = metrics.requests.clone();
    let observe = tower::layer::layer_fn(|inner| Observed {
        inner,
        fence: fence.clone(),
        requests: requests.clone(),
        host: host.clone(),
    });
    let builder =
        transport::builder(config).map_err(|error| Error::NoCluster(error_chain(&error)))?;
    let client = builder.with_layer(&observe).build();

    match in_time(GREETING_TIMEOUT, client.apiserver_version()).await {
        Ok(_) if flags.dry_run => Ok(dry_run::client(client)),
        Ok(_) => Ok(client),
        Err(error) if matches!(status_code(&error), Some(401 | 403)) => {
            Err(Error::refused(format!("log in to {url}"), error))
        }
        Err(error) => Err(Error::Unreachable {
            url,
            cause: error_chain(&error),
        }),
    }
}

/// Gives a request a time limit: kube waits for ever by default.
pub async fn in_time<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    let late = |_| kube::Error::Service(format!("no answer in {limit:?}").into());
    tokio::time::timeout(limit, request).await.map_err(late)?
}

async fn configuration(flags: &Flags) -> Result<Config, BoxError> {
    let options = KubeConfigOptions {
        context: flags.context.clone(),
        ..KubeConfigOptions::default()
    };
    let named = flags.context.is_some()
        || std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty());
    Ok(match &flags.kubeconfig {
        Some(path) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
        }
        // A kubeconfig that was asked for and is broken must not fall back to another cluster.
        None if !named && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
            Config::incluster()?
        }
        None => Config::from_kubeconfig(&options).await?,
    })
}

/// Counts and logs requests, and stops them at the fence.
struct Observed<S> {
    inner: S,
    fence: Fence,
    requests: prometheus::IntCounterVec,
    host: Arc<str>,
}

impl<S, B> Service<Request<Body>> for Observed<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error = BoxError, Future: Send + 'static>,
    B: Send + 'static,
{
    type Response = Response<B>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<B>, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (fence, requests, host) =
            (self.fence.clone(), self.requests.clone(), self.host.clone());
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let response = self.inner.call(request);
        async move {
            // Nothing is sent until the inner future is polled.
            if fence.is_passed() {
                return Err("this replica no longer holds the Lease".into());
            }
            trace!(%method, %uri, "requesting");
            let response = response.await;
            let code = response.as_ref().map(Response::status);
            let code = code.as_ref().map_or("<error>", |code| code.as_str());
            let error = response.as_ref().err();
            trace!(%method, %uri, code, error = error.map(|error| error_chain(&**error)), "the request has ended");
            requests.with_label_values(&[code, method.as_str(), &host]).inc();
            response
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_that_was_queued_before_the_deadline_is_not_sent_after_it() {
        let fence = Fence::default();
        let inner =
            tower::service_fn(|_: Request<Body>| async { Ok::<_, BoxError>(Response::new(())) });
        let requests = Metrics::new().unwrap().requests;
        let mut client = Observed {
            inner,
            fence: fence.clone(),
            requests,
            host: "host".into(),
        };

        fence.move_to(Instant::now() + Duration::from_secs(3600));
        assert!(client.call(Request::new(Body::empty())).await.is_ok());
        let queued = client.call(Request::new(Body::empty()));
        fence.move_to(Instant::now());
        assert_eq!(
            queued.await.unwrap_err().to_string(),
            "this replica no longer holds the Lease"
        );
    }
}

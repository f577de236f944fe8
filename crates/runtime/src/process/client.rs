//! The connection to the API server.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use drover_core::text::error_chain;
use futures::{FutureExt, future::BoxFuture};
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{RETRY_AFTER, USER_AGENT},
};
use http_body_util::{BodyExt, Full};
use kube::{
    Client, Config,
    client::{Body, DynBody},
    core::Status,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;
use tower::{BoxError, Service};
use tracing::trace;

use super::{dry_run, transport};
use crate::{
    Error, Flags, Program,
    error::status_code,
    metrics::Metrics,
    rate_limit::{Rate, TokenBucket},
};

const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than an admission webhook may take, and short enough to free a worker from a dead
/// connection. The wait for the rate limit does not count.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(35);
/// The API server gives up on a page of a list after a minute.
const PAGE_TIMEOUT: Duration = Duration::from_secs(70);

/// The time after which this replica may start no request, because its Lease may have expired and
/// another replica may be the leader. Each request checks the fence, because a process that was
/// suspended resumes all of its tasks at once.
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

    /// Whether another replica may be the leader now.
    pub fn is_expired(&self) -> bool {
        self.deadline
            .lock()
            .is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Whether the controller was started with its `--dry-run` flag, and so must change nothing.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }
}

/// Everything that is needed to build a client.
pub(crate) struct Connection {
    config: Config,
    pub(super) fence: Fence,
    requests: prometheus::IntCounterVec,
}

impl Connection {
    pub(crate) fn configure(
        program: &Program,
        flags: &Flags,
        metrics: &Metrics,
        fence: Fence,
    ) -> Result<Self, Error> {
        let mut config =
            configuration(flags).map_err(|error| Error::NoCluster(error_chain(&*error)))?;
        let agent =
            HeaderValue::try_from(format!("{}/{}", program.name, env!("CARGO_PKG_VERSION")));
        config
            .headers
            .extend(agent.map(|agent| (USER_AGENT, agent)));
        Ok(Self {
            config,
            fence,
            requests: metrics.requests.clone(),
        })
    }

    /// The client for everything but the Lease. This checks that the API server answers.
    pub(crate) async fn work_client(&self, flags: &Flags) -> Result<Client, Error> {
        let client = self.client(flags.client_rate())?;
        let url = self.config.cluster_url.to_string();
        match with_timeout(FIRST_REQUEST_TIMEOUT, client.apiserver_version()).await {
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

    /// A client with connections of its own, which runs on the current tokio runtime.
    pub(super) fn client(&self, rate: Option<Rate>) -> Result<Client, Error> {
        let authority = self.config.cluster_url.authority();
        let shared = Arc::new(Shared {
            fence: self.fence.clone(),
            limit: rate.map(|rate| (rate, tokio::sync::Mutex::default())),
            requests: self.requests.clone(),
            host: authority.map(ToString::to_string).unwrap_or_default(),
        });
        let layer = tower::layer::layer_fn(|inner| Middleware {
            inner,
            shared: shared.clone(),
        });
        let builder = transport::builder(self.config.clone())
            .map_err(|error| Error::NoCluster(error_chain(&error)))?;
        Ok(builder.with_layer(&layer).build())
    }
}

/// Gives a request a timeout that is shorter than the client's own.
pub async fn with_timeout<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    let timed_out = |_| kube::Error::Service(format!("no answer in {limit:?}").into());
    tokio::time::timeout(limit, request)
        .await
        .map_err(timed_out)?
}

fn configuration(flags: &Flags) -> Result<Config, BoxError> {
    // If the chosen kubeconfig is broken, the controller must not fall back to another cluster.
    let is_chosen = flags.kubeconfig.is_some() || flags.context.is_some();
    if !is_chosen && drover_kubeconfig::is_in_cluster() {
        return Ok(Config::incluster()?);
    }
    Ok(drover_kubeconfig::load(
        flags.kubeconfig.as_deref(),
        flags.context.clone(),
    )?)
}

/// Applies the rate limit, the fence and a timeout to each request, and counts and logs the requests.
struct Middleware<S> {
    inner: S,
    shared: Arc<Shared>,
}

struct Shared {
    fence: Fence,
    /// The mutex is fair, so requests get their tokens in order of arrival.
    limit: Option<(Rate, tokio::sync::Mutex<TokenBucket>)>,
    requests: prometheus::IntCounterVec,
    host: String,
}

impl<S> Service<Request<Body>> for Middleware<S>
where
    S: Service<
            Request<Body>,
            Response = Response<Box<DynBody>>,
            Error = BoxError,
            Future: Send + 'static,
        >,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let shared = self.shared.clone();
        let (method, uri) = (request.method().clone(), request.uri().clone());
        // Nothing is sent until this future is polled.
        let response = self.inner.call(request);
        async move {
            // As in client-go, watches are exempt from the rate limit.
            let has_parameter = |start| {
                uri.query()
                    .unwrap_or_default()
                    .split('&')
                    .any(|it| it.starts_with(start))
            };
            let is_watch = has_parameter("watch=true");
            if let Some((rate, bucket)) = &shared.limit
                && !is_watch
            {
                let mut bucket = bucket.lock().await;
                while !bucket.take(*rate, Instant::now()) {
                    tokio::time::sleep(bucket.wait(*rate, Instant::now())).await;
                }
            }
            if shared.fence.is_expired() {
                return Err("this replica no longer holds the Lease".into());
            }
            trace!(%method, %uri, "requesting");
            let response = if is_watch {
                response.await
            } else {
                let limit = if has_parameter("limit=") {
                    PAGE_TIMEOUT
                } else {
                    REQUEST_TIMEOUT
                };
                let whole =
                    tokio::time::timeout(limit, async { read_body(response.await?).await }).await;
                whole.unwrap_or_else(|_| Err(format!("no answer in {limit:?}").into()))
            };
            let code = response.as_ref().map(Response::status);
            let code = code.as_ref().map_or("<error>", |code| code.as_str());
            let error = response.as_ref().err().map(|error| error_chain(&**error));
            trace!(%method, %uri, code, error, "the request has ended");
            shared
                .requests
                .with_label_values(&[code, method.as_str(), &shared.host])
                .inc();
            response
        }
        .boxed()
    }
}

/// Reads the whole body of `response`. The `Retry-After` header of a 429 is copied into a `Status` in the
/// body, because kube's errors have no headers.
async fn read_body(response: Response<Box<DynBody>>) -> Result<Response<Box<DynBody>>, BoxError> {
    let (parts, body) = response.into_parts();
    let mut body = body.collect().await?.to_bytes();
    let header = parts.headers.get(RETRY_AFTER);
    let seconds = header.and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    if let (StatusCode::TOO_MANY_REQUESTS, Some(seconds)) = (parts.status, seconds) {
        // API Priority and Fairness answers in plain text.
        let plain = |_| {
            Status::failure(String::from_utf8_lossy(&body).trim(), "TooManyRequests").with_code(429)
        };
        let mut status = json!(serde_json::from_slice(&body).unwrap_or_else(plain));
        status["details"]["retryAfterSeconds"] = seconds.into();
        body = status.to_string().into();
    }
    Ok(Response::from_parts(
        parts,
        Box::new(Full::new(body).map_err(BoxError::from)),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::retry_after;

    /// A client whose server answers every request with a 429, as API Priority and Fairness does.
    fn throttled_client(fence: &Fence, rate: Option<Rate>) -> Client {
        let inner = tower::service_fn(|_: Request<Body>| async {
            let body: Box<DynBody> =
                Box::new(Full::from("Too many requests\n").map_err(BoxError::from));
            Ok(Response::builder()
                .status(429)
                .header(RETRY_AFTER, "7")
                .body(body)?)
        });
        let shared = Arc::new(Shared {
            fence: fence.clone(),
            limit: rate.map(|rate| (rate, tokio::sync::Mutex::default())),
            requests: Metrics::new().unwrap().requests,
            host: "host".into(),
        });
        Client::new(Middleware { inner, shared }, "ns")
    }

    async fn get(client: &Client, uri: &str) -> kube::Error {
        client
            .request_text(Request::get(uri).body(Vec::new()).unwrap())
            .await
            .unwrap_err()
    }

    #[tokio::test]
    async fn an_error_carries_the_retry_after_header() {
        let error = get(&throttled_client(&Fence::default(), None), "/").await;
        assert_eq!(retry_after(&error), Some(Duration::from_secs(7)));
        assert!(error_chain(&error).contains("Too many requests"));
    }

    #[tokio::test]
    async fn a_request_waits_for_a_token_but_a_watch_does_not() {
        let rate = Rate {
            burst: 1,
            interval: Duration::from_secs(3600),
        };
        let client = throttled_client(&Fence::default(), Some(rate));
        get(&client, "/").await;
        tokio::select! {
            biased;
            _ = get(&client, "/") => panic!("the burst is exceeded"),
            error = get(&client, "/?&watch=true") => assert_eq!(status_code(&error), Some(429)),
        }
    }

    #[tokio::test]
    async fn a_request_that_was_queued_before_the_deadline_is_not_sent_after_it() {
        let fence = Fence::default();
        let client = throttled_client(&fence, None);
        fence.move_to(Instant::now() + Duration::from_secs(3600));
        assert_eq!(status_code(&get(&client, "/").await), Some(429));
        let mut queued = std::pin::pin!(get(&client, "/"));
        assert!((&mut queued).now_or_never().is_none());
        fence.move_to(Instant::now());
        assert!(error_chain(&queued.await).ends_with("this replica no longer holds the Lease"));
    }
}

//! The two calls that the controller makes to a task executor.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use drover_core::text::error_chain;
use drover_executor::api::{ErrorReply, Task};
use drover_runtime::Fence;
use http::{Method, Request, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::sync::Semaphore;
use tracing::info;

const TIMEOUT: Duration = Duration::from_secs(3);
/// Whatever answers on that port is the pod's user's to choose.
const REPLY_LIMIT: usize = 1024 * 1024;
/// Each takes a file descriptor.
const CALLS_AT_ONCE: usize = 256;

pub(super) enum Error {
    /// The executor has the request, and says that it cannot do it.
    Refused(String),
    /// No connection was made.
    Unsent(String),
    /// The executor may yet act on the request.
    Unanswered(String),
}

#[derive(Clone)]
pub(super) struct Client {
    http: legacy::Client<HttpConnector, Full<Bytes>>,
    calls: Arc<Semaphore>,
    fence: Fence,
}

impl Client {
    pub(super) fn new(fence: Fence) -> Self {
        // A connection kept for each of thousands of pods would cost more than it saves.
        let http = legacy::Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build_http();
        Self { http, calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)), fence }
    }

    pub(super) async fn get_tasks(&self, address: SocketAddr) -> Result<Vec<Task>, Error> {
        self.call(Method::GET, format!("http://{address}/getTasks"), Vec::new()).await
    }

    pub(super) async fn set_tasks(&self, address: SocketAddr, tasks: &[Task]) -> Result<Vec<Task>, Error> {
        let body = serde_json::to_vec(tasks).map_err(unanswered)?;
        if self.fence.is_dry_run() {
            info!(%address, body = %String::from_utf8_lossy(&body), "would set the tasks");
            // A stop is taken as done, for the writes that follow it. What a start leads to cannot be known.
            return if tasks.is_empty() { Ok(Vec::new()) } else { std::future::pending().await };
        }
        self.call(Method::POST, format!("http://{address}/setTasks"), body).await
    }

    async fn call(&self, method: Method, url: String, body: Vec<u8>) -> Result<Vec<Task>, Error> {
        let _turn = self.calls.acquire().await.map_err(unanswered)?;
        if self.fence.is_passed() {
            return Err(Error::Unsent("this replica no longer holds the Lease".into()));
        }
        let request = Request::builder().method(method).uri(url).header(CONTENT_TYPE, "application/json");
        let exchange = async {
            let reply = self.http.request(request.body(body.into()).map_err(unanswered)?).await;
            let reply = reply.map_err(|error| {
                if error.is_connect() { Error::Unsent(error_chain(&error)) } else { unanswered(error) }
            })?;
            let status = reply.status();
            let body = Limited::new(reply.into_body(), REPLY_LIMIT).collect().await;
            Ok((status, body.map_err(|error| Error::Unanswered(error_chain(&*error)))?.to_bytes()))
        };
        let late = |_| Error::Unanswered(format!("no answer in {TIMEOUT:?}"));
        match tokio::time::timeout(TIMEOUT, exchange).await.map_err(late)?? {
            (StatusCode::OK, body) => {
                let tasks: Result<Option<_>, _> = serde_json::from_slice(&body);
                tasks
                    .map(Option::unwrap_or_default)
                    .map_err(|_| Error::Unanswered("the reply is no list of tasks".into()))
            }
            (status, body) => Err(match serde_json::from_slice::<ErrorReply>(&body) {
                Ok(reply) => Error::Refused(reply.message),
                Err(_) => Error::Unanswered(format!("HTTP status {status}")),
            }),
        }
    }
}

fn unanswered(error: impl std::error::Error + 'static) -> Error {
    Error::Unanswered(error_chain(&error))
}

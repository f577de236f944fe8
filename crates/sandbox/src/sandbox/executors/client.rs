//! The calls that the controller makes to an executor, the HTTP server in a pod that runs the
//! sandbox's task.
//!
//! The first call to an executor is unsigned. An executor that has a key refuses that call with a
//! challenge, which names the key. The client then signs that call and the later ones.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use drover_api::results::MAX_RESULT_BYTES;
use drover_core::text::{error_chain, shorten};
use drover_executor::{
    api::{self, ErrorReply, Output, Task, Terminated},
    signature::{Call, Challenge},
};
use drover_runtime::Fence;
use http::{
    Method, Request, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::info;

use crate::signing_keys::keyring::SigningKeys;

const TIMEOUT: Duration = Duration::from_secs(3);
/// The size of a reply is limited, because the pod's user can run any program on the executor's
/// port.
const REPLY_LIMIT: usize = 1024 * 1024;
/// The length limit for each text in a reply. The controller may keep such a text for as long as
/// the pod lives.
const TEXT_LIMIT: usize = 300;
/// Each call takes a file descriptor.
const CALLS_AT_ONCE: usize = 256;
const GET_TASKS: Endpoint = (Method::GET, "/getTasks");
const SET_TASKS: Endpoint = (Method::POST, "/setTasks");

/// The method and the path of a request.
type Endpoint = (Method, &'static str);

/// Who may call an executor.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::sandbox) enum Access {
    Anyone,
    /// The executor serves callers that have the private key for this public key.
    SignedWith(String),
    /// No executor has answered, and the check has ended.
    NoAnswer,
}

pub(super) enum Error {
    /// The executor has received the request, and has refused it.
    Refused(String),
    /// No connection was made, or the executor did not accept the call's signature.
    Unsent(String),
    /// The executor may yet act on the request.
    Unanswered(String),
}

#[derive(Clone)]
pub(in crate::sandbox) struct ExecutorClient {
    http: legacy::Client<HttpConnector, Full<Bytes>>,
    calls: Arc<Semaphore>,
    /// Tells whether this replica is still the leader, and whether it runs with `--dry-run`.
    fence: Fence,
    keys: SigningKeys,
    /// The UID of the pod for which calls are signed.
    pod_uid: Arc<str>,
    /// The latest challenge of that pod's executor.
    challenge: Arc<Mutex<Option<Challenge>>>,
}

struct Reply {
    status: StatusCode,
    /// This is set if the executor asks for a signature.
    challenge: Option<Challenge>,
    body: Bytes,
}

impl ExecutorClient {
    pub(in crate::sandbox) fn new(fence: Fence, keys: SigningKeys) -> Self {
        // A connection kept for each of thousands of pods would cost more than it saves.
        let http = legacy::Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build_http();
        Self {
            http,
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
            fence,
            keys,
            pod_uid: Arc::default(),
            challenge: Arc::default(),
        }
    }

    /// A client whose calls only the pod with this UID accepts.
    pub(super) fn for_pod(&self, uid: &str) -> Self {
        Self {
            pod_uid: uid.into(),
            challenge: Arc::default(),
            ..self.clone()
        }
    }

    pub(super) async fn get_tasks(&self, address: SocketAddr) -> Result<Vec<Task>, Error> {
        self.call(address, &GET_TASKS, Bytes::new()).await
    }

    pub(super) async fn set_tasks(
        &self,
        address: SocketAddr,
        tasks: &[Task],
    ) -> Result<Vec<Task>, Error> {
        if self.fence.is_dry_run() {
            // A task's environment and arguments may hold secrets.
            let names: Vec<_> = tasks.iter().map(|task| &*task.name).collect();
            info!(%address, tasks = names.join(" "), "would set the tasks");
            // A stop counts as done, so that the writes which follow it are shown. The result of a
            // start cannot be known.
            if !tasks.is_empty() {
                return std::future::pending().await;
            }
            return Ok(Vec::new());
        }
        let body = serde_json::to_vec(tasks).map_err(unanswered)?;
        self.call(address, &SET_TASKS, body.into()).await
    }

    /// Who may call the executor, judged by its answer to an unsigned call. Returns `None` if no
    /// executor answers.
    pub(super) async fn access(&self, address: SocketAddr) -> Option<Access> {
        let reply = self
            .send(address, &GET_TASKS, &Bytes::new(), None)
            .await
            .ok()?;
        match &reply.challenge {
            Some(challenge) => Some(Access::SignedWith(challenge.public_key().to_owned())),
            None => reply.into_tasks().ok().map(|_| Access::Anyone),
        }
    }

    async fn call(
        &self,
        address: SocketAddr,
        endpoint: &Endpoint,
        body: Bytes,
    ) -> Result<Vec<Task>, Error> {
        // The challenge is kept only after a reply, because without a reply the executor may have
        // been replaced.
        let mut challenge = self.challenge.lock().take();
        let mut reply = self
            .send(address, endpoint, &body, challenge.as_ref())
            .await?;
        // The executor is new to this client, or has restarted.
        if reply.challenge.is_some() && reply.challenge != challenge {
            challenge = reply.challenge;
            reply = self
                .send(address, endpoint, &body, challenge.as_ref())
                .await?;
        }
        *self.challenge.lock() = challenge;
        reply.into_tasks()
    }

    async fn send(
        &self,
        address: SocketAddr,
        (method, path): &Endpoint,
        body: &Bytes,
        challenge: Option<&Challenge>,
    ) -> Result<Reply, Error> {
        let _permit = self.calls.acquire().await.map_err(unanswered)?;
        if self.fence.is_expired() {
            let message = "this replica no longer holds the Lease";
            return Err(Error::Unsent(message.into()));
        }
        let mut request = Request::builder()
            .method(method)
            .uri(format!("http://{address}{path}"))
            .header(CONTENT_TYPE, "application/json");
        if let Some(challenge) = challenge {
            let call = Call {
                pod: &self.pod_uid,
                method: method.as_str(),
                path,
                body,
            };
            request = request.header(AUTHORIZATION, self.sign(call, challenge)?);
        }
        let request = request.body(body.clone().into()).map_err(unanswered)?;
        let reply = tokio::time::timeout(TIMEOUT, self.exchange(request)).await;
        reply.map_err(|_| Error::Unanswered(format!("no answer in {TIMEOUT:?}")))?
    }

    async fn exchange(&self, request: Request<Full<Bytes>>) -> Result<Reply, Error> {
        let (head, body) = match self.http.request(request).await {
            Ok(response) => response.into_parts(),
            Err(error) if error.is_connect() => return Err(Error::Unsent(error_chain(&error))),
            Err(error) => return Err(unanswered(error)),
        };
        let challenge = match (head.status, head.headers.get(WWW_AUTHENTICATE)) {
            (StatusCode::UNAUTHORIZED, Some(header)) => header.to_str().ok(),
            _ => None,
        };
        let body = Limited::new(body, REPLY_LIMIT).collect().await;
        let body = body.map_err(|error| Error::Unanswered(error_chain(&*error)))?;
        Ok(Reply {
            status: head.status,
            challenge: challenge.and_then(Challenge::parse),
            body: body.to_bytes(),
        })
    }

    fn sign(&self, call: Call<'_>, challenge: &Challenge) -> Result<String, Error> {
        let keys = self.keys.get();
        let missing = || Error::Unsent(format!("its key is not in the Secret {}", keys.secret));
        let key = keys.get(challenge.public_key()).ok_or_else(missing)?;
        key.sign(call, challenge, Timestamp::now())
            .map_err(|error| Error::Unsent(error.to_string()))
    }
}

impl Reply {
    fn into_tasks(self) -> Result<Vec<Task>, Error> {
        if self.status != StatusCode::OK {
            return Err(match (self.status, api::parse::<ErrorReply>(&self.body)) {
                // These answers say nothing about the task, so they must not become its result.
                (StatusCode::UNAUTHORIZED | StatusCode::REQUEST_TIMEOUT, Ok(reply)) => {
                    Error::Unsent(reply.message)
                }
                (_, Ok(reply)) => Error::Refused(shorten(&reply.message, TEXT_LIMIT)),
                (status, Err(_)) => Error::Unanswered(format!("HTTP status {status}")),
            });
        }
        let mut tasks = api::parse::<Option<Vec<Task>>>(&self.body)
            .map_err(|_| Error::Unanswered("the reply is no list of tasks".into()))?
            .unwrap_or_default();
        let statuses = tasks.iter_mut().filter_map(|it| it.process_status.as_mut());
        for end in statuses.filter_map(|status| status.terminated.as_mut()) {
            *end = Terminated {
                exit_code: end.exit_code,
                reason: shorten(&end.reason, TEXT_LIMIT),
                message: shorten(&end.message, TEXT_LIMIT),
                output: end
                    .output
                    .take()
                    .map(|output| Box::new(within_limits(*output))),
                ..Terminated::default()
            };
        }
        Ok(tasks)
    }
}

fn within_limits(output: Output) -> Output {
    let limited = |text: &str| shorten(text, MAX_RESULT_BYTES);
    Output {
        stdout: limited(&output.stdout),
        stderr: limited(&output.stderr),
        result: output.result.as_deref().map(limited),
        ..output
    }
}

fn unanswered(error: impl std::error::Error + 'static) -> Error {
    Error::Unanswered(error_chain(&error))
}

#[cfg(test)]
mod tests {
    use drover_executor::signature::SigningKey;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;
    use crate::signing_keys::keyring::Keyring;

    #[test]
    fn no_long_text_of_a_reply_is_kept() {
        let long = "x".repeat(100_000);
        let read = |status, body: serde_json::Value| {
            Reply {
                status,
                challenge: None,
                body: body.to_string().into(),
            }
            .into_tasks()
        };
        let refusal = read(
            StatusCode::INTERNAL_SERVER_ERROR,
            serde_json::json!({"code": "", "message": long}),
        );
        assert!(matches!(refusal, Err(Error::Refused(cause)) if cause.len() < 400));
        let end =
            serde_json::json!({"terminated": {"exitCode": 1, "reason": long, "message": long}});
        let Ok(tasks) = read(
            StatusCode::OK,
            serde_json::json!([{"name": "s-0", "processStatus": end}]),
        ) else {
            panic!()
        };
        assert!(format!("{tasks:?}").len() < 1000);
    }

    #[tokio::test]
    async fn a_call_is_signed_for_each_new_executor_and_a_denial_is_no_refusal_of_the_task() {
        let key = SigningKey::new(&[1; 32]).unwrap();
        let (public_key, keys) = (key.public_key(), SigningKeys::default());
        keys.replace(Keyring::new(String::new(), [key]));
        let client = ExecutorClient::new(Fence::default(), keys).for_pod("uid");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();

        // Each pair has the executor instance that a request must be signed for, and the instance
        // that denies the request.
        let exchanges = [
            (None, Some("a")),
            (Some("a"), None),
            (Some("a"), Some("b")),
            (Some("b"), Some("b")),
        ];
        let executor = async {
            for (signed_for, denied_by) in exchanges {
                let (mut connection, _) = listener.accept().await.unwrap();
                let mut request = [0; 4096];
                let size = connection.read(&mut request).await.unwrap();
                let request = str::from_utf8(&request[..size]).unwrap();
                assert_eq!(
                    request
                        .split_once("pod=uid,instance=")
                        .map(|(_, rest)| &rest[..1]),
                    signed_for
                );
                let reply = denied_by.map_or("200 OK\r\n\r\n[]".to_owned(), |instance| {
                    let challenge = format!("Drover-Ed25519 key={public_key},instance={instance}");
                    let body = r#"{"code": "Unauthorized", "message": "the clocks differ"}"#;
                    format!("401 Unauthorized\r\nwww-authenticate: {challenge}\r\n\r\n{body}")
                });
                connection
                    .write_all(format!("HTTP/1.1 {reply}").as_bytes())
                    .await
                    .unwrap();
            }
        };
        let calls = async {
            [
                client.get_tasks(address).await,
                client.get_tasks(address).await,
            ]
        };
        let ((), answers) = tokio::join!(executor, calls);
        assert!(
            matches!(answers, [Ok(_), Err(Error::Unsent(cause))] if cause == "the clocks differ")
        );
    }
}

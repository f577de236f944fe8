//! A proxy between a controller and the API server, which records every request and injects faults.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::PathBuf,
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, anyhow, bail};
use futures::stream;
use http::{Method, Response, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Bytes, Incoming};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use crate::{Binary, Json, Process, TestEnv};

/// What happens to one write.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Fault {
    /// The controller is killed, and the write is not applied.
    KillBefore,
    /// The write is applied, and the controller is killed before it gets the response.
    KillAfter,
    /// The write is applied, and the connection is closed without a reply.
    LoseReply,
    /// The write is not applied, and is answered with this HTTP status.
    Answer(u16),
    /// The write gets a 504, and is applied by [`Proxy::deliver_withheld`].
    LandLate,
    /// The write is never answered, and is applied by [`Proxy::deliver_withheld`].
    Hang,
    /// From this write until [`Proxy::end_lasting_faults`], the events of this resource are held
    /// back.
    HoldWatch(&'static str),
    /// From this write until [`Proxy::end_lasting_faults`], the events of this resource are
    /// dropped. The next watch then gets a 410.
    CutWatch(&'static str),
    /// From this write until [`Proxy::end_lasting_faults`], every connection is closed.
    Outage,
    /// From this write until [`Proxy::end_lasting_faults`], requests get the 404 of an API server
    /// that is starting and serves no resource yet.
    Unrouted,
    /// From this write until [`Proxy::end_lasting_faults`], RBAC denies every write to the same
    /// resource.
    Lasting403,
    /// From this write until [`Proxy::end_lasting_faults`], every write to the same resource is
    /// throttled.
    Lasting429 {
        /// The seconds in the `Retry-After` header.
        retry_after: u64,
    },
    /// From this write until [`Proxy::end_lasting_faults`], no write to the same resource is
    /// answered. The connections of those writes are then closed, and the writes are never applied.
    LastingHang,
    /// Just before this write, the container of each sandbox pod crashes and is restarted.
    Restart,
    /// The container crashes as for `Restart`, but the pod's status shows the crash only once the
    /// program that takes a snapshot has looked for the container.
    RestartUnreported,
}

impl Fault {
    /// Whether the fault destroys a user's data, so that a run with the fault is expected to end
    /// differently.
    pub(super) fn changes_the_outcome(self) -> bool {
        matches!(self, Self::Restart | Self::RestartUnreported)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answer(code) => write!(f, "Answer{code}"),
            Self::Lasting429 { .. } => write!(f, "Lasting429"),
            Self::HoldWatch(resource) => write!(f, "Hold-{resource}"),
            Self::CutWatch(resource) => write!(f, "Cut-{resource}"),
            plain => write!(f, "{plain:?}"),
        }
    }
}

/// One request of the controller.
#[derive(Clone, Debug)]
pub struct Request {
    /// When the request arrived.
    pub at: Instant,
    /// The HTTP method.
    pub method: Method,
    /// The path and the query.
    pub uri: String,
    /// The fault that was scheduled for this request.
    pub fault: Option<Fault>,
    /// The lasting fault that kept the request from the API server. That fault may have begun at an
    /// earlier request.
    pub blocked_by: Option<Fault>,
    /// The name in the body of a create, which the path does not have.
    pub created_name: Option<String>,
    /// The API server's status code, if the request reached the API server.
    pub code: Option<u16>,
}

impl Request {
    /// Returns the plural name of the resource, which is empty for a path such as `/version`.
    pub fn resource(&self) -> &str {
        let path = self.uri.split('?').next().unwrap_or_default();
        path.split_once("/namespaces/")
            .and_then(|(_, rest)| rest.split('/').nth(1))
            .unwrap_or_default()
    }

    /// Whether a reconcile sent this write. Events, the Lease and the Secret with the keys for the
    /// task executors are written outside reconciles.
    pub fn is_write(&self) -> bool {
        self.method != Method::GET && !matches!(self.resource(), "events" | "leases" | "secrets")
    }

    /// Whether both requests have the same method, URI and object.
    pub fn is_repeat_of(&self, other: &Self) -> bool {
        (&self.method, &self.uri, &self.created_name)
            == (&other.method, &other.uri, &other.created_name)
    }

    /// Returns the resource and the label selector, which together identify a watch.
    fn watch_key(&self) -> (String, String) {
        let selector = self
            .uri
            .split(['?', '&'])
            .find(|part| part.starts_with("labelSelector="));
        (
            self.resource().to_owned(),
            selector.unwrap_or_default().to_owned(),
        )
    }

    /// Whether the request opens a watch.
    pub fn is_watch(&self) -> bool {
        self.uri.contains("watch=true")
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.uri.split('?').next().unwrap_or_default();
        let from_resource = path
            .split_once("/namespaces/")
            .and_then(|(_, rest)| rest.split_once('/'));
        let method = if self.is_watch() {
            "WATCH"
        } else {
            self.method.as_str()
        };
        write!(
            f,
            "{method} {}",
            from_resource.map_or(path, |(_, rest)| rest)
        )?;
        self.code.iter().try_for_each(|code| write!(f, " {code}"))?;
        self.fault
            .or(self.blocked_by)
            .iter()
            .try_for_each(|fault| write!(f, " <-- {fault}"))
    }
}

/// What becomes of the watch events that a fault has held back, once the fault ends.
#[derive(Eq, PartialEq)]
enum HeldEvents {
    Delayed,
    Lost,
}

/// The state of the faults that last beyond one request.
#[derive(Default)]
struct LastingFaults {
    is_outage: bool,
    answers_404: bool,
    /// The resources whose watch events are held back.
    held: BTreeMap<&'static str, HeldEvents>,
    /// The watches that get a 410 when they are next opened.
    expired: BTreeSet<(String, String)>,
    /// The resources whose writes are blocked, each with the fault that blocks them.
    blocked: BTreeMap<String, Fault>,
    /// Raising this counter silences every watch that is open at that time.
    watch_epoch: usize,
}

/// The requests so far, the faults that are still to come, and the controller that a fault may
/// kill.
#[derive(Default)]
struct ProxyState {
    requests: Vec<Request>,
    writes: usize,
    schedule: BTreeMap<usize, Fault>,
    withheld: Vec<http::Request<Bytes>>,
    controller: Option<Pid>,
    killed: bool,
    suspended: bool,
}

struct Shared {
    server: Client,
    env: TestEnv,
    state: Mutex<ProxyState>,
    lasting: watch::Sender<LastingFaults>,
}

type Body = UnsyncBoxBody<Bytes, kube::Error>;

/// A proxy for one controller. It serves until it is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    env: TestEnv,
    kubeconfig: PathBuf,
    _server: JoinSet<()>,
}

impl Proxy {
    /// Listens on a free loopback port.
    pub async fn start(env: &TestEnv) -> Result<Self> {
        let kubeconfig = Kubeconfig::read_from(env.cluster.controller_kubeconfig())?;
        let mut config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.default_retry = false;
        let shared = Arc::new(Shared {
            server: config.try_into()?,
            env: env.clone(),
            state: Mutex::default(),
            lasting: Default::default(),
        });

        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let kubeconfig = env
            .cluster
            .directory()
            .join(format!("proxy-{}.json", address.port()));
        let cluster = json!({"name": "proxy", "cluster": {"server": format!("http://{address}")}});
        let context = json!({"name": "proxy", "context": {"cluster": "proxy"}});
        fs::write(
            &kubeconfig,
            json!({"current-context": "proxy", "clusters": [cluster], "contexts": [context]})
                .to_string(),
        )?;
        Ok(Self {
            _server: JoinSet::from_iter([shared.clone().serve(listener)]),
            shared,
            env: env.clone(),
            kubeconfig,
        })
    }

    /// Starts the controller behind the proxy, for the test's namespace, and does not wait for it.
    pub fn spawn(&self, binary: Binary, args: &[&str]) -> Result<Process> {
        let mut state = self.shared.state.lock();
        let connection_args = [
            "--kubeconfig",
            &*self.kubeconfig.to_string_lossy(),
            "--namespace",
            &self.env.namespace,
        ]
        .map(str::to_owned);
        let process = self.env.spawn(
            binary,
            &[&connection_args.each_ref().map(String::as_str), args].concat(),
        )?;
        (state.controller, state.killed) = (process.pid(), false);
        Ok(process)
    }

    /// Replaces the scheduled faults. Each fault is injected at the write with its number, and the
    /// next write has the number 0.
    pub fn schedule(&self, faults: &[(usize, Fault)]) {
        let mut state = self.shared.state.lock();
        state.schedule = faults
            .iter()
            .map(|(write, fault)| (state.writes + write, *fault))
            .collect();
    }

    /// Skips the scheduled faults that become due until [`resume_faults`](Self::resume_faults).
    pub(super) fn suspend_faults(&self) {
        self.shared.state.lock().suspended = true;
    }

    /// Lets the proxy inject scheduled faults again.
    pub(super) fn resume_faults(&self) {
        self.shared.state.lock().suspended = false;
    }

    /// Whether a watch whose events were dropped has yet to get its 410, list again and reopen.
    pub(super) fn awaits_relist(&self) -> bool {
        let state = self.shared.state.lock();
        let last_watches: BTreeMap<_, _> = state
            .requests
            .iter()
            .filter(|request| request.is_watch())
            .map(|watch| (watch.watch_key(), watch.code))
            .collect();
        !self.shared.lasting.borrow().expired.is_empty()
            || last_watches.values().any(Option::is_none)
    }

    /// Returns every request so far.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.state.lock().requests.clone()
    }

    /// Returns how many writes have arrived.
    pub fn writes(&self) -> usize {
        self.shared.state.lock().writes
    }

    /// Kills the controller, as a fault would.
    pub(super) fn kill(&self) {
        self.shared.kill();
    }

    /// Whether a fault has killed the controller that was spawned last.
    pub fn has_killed(&self) -> bool {
        self.shared.state.lock().killed
    }

    /// Closes every connection from now until [`end_lasting_faults`](Self::end_lasting_faults).
    pub fn start_outage(&self) {
        self.shared
            .lasting
            .send_modify(|lasting| lasting.is_outage = true);
    }

    /// Makes every open watch go silent for good, as when a load balancer drops a connection
    /// without closing it. Watches that are opened later work.
    pub fn silence_watches(&self) {
        self.shared
            .lasting
            .send_modify(|lasting| lasting.watch_epoch += 1);
    }

    /// Whether a lasting 403 or 429 is in force under which no write has been retried yet.
    pub(super) fn awaits_retry(&self) -> bool {
        let state = self.shared.state.lock();
        let has_been_retried = |resource: &str| {
            let blocked: Vec<_> = state
                .requests
                .iter()
                .filter(|request| request.blocked_by.is_some() && request.resource() == resource)
                .collect();
            let since = blocked.iter().rposition(|request| request.fault.is_some());
            let blocked = &blocked[since.unwrap_or(0)..];
            (1..blocked.len()).any(|later| {
                blocked[..later]
                    .iter()
                    .any(|earlier| blocked[later].is_repeat_of(earlier))
            })
        };
        let lasting = self.shared.lasting.borrow();
        lasting
            .blocked
            .iter()
            .any(|(resource, fault)| *fault != Fault::LastingHang && !has_been_retried(resource))
    }

    /// Whether a fault that lasts beyond one request is in force.
    pub fn has_lasting_fault(&self) -> bool {
        let lasting = self.shared.lasting.borrow();
        lasting.is_outage
            || lasting.answers_404
            || !lasting.held.is_empty()
            || !lasting.blocked.is_empty()
    }

    /// Ends every fault that lasts beyond one request.
    pub fn end_lasting_faults(&self) {
        let watches: Vec<_> = self
            .requests()
            .iter()
            .filter(|request| request.is_watch())
            .map(Request::watch_key)
            .collect();
        self.shared.lasting.send_modify(|lasting| {
            (lasting.is_outage, lasting.answers_404) = (false, false);
            lasting.blocked.clear();
            let held = std::mem::take(&mut lasting.held);
            lasting.expired.extend(
                watches
                    .into_iter()
                    .filter(|(resource, _)| held.get(&**resource) == Some(&HeldEvents::Lost)),
            );
        });
    }

    /// Sends the writes that [`Fault::LandLate`] and [`Fault::Hang`] have withheld, and returns the
    /// API server's status code for each. An update or a delete is sent again on each later call,
    /// because its precondition must make it safe at any time.
    pub async fn deliver_withheld(&self) -> Result<Vec<u16>> {
        let withheld = {
            let mut state = self.shared.state.lock();
            let withheld = state.withheld.clone();
            state
                .withheld
                .retain(|write| write.method() != Method::POST);
            withheld
        };
        let mut codes = Vec::new();
        for write in withheld {
            codes.push(
                self.shared
                    .server
                    .send(write.map(Into::into))
                    .await?
                    .status()
                    .as_u16(),
            );
        }
        Ok(codes)
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            let _ = socket.set_nodelay(true);
            let shared = self.clone();
            // An error closes the connection without a reply.
            let service = hyper::service::service_fn(move |request| shared.clone().handle(request));
            connections.spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(hyper_util::rt::TokioIo::new(socket), service),
            );
            while connections.try_join_next().is_some() {}
        }
    }

    async fn handle(self: Arc<Self>, request: http::Request<Incoming>) -> Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(header::HOST);
        let request = http::Request::from_parts(head, body.collect().await?.to_bytes());
        let (position, recorded) = self.record_request(&request);
        match recorded.fault {
            _ if self.lasting.borrow().is_outage => bail!("the proxy simulates an outage"),
            _ if self.lasting.borrow().answers_404 => return answer(404, status(404)),
            Some(Fault::KillBefore) => return Err(self.kill()),
            Some(Fault::Answer(code)) => return answer(code, status(code)),
            Some(Fault::LandLate) => return answer(504, status(504)),
            Some(Fault::Hang) => return std::future::pending().await,
            Some(fault @ (Fault::Restart | Fault::RestartUnreported)) => {
                super::committer::crash(&self.env, fault).await?;
            }
            _ => {}
        }
        if let Some(fault) = recorded.blocked_by {
            return self.block(&recorded, fault).await;
        }
        if recorded.is_watch()
            && self
                .lasting
                .send_if_modified(|lasting| lasting.expired.remove(&recorded.watch_key()))
        {
            return answer(200, json!({"type": "ERROR", "object": status(410)}));
        }

        let response = self.server.send(request.map(Into::into)).await?;
        self.state.lock().requests[position].code = Some(response.status().as_u16());
        match recorded.fault {
            Some(Fault::KillAfter) => Err(self.kill()),
            Some(Fault::LoseReply) => bail!("the reply is lost"),
            _ if recorded.is_watch() => {
                Ok(response.map(|events| self.forward_events(recorded.watch_key(), events)))
            }
            _ => Ok(response.map(BodyExt::boxed_unsync)),
        }
    }

    /// Treats a write as the lasting `fault` requires, without sending it to the API server.
    async fn block(&self, write: &Request, fault: Fault) -> Result<Response<Body>> {
        let resource = write.resource();
        match fault {
            Fault::Lasting403 => {
                // Only the message tells an RBAC denial from a refusal by admission.
                let mut denial = status(403);
                denial["message"] = json!(format!(
                    r#"{resource} is forbidden: User "controller" cannot write resource "{resource}""#
                ));
                answer(403, denial)
            }
            Fault::Lasting429 { retry_after } => {
                let mut throttled = status(429);
                throttled["details"] = json!({"retryAfterSeconds": retry_after});
                let mut response = answer(429, throttled)?;
                response
                    .headers_mut()
                    .insert(header::RETRY_AFTER, retry_after.into());
                Ok(response)
            }
            _ => {
                let mut lasting = self.lasting.subscribe();
                lasting
                    .wait_for(|lasting| !lasting.blocked.contains_key(resource))
                    .await?;
                bail!("the write is dropped")
            }
        }
    }

    /// Records a request, and starts the fault that is due for it.
    fn record_request(&self, request: &http::Request<Bytes>) -> (usize, Request) {
        let (method, uri) = (request.method().clone(), request.uri().to_string());
        let created_name = if method == Method::POST {
            let object: Value = serde_json::from_slice(request.body()).unwrap_or_default();
            Some(object.name().to_owned())
        } else {
            None
        };
        let mut recorded = Request {
            at: Instant::now(),
            method,
            uri,
            fault: None,
            blocked_by: None,
            created_name,
            code: None,
        };
        let mut state = self.state.lock();
        if recorded.is_write() && !self.lasting.borrow().is_outage {
            let number = state.writes;
            state.writes += 1;
            let due = state.schedule.remove(&number);
            if !state.suspended {
                recorded.fault = due;
            }
        }
        match recorded.fault {
            Some(Fault::LandLate | Fault::Hang) => state.withheld.push(request.clone()),
            Some(Fault::HoldWatch(resource)) => self.lasting.send_modify(|lasting| {
                _ = lasting.held.entry(resource).or_insert(HeldEvents::Delayed)
            }),
            Some(Fault::CutWatch(resource)) => self
                .lasting
                .send_modify(|lasting| _ = lasting.held.insert(resource, HeldEvents::Lost)),
            Some(Fault::Outage) => self.lasting.send_modify(|lasting| lasting.is_outage = true),
            Some(Fault::Unrouted) => self
                .lasting
                .send_modify(|lasting| lasting.answers_404 = true),
            Some(fault @ (Fault::Lasting403 | Fault::Lasting429 { .. } | Fault::LastingHang)) => {
                self.lasting.send_modify(|lasting| {
                    _ = lasting
                        .blocked
                        .insert(recorded.resource().to_owned(), fault)
                })
            }
            _ => {}
        }
        // A fault that needs its write to be applied takes precedence over a lasting fault.
        if recorded.is_write()
            && !matches!(recorded.fault, Some(Fault::KillAfter | Fault::LoseReply))
        {
            recorded.blocked_by = self
                .lasting
                .borrow()
                .blocked
                .get(recorded.resource())
                .copied();
        }
        state.requests.push(recorded.clone());
        (state.requests.len() - 1, recorded)
    }

    fn kill(&self) -> anyhow::Error {
        let mut state = self.state.lock();
        if let Some(controller) = state.controller.take() {
            state.killed = kill_process(controller, Signal::KILL).is_ok();
        }
        anyhow!("the controller is killed")
    }

    /// Forwards a watch's events, unless a fault holds, cuts or silences the watch.
    fn forward_events(&self, key: (String, String), events: kube::client::Body) -> Body {
        let epoch = self.lasting.borrow().watch_epoch;
        let frames = stream::unfold(
            (events, self.lasting.subscribe(), key, epoch),
            async |(mut events, mut lasting, key, epoch)| {
                let is_cut =
                    |lasting: &LastingFaults| lasting.is_outage || lasting.expired.contains(&key);
                let frame = tokio::select! {
                    frame = events.frame() => frame,
                    _ = lasting.wait_for(is_cut) => return None,
                };
                if lasting.borrow().watch_epoch != epoch {
                    std::future::pending::<()>().await;
                }
                let frame = frame?;
                let cut = is_cut(
                    &*lasting
                        .wait_for(|lasting| is_cut(lasting) || !lasting.held.contains_key(&*key.0))
                        .await
                        .ok()?,
                );
                (!cut).then_some((frame, (events, lasting, key, epoch)))
            },
        );
        BodyExt::boxed_unsync(StreamBody::new(frames))
    }
}

fn status(code: u16) -> Value {
    let reason = match code {
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        429 => "TooManyRequests",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "InternalError",
    };
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": format!("injected {reason}")})
}

fn answer(code: u16, body: Value) -> Result<Response<Body>> {
    let body = Full::from(format!("{body}\n"))
        .map_err(|never| match never {})
        .boxed_unsync();
    Ok(Response::builder()
        .status(code)
        .header(header::CONTENT_TYPE, "application/json")
        .body(body)?)
}

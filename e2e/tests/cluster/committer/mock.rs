//! Mocks of containerd and a registry, for runtimes and responses that the real ones in the local
//! cluster cannot provide.
//!
//! The committer is the program that takes a snapshot of a pod. It freezes (suspends) the pod's
//! containers, pushes their files as images, and thaws (resumes) them.

use std::{convert::Infallible, fs, sync::Arc};

use anyhow::Result;
use drover_e2e::{TIMEOUT, TestEnv, binaries::COMMITTER};
use futures::stream;
use http::{HeaderMap, Method, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Bytes, Frame, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, UnixListener},
    process::Command,
    task::JoinSet,
    time::timeout,
};

// These are the values of containerd's task status.
pub const CREATED: u8 = 1;
pub const RUNNING: u8 = 2;
pub const STOPPED: u8 = 3;
pub const PAUSED: u8 = 4;

/// A node with the pod `ns/p`, whose container `c` has the ID `one`, and a registry.
#[derive(Clone)]
pub struct Mock {
    pub runtime: &'static str,
    /// The binary in the runtime's options.
    pub binary: &'static str,
    pub oci_spec: Value,
    pub mount_option: &'static str,
    pub can_freeze: bool,
    pub can_thaw: bool,
    /// The container exits after this call.
    pub ends_at: Option<&'static str>,
    /// The start of the request that the registry answers with `NAME_UNKNOWN`.
    pub refuses: Option<&'static str>,
    /// The start of the request that the registry never answers.
    pub stalls_at: Option<&'static str>,
    /// Whether the registry requires credentials for every method except GET.
    pub is_public: bool,
    pub state: u8,
    /// The calls so far, such as `Tasks/Pause` and `PUT manifests/tag`. `Preload` is a diff of the image
    /// with itself while the container runs.
    pub calls: Vec<String>,
    pub sidecar: Option<Sidecar>,
}

/// Another container of the pod, with the name and the ID `side`.
#[derive(Clone)]
pub struct Sidecar {
    pub oci_spec: Value,
    /// The container's state, which is `None` while the container does not exist.
    pub state: Option<u8>,
    /// The start of a call, and the state that the container has from that call on.
    pub change: Option<(&'static str, u8)>,
}

impl Default for Mock {
    fn default() -> Self {
        Self {
            runtime: "io.containerd.runc.v2",
            binary: "runc",
            oci_spec: json!({}),
            mount_option: "index=off",
            can_freeze: true,
            can_thaw: true,
            ends_at: None,
            refuses: None,
            stalls_at: None,
            is_public: false,
            state: RUNNING,
            calls: Vec::new(),
            sidecar: None,
        }
    }
}

/// Encodes a protobuf field that holds a string or a message.
fn field(tag: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut bytes, mut length) = (vec![tag << 3 | 2], value.as_ref().len());
    while length > 127 {
        bytes.push(length as u8 | 128);
        length >>= 7;
    }
    [&bytes, &[length as u8][..], value.as_ref()].concat()
}

fn map_entry(tag: u8, key: &str, value: &str) -> Vec<u8> {
    field(tag, [field(1, key), field(2, value)].concat())
}

impl Mock {
    /// Runs the committer against the mocks. Returns the failure's message or the result, and the
    /// final state. `REGISTRY` in a variable's value stands for the registry's address.
    pub async fn commit(
        self,
        env: &TestEnv,
        variables: &[(&str, &str)],
    ) -> Result<(Result<String, String>, Self)> {
        let (directory, mock) = (tempfile::tempdir()?, Arc::new(Mutex::new(self)));
        let [socket, message] = ["socket", "message"].map(|name| directory.path().join(name));
        let (containerd, registry) = (
            UnixListener::bind(&socket)?,
            TcpListener::bind("127.0.0.1:0").await?,
        );
        let target = format!("c:{}/saved/ns:tag", registry.local_addr()?);
        let address = registry.local_addr()?.to_string();
        let variables = variables
            .iter()
            .map(|(name, value)| (name, value.replace("REGISTRY", &address)));
        let login = json!({"auths": {registry.local_addr()?.to_string(): {"username": "u", "password": "p"}}});
        fs::write(directory.path().join("config.json"), login.to_string())?;
        let mut servers = JoinSet::new();
        servers.spawn(serve_containerd(containerd, mock.clone()));
        servers.spawn(serve_registry(registry, mock.clone()));

        let mut command = Command::new(env.binaries.join(COMMITTER));
        command
            .args(["p", "ns", &target])
            .env_clear()
            .envs(variables)
            .kill_on_drop(true);
        command
            .env("CONTAINERD_SOCKET", socket)
            .env("TERMINATION_LOG", &message);
        command
            .env("SNAPSHOT_REGISTRY_CONFIG_DIR", directory.path())
            .env("SNAPSHOT_REGISTRY_INSECURE", "true");
        let has_succeeded = timeout(TIMEOUT, command.output()).await??.status.success();
        let (message, after) = (fs::read_to_string(message)?, mock.lock().clone());
        Ok((
            if has_succeeded {
                Ok(message)
            } else {
                Err(message)
            },
            after,
        ))
    }

    /// Returns the position of the first call that starts with `start`.
    pub fn first_call(&self, start: &str) -> Option<usize> {
        self.calls.iter().position(|call| call.starts_with(start))
    }

    fn record(&mut self, call: &str) {
        self.calls.push(call.to_owned());
        if self.ends_at.is_some_and(|last| call.starts_with(last)) {
            self.state = STOPPED;
        }
        if let Some(sidecar) = &mut self.sidecar
            && let Some((_, state)) = sidecar.change.take_if(|(at, _)| call.starts_with(*at))
        {
            sidecar.state = Some(state);
        }
    }

    /// Returns the response to a call, or `None` for an error.
    fn answer(&mut self, call: &str, request: &[u8]) -> Option<Vec<u8>> {
        // Only the container's own mount is an overlay, so a diff without one reads just the image.
        let is_preload = call == "Diff/Diff" && !request.windows(7).any(|it| it == b"overlay");
        self.record(if is_preload && self.state == RUNNING {
            "Preload"
        } else {
            call
        });
        let runtime = [
            field(1, self.runtime),
            field(2, field(2, field(6, self.binary))),
        ]
        .concat();
        let container = |id: &str, name, oci_spec: &Value| {
            let name = map_entry(2, "io.kubernetes.container.name", name);
            let spec = field(5, field(2, oci_spec.to_string()));
            field(1, [field(1, id), name, field(4, &runtime), spec].concat())
        };
        let mut listed = container("one", "c", &self.oci_spec);
        if let Some(sidecar) = self
            .sidecar
            .as_ref()
            .filter(|sidecar| sidecar.state.is_some())
        {
            listed.extend(container("side", "side", &sidecar.oci_spec));
        }
        let state = match self
            .sidecar
            .as_mut()
            .and_then(|sidecar| sidecar.state.as_mut())
        {
            Some(state) if request.ends_with(b"side") => state,
            _ => &mut self.state,
        };
        Some(match call {
            "Containers/List" if request.ends_with(b"\"commit\"") => {
                container("own", "commit", &json!({}))
            }
            "Containers/List" => listed,
            "RuntimeService/ContainerStatus" => field(1, [3 << 3, u8::from(*state != CREATED)]),
            "Tasks/Get" => field(1, [4 << 3, *state]),
            "Tasks/Resume" if !self.can_thaw => return None,
            "Tasks/Pause" | "Tasks/Resume" => {
                let (from, to) = if call == "Tasks/Pause" {
                    (RUNNING, PAUSED)
                } else {
                    (PAUSED, RUNNING)
                };
                *state = (self.can_freeze && *state == from).then_some(to)?;
                Vec::new()
            }
            "Snapshots/Stat" => field(1, field(2, "unpacked")),
            "Snapshots/Mounts" => field(
                1,
                [field(1, "overlay"), field(4, self.mount_option)].concat(),
            ),
            "Images/List" => field(
                1,
                [field(1, "base"), field(3, field(2, "manifest"))].concat(),
            ),
            "Content/Read" if request.ends_with(b"manifest") => {
                let blob = |digest| json!({"digest": digest, "size": 1});
                field(
                    2,
                    json!({"config": blob("config"), "layers": [blob("base-layer")]}).to_string(),
                )
            }
            "Content/Read" => field(2, json!({"rootfs": {"diff_ids": ["unpacked"]}}).to_string()),
            "Content/Info" => field(1, map_entry(5, "containerd.io/uncompressed", "changes")),
            "Diff/Diff" => field(3, field(2, "new-layer")),
            _ => Vec::new(),
        })
    }
}

async fn serve_containerd(listener: UnixListener, mock: Arc<Mutex<Mock>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let mock = mock.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let mock = mock.clone();
            async move {
                let call = request.uri().path().rsplit('.').next().unwrap().to_owned();
                let body = request.collect().await?.to_bytes();
                let answer = mock.lock().answer(&call, &body);
                let mut trailers = HeaderMap::new();
                trailers.insert("grpc-status", if answer.is_some() { 0 } else { 2 }.into());
                let framed =
                    answer.map(|it| [&[0][..], &(it.len() as u32).to_be_bytes(), &it].concat());
                let frames = framed
                    .map(|it| Frame::data(Bytes::from(it)))
                    .into_iter()
                    .chain([Frame::trailers(trailers)]);
                let body = StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>)));
                anyhow::Ok(
                    Response::builder()
                        .header("content-type", "application/grpc")
                        .body(body)?,
                )
            }
        });
        tokio::spawn(
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

/// Serves a registry that already has every layer.
async fn serve_registry(listener: TcpListener, mock: Arc<Mutex<Mock>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let mock = mock.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let mock = mock.clone();
            async move {
                let call = format!(
                    "{} {}",
                    request.method(),
                    request.uri().path().trim_start_matches("/v2/saved/ns/")
                );
                let status = if request.method() == Method::POST {
                    202
                } else {
                    200
                };
                let is_anonymous_push = request.method() != Method::GET
                    && !request.headers().contains_key("authorization");
                request.collect().await?;
                let stalls = mock
                    .lock()
                    .stalls_at
                    .is_some_and(|start| call.starts_with(start));
                if stalls {
                    std::future::pending::<()>().await;
                }
                let mut mock = mock.lock();
                if mock.is_public && is_anonymous_push {
                    return Ok(Response::builder().status(401).body(String::new())?);
                }
                mock.record(&call);
                let (status, body) = match mock.refuses.is_some_and(|start| call.starts_with(start))
                {
                    true => (
                        404,
                        json!({"errors": [{"code": "NAME_UNKNOWN"}]}).to_string(),
                    ),
                    false => (status, String::new()),
                };
                anyhow::Ok(
                    Response::builder()
                        .status(status)
                        .header("location", "/v2/saved/ns/upload")
                        .body(body)?,
                )
            }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

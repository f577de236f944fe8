//! A client for containerd's gRPC API.

mod containers;
mod content;
mod lease;
mod proto;
mod snapshots;
mod spec;

use std::time::Duration;

pub(crate) use containers::Container;
use http::uri::PathAndQuery;
use prost::Message;
pub(crate) use snapshots::Filesystem;
pub(crate) use spec::OciSpec;
use tonic::{
    Code, Request, Status, Streaming,
    client::Grpc,
    metadata::AsciiMetadataValue,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use crate::{
    error::{Cause, root_cause},
    retry::{Retry, retry},
};

/// The timeout for every call except `Diff`, which creates a layer.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The maximum size of a gRPC response, which is containerd's own limit. The list of a node's
/// images can come close to this size.
const MAX_MESSAGE_SIZE: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("containerd cannot {action}: {message}")]
pub(crate) struct Error {
    action: &'static str,
    code: Code,
    message: String,
}

/// The path of a gRPC method, and a description of it for error messages.
#[derive(Clone, Copy)]
struct Method(&'static str, &'static str);

impl Method {
    fn error(self, status: &Status) -> Error {
        let message = std::error::Error::source(status)
            .map_or_else(|| status.message().to_owned(), root_cause);
        Error {
            action: self.1,
            code: status.code(),
            message,
        }
    }

    async fn with_timeout<T>(
        self,
        limit: Duration,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Error> {
        let timed_out = |_| {
            Err(Status::deadline_exceeded(format!(
                "no answer in {} s",
                limit.as_secs()
            )))
        };
        tokio::time::timeout(limit, call)
            .await
            .unwrap_or_else(timed_out)
            .map_err(|status| self.error(&status))
    }
}

#[derive(Clone)]
pub(crate) struct Containerd {
    channel: Channel,
    socket: String,
    namespace: AsciiMetadataValue,
    /// The ID of the containerd [lease] that owns what this client creates, or an empty string if
    /// there is none.
    lease: String,
}

impl Containerd {
    /// Creates a client that connects at the first call, and reconnects after a connection is lost.
    pub(crate) fn new(socket: &str, namespace: &str) -> Result<Self, Cause> {
        let socket = socket.trim_start_matches("unix://").to_owned();
        let endpoint = Endpoint::from_shared(format!("unix://{socket}"))
            .map_err(|_| Cause::Usage("CONTAINERD_SOCKET is not a path"))?;
        let namespace = namespace
            .parse()
            .map_err(|_| Cause::Usage("CONTAINERD_NAMESPACE is not a name"))?;
        Ok(Self {
            channel: endpoint.connect_lazy(),
            socket,
            namespace,
            lease: String::new(),
        })
    }

    async fn call<Req, Resp>(&self, method: Method, message: Req) -> Result<Resp, Error>
    where
        Req: Message + Clone + 'static,
        Resp: Message + Default + 'static,
    {
        self.call_with_timeout(TIMEOUT, method, message).await
    }

    async fn call_with_timeout<Req, Resp>(
        &self,
        limit: Duration,
        method: Method,
        message: Req,
    ) -> Result<Resp, Error>
    where
        Req: Message + Clone + 'static,
        Resp: Message + Default + 'static,
    {
        let attempt = || async {
            let request = self.request(message.clone());
            let path = PathAndQuery::from_static(method.0);
            Ok(self
                .ready()
                .await?
                .unary(request, path, ProstCodec::default())
                .await?
                .into_inner())
        };
        let classify = |error: &Error| {
            if error.code == Code::Unavailable {
                Retry::WithBackoff
            } else {
                Retry::Never
            }
        };
        retry(classify, || method.with_timeout(limit, attempt()))
            .await
            .map_err(|mut error| {
                if error.code == Code::Unavailable {
                    error.message = format!("{}: {}", self.socket, error.message);
                }
                error
            })
    }

    async fn stream<Req, Resp>(
        &self,
        method: Method,
        message: Req,
    ) -> Result<Streaming<Resp>, Error>
    where
        Req: Message + 'static,
        Resp: Message + Default + 'static,
    {
        let (request, path) = (self.request(message), PathAndQuery::from_static(method.0));
        let call = async {
            self.ready()
                .await?
                .server_streaming(request, path, ProstCodec::default())
                .await
        };
        Ok(method.with_timeout(TIMEOUT, call).await?.into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>, Status> {
        let mut client =
            Grpc::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_SIZE);
        client
            .ready()
            .await
            .map_err(|error| Status::unavailable(root_cause(&error)))?;
        Ok(client)
    }

    fn request<Req>(&self, message: Req) -> Request<Req> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("containerd-namespace", self.namespace.clone());
        if !self.lease.is_empty()
            && let Ok(lease) = self.lease.parse()
        {
            request.metadata_mut().insert("containerd-lease", lease);
        }
        request
    }
}

/// Converts an error with `code` to `None`.
fn ignore_code<T>(code: Code, result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code == code => Ok(None),
        other => other.map(Some),
    }
}

/// Returns a random name for a containerd lease or snapshot.
fn unique_name() -> String {
    format!("drover-commit-{:016x}", fastrand::u64(..))
}

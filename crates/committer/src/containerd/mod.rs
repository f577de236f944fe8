//! Calls to containerd's gRPC API.

mod containers;
mod content;
mod lease;
mod snapshots;
mod spec;
mod wire;

use std::time::Duration;

pub(crate) use containers::Container;
use http::uri::PathAndQuery;
use prost::Message;
pub(crate) use snapshots::Filesystem;
pub(crate) use spec::Spec;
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

/// For any call but a diff.
const PATIENCE: Duration = Duration::from_secs(30);
/// containerd's own limit, which the list of a node's images may come near.
const LARGEST_MESSAGE: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("containerd cannot {action}: {message}")]
pub(crate) struct Error {
    action: &'static str,
    code: Code,
    message: String,
}

/// A method's path, and what it does in the words of an error.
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

    async fn within<T>(
        self,
        limit: Duration,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Error> {
        let late = |_| {
            Err(Status::deadline_exceeded(format!(
                "no answer in {} s",
                limit.as_secs()
            )))
        };
        tokio::time::timeout(limit, call)
            .await
            .unwrap_or_else(late)
            .map_err(|status| self.error(&status))
    }
}

#[derive(Clone)]
pub(crate) struct Containerd {
    channel: Channel,
    socket: String,
    namespace: AsciiMetadataValue,
    /// Empty for none.
    lease: String,
}

impl Containerd {
    /// Connects at the first call, and again after a connection is lost.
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

    async fn call<Q, A>(&self, method: Method, message: Q) -> Result<A, Error>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        self.call_within(PATIENCE, method, message).await
    }

    async fn call_within<Q, A>(
        &self,
        limit: Duration,
        method: Method,
        message: Q,
    ) -> Result<A, Error>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        let attempt = || async {
            let (request, path) = (
                self.request(message.clone()),
                PathAndQuery::from_static(method.0),
            );
            Ok(self
                .ready()
                .await?
                .unary(request, path, ProstCodec::default())
                .await?
                .into_inner())
        };
        let judge = |error: &Error| {
            if error.code == Code::Unavailable {
                Retry::Briefly
            } else {
                Retry::Never
            }
        };
        retry(judge, || method.within(limit, attempt()))
            .await
            .map_err(|mut error| {
                if error.code == Code::Unavailable {
                    error.message = format!("{}: {}", self.socket, error.message);
                }
                error
            })
    }

    async fn stream<Q, A>(&self, method: Method, message: Q) -> Result<Streaming<A>, Error>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let (request, path) = (self.request(message), PathAndQuery::from_static(method.0));
        let call = async {
            self.ready()
                .await?
                .server_streaming(request, path, ProstCodec::default())
                .await
        };
        Ok(method.within(PATIENCE, call).await?.into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>, Status> {
        let mut client = Grpc::new(self.channel.clone()).max_decoding_message_size(LARGEST_MESSAGE);
        client
            .ready()
            .await
            .map_err(|error| Status::unavailable(root_cause(&error)))?;
        Ok(client)
    }

    fn request<Q>(&self, message: Q) -> Request<Q> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("containerd-namespace", self.namespace.clone());
        if let Some(lease) = self.lease.parse().ok().filter(|_| !self.lease.is_empty()) {
            request.metadata_mut().insert("containerd-lease", lease);
        }
        request
    }
}

/// Takes the error with `code` for no answer.
fn unless<T>(code: Code, result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code == code => Ok(None),
        other => other.map(Some),
    }
}

fn unique_name() -> String {
    format!("drover-commit-{:016x}", fastrand::u64(..))
}

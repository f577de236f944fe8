//! The errors that end a controller process, and what the errors of the client say.

use std::{io, time::Duration};

use drover_core::text::error_chain;

/// The bounds on the wait after a 429. The lower one also applies if the answer has no `Retry-After`.
const SHORTEST_RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Why a controller cannot start or go on. Each message is one line and includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The flags contradict each other.
    #[error("{0}")]
    Flags(String),
    /// An object that configures the controller cannot be used.
    #[error("{0}")]
    Configuration(String),
    /// There is no usable kubeconfig or service account.
    #[error("no cluster to connect to: pass --kubeconfig, set KUBECONFIG or run in a pod ({0})")]
    NoCluster(String),
    /// The API server does not answer.
    #[error("cannot reach the API server at {url}: {cause}")]
    Unreachable {
        /// The server's address.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// The API server does not know a kind that the controller needs.
    #[error(
        "the CRD {name} is not installed; install it with: kubectl apply --server-side -f {directory}"
    )]
    MissingCrd {
        /// The CRD's name.
        name: String,
        /// The directory of Drover's repository that has the CRD.
        directory: &'static str,
    },
    /// The API server refuses something that the controller needs.
    #[error("cannot {action}: {}", error_chain(.cause))]
    Refused {
        /// What was tried.
        action: String,
        /// The answer.
        cause: Box<kube::Error>,
    },
    /// Another replica may be the leader now.
    #[error("lost the Lease {lease}: {cause}")]
    LeadershipLost {
        /// The Lease's namespace and name.
        lease: String,
        /// How it was lost.
        cause: String,
    },
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// The answer.
        cause: io::Error,
    },
    /// A bug in the runtime.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn system(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::System {
            action: action.into(),
            cause,
        }
    }

    pub(crate) fn refused(action: impl Into<String>, cause: kube::Error) -> Self {
        Self::Refused {
            action: action.into(),
            cause: Box::new(cause),
        }
    }
}

/// The HTTP status of the API server's answer, if there was one.
pub(crate) fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// How long to wait, if `error` is a 429.
pub(crate) fn retry_after(error: &kube::Error) -> Option<Duration> {
    match error {
        kube::Error::Api(status) if status.code == 429 => {
            let seconds = status
                .details
                .as_ref()
                .map_or(0, |details| details.retry_after_seconds);
            Some(
                Duration::from_secs(seconds.into())
                    .clamp(SHORTEST_RETRY_AFTER, LONGEST_RETRY_AFTER),
            )
        }
        _ => None,
    }
}

/// The cause of a watch's error, as the client would report it.
pub fn from_watcher(error: kube::runtime::watcher::Error) -> kube::Error {
    use kube::runtime::watcher::Error::*;
    match error {
        InitialListFailed(cause) | WatchStartFailed(cause) | WatchFailed(cause) => cause,
        WatchError(status) => kube::Error::Api(status),
        NoResourceVersion => kube::Error::Service(error.into()),
    }
}

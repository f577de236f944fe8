//! The errors that end a controller process.

use std::io;

use drover_core::text::error_chain;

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

/// The cause of a watch's error, as the client would report it.
pub fn from_watcher(error: kube::runtime::watcher::Error) -> kube::Error {
    use kube::runtime::watcher::Error::*;
    match error {
        InitialListFailed(cause) | WatchStartFailed(cause) | WatchFailed(cause) => cause,
        WatchError(status) => kube::Error::Api(status),
        NoResourceVersion => kube::Error::Service(error.into()),
    }
}

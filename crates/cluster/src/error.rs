//! The errors of starting and removing a test cluster.

use std::{io, path::PathBuf};

/// An error in starting or removing a cluster.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A prerequisite is missing and cannot be installed. The message tells the user what to do.
    #[error("{0}")]
    Prerequisite(String),
    /// A command or a component failed.
    #[error("{what}; its output ends:\n{output}")]
    Process {
        /// The command or component, and how it failed.
        what: String,
        /// The last lines of its output.
        output: String,
    },
    /// An operating system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// The action that failed.
        action: String,
        /// The underlying error.
        cause: io::Error,
    },
    /// A kubeconfig cannot be used.
    #[error("cannot use the kubeconfig {}: {cause}", .path.display())]
    Kubeconfig {
        /// The path of the kubeconfig.
        path: PathBuf,
        /// The underlying error.
        cause: Box<drover_kubeconfig::Error>,
    },
    /// A key or certificate could not be generated.
    #[error("cannot make the cluster's certificate")]
    Certificate(#[from] rcgen::Error),
    /// A request to the new cluster failed.
    #[error("cannot talk to the cluster")]
    Api(#[source] Box<kube::Error>),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(Box::new(error))
    }
}

/// Adds the action that failed to an I/O error.
pub(crate) trait IoContext<T> {
    fn context(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn context(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error::System {
            action: action.into(),
            cause,
        })
    }
}

use std::{io, path::PathBuf};

/// Why a cluster could not be started or removed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something is missing that cannot be installed. The text names the one thing to do.
    #[error("{0}")]
    Prerequisite(String),
    /// A command or a component failed.
    #[error("{what}; its output ends:\n{output}")]
    Process {
        /// Which, and how.
        what: String,
        /// Its last lines.
        output: String,
    },
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// The answer.
        cause: io::Error,
    },
    /// A kubeconfig cannot be used.
    #[error("cannot use the kubeconfig {}: {cause}", .path.display())]
    Kubeconfig {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: Box<kube::config::KubeconfigError>,
    },
    /// A key or certificate could not be made.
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

/// Says what an I/O error was an attempt at.
pub(crate) trait Attempt<T> {
    fn attempt(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T> Attempt<T> for io::Result<T> {
    fn attempt(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error::System {
            action: action.into(),
            cause,
        })
    }
}

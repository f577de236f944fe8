//! The errors of the commands.

use std::{io, time::Duration};

use crate::{edit::EditError, kind::Kind, manifests::ParseError, target::Target};

/// The source of an error. It is boxed rather than turned into text, so that a `kube::Error` in it
/// can still be recognised.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("unknown kind {0:?}; the kinds are {kinds}", kinds = Kind::CUSTOM.map(Kind::singular).join(", "))]
    UnknownKind(String),
    #[error("{name:?} is not a valid {what}: it takes lower-case letters, digits, '-' and '.'")]
    InvalidName { what: &'static str, name: String },
    #[error("a name is needed, as in {0}/NAME")]
    NoName(Kind),
    #[error("expected one object, as KIND/NAME or KIND NAME")]
    TwoNames,
    #[error("--all-namespaces is only for lists; give an object's namespace with --namespace")]
    NameInAllNamespaces,

    #[error("cannot load the kubeconfig")]
    Kubeconfig(#[source] BoxError),
    #[error("cannot {action}")]
    Request { action: String, source: BoxError },
    #[error("{target} is not found in namespace {namespace}")]
    NotFound { target: Target, namespace: String },
    #[error("the cluster does not have the CRD {}", .0.crd())]
    NotInstalled(Kind),
    #[error("the cluster has none of Drover's CRDs")]
    NothingInstalled,

    #[error("cannot {verb} {target}")]
    Edit {
        verb: &'static str,
        target: Target,
        source: EditError,
    },
    #[error("{target} has failed: {cause}")]
    Failed { target: Target, cause: String },
    #[error("{target} is not done after {timeout:?}: {cause}")]
    TimedOut {
        target: Target,
        timeout: Duration,
        cause: String,
    },
    #[error("{0} was deleted")]
    Deleted(Target),

    #[error("cannot read {file}")]
    Input { file: String, source: io::Error },
    #[error("{file}")]
    Manifest { file: String, source: ParseError },
    #[error("cannot write the output")]
    Output(#[source] io::Error),
    #[error("cannot start")]
    Start(#[source] io::Error),
}

impl Error {
    /// Returns the HTTP status code, if the API server rejected a request.
    pub(crate) fn code(&self) -> Option<u16> {
        match self {
            Self::Request { source, .. }
                if let Some(kube::Error::Api(status)) = source.downcast_ref() =>
            {
                Some(status.code)
            }
            _ => None,
        }
    }
}

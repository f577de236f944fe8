//! Reads kubeconfig files and proxy variables as kubectl does, where kube's own rules differ.

mod files;
mod proxy;
mod selection;

use std::{env, ffi::OsString, io::ErrorKind, path::Path};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
pub use selection::Selection;

/// An error in finding or reading the client's configuration.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `KUBECONFIG` lists only files that do not exist.
    #[error("no file in KUBECONFIG={} exists", .0.display())]
    NoFile(OsString),
    /// The kubeconfig lacks the context, cluster or user of this name.
    #[error("the kubeconfig has no {0} {1:?}")]
    NoEntry(&'static str, String),
    /// No cluster is chosen, or it has no address.
    #[error("the kubeconfig has no current context, or its cluster has no server")]
    NoServer,
    /// The cluster's certificate authority is not in the PEM format.
    #[error("cannot parse the cluster's certificate authority")]
    Certificate(#[from] rustls::pki_types::pem::Error),
    /// A proxy's URL cannot be parsed. The message leaves the URL out, since it may hold a password.
    #[error("{0} is not the URL of a proxy")]
    Proxy(&'static str),
    /// A file cannot be read or parsed.
    #[error(transparent)]
    Kubeconfig(#[from] KubeconfigError),
}

impl Error {
    /// Whether there is no kubeconfig, as opposed to a broken one.
    pub fn is_missing_file(&self) -> bool {
        match self {
            Self::NoFile(_) | Self::Kubeconfig(KubeconfigError::FindPath) => true,
            Self::Kubeconfig(KubeconfigError::ReadConfig(cause, _)) => {
                cause.kind() == ErrorKind::NotFound
            }
            _ => false,
        }
    }
}

/// Whether the process should use its pod's service account: it runs in a pod, and `KUBECONFIG`
/// chooses no other cluster.
pub fn is_in_cluster() -> bool {
    variable().is_none() && env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Reads `file`, or else the files in `KUBECONFIG`, or else `~/.kube/config`.
pub fn read(file: Option<&Path>) -> Result<Kubeconfig, Error> {
    match (file, variable()) {
        (Some(file), _) => Ok(Kubeconfig::read_from(file)?),
        (None, Some(list)) => files::merge(&list),
        (None, None) => Ok(Kubeconfig::read()?),
    }
}

/// Returns the client configuration for `context`, or else the current one, of what [`read`] returns.
pub fn load(file: Option<&Path>, context: Option<String>) -> Result<Config, Error> {
    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    Selection::new(read(file)?, &options)?.into_config()
}

fn variable() -> Option<OsString> {
    env::var_os("KUBECONFIG").filter(|list| !list.is_empty())
}

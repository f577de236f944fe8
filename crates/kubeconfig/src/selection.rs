//! Chooses a cluster and a user from a kubeconfig, and turns them into a client configuration.

use std::env;

use kube::{
    Config,
    config::{AuthInfo, Cluster, ExecAuthCluster, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{Error, proxy};

/// The chosen entries of a kubeconfig. A caller may override their fields, as kubectl's flags do.
#[derive(Default)]
pub struct Selection {
    /// The cluster, which has no fields if none was chosen.
    pub cluster: Cluster,
    /// The user, who has no fields if none was chosen.
    pub user: AuthInfo,
    /// The context's namespace.
    pub namespace: Option<String>,
}

impl Selection {
    /// Takes the entries that `options` name, or else those of the current context.
    pub fn new(kubeconfig: Kubeconfig, options: &KubeConfigOptions) -> Result<Self, Error> {
        let missing = |kind, name: &str| Error::NoEntry(kind, name.to_owned());
        let name = options.context.clone().or(kubeconfig.current_context);
        let mut context = None;
        if let Some(name) = name.filter(|name| !name.is_empty()) {
            let named = kubeconfig.contexts.into_iter().find(|it| it.name == name);
            context = named.ok_or_else(|| missing("context", &name))?.context;
        }
        let context = context.unwrap_or_default();

        let (name, mut cluster) = (options.cluster.clone().unwrap_or(context.cluster), None);
        if !name.is_empty() {
            let named = kubeconfig.clusters.into_iter().find(|it| it.name == name);
            cluster = named.ok_or_else(|| missing("cluster", &name))?.cluster;
        }

        let name = options.user.clone().or(context.user);
        let mut users = kubeconfig.auth_infos.into_iter();
        let user = match (
            users.find(|it| Some(&it.name) == name.as_ref()),
            &options.user,
        ) {
            (None, Some(name)) => return Err(missing("user", name)),
            // A context whose user is missing is anonymous.
            (named, _) => named.and_then(|it| it.auth_info),
        };
        Ok(Self {
            cluster: cluster.unwrap_or_default(),
            user: user.unwrap_or_default(),
            namespace: context.namespace.filter(|name| !name.is_empty()),
        })
    }

    /// Returns the client configuration. kube's own conversion is not used, because it fails on proxy
    /// variables that kubectl accepts, such as a `NO_PROXY` that ends in a comma.
    pub fn into_config(self) -> Result<Config, Error> {
        let (cluster, mut user) = (self.cluster, self.user);
        let server = cluster.server.as_deref().ok_or(Error::NoServer)?;
        let mut config = Config::new(server.parse().map_err(KubeconfigError::ParseClusterUrl)?);
        // This conversion reads the certificate authority from its file, or decodes it.
        let loaded = ExecAuthCluster::try_from(&cluster)?;
        if let Some(pem) = &loaded.certificate_authority_data {
            let certificates = CertificateDer::pem_slice_iter(pem).map(|it| Ok(it?.to_vec()));
            config.root_cert = Some(certificates.collect::<Result<_, Error>>()?);
        }
        if let Some(exec) = user.exec.as_mut().filter(|it| it.provide_cluster_info) {
            exec.cluster = Some(loaded);
        }
        config.auth_info = user;
        config.default_namespace = self.namespace.unwrap_or(config.default_namespace);
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
        config.disable_compression = cluster.disable_compression.unwrap_or_default();
        config.tls_server_name = cluster.tls_server_name;
        let variable = |name: &str| env::var(name).ok();
        config.proxy_url = proxy::choose(&config.cluster_url, cluster.proxy_url, variable)?;
        Ok(config)
    }
}

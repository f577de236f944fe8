//! kubectl's connection flags, and the client configuration that they give.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use drover_kubeconfig::Selection;
use kube::{
    Config,
    config::{AuthInfo, Cluster, KubeConfigOptions},
};

use crate::{cli::duration, error::BoxError};

#[derive(Args)]
#[command(next_help_heading = "Cluster options")]
pub(crate) struct Connection {
    /// The namespace, instead of the context's
    #[arg(short, long, global = true)]
    pub(crate) namespace: Option<String>,
    /// The kubeconfig file, instead of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, instead of the current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The timeout for one request; 0 means no timeout
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub(crate) request_timeout: Duration,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    user: UserFlags,
    /// Accepted as in kubectl; the plugin keeps no cache
    #[arg(long, global = true, hide = true)]
    cache_dir: Option<PathBuf>,
}

/// The flags that override the kubeconfig's cluster.
#[derive(Args)]
struct ClusterFlags {
    /// The kubeconfig's cluster, instead of the context's
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    cluster: Option<String>,
    /// The address of the API server
    #[arg(short, long, global = true, value_name = "URL", hide_short_help = true)]
    server: Option<String>,
    /// The certificate authority that the server's certificate must come from
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    certificate_authority: Option<String>,
    /// The name that the server's certificate must have, instead of the server's host
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    tls_server_name: Option<String>,
    /// Do not verify the server's certificate
    #[arg(long, global = true, value_name = "BOOL", hide_short_help = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,
    /// Do not ask for compressed responses
    #[arg(long, global = true, value_name = "BOOL", hide_short_help = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disable_compression: Option<bool>,
}

/// The flags that override the kubeconfig's user.
#[derive(Args)]
struct UserFlags {
    /// The kubeconfig's user, instead of the context's
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    user: Option<String>,
    /// The bearer token
    #[arg(long, global = true, hide_short_help = true)]
    token: Option<String>,
    /// The client's certificate
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    client_certificate: Option<String>,
    /// The key of the client's certificate
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    client_key: Option<String>,
    /// The name for basic authentication
    #[arg(long, global = true, hide_short_help = true)]
    username: Option<String>,
    /// The password for basic authentication
    #[arg(long, global = true, hide_short_help = true)]
    password: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate; can be repeated
    #[arg(long, global = true, value_name = "GROUP", hide_short_help = true)]
    as_group: Vec<String>,
    /// The UID to impersonate
    #[arg(long, global = true, value_name = "UID", hide_short_help = true)]
    as_uid: Option<String>,
}

/// As in kubectl, an empty value means that the flag is unset.
pub(crate) fn if_set(flag: &Option<String>) -> Option<String> {
    flag.clone().filter(|value| !value.is_empty())
}

impl Connection {
    pub(crate) fn config(&self) -> Result<Config, BoxError> {
        let options = KubeConfigOptions {
            context: if_set(&self.context),
            cluster: if_set(&self.cluster.cluster),
            user: if_set(&self.user.user),
        };
        let names = [&options.context, &options.cluster, &options.user];
        let needs_kubeconfig = self.kubeconfig.is_some() || names.iter().any(|it| it.is_some());
        let server = if_set(&self.cluster.server);
        let mut selection = match drover_kubeconfig::read(self.kubeconfig.as_deref()) {
            Ok(kubeconfig) => Selection::new(kubeconfig, &options)?,
            Err(error) if needs_kubeconfig || !error.is_missing_file() => return Err(error.into()),
            Err(_) if server.is_some() => Selection::default(),
            Err(_) if drover_kubeconfig::is_in_cluster() => {
                let mut config = Config::incluster()?;
                self.user.apply(&mut config.auth_info)?;
                return Ok(config);
            }
            Err(error) => return Err(error.into()),
        };
        // The kubeconfig's credentials are for its own server, and must not go to another in clear text.
        if server.is_some_and(|url| url.to_lowercase().starts_with("http://")) {
            selection.user = AuthInfo::default();
        }
        self.cluster.apply(&mut selection.cluster);
        self.user.apply(&mut selection.user)?;
        Ok(selection.into_config()?)
    }
}

impl ClusterFlags {
    fn apply(&self, cluster: &mut Cluster) {
        if let Some(server) = if_set(&self.server) {
            let scheme = if server.contains("://") {
                ""
            } else {
                "https://"
            };
            cluster.server = Some(format!("{scheme}{server}"));
            // The name belongs to the server that was replaced.
            cluster.tls_server_name = None;
        }
        if let Some(name) = if_set(&self.tls_server_name) {
            cluster.tls_server_name = Some(name);
        }
        let authority = if_set(&self.certificate_authority);
        if authority.is_some() || self.insecure_skip_tls_verify == Some(true) {
            cluster.insecure_skip_tls_verify = Some(authority.is_none());
            cluster.certificate_authority = authority;
            cluster.certificate_authority_data = None;
        }
        cluster.disable_compression = self.disable_compression.or(cluster.disable_compression);
    }
}

impl UserFlags {
    fn apply(&self, user: &mut AuthInfo) -> Result<(), BoxError> {
        let (token, username) = (if_set(&self.token), if_set(&self.username));
        if token.is_some() || username.is_some() {
            // kube would prefer these to the flags.
            (user.token_file, user.exec, user.auth_provider) = (None, None, None);
            (user.token, user.username) = (token.map(Into::into), username);
        }
        if let Some(password) = if_set(&self.password) {
            user.password = Some(password.into());
        }
        if let Some(file) = if_set(&self.client_certificate) {
            (user.client_certificate, user.client_certificate_data) = (Some(file), None);
        }
        if let Some(file) = if_set(&self.client_key) {
            (user.client_key, user.client_key_data) = (Some(file), None);
        }
        user.impersonate = if_set(&self.as_user).or(user.impersonate.take());
        user.impersonate_uid = if_set(&self.as_uid).or(user.impersonate_uid.take());
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
        let needs_user = user.impersonate_uid.is_some() || !self.as_group.is_empty();
        if needs_user && user.impersonate.is_none() {
            return Err("--as-group and --as-uid need --as".into());
        }
        Ok(())
    }
}

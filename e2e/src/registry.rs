//! A second registry in a local cluster's network, which requires a password.
//!
//! This registry shares its storage with the cluster's own registry, which the node uses as a
//! mirror of every host. Pods can therefore pull what was pushed here, and need no password.

use std::{
    fs,
    path::PathBuf,
    sync::atomic::{AtomicU16, Ordering},
};

use anyhow::{Context, Result, ensure};
use drover_cluster::NODE_IP;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tokio::process::Child;

use crate::{TestEnv, poll};

/// The password that [`Registry::pull_secret`] holds.
pub const PASSWORD: &str = "open-sesame";
const USER: &str = "drover";
/// The bcrypt hash of the password, at the lowest cost.
const HASH: &str = "$2b$04$DroverTestRegistrySalePROCjWBKjIod0ivQI4hdLbJ6LNrWuvW";

/// A registry that runs until it is stopped or dropped. It needs a real node.
pub struct Registry {
    env: TestEnv,
    port: u16,
    process: Option<Child>,
}

impl Registry {
    /// Starts a registry that serves plain HTTP.
    pub async fn start(env: &TestEnv) -> Result<Self> {
        Self::new(env).configure(Value::Null).await
    }

    /// Starts a registry that serves TLS. The second value is the certificate of its private CA, as
    /// PEM.
    pub async fn start_with_tls(env: &TestEnv) -> Result<(Self, String)> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "Drover's test CA");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let certificate =
            CertificateParams::new([NODE_IP.to_owned()])?.signed_by(&key, &authority)?;

        let registry = Self::new(env);
        fs::write(registry.file("crt"), certificate.pem())?;
        fs::write(registry.file("key"), key.serialize_pem())?;
        let tls = json!({"certificate": registry.file("crt"), "key": registry.file("key")});
        Ok((registry.configure(tls).await?, authority.pem()))
    }

    /// Returns the registry's port inside the cluster's network.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the host and port at which pods reach the registry.
    pub fn address(&self) -> String {
        format!("{NODE_IP}:{}", self.port)
    }

    /// Returns a `.dockerconfigjson` that the registry accepts.
    pub fn pull_secret(&self) -> String {
        json!({"auths": {self.address(): {"username": USER, "password": PASSWORD}}}).to_string()
    }

    /// Returns the number of manifests that the registry has in `repository`.
    pub fn manifest_count(&self, repository: &str) -> usize {
        let repositories = self
            .env
            .cluster
            .directory()
            .join("registry/docker/registry/v2/repositories");
        let manifests = fs::read_dir(
            repositories
                .join(repository)
                .join("_manifests/revisions/sha256"),
        );
        manifests
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| it.path().join("link").exists())
            .count()
    }

    /// Kills the registry, so that its port refuses connections.
    pub async fn stop(&mut self) -> Result<()> {
        Ok(self
            .process
            .take()
            .context("the registry is not running")?
            .kill()
            .await?)
    }

    /// Starts the registry at the same address, and waits until it listens.
    pub async fn start_again(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "the registry is running");
        let log = self.file("log");
        fs::write(&log, "")?;
        let mut command = self.env.cluster.tool_command("docker-registry")?;
        command.arg("serve").arg(self.file("json"));
        self.process = Some(self.env.cluster.spawn(command, &log)?);
        let listens = || async {
            Ok(fs::read_to_string(&log)?
                .contains("listening on")
                .then_some(()))
        };
        poll("the registry to listen", listens)
            .await
            .with_context(|| fs::read_to_string(&log).unwrap_or_default())
    }

    fn new(env: &TestEnv) -> Self {
        // Each cluster has its own network namespace, in which nothing else uses these ports.
        static PORT: AtomicU16 = AtomicU16::new(5001);
        Self {
            env: env.clone(),
            port: PORT.fetch_add(1, Ordering::Relaxed),
            process: None,
        }
    }

    async fn configure(mut self, tls: Value) -> Result<Self> {
        fs::write(self.file("htpasswd"), format!("{USER}:{HASH}\n"))?;
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": self.env.cluster.directory().join("registry")}, "delete": {"enabled": true}},
            "auth": {"htpasswd": {"realm": "drover", "path": self.file("htpasswd")}},
            "http": {"addr": format!(":{}", self.port), "tls": tls},
        });
        fs::write(self.file("json"), config.to_string())?;
        self.start_again().await?;
        Ok(self)
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.env
            .cluster
            .directory()
            .join(format!("registry-{}.{extension}", self.port))
    }
}

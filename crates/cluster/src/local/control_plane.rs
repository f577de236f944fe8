//! Starts the control plane of a test cluster as plain processes: etcd, the API server, the
//! controller manager and the scheduler.
//!
//! If the cluster has a real node, the processes run in a [network namespace](super::namespaces) of
//! their own, and a port of the machine is forwarded to the API server.

use std::{
    net::{Ipv4Addr, TcpListener},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

use futures::FutureExt;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client};
use rcgen::KeyPair;
use serde_json::json;

use super::{namespaces::NODE_IP, processes::Processes};
use crate::{Error, Result, images::sha256, state::StateDirectory};

pub(super) const API_SERVER: &str = "kube-apiserver";
pub(super) const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub(super) const SECURE_PORT: u16 = 6443;

pub(super) struct Ports {
    pub(super) etcd: u16,
    etcd_peer: u16,
    /// The port on which the API server listens.
    secure: u16,
    /// The port at which the API server is reached from outside the cluster's network.
    external: u16,
}

impl Ports {
    /// Returns fixed ports, which are always free in the cluster's own network namespace.
    pub(super) fn isolated(external: u16) -> Self {
        Self {
            etcd: 2379,
            etcd_peer: 2380,
            secure: SECURE_PORT,
            external,
        }
    }

    /// Returns unused ports, for a cluster that shares the machine's network.
    pub(super) fn free() -> Result<Self> {
        let secure = free_port()?;
        Ok(Self {
            etcd: free_port()?,
            etcd_peer: free_port()?,
            secure,
            external: secure,
        })
    }
}

/// Finds a free port below the kernel's ephemeral range, so that no outgoing connection can take
/// the port before a component listens on it.
fn free_port() -> Result<u16> {
    const COUNT: u16 = 10_000;
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..).into());
    (0..COUNT)
        .map(|_| 20_000 + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT)
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .ok_or_else(|| Error::Prerequisite("free a loopback port between 20000 and 29999".into()))
}

/// The paths of the kubeconfigs and the audit log.
pub(super) struct ConfigFiles {
    /// The tests' kubeconfig.
    pub(super) admin: String,
    /// The kubeconfig for Drover's controllers, whose requests are recorded in the audit log.
    pub(super) controller: String,
    /// The kubeconfig for Kubernetes' own components, which run inside the cluster's network.
    pub(super) components: String,
    /// The kubeconfig for Drover's controllers when they run inside the cluster's network.
    pub(super) controller_inside: String,
    pub(super) audit_log: String,
}

impl ConfigFiles {
    /// Generates the keys, the tokens, the audit policy and the kubeconfigs.
    pub(super) fn write(state: &StateDirectory, ports: &Ports) -> Result<Self> {
        let names = ["127.0.0.1", NODE_IP, "10.96.0.1", "kubernetes.default.svc"];
        let serving = rcgen::generate_simple_self_signed(names.map(String::from))?;
        let certificate = state.write("tls.crt", serving.cert.pem())?;
        state.write("tls.key", serving.signing_key.serialize_pem())?;
        let service_account_key = KeyPair::generate()?;
        state.write("accounts.key", service_account_key.serialize_pem())?;
        state.write("accounts.pub", service_account_key.public_key_pem())?;

        // Tokens are derived from a private key, so they are as hard to guess as the key.
        let token =
            |user: &str| sha256(&[service_account_key.serialized_der(), user.as_bytes()].concat());
        let users = ["admin", "controller"]
            .map(|user| format!("{},{user},{user},system:masters\n", token(user)));
        state.write("tokens.csv", users.concat())?;
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "users": ["controller"]}, {"level": "Metadata", "userGroups": ["system:serviceaccounts:drover-system"]}, {"level": "None"}],
        });
        state.write("audit.json", policy.to_string())?;

        let kubeconfig = |file: &str, user: &str, port: u16| {
            let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": certificate});
            let config = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "drover",
                "clusters": [{"name": "drover", "cluster": cluster}],
                "users": [{"name": user, "user": {"token": token(user)}}],
                "contexts": [{"name": "drover", "context": {"cluster": "drover", "user": user}}],
            });
            state.write(file, config.to_string())
        };
        Ok(Self {
            admin: kubeconfig("kubeconfig", "admin", ports.external)?,
            controller: kubeconfig("kubeconfig.controller", "controller", ports.external)?,
            controller_inside: kubeconfig("kubeconfig.inner", "controller", ports.secure)?,
            components: kubeconfig("kubeconfig.components", "admin", ports.secure)?,
            audit_log: state.path("audit.log"),
        })
    }
}

pub(super) async fn start(
    processes: &mut Processes<'_>,
    ports: &Ports,
    files: &ConfigFiles,
    client: &Client,
    has_scheduler: bool,
) -> Result<()> {
    let state = processes.state;
    let file_flag = |flag: &str, file: &str| format!("--{flag}={}", state.path(file));
    let etcd = format!("http://127.0.0.1:{}", ports.etcd);
    processes.start(
        "etcd",
        &[
            &file_flag("data-dir", "etcd"),
            "--logger=zap",
            "--log-level=error",
            &format!("--listen-client-urls={etcd}"),
            &format!("--advertise-client-urls={etcd}"),
            &format!("--listen-peer-urls=http://127.0.0.1:{}", ports.etcd_peer),
        ],
    )?;

    let real_node = processes.is_isolated();
    let advertised = format!("--advertise-address={NODE_IP}");
    let address: &[&str] = if real_node {
        &[&advertised]
    } else {
        &[
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            // Pods are evicted 2 s after their node is found dead.
            "--default-unreachable-toleration-seconds=2",
        ]
    };
    processes.start(
        API_SERVER,
        &[
            address,
            &[
                &format!("--etcd-servers={etcd}"),
                &format!("--secure-port={}", ports.secure),
                &file_flag("tls-cert-file", "tls.crt"),
                &file_flag("tls-private-key-file", "tls.key"),
                &file_flag("token-auth-file", "tokens.csv"),
                "--authorization-mode=RBAC",
                // OpenShift has this plugin. It does not restrict the administrator.
                "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
                "--allow-privileged",
                "--service-account-issuer=https://kubernetes.default.svc",
                &file_flag("service-account-key-file", "accounts.pub"),
                &file_flag("service-account-signing-key-file", "accounts.key"),
                "--service-cluster-ip-range=10.96.0.0/16",
                "--kubelet-preferred-address-types=InternalIP",
                &file_flag("audit-policy-file", "audit.json"),
                &format!("--audit-log-path={}", files.audit_log),
            ],
        ]
        .concat(),
    )?;
    await_api_server(processes, client).await?;

    let kubeconfig = format!("--kubeconfig={}", files.components);
    let common = [&*kubeconfig, "--leader-elect=false", "--secure-port=0"];
    let node_lifecycle: &[&str] = match (real_node, has_scheduler) {
        (true, _) => &[],
        // A test that stops a node should not wait for minutes.
        (false, true) => &[
            "--node-monitor-period=1s",
            "--node-monitor-grace-period=15s",
            "--node-eviction-rate=10",
        ],
        // A single simulated node sends no heartbeats.
        (false, false) => &["--controllers=*,-nodelifecycle"],
    };
    let own = [
        &*file_flag("service-account-private-key-file", "accounts.key"),
        &file_flag("root-ca-file", "tls.crt"),
        &file_flag("flex-volume-plugin-dir", "flex"),
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    ];
    processes.start(
        CONTROLLER_MANAGER,
        &[&common, &own[..], node_lifecycle].concat(),
    )?;
    if has_scheduler {
        processes.start("kube-scheduler", &common)?;
    }
    Ok(())
}

pub(super) async fn await_api_server(processes: &mut Processes<'_>, client: &Client) -> Result<()> {
    let is_ready = || async {
        client
            .request_text(http::Request::get("/readyz").body(Vec::new()).ok()?)
            .await
            .ok()
    };
    processes
        .wait_until_ready(API_SERVER, |_| is_ready().map(|answer| answer.is_some()))
        .await
}

/// Waits for the default ServiceAccount. The API server rejects pods until the controller manager
/// has created it.
pub(super) async fn await_default_account(
    processes: &mut Processes<'_>,
    client: &Client,
) -> Result<()> {
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), "default");
    processes
        .wait_until_ready(CONTROLLER_MANAGER, |_| {
            accounts.get("default").map(|account| account.is_ok())
        })
        .await
}

//! Starts Kubernetes clusters for Drover's tests and demo. [`Provider`] lists the sorts of cluster.
//! The usual one is a local cluster, whose components are plain processes on this machine.
//!
//! A [`Cluster`] is removed when it is dropped, or on a signal if [`clean_up_on_signal`] has been
//! called. A cluster that a crash has left behind is removed when the next cluster starts. The
//! user's own kubeconfig is never changed.

mod command;
mod error;
pub mod images;
mod kind;
mod local;
mod simulated;
mod state;
mod tools;
mod versions;

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

pub use error::Error;
use kube::Client;
use parking_lot::Mutex;
use simulated::SimulatedNodes;
pub use simulated::{ENDPOINT_ANNOTATION, ONLY_NODE, ZONED_NODES};
use state::StateDirectory;
pub use state::{clean_up_on_signal, home, remove_abandoned};
use tokio::{net::TcpListener, process::Child, task::JoinSet};
pub use versions::{HelmVersion, KubernetesVersion};

/// The IP address of a local cluster's real node, as seen from pods. The node's registry is on port
/// 5000.
pub const NODE_IP: &str = local::NODE_IP;

/// A result with this crate's error.
pub type Result<T> = std::result::Result<T, Error>;

/// Returns the path of Helm, and installs it if it is missing. The Helm on `PATH` is never used.
pub async fn helm(version: HelmVersion) -> Result<PathBuf> {
    conda_program("helm", "kubernetes-helm", &version.to_string()).await
}

/// Returns the path of a program in this version of a conda-forge package, and installs the
/// package if it is missing.
pub async fn conda_program(name: &str, package: &str, version: &str) -> Result<PathBuf> {
    let tools = tools::Tools::new(None)?;
    tools.conda_program(name, package, version).await
}

/// Returns the path of a statically linked busybox.
pub async fn busybox() -> Result<PathBuf> {
    program("busybox", "busybox-static").await
}

/// Returns the path of a program. If it is not on `PATH`, it is unpacked from the system's
/// `package`.
pub async fn program(name: &str, package: &'static str) -> Result<PathBuf> {
    tools::Tools::new(None)?.find_or_unpack(name, package).await
}

/// The way in which a cluster is provided.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Provider {
    /// The cluster runs as plain processes on this machine, with a real node if the machine allows
    /// one.
    Local,
    /// The cluster has the same control plane as `Local`, and a simulated kubelet.
    Simulated,
    /// The cluster has that control plane with a scheduler, and [three simulated nodes](ZONED_NODES) in
    /// different zones. A test can drain them and [stop](Cluster::stop_node) them.
    Zoned,
    /// The cluster is created with `kind create cluster`.
    Kind,
    /// The cluster is the one in the current context of this kubeconfig.
    Existing(PathBuf),
}

impl Provider {
    /// Chooses kind if it can run here, and the local cluster otherwise. Also returns the reason
    /// for the choice.
    pub async fn detect() -> (Self, &'static str) {
        kind::detect(Path::new("docker"), Path::new("kind")).await
    }
}

/// Whether a cluster's nodes run containers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Nodes {
    /// The nodes have a kubelet and a container runtime.
    Real,
    /// A simulated node only reports pod status.
    Simulated,
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Real => "a real node",
            Self::Simulated => "a simulated node",
        })
    }
}

/// A running cluster.
pub struct Cluster {
    client: Client,
    nodes: Nodes,
    kubeconfig: PathBuf,
    local: Option<local::LocalCluster>,
    simulated: Option<SimulatedNodes>,
    /// The tasks that stop when the cluster is dropped.
    tasks: Mutex<JoinSet<()>>,
    // This field is last, so that the processes are killed after their clients have been dropped.
    state: StateDirectory,
}

impl Cluster {
    /// Starts a cluster and installs any missing programs. Progress is printed to standard error.
    pub async fn start(provider: &Provider) -> Result<Self> {
        Self::start_version(provider, None).await
    }

    /// Starts a cluster as [`start`](Self::start) does. With a `version`, a local cluster runs that
    /// version of Kubernetes, and not the one on `PATH`.
    pub async fn start_version(
        provider: &Provider,
        version: Option<KubernetesVersion>,
    ) -> Result<Self> {
        remove_abandoned()?;
        let state = StateDirectory::create()?;
        let (kubeconfig, local) = match provider {
            Provider::Existing(kubeconfig) => (kubeconfig.clone(), None),
            Provider::Kind => (kind::create(&state, Path::new("kind")).await?, None),
            Provider::Local | Provider::Simulated | Provider::Zoned => {
                let local = local::LocalCluster::start(&state, provider, version).await?;
                (local.kubeconfig.clone(), Some(local))
            }
        };
        let client = connect(&kubeconfig)?;
        let nodes = local.as_ref().map_or(Nodes::Real, |local| local.nodes);
        let simulated = match (nodes, provider) {
            (Nodes::Real, _) => None,
            (_, Provider::Zoned) => Some(SimulatedNodes::zoned(client.clone()).await?),
            _ => Some(SimulatedNodes::single(client.clone()).await?),
        };
        Ok(Self {
            client,
            nodes,
            kubeconfig,
            local,
            simulated,
            tasks: Mutex::default(),
            state,
        })
    }

    /// Returns a client with administrator permissions.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Returns whether the nodes are real or simulated.
    pub fn nodes(&self) -> Nodes {
        self.nodes
    }

    /// Returns a kubeconfig with administrator permissions.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Returns the kubeconfig for controllers. Its requests are recorded in the [audit
    /// log](Self::audit_log).
    pub fn controller_kubeconfig(&self) -> &Path {
        self.local
            .as_ref()
            .map_or(&self.kubeconfig, |local| &local.controller_kubeconfig)
    }

    /// Returns the audit log of the controllers' requests, with one JSON event per line. Only a
    /// local cluster has one.
    pub fn audit_log(&self) -> Option<&Path> {
        self.local.as_ref().map(|local| &*local.audit_log)
    }

    /// Returns a kubectl that matches the cluster's version. Only a local cluster has one.
    pub fn kubectl(&self) -> Option<&Path> {
        self.local.as_ref().map(|local| &*local.kubectl)
    }

    /// Returns the directory with the logs of the cluster's processes. It is removed with the
    /// cluster.
    pub fn directory(&self) -> &Path {
        self.state.directory()
    }

    /// Kills the API server, awaits `meanwhile`, and restarts the server. This needs a local
    /// cluster.
    pub async fn without_api_server<T>(&self, meanwhile: impl Future<Output = T>) -> Result<T> {
        self.local()?
            .without_api_server(&self.state, meanwhile)
            .await
    }

    /// Kills the controller manager, awaits `meanwhile`, and restarts the manager. This needs a
    /// local cluster.
    pub async fn without_controller_manager<T>(
        &self,
        meanwhile: impl Future<Output = T>,
    ) -> Result<T> {
        self.local()?
            .without_controller_manager(&self.state, meanwhile)
            .await
    }

    /// Returns the loopback port of etcd [inside](Self::command_inside) the cluster's network. This needs a
    /// local cluster.
    pub fn etcd_port(&self) -> Result<u16> {
        Ok(self.local()?.etcd_port)
    }

    /// Returns a command that runs `program` inside the cluster's network and mount namespaces,
    /// where it can reach pods, the registry and containerd. `KUBECONFIG` is set to the
    /// controllers' kubeconfig for that network. This needs a local cluster.
    pub fn command_inside(&self, program: &Path) -> Result<Command> {
        let local = self.local()?;
        let mut command = local.command_in_cluster(program);
        command.env("KUBECONFIG", &local.controller_kubeconfig_inside);
        Ok(command)
    }

    /// Returns a command that runs one of the cluster's own programs, such as `ctr` or
    /// `docker-registry`, [inside](Self::command_inside) the cluster.
    pub fn tool_command(&self, name: &str) -> Result<Command> {
        self.local()?.tool_command(&self.state, name)
    }

    /// Forwards a loopback port of this machine to the loopback `port` [inside](Self::command_inside) the
    /// cluster. Returns the local port, and a handle that stops the forwarding when it is dropped.
    pub fn forward(&self, port: u16) -> Result<(u16, impl Send + Sync + use<>)> {
        self.local()?.forward(port)
    }

    /// Builds an image of busybox and `files` that runs `command`, and pushes it so that pods can
    /// pull it as `name`. This needs a local cluster with a real node.
    pub async fn push_image(
        &self,
        name: &str,
        command: &[&str],
        files: &images::Files,
    ) -> Result<()> {
        self.local()?
            .push_image(&self.state, name, command, files)
            .await
    }

    /// Loads the image in `archive` onto the nodes. This needs kind, or a local cluster with a real
    /// node.
    pub async fn load_image(&self, archive: &Path) -> Result<()> {
        let mut load = match &self.local {
            Some(local) => local.tool_command(&self.state, "ctr")?,
            None => return kind::load(&self.state, archive).await,
        };
        load.args(["--namespace=k8s.io", "images", "import"])
            .arg(archive);
        command::run(load).await
    }

    /// Stops one of the [`ZONED_NODES`] as a power failure would: its Node and its pods get no more
    /// updates. Kubernetes notices within 20 s, and then evicts the pods.
    pub async fn stop_node(&self, name: &str) -> Result<()> {
        self.simulated()?.stop(name).await
    }

    /// Starts a node again after [`stop_node`](Self::stop_node).
    pub async fn start_node(&self, name: &str) -> Result<()> {
        self.simulated()?.start(name).await
    }

    /// Listens on a free loopback port [inside](Self::command_inside) the cluster, where the API
    /// server can reach it. This needs a local cluster.
    pub fn listen(&self) -> Result<TcpListener> {
        self.local()?.listen()
    }

    /// Runs `task` until the cluster is removed.
    pub fn spawn_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().spawn(task);
    }

    fn simulated(&self) -> Result<&SimulatedNodes> {
        self.simulated
            .as_ref()
            .ok_or_else(|| Error::Prerequisite("use a cluster with simulated nodes".into()))
    }

    fn local(&self) -> Result<&local::LocalCluster> {
        self.local
            .as_ref()
            .ok_or_else(|| Error::Prerequisite("use a local cluster".into()))
    }

    /// Starts a process that is killed when the cluster is removed. Its output goes to `log`.
    pub fn spawn(&self, command: Command, log: &Path) -> Result<Child> {
        self.state.spawn(command, log)
    }
}

fn connect(kubeconfig: &Path) -> Result<Client> {
    let config =
        drover_kubeconfig::load(Some(kubeconfig), None).map_err(|cause| Error::Kubeconfig {
            path: kubeconfig.to_owned(),
            cause: Box::new(cause),
        })?;
    Ok(Client::try_from(config)?)
}

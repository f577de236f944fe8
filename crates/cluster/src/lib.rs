//! Clusters for Drover's tests and demo.
//!
//! A [`Cluster`] is removed when it is dropped, on a signal once [`clean_up_on_signal`] has been
//! called, and after a crash by the next one that starts. None touches the user's own kubeconfig.

mod command;
mod error;
pub mod images;
mod kind;
mod local;
mod simulated;
mod state;
mod tools;

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

pub use error::Error;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use state::State;
pub use state::{clean_up_on_signal, home, remove_abandoned};
use tokio::{process::Child, task::JoinSet};

/// The address at which pods reach a local cluster's real node, whose registry is on port 5000.
pub const NODE_IP: &str = local::NODE_IP;

/// A result with this crate's error.
pub type Result<T> = std::result::Result<T, Error>;

/// Helm, which is installed if it is missing.
pub async fn helm() -> Result<PathBuf> {
    tools::Tools::new()?.helm().await
}

/// A static busybox.
pub async fn busybox() -> Result<PathBuf> {
    program("busybox", "busybox-static").await
}

/// A program from `PATH`, or else unpacked from the system's `package`.
pub async fn program(name: &str, package: &'static str) -> Result<PathBuf> {
    tools::Tools::new()?.unpacked(name, package).await
}

/// Where a cluster comes from.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Provider {
    /// Plain processes on this machine, with a real node if the machine allows one.
    Local,
    /// The same control plane, with a stand-in for the kubelet.
    Simulated,
    /// `kind create cluster`.
    Kind,
    /// The current context of this kubeconfig.
    Existing(PathBuf),
}

impl Provider {
    /// kind where it can run and the local cluster elsewhere, with the reason for the choice.
    pub async fn detect() -> (Self, &'static str) {
        kind::detect(Path::new("docker"), Path::new("kind")).await
    }
}

/// What runs a cluster's pods.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Nodes {
    /// A kubelet and a container runtime.
    Real,
    /// A stand-in that only reports pod status.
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
    local: Option<local::Local>,
    _tasks: JoinSet<()>,
    // Last, so that the processes go after what talks to them.
    state: State,
}

impl Cluster {
    /// Starts a cluster, installing what it needs, and says on standard error what it does.
    pub async fn start(provider: &Provider) -> Result<Self> {
        remove_abandoned()?;
        let state = State::create()?;
        let (kubeconfig, local) = match provider {
            Provider::Existing(kubeconfig) => (kubeconfig.clone(), None),
            Provider::Kind => (kind::create(&state, Path::new("kind")).await?, None),
            Provider::Local | Provider::Simulated => {
                let local = local::Local::start(&state, *provider == Provider::Local).await?;
                (local.kubeconfig.clone(), Some(local))
            }
        };
        let client = connect(&kubeconfig).await?;
        let nodes = local.as_ref().map_or(Nodes::Real, |local| local.nodes);
        let mut tasks = JoinSet::new();
        if nodes == Nodes::Simulated {
            tasks.spawn(simulated::start(client.clone()).await?);
        }
        Ok(Self {
            client,
            nodes,
            kubeconfig,
            local,
            _tasks: tasks,
            state,
        })
    }

    /// An administrator's client.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// What runs the pods.
    pub fn nodes(&self) -> Nodes {
        self.nodes
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The kubeconfig for controllers, whose requests are in the [audit log](Self::audit_log).
    pub fn controller_kubeconfig(&self) -> &Path {
        self.local
            .as_ref()
            .map_or(&self.kubeconfig, |local| &local.controller_kubeconfig)
    }

    /// The API server's record of the controllers' requests, one JSON event a line. Local only.
    pub fn audit_log(&self) -> Option<&Path> {
        self.local.as_ref().map(|local| &*local.audit_log)
    }

    /// A kubectl of the cluster's version. Local only.
    pub fn kubectl(&self) -> Option<&Path> {
        self.local.as_ref().map(|local| &*local.kubectl)
    }

    /// A directory that is removed with the cluster, and holds its processes' logs.
    pub fn directory(&self) -> &Path {
        self.state.directory()
    }

    /// Kills the API server, awaits `meanwhile`, and starts the server again. Local only.
    pub async fn without_api_server<T>(&self, meanwhile: impl Future<Output = T>) -> Result<T> {
        self.local()?
            .without_api_server(&self.state, meanwhile)
            .await
    }

    /// Kills the controller manager, awaits `meanwhile`, and starts the manager again. Local only.
    pub async fn without_controller_manager<T>(
        &self,
        meanwhile: impl Future<Output = T>,
    ) -> Result<T> {
        self.local()?
            .without_controller_manager(&self.state, meanwhile)
            .await
    }

    /// The port of the cluster's etcd, on the loopback [inside](Self::inside). Local only.
    pub fn etcd_port(&self) -> Result<u16> {
        Ok(self.local()?.etcd_port)
    }

    /// Runs `program` where it reaches pods, the registry and containerd, with the controllers'
    /// `KUBECONFIG` for that place. Local only.
    pub fn inside(&self, program: &Path) -> Result<Command> {
        let local = self.local()?;
        let mut command = local.enter(program);
        command.env("KUBECONFIG", &local.inner_kubeconfig);
        Ok(command)
    }

    /// One of the cluster's own programs, such as `ctr` or `docker-registry`, run [inside](Self::inside).
    pub fn tool(&self, name: &str) -> Result<Command> {
        self.local()?.tool(&self.state, name)
    }

    /// A port on this machine's loopback that leads to `port` on the loopback [inside](Self::inside),
    /// until the second value is dropped.
    pub fn forward(&self, port: u16) -> Result<(u16, impl Send + Sync + use<>)> {
        self.local()?.forward(port)
    }

    /// Lets pods pull an image of busybox and `files`, which runs `command`, as `name`. Only for a local cluster's real node.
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

    /// Gives the nodes the image in `archive`. Only for kind, and a local cluster's real node.
    pub async fn load_image(&self, archive: &Path) -> Result<()> {
        let mut load = match &self.local {
            Some(local) => local.tool(&self.state, "ctr")?,
            None => return kind::load(&self.state, archive).await,
        };
        load.args(["--namespace=k8s.io", "images", "import"])
            .arg(archive);
        command::run(load).await
    }

    fn local(&self) -> Result<&local::Local> {
        self.local
            .as_ref()
            .ok_or_else(|| Error::Prerequisite("use a local cluster".into()))
    }

    /// Starts a process that ends with the cluster at the latest. Its output goes to `log`.
    pub fn spawn(&self, command: Command, log: &Path) -> Result<Child> {
        self.state.spawn(command, log)
    }
}

async fn connect(kubeconfig: &Path) -> Result<Client> {
    let unusable = |cause| Error::Kubeconfig {
        path: kubeconfig.to_owned(),
        cause: Box::new(cause),
    };
    let parsed = Kubeconfig::read_from(kubeconfig).map_err(unusable)?;
    let config = Config::from_custom_kubeconfig(parsed, &KubeConfigOptions::default())
        .await
        .map_err(unusable)?;
    Ok(Client::try_from(config)?)
}

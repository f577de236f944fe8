//! A local cluster: a test cluster whose components are plain processes on this machine.
//!
//! Its one node is real, with a kubelet and containerd, if the machine allows that. Otherwise the
//! node is [simulated](crate::simulated).

pub(crate) mod cgroup;
mod control_plane;
mod namespaces;
mod node;
mod processes;

use std::{
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
};

pub(crate) use namespaces::NODE_IP;
use namespaces::{Forwarder, LinuxNamespaces};
use processes::{Component, Processes};
use tokio::sync::Mutex;

use crate::{
    Error, KubernetesVersion, Nodes, Provider, Result, connect, error::IoContext, images,
    state::StateDirectory, tools::Tools,
};

pub(crate) struct LocalCluster {
    pub(crate) nodes: Nodes,
    pub(crate) kubeconfig: PathBuf,
    pub(crate) controller_kubeconfig: PathBuf,
    pub(crate) audit_log: PathBuf,
    pub(crate) kubectl: PathBuf,
    /// The controllers' kubeconfig for use inside the cluster's network namespace.
    pub(crate) controller_kubeconfig_inside: PathBuf,
    pub(crate) etcd_port: u16,
    /// The Linux namespaces in which the cluster runs. A cluster with a simulated node has none.
    namespaces: Option<LinuxNamespaces>,
    _forwarder: Option<Forwarder>,
    components: Mutex<Vec<Component>>,
    tools: Tools,
}

impl LocalCluster {
    pub(crate) async fn start(
        state: &StateDirectory,
        provider: &Provider,
        version: Option<KubernetesVersion>,
    ) -> Result<Self> {
        if !cfg!(target_os = "linux") {
            return Err(Error::Prerequisite(
                "the local cluster needs Linux. Use a Linux virtual machine, or run the portable tests on \
                 another cluster: `cargo xtask e2e --provider kind`, or `cargo xtask e2e --kubeconfig FILE`"
                    .into(),
            ));
        }
        let mut nodes = match provider {
            Provider::Local => Nodes::Real,
            _ => Nodes::Simulated,
        };
        if nodes == Nodes::Real
            && let Some(reason) = namespaces::unsupported_reason().await
        {
            eprintln!("Using a simulated node, so pods will not run real containers: {reason}");
            nodes = Nodes::Simulated;
        }
        let has_real_node = nodes == Nodes::Real;
        let tools = Tools::new(version)?;
        tools.install(nodes).await?;

        let mut processes = Processes::new(state, &tools);
        let (namespaces, forwarder, ports) = if has_real_node {
            let namespaces = LinuxNamespaces::create(&mut processes).await?;
            let forwarder = namespaces.forward(control_plane::SECURE_PORT)?;
            processes.isolate(namespaces);
            let ports = control_plane::Ports::isolated(forwarder.port);
            (Some(namespaces), Some(forwarder), ports)
        } else {
            (None, None, control_plane::Ports::free()?)
        };
        let files = control_plane::ConfigFiles::write(state, &ports)?;
        let client = connect(files.admin.as_ref())?;
        let has_scheduler = has_real_node || *provider == Provider::Zoned;
        control_plane::start(&mut processes, &ports, &files, &client, has_scheduler).await?;
        if has_real_node {
            node::start(&mut processes, &files.components, &client).await?;
        }
        control_plane::await_default_account(&mut processes, &client).await?;
        Ok(Self {
            nodes,
            kubeconfig: files.admin.into(),
            controller_kubeconfig: files.controller.into(),
            audit_log: files.audit_log.into(),
            kubectl: tools.get("kubectl")?,
            controller_kubeconfig_inside: files.controller_inside.into(),
            etcd_port: ports.etcd,
            namespaces,
            _forwarder: forwarder,
            components: processes.into_components().into(),
            tools,
        })
    }

    pub(crate) fn command_in_cluster(&self, program: &Path) -> Command {
        match self.namespaces {
            Some(namespaces) => namespaces.enter(program),
            None => Command::new(program),
        }
    }

    pub(crate) fn tool_command(&self, state: &StateDirectory, name: &str) -> Result<Command> {
        self.processes(state).command(name, &[])
    }

    pub(crate) async fn push_image(
        &self,
        state: &StateDirectory,
        name: &str,
        command: &[&str],
        files: &images::Files,
    ) -> Result<()> {
        node::push_image(
            &self.processes(state),
            &[node::registry_reference(name)],
            command,
            files,
        )
        .await
    }

    /// Returns a loopback port that is forwarded to `port` inside the cluster for as long as the
    /// returned `Forwarder` lives.
    pub(crate) fn forward(&self, port: u16) -> Result<(u16, Option<Forwarder>)> {
        let forwarder = self
            .namespaces
            .map(|namespaces| namespaces.forward(port))
            .transpose()?;
        Ok((
            forwarder.as_ref().map_or(port, |forwarder| forwarder.port),
            forwarder,
        ))
    }

    pub(crate) fn listen(&self) -> Result<tokio::net::TcpListener> {
        let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let listener = match self.namespaces {
            Some(namespaces) => namespaces.in_network(bind),
            None => bind(),
        };
        let for_tokio = |listener: TcpListener| {
            listener.set_nonblocking(true)?;
            listener.try_into()
        };
        listener
            .and_then(for_tokio)
            .context("listen inside the cluster")
    }

    fn processes<'a>(&'a self, state: &'a StateDirectory) -> Processes<'a> {
        let mut processes = Processes::new(state, &self.tools);
        if let Some(namespaces) = self.namespaces {
            processes.isolate(namespaces);
        }
        processes
    }

    pub(crate) async fn without_controller_manager<T>(
        &self,
        state: &StateDirectory,
        meanwhile: impl Future<Output = T>,
    ) -> Result<T> {
        let mut components = self.components.lock().await;
        let manager = components
            .iter_mut()
            .find(|component| component.program == control_plane::CONTROLLER_MANAGER);
        let manager = manager
            .ok_or_else(|| Error::Prerequisite("start the controller manager first".into()))?;
        manager.kill().await?;
        let result = meanwhile.await;
        manager.restart(state)?;
        Ok(result)
    }

    pub(crate) async fn without_api_server<T>(
        &self,
        state: &StateDirectory,
        meanwhile: impl Future<Output = T>,
    ) -> Result<T> {
        let mut components = self.components.lock().await;
        let api_server = components
            .iter_mut()
            .find(|component| component.program == control_plane::API_SERVER);
        let api_server =
            api_server.ok_or_else(|| Error::Prerequisite("start the API server first".into()))?;
        api_server.kill().await?;
        let result = meanwhile.await;
        api_server.restart(state)?;
        let client = connect(&self.kubeconfig)?;
        control_plane::await_api_server(&mut self.processes(state), &client).await?;
        // Restart the controller manager too. Its watches have backed off, and could take minutes
        // to notice a Deployment or a Job again.
        for manager in components
            .iter_mut()
            .filter(|component| component.program == control_plane::CONTROLLER_MANAGER)
        {
            manager.kill().await?;
            manager.restart(state)?;
        }
        Ok(result)
    }
}

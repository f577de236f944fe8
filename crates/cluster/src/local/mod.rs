//! A cluster made of plain processes on this machine.

pub(crate) mod cgroup;
mod control_plane;
mod isolation;
mod node;
mod processes;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

pub(crate) use isolation::NODE_IP;
use isolation::{Forwarder, Isolation};
use processes::{Component, Processes};
use tokio::sync::Mutex;

use crate::{Error, Nodes, Result, connect, images, state::State, tools::Tools};

pub(crate) struct Local {
    pub(crate) nodes: Nodes,
    pub(crate) kubeconfig: PathBuf,
    pub(crate) controller_kubeconfig: PathBuf,
    pub(crate) audit_log: PathBuf,
    pub(crate) kubectl: PathBuf,
    /// The controllers' kubeconfig for use inside the cluster's network namespace.
    pub(crate) netns_controller_kubeconfig: PathBuf,
    pub(crate) etcd_port: u16,
    /// The Linux namespaces in which the cluster runs. A cluster with a simulated node has none.
    isolation: Option<Isolation>,
    _forwarder: Option<Forwarder>,
    components: Mutex<Vec<Component>>,
}

impl Local {
    pub(crate) async fn start(state: &State, prefer_real_node: bool) -> Result<Self> {
        if !cfg!(target_os = "linux") {
            return Err(Error::Prerequisite(
                "the local cluster needs Linux; install Docker and kind, and run `cargo xtask e2e`"
                    .into(),
            ));
        }
        let unsupported_reason = if prefer_real_node {
            isolation::unsupported_reason().await
        } else {
            None
        };
        if let Some(unsupported_reason) = unsupported_reason {
            eprintln!(
                "Using a simulated node, so pods will not run real containers: {unsupported_reason}"
            );
        }
        let real = prefer_real_node && unsupported_reason.is_none();
        let tools = Tools::new()?;
        tools.install(real).await?;

        let mut processes = Processes::new(state, &tools);
        let (isolation, forwarder, ports) = if real {
            let isolation = Isolation::create(&mut processes).await?;
            let forwarder = isolation.forward(control_plane::SECURE_PORT)?;
            processes.isolate(isolation);
            let ports = control_plane::Ports::isolated(forwarder.port);
            (Some(isolation), Some(forwarder), ports)
        } else {
            (None, None, control_plane::Ports::free()?)
        };
        let files = control_plane::Files::write(state, &ports)?;
        let client = connect(files.admin.as_ref()).await?;
        control_plane::start(&mut processes, &ports, &files, &client).await?;
        if real {
            node::start(&mut processes, &files.components, &client).await?;
        }
        control_plane::await_default_account(&mut processes, &client).await?;
        Ok(Self {
            nodes: if real { Nodes::Real } else { Nodes::Simulated },
            kubeconfig: files.admin.into(),
            controller_kubeconfig: files.controller.into(),
            audit_log: files.audit_log.into(),
            kubectl: tools.get("kubectl")?,
            netns_controller_kubeconfig: files.inner_controller.into(),
            etcd_port: ports.etcd,
            isolation,
            _forwarder: forwarder,
            components: processes.into_components().into(),
        })
    }

    pub(crate) fn command_in_cluster(&self, program: &Path) -> Command {
        self.isolation.map_or_else(
            || Command::new(program),
            |isolation| isolation.enter(program),
        )
    }

    pub(crate) fn tool_command(&self, state: &State, name: &str) -> Result<Command> {
        self.processes(state, &Tools::new()?).command(name, &[])
    }

    pub(crate) async fn push_image(
        &self,
        state: &State,
        name: &str,
        command: &[&str],
        files: &images::Files,
    ) -> Result<()> {
        node::push_image(
            &self.processes(state, &Tools::new()?),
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
            .isolation
            .map(|isolation| isolation.forward(port))
            .transpose()?;
        Ok((
            forwarder.as_ref().map_or(port, |forwarder| forwarder.port),
            forwarder,
        ))
    }

    fn processes<'a>(&self, state: &'a State, tools: &'a Tools) -> Processes<'a> {
        let mut processes = Processes::new(state, tools);
        self.isolation
            .into_iter()
            .for_each(|isolation| processes.isolate(isolation));
        processes
    }

    pub(crate) async fn without_controller_manager<T>(
        &self,
        state: &State,
        meanwhile: impl Future<Output = T>,
    ) -> Result<T> {
        let mut components = self.components.lock().await;
        let manager = components
            .iter_mut()
            .find(|it| it.program == control_plane::CONTROLLER_MANAGER);
        let manager = manager
            .ok_or_else(|| Error::Prerequisite("start the controller manager first".into()))?;
        manager.kill().await?;
        let result = meanwhile.await;
        manager.restart(state)?;
        Ok(result)
    }

    pub(crate) async fn without_api_server<T>(
        &self,
        state: &State,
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
        let (tools, client) = (Tools::new()?, connect(&self.kubeconfig).await?);
        control_plane::await_api_server(&mut Processes::new(state, &tools), &client).await?;
        // Restart the controller manager too. Its watches have backed off, and could take minutes
        // to notice a Deployment or a Job again.
        for manager in components
            .iter_mut()
            .filter(|it| it.program == control_plane::CONTROLLER_MANAGER)
        {
            manager.kill().await?;
            manager.restart(state)?;
        }
        Ok(result)
    }
}

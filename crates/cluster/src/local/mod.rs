//! A cluster made of plain processes on this machine.

pub(crate) mod cgroup;
mod control_plane;
mod isolation;
mod node;
mod processes;

use std::path::PathBuf;

use isolation::{Forwarder, Isolation};
use processes::{Component, Processes};
use tokio::sync::Mutex;

use crate::{Error, Nodes, Result, connect, state::State, tools::Tools};

pub(crate) struct Local {
    pub(crate) nodes: Nodes,
    pub(crate) kubeconfig: PathBuf,
    pub(crate) controller_kubeconfig: PathBuf,
    pub(crate) audit_log: PathBuf,
    pub(crate) kubectl: PathBuf,
    _forwarder: Option<Forwarder>,
    components: Mutex<Vec<Component>>,
}

impl Local {
    pub(crate) async fn start(state: &State, prefer_real_node: bool) -> Result<Self> {
        if !cfg!(target_os = "linux") {
            return Err(Error::Prerequisite(
                "the local cluster needs Linux; install Docker and kind, and run `cargo xtask e2e`".into(),
            ));
        }
        let obstacle = if prefer_real_node { isolation::obstacle().await } else { None };
        if let Some(obstacle) = obstacle {
            eprintln!("Using a simulated node, so pods will be no real containers: {obstacle}");
        }
        let real = prefer_real_node && obstacle.is_none();
        let tools = Tools::new()?;
        tools.install(real).await?;

        let mut processes = Processes::new(state, &tools);
        let (forwarder, ports) = if real {
            let isolation = Isolation::create(&mut processes).await?;
            let forwarder = isolation.forward(control_plane::SECURE_PORT)?;
            processes.isolate(isolation);
            let ports = control_plane::Ports::isolated(forwarder.port);
            (Some(forwarder), ports)
        } else {
            (None, control_plane::Ports::free()?)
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
            _forwarder: forwarder,
            components: processes.into_children().into(),
        })
    }

    pub(crate) async fn without_api_server<T>(
        &self,
        state: &State,
        meanwhile: impl Future<Output = T>,
    ) -> Result<T> {
        let mut components = self.components.lock().await;
        let api_server =
            components.iter_mut().find(|component| component.program == control_plane::API_SERVER);
        let api_server =
            api_server.ok_or_else(|| Error::Prerequisite("start the API server first".into()))?;
        api_server.kill().await?;
        let result = meanwhile.await;
        api_server.start_again(state)?;
        let (tools, client) = (Tools::new()?, connect(&self.kubeconfig).await?);
        control_plane::await_api_server(&mut Processes::new(state, &tools), &client).await?;
        Ok(result)
    }
}

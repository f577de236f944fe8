//! Starts the components of a test cluster, such as etcd or the kubelet, as processes on this
//! machine. This module also detects a component that exits while another is starting.

use std::{fs, process::Command, time::Duration};

use futures::FutureExt;
use tokio::{process::Child, time::Instant};

use super::namespaces::LinuxNamespaces;
use crate::{
    Error, Result,
    command::{command, last_lines, run},
    error::IoContext,
    state::StateDirectory,
    tools::Tools,
};

/// The timeout is generous, because several clusters may be starting on a small machine that is
/// also compiling.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(180);

/// The components that have been started, and what is needed to start more.
pub(super) struct Processes<'a> {
    pub(super) state: &'a StateDirectory,
    pub(super) tools: &'a Tools,
    namespaces: Option<LinuxNamespaces>,
    components: Vec<Component>,
}

impl<'a> Processes<'a> {
    pub(super) fn new(state: &'a StateDirectory, tools: &'a Tools) -> Self {
        Self {
            state,
            tools,
            namespaces: None,
            components: Vec::new(),
        }
    }

    /// Runs all processes that are started from now on inside `namespaces`.
    pub(super) fn isolate(&mut self, namespaces: LinuxNamespaces) {
        self.namespaces = Some(namespaces);
    }

    pub(super) fn is_isolated(&self) -> bool {
        self.namespaces.is_some()
    }

    pub(super) fn into_components(self) -> Vec<Component> {
        self.components
    }

    pub(super) fn command(&self, program: &str, args: &[&str]) -> Result<Command> {
        let program = self.tools.get(program)?;
        let mut command = match &self.namespaces {
            Some(namespaces) => namespaces.enter(&program),
            None => Command::new(program),
        };
        // The user's proxy, etcd and kubeconfig variables must not apply to this cluster.
        command
            .args(args)
            .env_clear()
            .env("PATH", self.tools.path_variable())
            // The components are Go programs with small heaps. Collecting garbage less often costs
            // some memory, and saves CPU time, which is what limits the tests.
            .env("GOGC", "400")
            // With 50,000 pods, the API server would otherwise grow past 16 GiB.
            .env("GOMEMLIMIT", "8GiB");
        Ok(command)
    }

    /// Starts a component, and returns its PID.
    pub(super) fn start(&mut self, program: &'static str, args: &[&str]) -> Result<u32> {
        let component = Component::start(self.state, program, self.command(program, args)?)?;
        let id = component.child.id().unwrap_or_default();
        self.components.push(component);
        Ok(id)
    }

    /// Runs a program to completion.
    pub(super) fn run(
        &self,
        program: &str,
        args: &[&str],
    ) -> impl Future<Output = Result<()>> + use<> {
        let command = self
            .command(program, args)
            .map(|command| self.state.with_marker(command));
        async { run(command?).await }
    }

    /// Polls until `program` is ready. A watch is not possible while the cluster is still starting.
    pub(super) async fn wait_until_ready<F: Future<Output = bool>>(
        &mut self,
        program: &str,
        ready: impl Fn(&Self) -> F,
    ) -> Result<()> {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        while !tokio::time::timeout(Duration::from_secs(10), ready(self))
            .await
            .unwrap_or(false)
        {
            let exited = self
                .components
                .iter_mut()
                .find_map(|component| Some((component.program, component.child.try_wait().ok()??)));
            if let Some((name, status)) = exited {
                return Err(self.failure(name, &format!("has ended ({status})")));
            }
            if Instant::now() > deadline {
                return Err(
                    self.failure(program, &format!("was not ready after {STARTUP_TIMEOUT:?}"))
                );
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// Waits until a command succeeds, which shows that `program` is ready.
    pub(super) async fn wait_until_command_succeeds(
        &mut self,
        program: &str,
        probe: &str,
        args: &[&str],
    ) -> Result<()> {
        self.wait_until_ready(program, |processes| {
            processes.run(probe, args).map(|result| result.is_ok())
        })
        .await
    }

    fn failure(&self, program: &str, how: &str) -> Error {
        let output = last_lines(&fs::read(log(self.state, program)).unwrap_or_default());
        Error::Process {
            what: format!("{program} {how}"),
            output,
        }
    }
}

/// A running component of the cluster.
pub(super) struct Component {
    pub(super) program: &'static str,
    command: Command,
    child: Child,
}

impl Component {
    fn start(state: &StateDirectory, program: &'static str, command: Command) -> Result<Self> {
        Ok(Self {
            child: Self::spawn(state, program, &command)?,
            program,
            command,
        })
    }

    pub(super) async fn kill(&mut self) -> Result<()> {
        self.child
            .kill()
            .await
            .context(format!("kill {}", self.program))
    }

    pub(super) fn restart(&mut self, state: &StateDirectory) -> Result<()> {
        self.child = Self::spawn(state, self.program, &self.command)?;
        Ok(())
    }

    fn spawn(state: &StateDirectory, program: &str, original: &Command) -> Result<Child> {
        let mut copy = command(original.get_program(), original.get_args());
        copy.env_clear().envs(
            original
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        state.spawn(copy, log(state, program).as_ref())
    }
}

fn log(state: &StateDirectory, program: &str) -> String {
    state.path(&format!("{program}.log"))
}

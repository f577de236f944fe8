//! The implementations that run a workload, and the resource usage of their processes.

use std::{fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use drover_e2e::{Binary, TestEnv, memory_mib};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;

/// An implementation that runs a workload.
#[derive(Clone, Debug)]
pub enum Contender {
    /// Drover's controller, with its chart's default settings.
    Drover,
    /// The lower bound for any controller: a client that sends only the minimum writes, with this
    /// many in flight.
    Floor(usize),
    /// Kubernetes' own controller for the kind that is nearest to the workload's. Only its time is measured,
    /// because it shares a process with other controllers.
    BuiltIn,
    /// Another controller of the same API.
    Peer {
        /// The controller's name in the results.
        name: String,
        /// A shell command that runs the controller.
        command: String,
        /// A shell command that prepares a new cluster for the controller, as an administrator.
        before: Option<String>,
    },
}

impl Contender {
    pub(crate) const DROVER: &str = "drover";
    pub(crate) const FLOOR: &str = "floor";
    pub(crate) const BUILT_IN: &str = "built-in";

    pub(crate) fn is_peer(name: &str) -> bool {
        ![Self::DROVER, Self::FLOOR, Self::BUILT_IN].contains(&name)
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Drover => Self::DROVER,
            Self::Floor(_) => Self::FLOOR,
            Self::BuiltIn => Self::BUILT_IN,
            Self::Peer { name, .. } => name,
        }
    }

    pub(crate) async fn prepare(&self, env: &TestEnv) -> Result<()> {
        let Self::Peer {
            before: Some(script),
            ..
        } = self
        else {
            return Ok(());
        };
        let command = shell(env, script, env.cluster.kubeconfig());
        let status = env
            .cluster
            .spawn(command, &env.new_log("before"))?
            .wait()
            .await?;
        ensure!(status.success(), "its --before command failed ({status})");
        Ok(())
    }

    /// Starts the controller. Returns `None` for a contender that has no process of its own.
    pub(crate) fn start(&self, env: &TestEnv, binary: Binary) -> Result<Option<ControllerProcess>> {
        let kubeconfig = env.cluster.controller_kubeconfig();
        let command = match self {
            Self::Floor(_) | Self::BuiltIn => return Ok(None),
            // With `exec`, the process that is measured is the controller and not its shell.
            Self::Peer { command, .. } => shell(env, &format!("exec {command}"), kubeconfig),
            Self::Drover => {
                let mut command = Command::new(env.binaries.join(binary.name()));
                command.args(["--metrics-bind-address=0", "--health-probe-bind-address=0"]);
                // A controller that loses its Lease exits, and that fails the run.
                command.args([
                    "--leader-elect",
                    "--leader-election-namespace",
                    &env.namespace,
                ]);
                if binary == Binary::ClaimSet {
                    // The floor and the peer leave a released pod draining. With the default delay, Drover would
                    // end the drains in a long run, but not in a short one.
                    command.args(["--drain-min-delay=1h", "--drain-timeout=1h"]);
                }
                command.env("KUBECONFIG", kubeconfig);
                command
            }
        };
        Ok(Some(ControllerProcess(
            env.cluster.spawn(command, &env.new_log("controller"))?,
        )))
    }
}

fn shell(env: &TestEnv, script: &str, kubeconfig: &Path) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .env("KUBECONFIG", kubeconfig)
        .env("BENCH_NAMESPACE", &env.namespace);
    shell.envs(env.cluster.kubectl().map(|kubectl| ("KUBECTL", kubectl)));
    shell
}

/// A controller's process, which is killed when this value is dropped.
pub(crate) struct ControllerProcess(Child);

impl ControllerProcess {
    /// Sends SIGTERM, so that the controller releases its Lease.
    pub(crate) async fn stop(mut self) -> Result<()> {
        let pid = Pid::from_raw(self.pid()?.try_into()?).context("the controller has no ID")?;
        kill_process(pid, Signal::TERM)?;
        Ok(self.0.wait().await.map(drop)?)
    }

    pub(crate) fn ensure_running(&mut self) -> Result<()> {
        self.0.try_wait()?.map_or(Ok(()), |status| {
            anyhow::bail!("the controller has ended ({status})")
        })
    }

    /// Returns the CPU time from `schedstat`, because clock ticks are too coarse for a short
    /// workload.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid()?))?.flatten();
        let stats =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        let nanos = stats.filter_map(|stat| stat.split(' ').next()?.parse().ok());
        nanos
            .map(Duration::from_nanos)
            .reduce(|sum, more| sum + more)
            .context("the kernel keeps no schedstat")
    }

    pub(crate) fn peak_mib(&self) -> Result<f64> {
        memory_mib(self.pid()?, "VmHWM")
    }

    fn pid(&self) -> Result<u32> {
        self.0.id().context("the controller has ended")
    }
}

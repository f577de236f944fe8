//! Who runs a workload, and what its process has used.

use std::{fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use drover_e2e::{Binary, Lab, memory_mib};
use tokio::process::Child;

/// Who runs a workload.
#[derive(Clone, Debug)]
pub enum Contender {
    /// Drover's controller, with its default settings.
    Drover,
    /// A bare client that sends the least writes, this many at once.
    Floor(usize),
    /// Another controller.
    Peer {
        /// Its name in the results.
        name: String,
        /// A shell command that runs it.
        command: String,
        /// A shell command that prepares a new cluster for it, as an administrator.
        before: Option<String>,
    },
}

impl Contender {
    pub(crate) const DROVER: &str = "drover";
    pub(crate) const FLOOR: &str = "floor";

    /// Drover's name among the results of another size. No peer's name has a space.
    pub(crate) fn drover_at(size: usize) -> String {
        format!("{} at {size}", Self::DROVER)
    }

    pub(crate) fn is_peer(name: &str) -> bool {
        ![Self::DROVER, Self::FLOOR].contains(&name) && !name.contains(' ')
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Drover => Self::DROVER,
            Self::Floor(_) => Self::FLOOR,
            Self::Peer { name, .. } => name,
        }
    }

    pub(crate) async fn prepare(&self, lab: &Lab) -> Result<()> {
        let Self::Peer {
            before: Some(script),
            ..
        } = self
        else {
            return Ok(());
        };
        let command = shell(lab, script, lab.cluster.kubeconfig());
        let status = lab
            .cluster
            .spawn(command, &lab.new_log("before"))?
            .wait()
            .await?;
        ensure!(status.success(), "its --before command failed ({status})");
        Ok(())
    }

    /// `None` for the floor, which has no process.
    pub(crate) fn start(&self, lab: &Lab, binary: Binary) -> Result<Option<Running>> {
        let kubeconfig = lab.cluster.controller_kubeconfig();
        let command = match self {
            Self::Floor(_) => return Ok(None),
            // With `exec`, the process that is measured is the controller and not its shell.
            Self::Peer { command, .. } => shell(lab, &format!("exec {command}"), kubeconfig),
            Self::Drover => {
                let mut command = Command::new(lab.binaries.join(binary.name()));
                command.args(["--metrics-bind-address=0", "--health-probe-bind-address=0"]);
                command.env("KUBECONFIG", kubeconfig);
                command
            }
        };
        Ok(Some(Running(
            lab.cluster.spawn(command, &lab.new_log("controller"))?,
        )))
    }
}

fn shell(lab: &Lab, script: &str, kubeconfig: &Path) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .env("KUBECONFIG", kubeconfig)
        .env("BENCH_NAMESPACE", &lab.namespace);
    shell.envs(lab.cluster.kubectl().map(|kubectl| ("KUBECTL", kubectl)));
    shell
}

/// It is killed when it is dropped.
pub(crate) struct Running(Child);

impl Running {
    pub(crate) async fn kill(mut self) -> Result<()> {
        Ok(self.0.kill().await?)
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        self.0.try_wait()?.map_or(Ok(()), |status| {
            anyhow::bail!("the controller has ended ({status})")
        })
    }

    /// From the scheduler's own account, since clock ticks are too coarse for a short workload.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid()?))?.flatten();
        let accounts =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        let nanos = accounts.filter_map(|account| account.split(' ').next()?.parse().ok());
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

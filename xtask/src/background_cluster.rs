//! A cluster that outlives the command that started it.
//!
//! A cluster needs an owning process, which forwards its port and simulates its node. The command
//! therefore starts a second xtask, the `keeper` subcommand, relays its output until the cluster is
//! ready, and leaves it running.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use drover_e2e::{binaries, poll};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Local, demo};

/// The `keeper` process prints this line last.
const READY: &str = "Stop it with: cargo xtask cluster down";

#[derive(Args)]
pub(crate) struct Keeper {
    /// Run the demo with the controllers in this directory
    #[arg(long)]
    demo: Option<PathBuf>,
    #[command(flatten)]
    local: Local,
}

/// Opens the file with the ID of the `keeper` process, which locks the file for as long as it runs.
fn pid_file() -> Result<(PathBuf, File)> {
    let home = drover_cluster::home()?;
    fs::create_dir_all(&home)?;
    let path = home.join("keeper.pid");
    let file = File::options().create(true).append(true).open(&path)?;
    Ok((path, file))
}

/// What runs in the cluster besides Kubernetes and the CRDs.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Contents {
    Empty,
    Demo,
}

/// Starts the `keeper` process, and returns once its cluster is ready.
pub(crate) async fn up(local: Local, contents: Contents) -> Result<()> {
    let mut keeper = Command::new(env::current_exe()?);
    keeper
        .arg("keeper")
        .args(local.simulated.then_some("--simulated"))
        .args(
            local
                .kubernetes_version
                .map(|version| format!("--kubernetes-version={version}")),
        );
    if contents == Contents::Demo {
        keeper
            .arg("--demo")
            .arg(binaries::build(binaries::Profile::Debug)?);
    }
    // The child gets a pipe of its own. If the child inherited this process's output, a program
    // that reads that output would never see its end.
    let (output, input) = std::io::pipe()?;
    let mut child = keeper
        .stdin(Stdio::null())
        .stdout(input.try_clone()?)
        .stderr(input)
        .spawn()?;
    drop(keeper);
    for line in BufReader::new(output).lines() {
        let line = line?;
        println!("{line}");
        if line == READY {
            return Ok(());
        }
    }
    bail!("the cluster did not start ({})", child.wait()?)
}

impl Keeper {
    pub(crate) async fn run(self) -> Result<()> {
        let (_, mut pid_file) = pid_file()?;
        ensure!(
            pid_file.try_lock().is_ok(),
            "a kept cluster is running already. {READY}"
        );
        pid_file.set_len(0)?;
        write!(pid_file, "{}", std::process::id())?;

        let env = demo::start_cluster(self.local, self.demo.clone().unwrap_or_default()).await?;
        let _controllers = if self.demo.is_some() {
            demo::run_examples(&env).await?
        } else {
            Vec::new()
        };
        // Until this point, Ctrl-C in the terminal reaches this process and stops the cluster.
        rustix::process::setsid()?;
        let dev_null = File::options().write(true).open("/dev/null")?;
        rustix::stdio::dup2_stderr(dev_null)?;

        let quoted = |path: &std::path::Path| {
            format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
        };
        let kubectl = env
            .cluster
            .kubectl()
            .and_then(|kubectl| kubectl.parent())
            .context("a local cluster has kubectl")?;
        println!(
            "\nThe cluster is running, and its logs are in {}. To use it:\n",
            env.cluster.directory().display()
        );
        println!(
            "  export KUBECONFIG={} PATH={}:\"$PATH\"",
            quoted(env.cluster.kubeconfig()),
            quoted(kubectl)
        );
        println!("  kubectl get drover,pods\n\n{READY}");
        std::future::pending().await
    }
}

pub(crate) async fn down() -> Result<()> {
    let (path, lock) = pid_file()?;
    let running = lock.try_lock().is_err();
    if running {
        let keeper = fs::read_to_string(path)?
            .parse()
            .ok()
            .and_then(Pid::from_raw)
            .context("the keeper has left no process id")?;
        kill_process(keeper, Signal::TERM)?;
        poll("the cluster to stop", || async { Ok(lock.try_lock().ok()) }).await?;
        println!("Stopped the cluster.");
    }
    if drover_cluster::remove_abandoned()? == 0 && !running {
        println!("No kept cluster is running.");
    }
    Ok(())
}

//! A cluster that outlives the command that started it.
//!
//! A cluster needs its owner, which forwards its port and simulates its node. So the command starts a
//! second xtask as the keeper, passes on what that prints until it is ready, and leaves it running.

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

/// The keeper's last line.
const READY: &str = "Stop it with: cargo xtask cluster down";

#[derive(Args)]
pub(crate) struct Keeper {
    /// Run the demo with the controllers in this directory
    #[arg(long)]
    demo: Option<PathBuf>,
    #[command(flatten)]
    local: Local,
}

/// Holds the keeper's process id, and is locked for as long as that lives.
fn pid_file() -> Result<(PathBuf, File)> {
    let home = drover_cluster::home()?;
    fs::create_dir_all(&home)?;
    let path = home.join("keeper.pid");
    let file = File::options().create(true).append(true).open(&path)?;
    Ok((path, file))
}

pub(crate) async fn up(local: Local, with_demo: bool) -> Result<()> {
    let mut keeper = Command::new(env::current_exe()?);
    keeper
        .arg("keeper")
        .args(local.simulated.then_some("--simulated"));
    if with_demo {
        keeper.arg("--demo").arg(binaries::build(false)?);
    }
    // The keeper must not hold our own output open, or a pipe from this command would never end.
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

        let lab = demo::start_cluster(self.local, self.demo.clone().unwrap_or_default()).await?;
        let _controllers = if self.demo.is_some() {
            demo::show(&lab).await?
        } else {
            Vec::new()
        };
        // Until here Ctrl-C in the terminal reaches us, and takes the cluster down.
        rustix::process::setsid()?;
        let nowhere = File::options().write(true).open("/dev/null")?;
        rustix::stdio::dup2_stderr(nowhere)?;

        let quoted = |path: &std::path::Path| {
            format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
        };
        let kubectl = lab
            .cluster
            .kubectl()
            .and_then(|kubectl| kubectl.parent())
            .context("a local cluster has kubectl")?;
        println!(
            "\nThe cluster is running, and its logs are in {}. To use it:\n",
            lab.cluster.directory().display()
        );
        println!(
            "  export KUBECONFIG={} PATH={}:\"$PATH\"",
            quoted(lab.cluster.kubeconfig()),
            quoted(kubectl)
        );
        println!("  kubectl get batchsandboxes,radixbatches,collasets,cnclaimsets,pods\n\n{READY}");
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

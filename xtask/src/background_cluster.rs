//! A cluster that outlives the command that started it.
//!
//! A cluster needs an owning process, which forwards its port and simulates its node. The command
//! therefore starts a second xtask, the `keeper` subcommand, relays its output until the cluster is
//! ready, and leaves it running.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use drover_cluster::Nodes;
use drover_e2e::{binaries, images, manifests, pages, poll, root};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Local, demo};

/// The `keeper` process prints this line last.
const READY: &str = "Stop it with: cargo xtask cluster down";

#[derive(Args)]
pub(crate) struct Keeper {
    contents: Contents,
    /// The directory of Drover's programs
    binaries: PathBuf,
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

/// What the cluster has besides Kubernetes.
#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub(crate) enum Contents {
    Crds,
    /// The node has Drover's images, and nothing is installed.
    Images,
    /// The controllers and the objects of the demo.
    Demo,
}

/// Starts the `keeper` process, and returns once its cluster is ready.
pub(crate) async fn up(local: Local, contents: Contents) -> Result<()> {
    let mut keeper = Command::new(env::current_exe()?);
    keeper
        .args(["keeper", &format!("{contents:?}")])
        .arg(binaries::build(binaries::Profile::Debug)?)
        .args(local.simulated.then_some("--simulated"))
        .args(
            local
                .kubernetes_version
                .map(|version| format!("--kubernetes-version={version}")),
        );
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

        let env = demo::start_cluster(self.local, self.binaries).await?;
        let (mut controllers, mut registry) = (Vec::new(), String::new());
        match self.contents {
            Contents::Crds => {
                manifests::install_crds(&env.cluster.client(), &root().join("crds")).await?
            }
            Contents::Images => {
                ensure!(
                    env.cluster.nodes() == Nodes::Real,
                    "the tutorials need a real node, which needs root on Debian"
                );
                println!("Loading Drover's images");
                for program in binaries::all() {
                    images::load_from_registry(&env, program).await?;
                }
                registry = format!(" REGISTRY={}", images::REGISTRY);
            }
            Contents::Demo => controllers.extend(demo::show_all(&env).await?),
        }
        let tools = env::join_paths(pages::tool_directories(&env).await?)?;
        // Until this point, Ctrl-C in the terminal reaches this process and stops the cluster.
        rustix::process::setsid()?;
        let dev_null = File::options().write(true).open("/dev/null")?;
        rustix::stdio::dup2_stderr(dev_null)?;

        let quoted =
            |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        println!(
            "\nThe cluster is running, and its logs are in {}. To use it:\n",
            env.cluster.directory().display()
        );
        println!(
            "  export KUBECONFIG={} PATH={}:\"$PATH\"{registry}",
            quoted(env.cluster.kubeconfig()),
            quoted(tools.as_ref())
        );
        println!("\n{READY}");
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

//! Development tasks: `cargo xtask --help`.

mod background_cluster;
mod book;
mod charts;
mod crds;
mod demand;
mod demo;
mod faults;
mod generated;
mod images;
mod reference;
mod release;
mod test;
mod upgrade;

use std::{env, fs, os::unix::process::CommandExt, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};
use drover_cluster::{Cluster, KubernetesVersion, Provider};
use drover_e2e::binaries::Profile;

use crate::background_cluster::Contents;

/// Drover's development tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a cluster and the four controllers, and show each doing its job
    Demo {
        /// Leave the cluster and the controllers running
        #[arg(long)]
        keep: bool,
        #[command(flatten)]
        local: Local,
    },
    /// Run every test: unit, property and cluster
    Test {
        #[command(flatten)]
        local: Local,
        /// Arguments for the test binaries, such as a part of a test's name
        #[arg(trailing_var_arg = true)]
        args: Vec<String>,
    },
    /// Run the cluster tests that work on any kind of cluster
    E2e(test::E2e),
    /// Inject each fault at each write of each controller, and count the runs that fail
    Faults(faults::Faults),
    /// Build the last release, and upgrade from it to the current build
    Upgrade(upgrade::Upgrade),
    /// Generate crds/ from the Rust types
    Crds {
        /// Only check that the files are current
        #[arg(long)]
        check: bool,
    },
    /// Generate the charts from charts/common and crds/
    Charts {
        /// Only check that the files are current
        #[arg(long)]
        check: bool,
    },
    /// Simulate pools that are sized by a waiting time, and write the results to the docs
    Demand {
        /// Only check that the files are current
        #[arg(long)]
        check: bool,
    },
    /// Generate the pages in docs/reference from the code
    Reference {
        /// Only check that the files are current
        #[arg(long)]
        check: bool,
    },
    /// Check the manual's links, and build it into a site in target/book
    Book,
    /// Build the container images, with no daemon
    Images(images::Images),
    /// Write a manifest for each controller, to install it without Helm
    Manifests(release::Manifests),
    /// Build a release archive with the programs, charts and docs
    Archive,
    /// Build the files of a release, or publish them
    #[command(subcommand)]
    Release(release::Task),
    /// Start or stop a local cluster that outlives the command
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Benchmark release builds against other controllers, and against a client that sends only the
    /// minimum writes
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        args: Vec<String>,
    },
    /// Own the cluster of `demo --keep` and `cluster up`
    #[command(hide = true)]
    Keeper(background_cluster::Keeper),
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Start a cluster with the CRDs and no controller
    Up {
        /// Install no CRDs, and give the node Drover's images, as the tutorials expect
        #[arg(long, conflicts_with = "simulated")]
        tutorial: bool,
        #[command(flatten)]
        local: Local,
    },
    /// Stop the cluster of `up` or `demo --keep`, and remove whatever a crash has left behind
    Down,
}

#[derive(Args, Clone, Copy)]
struct Local {
    /// Simulate the local cluster's node, even where a real one is possible
    #[arg(long)]
    simulated: bool,
    /// The local cluster's version of Kubernetes, such as 1.30 [default: that on PATH, else the newest]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<KubernetesVersion>,
}

impl Local {
    async fn start(self) -> Result<Cluster> {
        Ok(Cluster::start_version(&self.provider(), self.kubernetes_version).await?)
    }

    fn provider(self) -> Provider {
        if self.simulated {
            Provider::Simulated
        } else {
            Provider::Local
        }
    }
}

#[derive(Args, Clone, Copy)]
struct Build {
    /// Use the development build, which is larger and slower
    #[arg(long)]
    debug: bool,
}

impl Build {
    fn profile(self) -> Profile {
        if self.debug {
            Profile::Debug
        } else {
            Profile::Release
        }
    }
}

/// Creates a directory inside cargo's target directory, and returns it.
fn output_directory(name: &str) -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    let target = xtask
        .ancestors()
        .nth(2)
        .context("xtask is not in a target directory")?;
    fs::create_dir_all(target.join(name))?;
    Ok(target.join(name))
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Task::parse()).await else {
        return ExitCode::SUCCESS;
    };
    eprintln!("Error: {error:#}");
    ExitCode::FAILURE
}

async fn run(task: Task) -> Result<()> {
    drover_cluster::clean_up_on_signal()?;
    match task {
        Task::Demo { keep: false, local } => demo::run(local).await,
        Task::Demo { keep: true, local } => background_cluster::up(local, Contents::Demo).await,
        Task::Test { local, args } => test::all(local, &args),
        Task::E2e(e2e) => e2e.run().await,
        Task::Faults(faults) => faults.run().await,
        Task::Upgrade(upgrade) => upgrade.run().await,
        Task::Crds { check } => crds::run(check),
        Task::Cluster(ClusterTask::Up { tutorial, local }) => {
            let contents = if tutorial {
                Contents::Images
            } else {
                Contents::Crds
            };
            background_cluster::up(local, contents).await
        }
        Task::Cluster(ClusterTask::Down) => background_cluster::down().await,
        Task::Charts { check } => charts::run(check),
        Task::Demand { check } => demand::run(check),
        Task::Reference { check } => reference::run(check),
        Task::Book => book::run().await,
        Task::Images(images) => images.run().await,
        Task::Manifests(manifests) => manifests.run().await,
        Task::Archive => release::archive().await,
        Task::Release(task) => task.run().await,
        Task::Bench { args } => {
            let mut bench = drover_e2e::binaries::cargo(&[
                "run",
                "--profile=bench",
                "--bin=drover-bench",
                "--",
            ]);
            Err(bench.args(args).exec()).context("cannot run cargo")
        }
        Task::Keeper(keeper) => keeper.run().await,
    }
}

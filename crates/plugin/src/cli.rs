//! The command line. The doc comments in this module are the help text.
//!
//! The commands act on Drover's custom resources, which [`Kind`](crate::kind::Kind) describes. For
//! example, a BatchSandbox runs isolated pods, a CollaSet runs pods that are updated in place, and
//! a RadixBatch runs a list of jobs.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::connection::Connection;

/// Shows why Drover's objects are not ready, waits for them, and pauses, resumes, stops or restarts
/// them.
#[derive(Parser)]
#[command(
    name = "kubectl-drover",
    bin_name = "kubectl drover",
    version,
    args_override_self = true
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// The output format, instead of text
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub(crate) output: Option<Format>,
    /// List the objects of all namespaces
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Json,
    Yaml,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List objects with their health, or show one object's root cause and its descendants
    Status {
        /// A kind to list, or one object
        #[arg(value_name = "KIND[/NAME]")]
        kind: Option<String>,
        /// The name, if it was not given with the kind
        name: Option<String>,
    },
    /// Wait until a rollout, batch or pool is done; fail with the root cause if it stalls
    Wait {
        #[command(flatten)]
        object: ObjectArgs,
        /// Give up after this long, such as 90s or 5m; 0 means no timeout
        #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration)]
        timeout: Duration,
    },
    /// Assess the health of manifests, without a cluster
    Health {
        /// A YAML or JSON file, or - for standard input; can be repeated
        #[arg(short, long, value_name = "FILE", required = true)]
        filename: Vec<PathBuf>,
    },
    /// Save a BatchSandbox's files and stop its pod, or pause a CollaSet's scaling and updates
    Pause(ObjectArgs),
    /// Resume a paused BatchSandbox or CollaSet
    Resume(ObjectArgs),
    /// Stop the unfinished jobs of a RadixBatch
    Stop(JobArgs),
    /// Run the jobs of a RadixBatch again
    Restart {
        #[command(flatten)]
        jobs: JobArgs,
        /// Only the jobs that have failed
        #[arg(long)]
        failed: bool,
    },
    /// Print a shell's completion script for kubectl-drover
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct ObjectArgs {
    /// The object
    #[arg(value_name = "KIND/NAME")]
    pub(crate) kind: String,
    /// The name, if it was not given with the kind
    pub(crate) name: Option<String>,
}

#[derive(Args)]
pub(crate) struct JobArgs {
    #[command(flatten)]
    pub(crate) batch: ObjectArgs,
    /// Only this job; can be repeated
    #[arg(long = "job", value_name = "NAME", value_delimiter = ',')]
    pub(crate) names: Vec<String>,
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text
        .parse::<kube::core::Duration>()
        .ok()
        .filter(|duration| !duration.is_negative());
    parsed
        .map(Into::into)
        .ok_or("expected a duration such as 90s, 5m or 1h30m")
}

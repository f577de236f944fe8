//! The command line. The doc comments in this module are the help text.
//!
//! The commands act on Drover's custom resources, which [`Kind`](crate::kind::Kind) describes. For
//! example, a BatchSandbox runs isolated pods, a CollaSet runs pods that are updated in place, and
//! a RadixBatch runs a list of jobs.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use drover_api::batch::MAX_ITEMS;

use crate::{connection::Connection, items::FileFormat};

/// Shows why Drover's objects are not ready, waits for them, and pauses, resumes, stops or restarts
/// them. Runs batches, and prints their results and logs.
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
    pub(crate) output: Option<Output>,
    /// List the objects of all namespaces
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Clone, Copy, Eq, PartialEq, ValueEnum)]
pub(crate) enum Output {
    Json,
    Yaml,
    /// Only for results
    Csv,
}

/// The output formats that suit any value.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Format {
    Json,
    Yaml,
}

impl Output {
    pub(crate) fn format(self) -> Option<Format> {
        match self {
            Self::Json => Some(Format::Json),
            Self::Yaml => Some(Format::Yaml),
            Self::Csv => None,
        }
    }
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
        /// Show only the failed jobs of a RadixBatch
        #[arg(long)]
        failed: bool,
    },
    /// Wait until a rollout, batch or pool is done; fail with the root cause if it stalls
    Wait {
        #[command(flatten)]
        object: ObjectArgs,
        /// Give up after this long, such as 90s or 5m; 0 means no timeout
        #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration)]
        timeout: Duration,
        /// Succeed once all jobs of a RadixBatch have finished, even if some failed or were stopped
        #[arg(long)]
        allow_failures: bool,
    },
    /// Create a RadixBatch with a job for each row or line of a file
    Run(Box<RunArgs>),
    /// Print the item and the result of each job of a RadixBatch
    Results {
        #[command(flatten)]
        batch: ObjectArgs,
        /// Only the jobs that have failed
        #[arg(long)]
        failed: bool,
    },
    /// Print the logs of a RadixBatch's jobs, the latest attempt first
    Logs(LogsArgs),
    /// Assess the health of manifests, without a cluster
    Health {
        /// A YAML or JSON file, or - for standard input; can be repeated
        #[arg(short, long, value_name = "FILE", required = true)]
        filename: Vec<PathBuf>,
    },
    /// Save a BatchSandbox's files and stop its pod, pause a CollaSet's scaling and updates, or let a
    /// RadixBatch start no more jobs
    Pause(ObjectArgs),
    /// Resume a paused BatchSandbox, CollaSet or RadixBatch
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
        /// Only the jobs that were stopped; with --failed, both kinds
        #[arg(long)]
        stopped: bool,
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
    /// Only this job, or in an array this index or a range such as 17-20; can be repeated
    #[arg(long = "job", value_name = "NAME", value_delimiter = ',')]
    pub(crate) names: Vec<String>,
}

#[derive(Args)]
pub(crate) struct LogsArgs {
    #[command(flatten)]
    pub(crate) batch: ObjectArgs,
    /// This job, or in an array this index
    #[arg(long, value_name = "NAME", required_unless_present = "failed")]
    pub(crate) job: Option<String>,
    /// Each job that has failed
    #[arg(long, conflicts_with = "job")]
    pub(crate) failed: bool,
    /// Only the last lines of each attempt [default: all, or 20 with --failed]
    #[arg(long, value_name = "LINES")]
    pub(crate) tail: Option<u32>,
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// The batch's name [default: the file's, with a suffix]
    pub(crate) name: Option<String>,
    /// The image of the jobs' container
    #[arg(long)]
    pub(crate) image: String,
    /// A CSV, JSON Lines or text file with the items, or - for standard input
    #[arg(long, value_name = "FILE", required_unless_present = "count")]
    pub(crate) from: Option<PathBuf>,
    /// The number of items, instead of a file. Each item is its index
    #[arg(long, value_name = "N", conflicts_with = "from", value_parser = value_parser!(u32).range(1..=i64::from(MAX_ITEMS)))]
    pub(crate) count: Option<u32>,
    /// The file's format [default: by its extension]
    #[arg(long)]
    pub(crate) format: Option<FileFormat>,
    /// The character between the fields of a CSV file, or `tab` [default: whichever of , ; tab and | fits]
    #[arg(long, value_name = "CHARACTER", value_parser = delimiter)]
    pub(crate) delimiter: Option<u8>,
    /// The names of the columns of a CSV file that has no header
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub(crate) columns: Vec<String>,
    /// Take the first row of a CSV file as its header, even if it has numbers or URLs
    #[arg(long, conflicts_with = "columns")]
    pub(crate) header: bool,
    /// Give each job this many items
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_ITEMS)))]
    pub(crate) items_per_job: Option<u32>,
    /// The most jobs that run at once [default: 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub(crate) max_parallel: Option<u32>,
    /// How often a failed job is tried again
    #[arg(long, value_name = "N", default_value = "3")]
    pub(crate) retries: u16,
    /// The delay before the first retry, which then doubles [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) retry_delay: Option<Duration>,
    /// Start no more jobs once more than this number or percentage of the items have failed
    #[arg(long, value_name = "N")]
    pub(crate) max_failed: Option<String>,
    /// Run this many jobs first, and the others only if those succeed
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100))]
    pub(crate) trial: Option<u32>,
    /// Start only once this batch is complete; can be repeated
    #[arg(long, value_name = "BATCH")]
    pub(crate) after: Vec<String>,
    /// The CPU that each job requests, such as 500m
    #[arg(long, value_name = "QUANTITY")]
    pub(crate) cpu: Option<String>,
    /// The memory that each job gets, such as 256Mi
    #[arg(long, value_name = "QUANTITY")]
    pub(crate) memory: Option<String>,
    /// Give a job that runs out of memory more, up to this
    #[arg(long, value_name = "QUANTITY", requires = "memory")]
    pub(crate) max_memory: Option<String>,
    /// Wait for the batch, as the wait command does
    #[arg(long, conflicts_with = "dry_run")]
    pub(crate) wait: bool,
    /// Create nothing, and use no cluster. With -o, print the objects
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// The container's command [default: the image's]
    #[arg(last = true)]
    pub(crate) command: Vec<String>,
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [character] => Ok(*character),
        _ => Err("expected one ASCII character, or tab"),
    }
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

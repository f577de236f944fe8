//! The command line. The doc comments in this module are the help text.
//!
//! The commands act on Drover's custom resources, which [`Kind`](crate::kind::Kind) describes. For
//! example, a BatchSandbox runs isolated pods, a CollaSet runs pods that are updated in place, and
//! a RadixBatch runs a list of jobs.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use drover_api::batch::MAX_ITEMS;

use crate::{connection::Connection, controller::Controller, items::FileFormat};

/// Shows why Drover's objects are not ready, waits for them, and pauses, resumes, stops or restarts
/// them. Runs batches, prints results and logs, forks or enters sandboxes, and drives the rollouts of
/// CollaSets.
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
    Status(StatusArgs),
    /// Check the installation: versions, leaders, permissions, CRDs, and original controllers that still run
    Check {
        /// The controllers that must be installed [default: those that are]
        #[arg(value_name = "CONTROLLER")]
        controllers: Vec<Controller>,
        /// Check only the installation that this Helm release has made
        #[arg(long, value_name = "NAME")]
        release: Option<String>,
    },
    /// Wait until a rollout, batch or pool is done; fail with the root cause if it stalls
    Wait {
        #[command(flatten)]
        object: ObjectArgs,
        /// Give up after this long, such as 90s or 5m; 0 means no timeout
        #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration)]
        timeout: Duration,
        /// Succeed once all jobs or tasks have finished, even if some failed or were stopped
        #[arg(long)]
        allow_failures: bool,
    },
    /// Create a RadixBatch with a job for each row or line of a file
    Run(Box<RunArgs>),
    /// Print the item and the result of each job of a RadixBatch, or the output of each task of a BatchSandbox
    Results {
        #[command(flatten)]
        object: ObjectArgs,
        /// Only the jobs or tasks that have failed
        #[arg(long)]
        failed: bool,
    },
    /// Print the logs of a RadixBatch's jobs, of a BatchSandbox's task or pod, or of a CollaSet's pods
    Logs(LogsArgs),
    /// Run a command in a pod of a BatchSandbox
    Exec(ExecArgs),
    /// Copy files to or from a pod of a BatchSandbox
    Cp(CpArgs),
    /// Forward local ports to a pod of a BatchSandbox
    PortForward(PortForwardArgs),
    /// Create a BatchSandbox whose pods start with the files of another
    Fork(ForkArgs),
    /// Claim a pod of a pool, wait for it, and print its address
    Claim(ClaimArgs),
    /// Assess the health of saved objects by their status, without a cluster. It does not validate a spec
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
    /// Run the jobs of a RadixBatch or the failed tasks of a BatchSandbox again, or restart a CollaSet's pods
    Restart {
        #[command(flatten)]
        jobs: JobArgs,
        /// Only the jobs or tasks that have failed
        #[arg(long)]
        failed: bool,
        /// Only the jobs that were stopped; with --failed, both kinds
        #[arg(long)]
        stopped: bool,
    },
    /// List the revisions of a CollaSet, or print the template of one
    History {
        #[command(flatten)]
        object: ObjectArgs,
        /// Print the pod template of the revision with this number
        #[arg(long, value_name = "N")]
        revision: Option<u64>,
    },
    /// Give a CollaSet the pod template of an earlier revision
    Undo {
        #[command(flatten)]
        object: ObjectArgs,
        /// The revision's number [default: during a rollout the current revision, else the previous one]
        #[arg(long, value_name = "N")]
        to_revision: Option<u64>,
    },
    /// Change a field of a CollaSet
    #[command(subcommand)]
    Set(SetCommand),
    /// End the wait of the current step of a CollaSet's rollout
    Promote(ObjectArgs),
    /// Send the updated pods of a CollaSet back to the current revision, without changing the spec
    Abort(ObjectArgs),
    /// Start a CollaSet's rollout again after it was rolled back
    Retry(ObjectArgs),
    /// Show what applying a manifest would do to each pod and PVC of its CollaSets
    Plan(PlanArgs),
    /// Print the CollaSet for a Deployment or a StatefulSet, and the steps that move its pods there
    Convert {
        /// The Deployment or StatefulSet
        #[command(flatten)]
        object: ObjectArgs,
        /// Print only the steps, as a shell script that expects the CollaSet in NAME.yaml
        #[arg(long)]
        script: bool,
    },
    /// Print a shell's completion script for kubectl-drover
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub(crate) enum SetCommand {
    /// Change the images of containers
    Image {
        /// The CollaSet
        #[arg(id = "kind", value_name = "KIND/NAME")]
        object: String,
        /// The new images. The container * stands for all
        #[arg(value_name = "CONTAINER=IMAGE", required = true, value_parser = container_and_image)]
        images: Vec<(String, String)>,
    },
}

fn container_and_image(text: &str) -> Result<(String, String), &'static str> {
    let parts = text
        .split_once('=')
        .filter(|(container, image)| !container.is_empty() && !image.is_empty());
    parts
        .map(|(container, image)| (container.into(), image.into()))
        .ok_or("expected CONTAINER=IMAGE")
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    /// A kind to list, or one object
    #[arg(value_name = "KIND[/NAME]")]
    pub(crate) kind: Option<String>,
    /// The name, if it was not given with the kind
    pub(crate) name: Option<String>,
    /// Show only the failed jobs of a RadixBatch, or the failed tasks of a BatchSandbox
    #[arg(long)]
    pub(crate) failed: bool,
    /// Show a row for every child and task of one object, even if there are more than 20
    #[arg(long)]
    pub(crate) full: bool,
    /// Show one object again whenever it changes, until it is deleted
    #[arg(short, long)]
    pub(crate) watch: bool,
}

#[derive(Args)]
pub(crate) struct PlanArgs {
    /// A YAML or JSON file, or - for standard input; can be repeated
    #[arg(short, long, value_name = "FILE", required = true)]
    pub(crate) filename: Vec<PathBuf>,
    /// Predict kubectl apply --server-side
    #[arg(long)]
    pub(crate) server_side: bool,
    /// The controller's flag of this name, if it has been changed
    #[arg(long, value_name = "POLICY", default_value = "Patch", value_parser = ["Patch", "Recreate"])]
    pub(crate) default_claim_update_policy: String,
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
    pub(crate) object: ObjectArgs,
    /// This job, or in an array this index
    #[arg(long, value_name = "NAME")]
    pub(crate) job: Option<String>,
    /// The index of a sandbox's task or pod, or the instance ID of a set's pod [default: 0, or all pods of a set]
    #[arg(long, value_name = "N")]
    pub(crate) index: Option<usize>,
    /// Each job or task that has failed
    #[arg(long, conflicts_with_all = ["job", "index", "container", "follow"])]
    pub(crate) failed: bool,
    /// The log of this container of a sandbox's or a set's pod
    #[arg(short, long, value_name = "NAME")]
    pub(crate) container: Option<String>,
    /// Keep printing the log of a sandbox's or a set's pod
    #[arg(short, long)]
    pub(crate) follow: bool,
    /// The log of the previous run of a set's container, such as one that has crashed
    #[arg(short, long)]
    pub(crate) previous: bool,
    /// Only the last lines of each attempt [default: all, or 20 for the failed jobs of a batch]
    #[arg(long, value_name = "LINES")]
    pub(crate) tail: Option<u32>,
}

/// The choice of a sandbox's pod.
#[derive(Args)]
pub(crate) struct PodArgs {
    /// The pod with this index
    #[arg(long, value_name = "N", default_value = "0")]
    pub(crate) index: usize,
    /// How long to wait for the pod to start; 0 means no timeout
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub(crate) pod_running_timeout: Duration,
}

#[derive(Args)]
pub(crate) struct ExecArgs {
    /// The sandbox's name
    #[arg(id = "kind", value_name = "SANDBOX")]
    pub(crate) sandbox: String,
    #[command(flatten)]
    pub(crate) pod: PodArgs,
    /// The container [default: the pod's first]
    #[arg(short, long, value_name = "NAME")]
    pub(crate) container: Option<String>,
    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    pub(crate) stdin: bool,
    /// Standard input is a terminal
    #[arg(short, long)]
    pub(crate) tty: bool,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct CpArgs {
    /// A local path, or SANDBOX:PATH
    pub(crate) source: String,
    /// A local path, or SANDBOX:PATH
    pub(crate) destination: String,
    #[command(flatten)]
    pub(crate) pod: PodArgs,
    /// The container, which needs tar [default: the pod's first]
    #[arg(short, long, value_name = "NAME")]
    pub(crate) container: Option<String>,
}

#[derive(Args)]
pub(crate) struct PortForwardArgs {
    /// The sandbox's name
    #[arg(id = "kind", value_name = "SANDBOX")]
    pub(crate) sandbox: String,
    /// The ports
    #[arg(value_name = "[LOCAL:]REMOTE", required = true)]
    pub(crate) ports: Vec<String>,
    #[command(flatten)]
    pub(crate) pod: PodArgs,
    /// The local addresses to listen on [default: localhost]
    #[arg(long)]
    pub(crate) address: Vec<String>,
}

#[derive(Args)]
pub(crate) struct ForkArgs {
    /// The sandbox whose files are copied
    #[arg(id = "kind", value_name = "SANDBOX")]
    pub(crate) sandbox: String,
    /// The name of the new sandbox
    #[arg(value_name = "NEW_NAME")]
    pub(crate) name: String,
    /// The number of its pods, each with its own copy of the files
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(i32).range(1..))]
    pub(crate) replicas: i32,
    /// Also wait until the pods are ready
    #[arg(long)]
    pub(crate) wait: bool,
}

#[derive(Args)]
pub(crate) struct ClaimArgs {
    /// A CNPool, or the pool name in the label of other pods
    pub(crate) pool: String,
    /// The name of the CNClaim [default: the pool's, with a suffix]
    pub(crate) name: Option<String>,
    /// Give the claim a Service with this port, and print the Service's name instead of the pod's IP; can be repeated
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub(crate) port: Vec<u16>,
    /// The tenant that the pod is for
    #[arg(long, value_name = "NAME")]
    pub(crate) owner: Option<String>,
    /// End the claim this long after the command
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) expire_after: Option<Duration>,
    /// End the claim when its Lease has not been renewed for this long
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) lease: Option<Duration>,
    /// How long to wait for a pod before the claim is deleted; 0 waits without a limit
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub(crate) timeout: Duration,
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

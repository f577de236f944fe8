//! The flags that only this controller has. A flag keeps its name if the controller of OpenSandbox,
//! the project that defines this API, has it too. A commit Job is the Job that saves a snapshot's
//! images.

mod pod_patch;

use std::{collections::HashMap, num::NonZeroUsize, time::Duration};

use clap::{ArgAction, Args};
use drover_runtime::{parse_duration, parse_namespace};
use tracing::warn;

use self::pod_patch::PodPatch;
use crate::compat::flags::IgnoredFlags;

/// The sandbox controller's own flags.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// How many objects of a kind are reconciled at once, such as 'batchsandbox=32;pool=16' [default: the value of --max-concurrent-reconciles]
    #[arg(long, value_name = "KIND=N;...", value_parser = workers, help_heading = "Sandboxes")]
    concurrency: Option<Workers>,

    /// The namespace of the ConfigMap pool-assign-profiles, which sets how poolRef "*" chooses a Pool [default: none, so the built-in rules apply]
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAME", value_parser = parse_namespace, help_heading = "Sandboxes")]
    pub(crate) profiles_namespace: Option<String>,

    #[command(flatten)]
    pub(crate) nodes: drover_runtime::drain::NodeFlags,

    #[command(flatten)]
    pub(crate) keys: crate::signing_keys::KeyOptions,

    #[command(flatten)]
    pub(crate) snapshots: SnapshotOptions,

    #[command(flatten)]
    ignored: IgnoredFlags,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Snapshots")]
pub(crate) struct SnapshotOptions {
    /// Where the images of snapshots are pushed, such as registry.example.com/sandboxes [default: none, so snapshots are off]
    #[arg(long = "snapshot-registry", value_name = "HOST/PATH", default_value = "", hide_default_value = true, value_parser = registry)]
    pub(crate) registry: String,

    /// Allow plain HTTP and unverified TLS when connecting to the snapshot registry
    #[arg(
        long = "snapshot-registry-insecure",
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(crate) is_insecure: bool,

    /// Allow snapshots in a public repository, where a push needs credentials but anyone can pull
    #[arg(
        long = "snapshot-registry-allow-public",
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(crate) allows_public: bool,

    /// Never delete the images of a snapshot from the registry
    #[arg(
        long = "snapshot-keep-images",
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(crate) keeps_images: bool,

    /// The Secret with the credentials for pushing snapshots, in the commit Jobs' namespace [default: none]
    #[arg(
        long = "snapshot-push-secret",
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    pub(crate) push_secret: String,

    /// The image pull Secret that is added to resumed and forked pods, in each sandbox's namespace [default: none]
    #[arg(
        long = "resume-pull-secret",
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    pub(crate) pull_secret: String,

    /// The namespace of the commit Jobs, which take snapshots and mount the node's containerd socket [default: the controller's namespace]
    #[arg(long = "commit-job-namespace", value_name = "NAME", value_parser = parse_namespace)]
    pub(crate) job_namespace: Option<String>,

    /// Run each commit Job in its sandbox's namespace, unless --commit-job-namespace is given
    #[arg(
        long = "commit-job-in-sandbox-namespace",
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    is_in_sandbox_namespace: bool,

    /// A strategic merge patch for the pod of each commit Job. The pod's container is named "commit"
    #[arg(long = "commit-job-pod-patch", value_name = "JSON", value_parser = PodPatch::parse)]
    pub(crate) pod_patch: Option<PodPatch>,

    /// How long a commit Job may take to save and push a snapshot
    #[arg(long = "commit-job-timeout", value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    pub(crate) timeout: Duration,

    /// The image that the commit Jobs run: drover-image-committer, of the same release as the controller
    #[arg(
        long = "image-committer-image",
        value_name = "IMAGE",
        default_value = "image-committer:dev"
    )]
    pub(crate) committer_image: String,

    /// The path of containerd's socket on the nodes
    #[arg(
        long = "containerd-socket-path",
        value_name = "PATH",
        default_value = "/var/run/containerd/containerd.sock"
    )]
    pub(crate) socket: String,
}

impl SnapshotOptions {
    pub(crate) fn is_configured(&self) -> bool {
        !self.registry.is_empty()
    }

    /// Fills in the default of `job_namespace`. Afterwards, `None` means that each Job runs in its
    /// sandbox's namespace.
    pub(crate) fn with_own_namespace(&self, namespace: &str) -> Self {
        let mut options = self.clone();
        if !self.is_in_sandbox_namespace && self.job_namespace.is_none() {
            options.job_namespace = Some(namespace.to_owned());
        }
        options
    }

    /// Whether the registry's address is a loopback address, which would lead to the commit Job's
    /// own pod.
    fn is_registry_unreachable(&self) -> bool {
        let host = self.registry.split('/').next().unwrap_or_default();
        let is_loopback = host.split(':').next() == Some("localhost")
            || host.starts_with("127.")
            || host.starts_with("[::1]");
        is_loopback && !self.pod_patch.iter().any(PodPatch::uses_host_network)
    }
}

fn registry(text: &str) -> Result<String, &'static str> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-:/[]".contains(c);
    if text.contains("://") || !text.chars().all(is_legal) {
        return Err("expected the start of an image's name, with no scheme or credentials");
    }
    Ok(text.trim_end_matches('/').to_owned())
}

impl Options {
    /// The number of workers that `--concurrency` gives to the reconciler called `name`.
    pub(crate) fn workers(&self, name: &str) -> Option<NonZeroUsize> {
        self.concurrency.as_ref()?.get(name).copied()
    }

    pub(crate) fn log_warnings(&self) {
        if self.snapshots.is_registry_unreachable() {
            warn!(
                "--snapshot-registry is a loopback address, which a commit Job's pod cannot push to"
            );
        }
        if !self.ignored.0.is_empty() {
            let flags = self.ignored.0.join(" ");
            warn!(flags, "these flags of OpenSandbox have no effect");
        }
    }
}

/// The number of workers, by the name of the reconciler.
type Workers = HashMap<String, NonZeroUsize>;

fn workers(text: &str) -> Result<Workers, &'static str> {
    let entry = |entry: &str| {
        let (kind, count) = entry.split_once('=')?;
        let kind = kind.trim().to_lowercase();
        ["batchsandbox", "pool"]
            .contains(&&*kind)
            .then_some((kind, count.trim().parse().ok()?))
    };
    let entries = text.split(';').filter(|entry| !entry.trim().is_empty());
    entries
        .map(entry)
        .collect::<Option<_>>()
        .ok_or("expected batchsandbox=N, pool=N, or both with a semicolon between")
}

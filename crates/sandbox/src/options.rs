//! The flags that only this controller has. Those that OpenSandbox has too have its names.

use std::{num::NonZeroUsize, time::Duration};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use drover_runtime::{Manager, parse_duration, parse_namespace};
use tracing::warn;

use crate::snapshot::PodPatch;

/// The sandbox controller's own flags.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// Passes at once for single kinds, such as 'batchsandbox=32;pool=16'
    #[arg(long, value_name = "KIND=N;...", value_parser = workers, help_heading = "Sandboxes")]
    concurrency: Option<Workers>,

    /// The namespace of the ConfigMap pool-assign-profiles [default: none is read]
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAME", value_parser = parse_namespace, help_heading = "Sandboxes")]
    pub(crate) profiles_namespace: Option<String>,

    #[command(flatten)]
    pub(crate) keys: crate::signing_keys::KeyOptions,

    #[command(flatten)]
    pub(crate) snapshots: SnapshotOptions,

    #[command(flatten)]
    ignored: Ignored,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Snapshots")]
pub(crate) struct SnapshotOptions {
    /// Where snapshots are pushed, such as registry.example.com/sandboxes [default: none, so none can be made]
    #[arg(long = "snapshot-registry", value_name = "HOST/PATH", default_value = "", hide_default_value = true, value_parser = registry)]
    pub(crate) registry: String,

    /// Allow plain HTTP, and TLS that cannot be verified, for that registry
    #[arg(
        long = "snapshot-registry-insecure",
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(crate) is_insecure: bool,

    /// Allow a repository that needs credentials for a push, and lets anyone pull
    #[arg(
        long = "snapshot-registry-allow-public",
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set)]
    pub(crate) allows_public: bool,

    /// The Secret to push with, in the commit Job's namespace
    #[arg(
        long = "snapshot-push-secret",
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    pub(crate) push_secret: String,

    /// The Secret that a resumed pod pulls with, in the sandbox's namespace
    #[arg(
        long = "resume-pull-secret",
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    pub(crate) pull_secret: String,

    /// The namespace of the commit Jobs, which mount the node's containerd socket [default: the controller's]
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

    /// A strategic merge patch of the commit Job's pod, whose container is called commit
    #[arg(long = "commit-job-pod-patch", value_name = "JSON", value_parser = PodPatch::parse)]
    pub(crate) pod_patch: Option<PodPatch>,

    /// How long a commit Job may take
    #[arg(long = "commit-job-timeout", value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    pub(crate) timeout: Duration,

    /// The image of drover-image-committer
    #[arg(
        long = "image-committer-image",
        value_name = "IMAGE",
        default_value = "image-committer:dev"
    )]
    pub(crate) committer_image: String,

    /// containerd's socket on the nodes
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

    /// Fills in the default of `job_namespace`. After this, `None` there means each sandbox's namespace.
    pub(crate) fn with_own_namespace(mut self, namespace: &str) -> Self {
        if !self.is_in_sandbox_namespace {
            self.job_namespace
                .get_or_insert_with(|| namespace.to_owned());
        }
        self
    }

    /// Whether the registry's address means the commit Job's own pod.
    fn is_registry_unreachable(&self) -> bool {
        let host = self.registry.split('/').next().unwrap_or_default();
        (host.split(':').next() == Some("localhost")
            || host.starts_with("127.")
            || host.starts_with("[::1]"))
            && !self
                .pod_patch
                .as_ref()
                .is_some_and(PodPatch::uses_host_network)
    }
}

fn registry(text: &str) -> Result<String, &'static str> {
    let is_legal = !text.contains("://")
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-:/[]".contains(c));
    is_legal
        .then(|| text.trim_end_matches('/').to_owned())
        .ok_or("expected the start of an image's name, with no scheme or credentials")
}

impl Options {
    pub(crate) fn apply(&self, manager: &mut Manager) {
        for (kind, workers) in self.concurrency.iter().flatten() {
            manager.set_workers(kind, *workers);
        }
        if self.snapshots.is_registry_unreachable() {
            warn!(
                "--snapshot-registry is a loopback address, which a commit Job's pod cannot push to"
            );
        }
        if !self.ignored.0.is_empty() {
            warn!(
                flags = self.ignored.0.join(" "),
                "these flags of OpenSandbox have no effect"
            );
        }
    }
}

type Workers = Vec<(String, NonZeroUsize)>;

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

/// Those that were given of the flags that are accepted only so that existing manifests keep working.
#[derive(Clone, Debug)]
struct Ignored(Vec<&'static str>);

const IGNORED_SWITCHES: [&str; 6] = [
    "allow-weak-tls-keylengths",
    "enable-file-log",
    "enable-http2",
    "log-compress",
    "metrics-secure",
    "zap-devel",
];
const IGNORED_VALUES: [&str; 15] = [
    "expectation-timeout",
    "kube-client-burst",
    "kube-client-qps",
    "log-file-path",
    "log-max-age",
    "log-max-backups",
    "log-max-size",
    "metrics-cert-key",
    "metrics-cert-name",
    "metrics-cert-path",
    "webhook-cert-key",
    "webhook-cert-name",
    "webhook-cert-path",
    "zap-stacktrace-level",
    "zap-time-encoding",
];

impl Args for Ignored {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).hide(true);
        let switch = |name| {
            flag(name)
                .num_args(0..=1)
                .require_equals(true)
                .default_missing_value("true")
        };
        command
            .args(IGNORED_SWITCHES.map(switch))
            .args(IGNORED_VALUES.map(|name| flag(name).allow_negative_numbers(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Ignored {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_set = |name: &&str| {
            matches
                .get_one::<String>(name)
                .is_some_and(|value| value != "false")
        };
        Ok(Self(
            IGNORED_SWITCHES
                .into_iter()
                .chain(IGNORED_VALUES)
                .filter(is_set)
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|ignored| *self = ignored)
    }
}

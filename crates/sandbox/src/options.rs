//! The flags that only this controller has. Their names are OpenSandbox's.

use std::num::NonZeroUsize;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use drover_runtime::{Manager, parse_namespace};
use tracing::warn;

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
    ignored: Ignored,
}

impl Options {
    pub(crate) fn apply(&self, manager: &mut Manager) {
        for (kind, workers) in self.concurrency.iter().flatten() {
            manager.set_workers(kind, *workers);
        }
        if !self.ignored.0.is_empty() {
            warn!(flags = self.ignored.0.join(" "), "these flags of OpenSandbox have no effect");
        }
    }
}

type Workers = Vec<(String, NonZeroUsize)>;

fn workers(text: &str) -> Result<Workers, &'static str> {
    let entry = |entry: &str| {
        let (kind, count) = entry.split_once('=')?;
        let kind = kind.trim().to_lowercase();
        ["batchsandbox", "pool"].contains(&&*kind).then_some((kind, count.trim().parse().ok()?))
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
        let switch = |name| flag(name).num_args(0..=1).require_equals(true).default_missing_value("true");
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
        let is_set = |name: &&str| matches.get_one::<String>(name).is_some_and(|value| value != "false");
        Ok(Self(IGNORED_SWITCHES.into_iter().chain(IGNORED_VALUES).filter(is_set).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|ignored| *self = ignored)
    }
}

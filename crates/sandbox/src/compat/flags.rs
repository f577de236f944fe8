//! The flags that have no effect here, but that the controller of OpenSandbox, the project that
//! defines this API, has.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

/// The flags that were given, among those that are accepted only so that existing manifests keep
/// working.
#[derive(Clone, Debug)]
pub(crate) struct IgnoredFlags(pub(crate) Vec<&'static str>);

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

impl Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).hide(true);
        let switch = |name| {
            let switch = flag(name).num_args(0..=1).require_equals(true);
            switch.default_missing_value("true")
        };
        command
            .args(IGNORED_SWITCHES.map(switch))
            .args(IGNORED_VALUES.map(|name| flag(name).allow_negative_numbers(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let value = |name: &str| matches.get_one::<String>(name);
        let is_set = |name: &&str| value(name).is_some_and(|value| value != "false");
        let names = IGNORED_SWITCHES.into_iter().chain(IGNORED_VALUES);
        Ok(Self(names.filter(is_set).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|ignored| *self = ignored)
    }
}

//! The command-line flags that all controllers share.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgAction, Args, ValueEnum};
use kube::core::Selector;
use tracing::level_filters::LevelFilter;

use super::selector;
use crate::{Error, rate_limit::Rate};

/// The flags that every controller takes. Their names follow controller-runtime's.
#[derive(Args, Clone, Debug)]
// As in a Go program the last of two values wins, so a chart's `extraArgs` can override its flags.
#[command(about = None, long_about = None, args_override_self = true)]
pub struct Flags {
    /// The kubeconfig file [default: KUBECONFIG, the pod's service account, or ~/.kube/config]
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    pub(crate) context: Option<String>,

    /// Watch this namespace only [default: all]
    #[arg(long, value_name = "NAME", value_parser = parse_namespace, help_heading = "Cluster")]
    pub(crate) namespace: Option<String>,

    /// Act only on objects whose labels match, such as 'shard=a' or 'tier in (x,y),!legacy'. Their pods and other
    /// children do not need the labels [default: all objects]
    #[arg(long, value_name = "SELECTOR", value_parser = selector::parse, help_heading = "Cluster")]
    pub(crate) watch_label_selector: Option<Selector>,

    /// Log each write instead of sending it. The controller takes no Lease
    #[arg(
        long,
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set, help_heading = "Cluster")]
    pub(crate) dry_run: bool,

    /// How many objects of one kind to reconcile at once. One namespace gets at most three quarters of this number
    #[arg(long, value_name = "N", default_value = "16", help_heading = "Cluster")]
    pub(crate) max_concurrent_reconciles: NonZeroUsize,

    /// The most requests per second to send to the API server, or 0 for no limit. Watches and Lease requests do not count
    #[arg(long, value_name = "N", default_value = "0", value_parser = parse_qps, help_heading = "Cluster")]
    kube_api_qps: f64,

    /// How many requests may be sent at once before --kube-api-qps applies
    #[arg(long, value_name = "N", default_value = "30", help_heading = "Cluster")]
    kube_api_burst: NonZeroU32,

    /// Where to serve /metrics, over plain HTTP and without authentication. 0 turns the metrics off
    #[arg(
        long,
        value_name = "[HOST]:PORT",
        default_value = ":8080",
        help_heading = "Process"
    )]
    pub(crate) metrics_bind_address: String,

    /// Where to serve /healthz and /readyz. 0 turns them off
    #[arg(
        long,
        value_name = "[HOST]:PORT",
        default_value = ":8081",
        help_heading = "Process"
    )]
    pub(crate) health_probe_bind_address: String,

    /// The log level: error, warn, info, debug or trace. The level trace adds each request and the logs of libraries.
    /// A number is also accepted: 0 means info, and a higher number means debug
    #[arg(long, visible_alias = "log-level", value_name = "LEVEL", default_value = "info", value_parser = level, help_heading = "Process")]
    pub(crate) zap_log_level: LevelFilter,

    /// The format of the log, which goes to standard error
    #[arg(
        long,
        visible_alias = "log-format",
        value_name = "FORMAT",
        default_value = "console",
        help_heading = "Process"
    )]
    pub(crate) zap_encoder: Encoder,

    /// How long running reconciles may take to finish after SIGTERM or SIGINT
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = parse_duration, help_heading = "Process")]
    pub(crate) graceful_shutdown_timeout: Duration,

    /// Act only while holding a Lease, so that several replicas can run
    #[arg(
        long,
        value_name = "BOOL",
        default_value = "false",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, require_equals = true, action = ArgAction::Set, help_heading = "Leader election")]
    pub(crate) leader_elect: bool,

    /// The Lease's name [default: the program's name, or 2fa1c467.opensandbox.io for drover-sandbox. A shard adds
    /// a suffix]
    #[arg(long, value_name = "NAME", help_heading = "Leader election")]
    pub(crate) leader_election_id: Option<String>,

    /// The Lease's namespace [default: --namespace, or else the namespace of the pod or the kubeconfig context]
    #[arg(long, value_name = "NAME", value_parser = parse_namespace, help_heading = "Leader election")]
    pub(crate) leader_election_namespace: Option<String>,

    /// How long after the last renewal of the Lease a standby replica takes over
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_duration, help_heading = "Leader election")]
    pub(crate) leader_election_lease_duration: Duration,

    /// How long the leader keeps working without a successful renewal of the Lease, before it exits
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration, help_heading = "Leader election")]
    pub(crate) leader_election_renew_deadline: Duration,

    /// The time between renewals of the Lease
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration, help_heading = "Leader election")]
    pub(crate) leader_election_retry_period: Duration,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Encoder {
    #[value(alias = "text")]
    Console,
    Json,
}

impl Flags {
    /// The rate limit of the client, if it has one.
    pub(super) fn client_rate(&self) -> Option<Rate> {
        let interval = Duration::try_from_secs_f64(self.kube_api_qps.recip()).ok()?;
        Some(Rate {
            burst: self.kube_api_burst.get(),
            interval,
        })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let rising = [
            Duration::ZERO,
            self.leader_election_retry_period,
            self.leader_election_renew_deadline,
            self.leader_election_lease_duration,
        ];
        if rising.is_sorted_by(|shorter, longer| shorter < longer) {
            return Ok(());
        }
        let rule = "--leader-election-retry-period must be above 0 and below --leader-election-renew-deadline, \
                    and that below --leader-election-lease-duration";
        Err(Error::Flags(rule.into()))
    }
}

/// Reads a duration as Go writes it. For clap's `value_parser`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<kube::core::Duration>() {
        Ok(parsed)
            if !parsed.is_negative() && Duration::from(parsed) < Duration::from_hours(24) =>
        {
            Ok(parsed.into())
        }
        _ => Err("expected a duration under a day, such as 500ms, 15s or 1m30s"),
    }
}

fn parse_qps(text: &str) -> Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(qps) if qps == 0.0 || (1.0..=1e6).contains(&qps) => Ok(qps),
        _ => Err("expected 0 for no limit, or a number from 1 to 1000000"),
    }
}

fn level(text: &str) -> Result<LevelFilter, &'static str> {
    const EXPECTED: &str = "expected error, warn, info, debug, trace or a number";
    match (text, text.parse::<u8>()) {
        (_, Ok(0)) => Ok(LevelFilter::INFO),
        (_, Ok(_)) => Ok(LevelFilter::DEBUG),
        ("panic", _) => Ok(LevelFilter::ERROR),
        ("error" | "warn" | "info" | "debug" | "trace", _) => text.parse().map_err(|_| EXPECTED),
        _ => Err(EXPECTED),
    }
}

/// Checks the name of a namespace. For clap's `value_parser`.
pub fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let legal = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&text.len()) && text.chars().all(legal) {
        return Ok(text.to_owned());
    }
    Err("expected one namespace's name: up to 63 lower-case letters, digits and dashes")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        flags: Flags,
    }

    fn parse(args: &[&str]) -> Result<Flags, clap::Error> {
        Cli::try_parse_from(["controller"].iter().chain(args)).map(|cli| cli.flags)
    }

    #[test]
    fn flags_are_taken_as_go_programs_take_them() {
        assert!(!parse(&[]).unwrap().leader_elect);
        assert!(parse(&["--leader-elect"]).unwrap().leader_elect);
        assert!(!parse(&["--leader-elect=false"]).unwrap().leader_elect);
        assert!(
            !parse(&["--leader-elect", "--leader-elect=false"])
                .unwrap()
                .leader_elect
        );
        let flags = parse(&[
            "--zap-log-level=3",
            "--leader-election-lease-duration=1m30s",
        ])
        .unwrap();
        assert_eq!(flags.zap_log_level, LevelFilter::DEBUG);
        assert_eq!(
            flags.leader_election_lease_duration,
            Duration::from_secs(90)
        );
    }

    #[test]
    fn the_client_has_no_rate_limit_by_default() {
        assert!(parse(&[]).unwrap().client_rate().is_none());
        let rate = parse(&["--kube-api-qps=2.5"])
            .unwrap()
            .client_rate()
            .unwrap();
        assert_eq!(
            (rate.burst, rate.interval),
            (30, Duration::from_millis(400))
        );
    }

    #[test]
    fn values_that_cannot_work_are_refused() {
        for bad in [
            "--namespace=a,b",
            "--graceful-shutdown-timeout=-1s",
            "--max-concurrent-reconciles=0",
            "--kube-api-qps=-1",
            "--kube-api-qps=NaN",
            "--kube-api-burst=0",
            "--graceful-shutdown-timeout=PT1S",
        ] {
            assert!(parse(&[bad]).is_err(), "{bad}");
        }
        assert!(parse(&[]).unwrap().check().is_ok());
        assert!(
            parse(&["--leader-election-renew-deadline=15s"])
                .unwrap()
                .check()
                .is_err()
        );
    }
}

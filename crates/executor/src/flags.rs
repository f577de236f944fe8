//! The command line. It is parsed by the rules of Go's `flag` package, so that manifests written
//! for OpenSandbox's task executor, the Go program that this one replaces, keep working.

use std::{env, ffi::OsString, iter, net::SocketAddr, path::PathBuf};

use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};

use crate::listen;

const SIDECAR_VARIABLE: &str = "ENABLE_SIDECAR_MODE";
const IGNORED_HEADING: &str =
    "Accepted for OpenSandbox's manifests, with no effect (logs go to standard error)";

/// Runs a sandbox's task inside its pod, behind an HTTP API.
///
/// With DROVER_EXECUTOR_PUBLIC_KEY and DROVER_POD_UID in its environment, it serves only calls that
/// the sandbox controller has signed for this pod. Without them it serves anyone.
#[derive(Debug, Parser)]
#[command(name = "drover-task-executor", version, args_override_self = true)]
#[command(after_help = "Flags take one dash or two, and win over the environment.")]
pub struct Flags {
    /// The directory for the state and output of tasks. Use it for nothing else [default:
    /// /var/lib/sandbox/tasks, or a temporary directory if that is not writable]
    #[arg(long, env = "DATA_DIR", value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,

    /// The address of the HTTP API. With 0.0.0.0 or no IP, the executor listens on all IPv4 and
    /// IPv6 addresses
    #[arg(
        long,
        env = "LISTEN_ADDR",
        value_name = "[IP]:PORT",
        default_value = "0.0.0.0:5758"
    )]
    #[arg(value_parser = listen::parse)]
    pub(crate) listen_addr: SocketAddr,

    /// Run tasks in the pod's main container, through nsenter, instead of in the executor's own
    #[arg(long, env = SIDECAR_VARIABLE, value_name = "BOOL", default_value = "false", value_parser = parse_go_bool)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", action = ArgAction::Set)]
    pub(crate) enable_sidecar_mode: bool,

    /// In sidecar mode, run tasks in the container whose variable SANDBOX_MAIN_CONTAINER has this
    /// value
    #[arg(
        long,
        env = "MAIN_CONTAINER_NAME",
        value_name = "NAME",
        default_value = "main"
    )]
    pub(crate) main_container_name: String,

    #[arg(long, value_name = "FILE", help_heading = IGNORED_HEADING)]
    cri_socket: Option<OsString>,
    #[arg(long, value_name = "DIR", help_heading = IGNORED_HEADING)]
    log_dir: Option<OsString>,
    #[arg(long, value_name = "MB", help_heading = IGNORED_HEADING)]
    log_max_size: Option<i64>,
    #[arg(long, value_name = "N", help_heading = IGNORED_HEADING)]
    log_max_backups: Option<i64>,
    #[arg(long, value_name = "DAYS", help_heading = IGNORED_HEADING)]
    log_max_age: Option<i64>,

    /// The first argument that is not a flag, and all arguments after it.
    #[arg(skip)]
    pub(crate) ignored: Vec<OsString>,
}

impl Flags {
    /// Parses this process's arguments and environment. The process exits on a usage error and
    /// after `--help`.
    pub fn read() -> Self {
        let command = Self::command().mut_args(ignore_unset_variable);
        let (args, ignored) = normalize_flags(&command, env::args_os());
        let flags = Self::from_arg_matches(&command.get_matches_from(args));
        Self {
            ignored,
            ..flags.unwrap_or_else(|error| error.exit())
        }
    }
}

/// Detaches a flag from its environment variable if the variable counts as unset. As in
/// OpenSandbox, an empty variable is unset, and only `true` turns sidecar mode on.
fn ignore_unset_variable(flag: Arg) -> Arg {
    let is_unset = flag.get_env().is_some_and(|name| {
        env::var_os(name)
            .is_some_and(|value| value.is_empty() || (name == SIDECAR_VARIABLE && value != "true"))
    });
    if is_unset { flag.env(None) } else { flag }
}

/// Rewrites `-flag value` as `--flag=value`, so that a value is never mistaken for a flag. The
/// flags end at the first non-flag or after `--`. Returns the flags and the remaining arguments.
fn normalize_flags(
    command: &clap::Command,
    mut args: impl Iterator<Item = OsString>,
) -> (Vec<OsString>, Vec<OsString>) {
    let mut rewritten = Vec::from_iter(args.next());
    while let Some(arg) = args.next() {
        let bytes = arg.as_encoded_bytes();
        match bytes {
            b"--" => break,
            [b'-', _, ..] => {}
            _ => return (rewritten, iter::once(arg).chain(args).collect()),
        }
        let one_dash = matches!(bytes, [b'-', second, _, ..] if *second != b'-');
        let mut flag = OsString::from(if one_dash { "-" } else { "" });
        flag.push(arg);
        let name = flag.to_str().and_then(|flag| flag.strip_prefix("--"));
        let takes_value = name.is_some()
            && command
                .get_arguments()
                .any(|known| known.get_long() == name && !known.is_require_equals_set());
        if takes_value && let Some(value) = args.next() {
            flag.push("=");
            flag.push(value);
        }
        rewritten.push(flag);
    }
    (rewritten, args.collect())
}

fn parse_go_bool(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("expected true or false"),
    }
}

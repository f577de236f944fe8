//! What can go wrong: for the executor, for a request, and for a task's start.

use std::{io, net::SocketAddr, path::PathBuf};

use crate::signature::{KEY_LENGTH, NoRandomness, POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE};

/// The most bytes of a caller's text that an error quotes.
const QUOTE_LIMIT: usize = 256;

/// The start of a text that a caller has sent, for an error or the log.
pub(crate) fn excerpt(text: &str) -> String {
    if text.len() <= QUOTE_LIMIT {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(QUOTE_LIMIT - 3)])
}

/// Why the executor cannot run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address is taken, or not this machine's.
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    /// The data directory cannot be made or read.
    #[error("cannot use the data directory {}", .0.display())]
    DataDir(PathBuf, #[source] io::Error),
    /// No data directory was named, and none of the usual places can be written.
    #[error("cannot write in any of {0}; mount a volume at one of them, or set DATA_DIR")]
    NoDataDir(String),
    /// The executor was given a key that is none.
    #[error("{PUBLIC_KEY_VARIABLE} is not {KEY_LENGTH} bytes in URL-safe base64 without padding")]
    PublicKey,
    /// The executor was given a key, but not the pod that calls must be signed for.
    #[error("{PUBLIC_KEY_VARIABLE} is set, so {POD_UID_VARIABLE} must be too")]
    PodUid,
    /// Without random numbers, a call could be replayed after a restart.
    #[error(transparent)]
    Random(#[from] NoRandomness),
    /// Without it, a task's processes cannot be told from others.
    #[error("/proc is not mounted for this PID namespace")]
    Proc,
    /// The kernel refused a signal handler.
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
}

/// Why a task was not taken on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(
        "a name must be that of one directory: up to 255 bytes, no '/' or NUL, and not '.' or '..'"
    )]
    Name,
    #[error("it already exists")]
    Duplicate,
    #[error("task {0:?} is still running, and only one may run at a time")]
    Busy(String),
    #[error("{0} tasks are stored, which is the limit; delete some")]
    Full(usize),
    #[error(transparent)]
    Start(#[from] StartError),
}

/// Why a task cannot start. These reach the log, the data directory and a sandbox's status, so none quotes
/// an argument or a variable's value.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error("the task has no process")]
    NoProcess,
    #[error("the command is empty")]
    NoCommand,
    #[error("{0} holds a NUL byte")]
    Nul(&'static str),
    #[error("{0:?} cannot be the name of an environment variable")]
    VariableName(String),
    #[error("environment variable {0:?} uses valueFrom, which tasks do not support")]
    ValueFrom(String),
    #[error("cannot enter workingDir {0:?}: {1}")]
    WorkingDir(String, io::Error),
    #[error("program {0:?} was not found")]
    NotFound(String),
    #[error("program {0:?} is not executable")]
    NotExecutable(String),
    #[error(
        "no process has {0} in its environment; sidecar mode needs shareProcessNamespace and privilege"
    )]
    NoMainProcess(String),
    #[error("cannot run /bin/sh: {0}")]
    Shell(io::Error),
    #[error("cannot write the task's files: {0}")]
    Files(io::Error),
}

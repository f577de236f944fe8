//! The errors of the executor's start-up, and of creating and starting a task. A task is a command
//! that the executor runs for the sandbox controller.

use std::{io, net::SocketAddr, path::PathBuf};

use crate::signature::{KEY_LENGTH, POD_UID_VARIABLE, PUBLIC_KEY_VARIABLE, RandomError};

/// The maximum number of bytes of a client's text that an error quotes.
const QUOTE_LIMIT: usize = 256;

/// Truncates a client's text for use in an error or in the log.
pub(crate) fn excerpt(text: &str) -> String {
    if text.len() <= QUOTE_LIMIT {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(QUOTE_LIMIT - 3)])
}

/// An error that keeps the executor from running.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address is in use, or does not belong to this machine.
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    /// The data directory cannot be created or read.
    #[error("cannot use the data directory {}", .0.display())]
    DataDir(PathBuf, #[source] io::Error),
    /// No data directory was configured, and none of the default locations is writable.
    #[error("cannot write in any of {0}; mount a volume at one of them, or set DATA_DIR")]
    NoDataDir(String),
    /// The public key is malformed.
    #[error("{PUBLIC_KEY_VARIABLE} is not {KEY_LENGTH} bytes in URL-safe base64 without padding")]
    PublicKey,
    /// A public key is set, but the UID of the pod, for which requests must be signed, is not.
    #[error("{PUBLIC_KEY_VARIABLE} is set, so {POD_UID_VARIABLE} must be too")]
    PodUid,
    /// No random numbers are available. Without them, a request could be replayed after a restart.
    #[error(transparent)]
    Random(#[from] RandomError),
    /// /proc is not usable. Without it, a task's processes cannot be distinguished from others.
    #[error("/proc is not mounted for this PID namespace")]
    Proc,
    /// A signal handler could not be installed.
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
}

/// The reason why a task was not created.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CreateError {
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

/// The reason why a task cannot start. These errors reach the log, the data directory and a
/// sandbox's status, so they never quote an argument or a variable's value.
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

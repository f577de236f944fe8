//! What can go wrong: for the executor, for a request, and for a task's start.

use std::{io, net::SocketAddr, path::PathBuf};

/// Why the executor cannot run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address is taken, or not this machine's.
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    /// The data directory cannot be made or read.
    #[error("cannot use the data directory {}", .0.display())]
    DataDir(PathBuf, #[source] io::Error),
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
    #[error("a name must be that of one directory: up to 255 bytes, no '/' or NUL, and not '.' or '..'")]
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

/// Why a task cannot start. These reach a sandbox's status, so none quotes a variable's value.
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
    #[error("no process has {0} in its environment; sidecar mode needs shareProcessNamespace and privilege")]
    NoMainProcess(String),
    #[error("cannot run /bin/sh: {0}")]
    Shell(io::Error),
    #[error("cannot write the task's files: {0}")]
    Files(io::Error),
}

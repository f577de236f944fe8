//! Runs kubectl, for the commands that open a stream to a pod.

use std::{ffi::OsString, process::ExitStatus};

use clap::{ArgMatches, Args, parser::ValueSource};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use crate::{connection::Connection, error::Error};

/// The connection flags that the user has given, to be passed on.
pub(crate) struct Kubectl(Vec<OsString>);

impl Kubectl {
    pub(crate) fn new(arguments: &ArgMatches) -> Self {
        let mut flags = Vec::new();
        for flag in Connection::augment_args(clap::Command::new("")).get_arguments() {
            let (id, Some(long)) = (flag.get_id().as_str(), flag.get_long()) else {
                continue;
            };
            if arguments.value_source(id) == Some(ValueSource::CommandLine) {
                for value in arguments.get_raw(id).into_iter().flatten() {
                    flags.push(OsString::from_iter([format!("--{long}=").as_ref(), value]));
                }
            }
        }
        Self(flags)
    }

    /// Runs `kubectl command arguments` on this process's terminal. kubectl ends when this process is told to.
    pub(crate) async fn run(&self, command: &str, arguments: &[String]) -> Result<(), Error> {
        let mut terminated = signal(SignalKind::terminate()).map_err(Error::Start)?;
        let mut kubectl = Command::new("kubectl");
        kubectl
            .arg(command)
            .args(&self.0)
            .args(arguments)
            .kill_on_drop(true);
        let code =
            |status: ExitStatus| status.code().and_then(|it| it.try_into().ok()).unwrap_or(1);
        tokio::select! {
            status = kubectl.status() => match code(status.map_err(Error::NoKubectl)?) {
                0 => Ok(()),
                code => Err(Error::KubectlFailed(code)),
            },
            _ = terminated.recv() => Err(Error::KubectlFailed(1)),
        }
    }
}

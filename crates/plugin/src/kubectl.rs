//! Runs kubectl, for the commands that open a stream to a pod, and for `plan`.

use std::{
    ffi::OsString,
    process::{ExitStatus, Stdio},
};

use clap::{ArgMatches, Args, parser::ValueSource};
use tokio::{
    io::AsyncWriteExt,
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

    fn command(&self, command: &str, arguments: &[String]) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl
            .arg(command)
            .args(&self.0)
            .args(arguments)
            .kill_on_drop(true);
        kubectl
    }

    /// Runs `kubectl command arguments` on this process's terminal. kubectl ends when this process is told to.
    pub(crate) async fn run(&self, command: &str, arguments: &[String]) -> Result<(), Error> {
        let mut terminated = signal(SignalKind::terminate()).map_err(Error::Start)?;
        let mut kubectl = self.command(command, arguments);
        tokio::select! {
            status = kubectl.status() => check(status.map_err(Error::NoKubectl)?),
            _ = terminated.recv() => Err(Error::KubectlFailed(1)),
        }
    }

    /// Runs `kubectl command arguments` with `input` as its standard input, and returns its standard output.
    pub(crate) async fn output(
        &self,
        command: &str,
        arguments: &[String],
        input: &str,
    ) -> Result<Vec<u8>, Error> {
        let mut kubectl = self.command(command, arguments);
        let mut child = kubectl
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(Error::NoKubectl)?;
        if let Some(mut stdin) = child.stdin.take() {
            // The write fails only if kubectl has exited, and then kubectl says why.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        let output = child.wait_with_output().await.map_err(Error::NoKubectl)?;
        check(output.status).map(|()| output.stdout)
    }

    /// The flags that choose the cluster, quoted for a shell. Those with credentials are left out.
    pub(crate) fn cluster_flags(&self) -> Vec<String> {
        let flags = self.0.iter().map(|flag| flag.to_string_lossy());
        let names = ["--kubeconfig=", "--context=", "--cluster=", "--server="];
        let chosen = flags.filter(|flag| names.iter().any(|name| flag.starts_with(name)));
        chosen
            .map(|flag| format!("'{}'", flag.replace('\'', r"'\''")))
            .collect()
    }
}

fn check(status: ExitStatus) -> Result<(), Error> {
    match status.code().and_then(|it| it.try_into().ok()).unwrap_or(1) {
        0 => Ok(()),
        code => Err(Error::KubectlFailed(code)),
    }
}

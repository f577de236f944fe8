//! The commands of `kubectl drover`, a kubectl plugin for Drover's custom resources. It shows why
//! an object is not ready, waits for an object, and pauses, resumes, stops or restarts it. It also
//! runs a batch from a file, prints results and logs, forks or enters a sandbox, and drives the
//! rollouts of a CollaSet.
//!
//! ```text
//! cluster → objects as JSON → report or edit (pure) → terminal or patch
//! ```
//!
//! The plugin talks only to the API server, so it works with any subset of the controllers installed.
//! `plan` and `convert` run the CollaSet controller's code within the plugin.

mod check;
mod cli;
mod cluster;
mod commands;
mod connection;
mod controller;
mod convert;
mod diagnosis;
mod edit;
mod error;
mod input;
mod items;
mod kind;
mod kubectl;
mod manifests;
mod new_batch;
mod object;
mod rate;
mod render;
mod report;
mod results;
mod revisions;
mod sandbox;
mod target;
mod task_results;
mod terminal;

use std::{env, io, path::Path, process::ExitCode};

use clap::{CommandFactory, FromArgMatches};
use drover_core::text::error_chain;

use crate::{cli::Cli, error::Error, kubectl::Kubectl};

/// kubectl runs a program of this name to complete the arguments of `kubectl drover`.
const COMPLETER: &str = "kubectl_complete-drover";

/// Returns the definition of the command line, from which its reference is generated.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Parses the process's command line and runs the command.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` closes the pipe once it has read enough, which is not an error.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(Error::KubectlFailed(code)) => code.into(),
        Err(error) => {
            terminal::note(&format!("error: {}", error_chain(&error)));
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::Start)?;
    let mut arguments = env::args_os();
    let outcome = if arguments
        .next()
        .is_some_and(|name| Path::new(&name).file_stem() == Some(COMPLETER.as_ref()))
    {
        let words: Vec<_> = arguments
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        runtime.block_on(commands::complete::for_kubectl(&words))
    } else {
        let arguments = Cli::command().get_matches();
        let cli = Cli::from_arg_matches(&arguments).unwrap_or_else(|error| error.exit());
        runtime.block_on(commands::run(cli, &Kubectl::new(&arguments)))
    };
    // A DNS lookup that has timed out may still block a thread.
    runtime.shutdown_background();
    outcome
}

//! The commands of `kubectl drover`.
//!
//! ```text
//! cluster → objects as JSON → report or edit (pure) → terminal or patch
//! ```
//!
//! It knows the kinds only by their wire format, so it works with any of the controllers and without the rest.

mod cli;
mod cluster;
mod commands;
mod edit;
mod error;
mod kind;
mod manifests;
mod object;
mod render;
mod report;
mod target;
mod terminal;

use std::{env, io, path::Path, process::ExitCode};

use clap::Parser;
use drover_core::text::error_chain;

use crate::{cli::Cli, error::Error};

/// kubectl asks a program of this name to complete the arguments of `kubectl drover`.
const COMPLETER: &str = "kubectl_complete-drover";

/// Runs the process's command line.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has what it wanted.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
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
        runtime.block_on(commands::run(Cli::parse()))
    };
    // A name lookup that has timed out may still hold a thread.
    runtime.shutdown_background();
    outcome
}

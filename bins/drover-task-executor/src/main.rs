//! The task executor: an HTTP server in a sandbox's pod that runs commands for the sandbox
//! controller.

use std::{io, process::ExitCode};

use anyhow::{Context, Result};
use drover_executor::Flags;

fn main() -> ExitCode {
    let Err(error) = run(Flags::read()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("Error: {error:#}");
    ExitCode::FAILURE
}

fn run(flags: Flags) -> Result<()> {
    // Internal errors are not logged, because reporting a failed write to standard error on
    // standard error would panic.
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // One thread is enough, and uses the least of the pod's resource limits.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    Ok(runtime
        .context("cannot start the runtime")?
        .block_on(drover_executor::serve(flags))?)
}

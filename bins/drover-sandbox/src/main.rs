//! Runs the pods of BatchSandboxes.

use std::process::ExitCode;

use clap::Parser;
use drover_runtime::Flags;
use drover_sandbox_controller::{PROGRAM, register};

/// Runs the pods of BatchSandboxes.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    drover_runtime::main(PROGRAM, Cli::parse().flags, register)
}

//! Runs the Jobs of RadixBatches.

use std::process::ExitCode;

use clap::Parser;
use drover_batch_controller::{PROGRAM, register};
use drover_runtime::Flags;

/// Runs the Jobs of RadixBatches.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    drover_runtime::main(PROGRAM, Cli::parse().flags, register)
}

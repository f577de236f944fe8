//! The batch controller. A RadixBatch is a custom resource that lists jobs, and the controller runs
//! a Kubernetes Job for each.

use std::process::ExitCode;

use clap::Parser;
use drover_batch_controller::{Options, PROGRAM, register};
use drover_runtime::Flags;

/// Runs the Jobs of RadixBatches.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    options: Options,
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Cli { flags, options } = Cli::parse();
    drover_runtime::main(PROGRAM, flags, |manager| register(manager, options))
}

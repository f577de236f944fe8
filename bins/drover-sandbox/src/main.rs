//! Runs BatchSandboxes with their Pools and snapshots.

use std::process::ExitCode;

use clap::Parser;
use drover_runtime::Flags;
use drover_sandbox_controller::{Options, PROGRAM, register};

/// Runs BatchSandboxes with their Pools and snapshots.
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
    drover_runtime::main(PROGRAM, flags, |manager| register(manager, &options))
}

//! The sandbox controller. A BatchSandbox is a custom resource that runs isolated pods, a Pool
//! starts such pods in advance, and a SandboxSnapshot saves a pod's files as images.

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

//! The claim controller. A CNClaim is a custom resource that requests one pod from a pool of
//! running pods, and a CNClaimSet maintains a number of such claims.

use std::process::ExitCode;

use clap::Parser;
use drover_claimset_controller::{Options, PROGRAM, register};
use drover_runtime::Flags;

/// Maintains the claims of CNClaimSets, and binds claims to warm pods.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    flags: Flags,
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Cli { options, flags } = Cli::parse();
    drover_runtime::main(PROGRAM, flags, |manager| register(manager, &options))
}

//! The CollaSet controller. A CollaSet is a custom resource that runs a set of pods, and can update
//! them in place.

use std::process::ExitCode;

use clap::Parser;
use drover_collaset_controller::{Options, PROGRAM, register};
use drover_runtime::Flags;

/// Runs the pods of CollaSets, and updates them in place.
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

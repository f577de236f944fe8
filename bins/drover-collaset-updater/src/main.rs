//! Runs the pods of CollaSets, and updates them in place.

use std::process::ExitCode;

use clap::Parser;
use drover_collaset_controller::{PROGRAM, register};
use drover_runtime::Flags;

/// Runs the pods of CollaSets, and updates them in place.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    drover_runtime::main(PROGRAM, Cli::parse().flags, register)
}

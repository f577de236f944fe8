//! The `main` of a controller binary.

use std::{pin::pin, process::ExitCode};

use tokio::signal::unix::{SignalKind, signal};

use crate::{
    Error, Flags, Manager, Program,
    process::{block_on, logging},
};

/// Runs the controllers that `register` adds, until SIGTERM or SIGINT. For a binary's `main`.
///
/// An error that ends the process is logged like any other, as one line.
pub fn main(program: Program, flags: Flags, register: impl FnOnce(&mut Manager)) -> ExitCode {
    logging::init(&flags);
    match run(program, flags, register) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(program: Program, flags: Flags, register: impl FnOnce(&mut Manager)) -> Result<(), Error> {
    block_on(async {
        let mut terminate =
            signal(SignalKind::terminate()).map_err(Error::system("handle SIGTERM"))?;
        let mut interrupt =
            signal(SignalKind::interrupt()).map_err(Error::system("handle SIGINT"))?;
        let mut shutdown = pin!(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        let mut manager = tokio::select! {
            manager = Manager::connect(program, flags) => manager?,
            () = &mut shutdown => return Ok(()),
        };
        register(&mut manager);
        manager.run(shutdown).await
    })
}

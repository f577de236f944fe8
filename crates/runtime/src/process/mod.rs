//! What a controller needs as a process: flags, logs, a client, metrics, probes and leadership.

pub(crate) mod client;
mod dry_run;
pub(crate) mod flags;
pub(crate) mod leader;
mod logging;
pub(crate) mod metrics;
pub(crate) mod selector;
pub(crate) mod servers;
mod transport;

use std::{pin::pin, process::ExitCode};

use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Flags, Manager, Program};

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

/// Runs `work` and its tasks on the current thread. A controller waits far more than it computes, so handing
/// work between threads would cost more than it gains.
fn block_on(work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.map_err(Error::system("start the async runtime"))?;
    let result = runtime.block_on(work);
    // A name lookup that hangs on a blocking thread must not keep the process alive.
    runtime.shutdown_background();
    result
}

//! What a controller needs as a process: flags, logs, a client, probes and leadership.

pub(crate) mod client;
mod dry_run;
pub(crate) mod flags;
pub(crate) mod leader;
pub(crate) mod logging;
pub(crate) mod selector;
pub(crate) mod servers;
mod transport;

use crate::Error;

/// The identity of a controller binary.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The binary's name, which the API server sees as its user agent and field manager.
    pub name: &'static str,
    /// The default name of its Lease.
    pub lease: &'static str,
    /// The directory of Drover's repository that has the binary's CRDs. The error for a missing CRD
    /// names this directory.
    pub crds: &'static str,
}

/// Runs `work` and its tasks on the current thread. A controller waits far more than it computes, so handing
/// work between threads would cost more than it gains.
pub(crate) fn block_on(work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.map_err(Error::system("start the async runtime"))?;
    let result = runtime.block_on(work);
    // A name lookup that hangs on a blocking thread must not keep the process alive.
    runtime.shutdown_background();
    result
}

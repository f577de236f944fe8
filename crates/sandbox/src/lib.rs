//! The controllers for BatchSandbox, Pool and SandboxSnapshot: isolated pods that expire, made from
//! a template or taken from a warm pool; the tasks that run in them; and images of their files.
//!
//! OpenSandbox is the Go project that defines this API. These controllers can take over from its own.
//!
//! ```text
//! BatchSandbox ──controls──▶ Pod <sandbox>-<index>
//! BatchSandbox ───holds────▶ Pod <pool>-<suffix> ◀──controls── Pool
//! BatchSandbox ──controls──▶ SandboxSnapshot <sandbox>-pause ──▶ Job ──▶ an image for each container
//! ```

mod caches;
mod compat;
mod model;
mod network_policy;
mod options;
mod pool;
mod reasons;
mod sandbox;
mod signing_keys;
mod snapshot;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

use caches::Caches;
use drover_runtime::{Manager, Program};
pub use options::Options;

/// The Lease is the one that OpenSandbox's controller uses, so that the two controllers never act
/// together.
pub const PROGRAM: Program = Program {
    name: "drover-sandbox",
    lease: "2fa1c467.opensandbox.io",
    crds: "crds/sandbox/",
};

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: &Options) {
    options.log_warnings();
    let caches = Caches::watch(manager, options);
    let find_source = sandbox::register(manager, &caches, options);
    snapshot::register(manager, &caches, find_source, &options.snapshots);
    pool::register(manager, &caches, options);
    network_policy::register(manager, &caches);
}

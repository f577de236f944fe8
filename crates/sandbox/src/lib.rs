//! The controllers for BatchSandbox, Pool and SandboxSnapshot: isolated pods that expire, made from a
//! template or taken from a warm pool; the tasks that run in them; and images of their files.
//!
//! ```text
//! BatchSandbox ──controls──▶ Pod <sandbox>-<index>
//! BatchSandbox ───holds────▶ Pod <pool>-<suffix> ◀──controls── Pool
//! BatchSandbox ──controls──▶ SandboxSnapshot <sandbox>-pause ──▶ Job ──▶ an image for each container
//! ```

mod containers;
mod grant;
mod options;
mod pod_defaults;
mod pool;
mod sandbox;
mod signing_keys;
mod snapshot;
mod template_record;
#[cfg(test)]
mod testing;

use api::{BatchSandbox, Pool, SandboxSnapshot};
use drover_api::sandbox as api;
use drover_runtime::{Cache, Index, Manager, Program, Watch};
use grant::{Ledgers, PoolPod};
pub use options::Options;
use signing_keys::SigningKeys;

/// The Lease is OpenSandbox's own, so that its controller and this one never act together.
pub const PROGRAM: Program = Program {
    name: "drover-sandbox",
    lease: "2fa1c467.opensandbox.io",
    crds: "crds/sandbox/",
};

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: &Options) {
    options.apply(manager);
    let sandboxes = manager.watch::<BatchSandbox>(Watch::all());
    let pool_pods = manager.watch::<PoolPod>(Watch::labelled(api::POOL_LABEL));
    let caches = Caches {
        by_pool: sandboxes.index(|sandbox| Some(sandbox.pool()).filter(|pool| !pool.is_empty())),
        sandboxes,
        pools: manager.watch(Watch::all().if_installed()),
        by_holder: pool_pods.index(|pod| Some(&pod.mark.as_ref()?.uid)),
        pool_pods,
        snapshots: manager.watch(if options.snapshots.is_configured() {
            Watch::all()
        } else {
            Watch::all().if_installed()
        }),
        ledgers: Ledgers::default(),
        keys: SigningKeys::watch(manager, &options.keys),
    };
    let sandboxes = sandbox::register(manager, &caches, options);
    snapshot::register(manager, &caches, sandboxes, &options.snapshots);
    pool::register(manager, &caches);
}

/// What more than one of the controllers reads.
#[derive(Clone)]
struct Caches {
    sandboxes: Cache<BatchSandbox>,
    by_pool: Index<BatchSandbox>,
    pools: Cache<Pool>,
    pool_pods: Cache<PoolPod>,
    /// Those pods by the UID in their mark.
    by_holder: Index<PoolPod>,
    snapshots: Cache<SandboxSnapshot>,
    ledgers: Ledgers,
    keys: SigningKeys,
}

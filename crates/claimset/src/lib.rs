//! The controllers for CNClaimSet and CNClaim: exclusive claims on warm pods.
//!
//! ```text
//! CNClaimSet ──controls──▶ CNClaim <set>-<id> ──binds, by label──▶ Pod of a pool
//!
//! Unknown ──recycler──▶ Idle ──binder──▶ Bound ──binder──▶ Draining ──recycler──▶ Idle, or deleted
//! ```

mod binder;
mod caches;
mod demand;
mod deployment;
mod options;
mod pod;
mod recycler;
mod set;
#[cfg(test)]
mod testing;

use api::{CNClaimSet, keys};
use caches::Caches;
use drover_api::claimset as api;
use drover_runtime::{Manager, Program, Watch};
pub use options::Options;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program = Program {
    name: "drover-claimset",
    lease: "drover-claimset",
    crds: "crds/claimset/",
};

/// A claim's labels are copied to its pod, its status and its set's status.
const CLAIM_SIZE_LIMIT: usize = 64 * 1024;

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: &Options) {
    let sets = manager.watch::<CNClaimSet>(Watch::all());
    let claims = manager.watch(Watch::all());
    let pods = manager.watch(Watch::labelled(keys::PHASE));
    set::register(manager, &sets, &claims, &pods, options.binder);
    if options.binder {
        // A Deployment gives its ReplicaSets the labels of their template.
        let caches = Caches::new(claims, pods, manager.watch(Watch::labelled(keys::PHASE)));
        binder::register(manager, &caches, options.migration_delay);
        recycler::register(manager, &caches, options.drain);
    }
}

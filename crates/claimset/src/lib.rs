//! The controllers for CNClaimSet and CNClaim, which give a tenant exclusive use of warm pods.
//!
//! ```text
//! CNClaimSet ──controls──▶ CNClaim <set>-<id> ──binds, by label──▶ Pod of a pool
//!
//! Unknown ──recycler──▶ Idle ──binder──▶ Bound ──binder──▶ Draining ──recycler──▶ Idle, or deleted
//! ```
//!
//! The second line shows the values of a pod's phase label, and the reconciler that makes each change.
//! In this crate a claim is always a CNClaim, and a set is always a CNClaimSet.

mod binder;
mod compat;
mod model;
mod options;
mod reasons;
mod recycler;
mod set;
#[cfg(test)]
mod testing;

use drover_api::claimset::keys;
use drover_runtime::{Manager, Program, Watch};
use model::Caches;
pub use options::Options;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program = Program {
    name: "drover-claimset",
    lease: "drover-claimset",
    crds: "crds/claimset/",
};

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: &Options) {
    let sets = manager.watch(Watch::all());
    let claims = manager.watch(Watch::all());
    let pods = manager.watch(Watch::labelled(keys::PHASE));
    set::register(manager, &sets, &claims, &pods, options.binder);
    if options.binder {
        let caches = Caches::new(manager, claims, pods);
        binder::register(manager, &caches, options.migration_delay);
        recycler::register(manager, &caches, options.drain);
    }
}

//! The controllers for CNPool, CNClaimSet and CNClaim, which give a tenant exclusive use of pods that are
//! already running. The kinds come from the operator of the MatrixOne database.
//!
//! ```text
//! CNClaimSet ──controls──▶ CNClaim <set>-<id> ──binds, by label──▶ Pod of a pool
//!
//! Unknown ──recycler──▶ Idle ──binder──▶ Bound ──binder──▶ Draining ──recycler──▶ Idle, or deleted
//! ```
//!
//! A pool is the pods that have the label [`keys::PHASE_LABEL`], whether a CNPool or any other workload has created
//! them. The second line shows the values of that label,
//! and the reconciler that makes each change. The binder reconciles claims, and the recycler reconciles the
//! pods that no claim holds. A draining pod has been released by its claim, and is finishing its work.
//!
//! In this crate a claim is always a CNClaim, and a set is always a CNClaimSet.

mod binder;
mod compat;
mod model;
mod options;
mod pool;
mod reasons;
mod recycler;
mod set;
#[cfg(test)]
mod testing;

use drover_api::claimset::keys;
use drover_runtime::{Manager, Program, Watch, drain::DrainCaches};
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
    let pods = manager.watch(Watch::labelled(keys::PHASE_LABEL));
    let drains = DrainCaches::watch(&options.nodes, manager);
    let nodes = drains.as_ref().map(|drains| drains.nodes.clone());
    set::register(manager, &sets, &claims, &pods, nodes, options.binder);
    if options.binder {
        let caches = Caches::new(manager, claims, pods, drains);
        pool::register(manager, &caches);
        binder::register(manager, &caches, options.migration_delay);
        recycler::register(manager, &caches, options.drain);
    }
}

//! The controllers for CollaSet, a set of pods that are updated in place where they can be, and for the
//! kinds that go with it.
//!
//! ```text
//! CollaSet ──controls──▶ ControllerRevision, Pod, PersistentVolumeClaim
//!     ├──keeps its ids in──▶ ResourceContext
//!     ├──renders with──────▶ PodDecoration ──controls──▶ ControllerRevision
//!     └──waits for─────────▶ PodTransitionRule
//! ```
//!
//! Each pod has one writer: its set, or for any other pod with the control label, the controller in `loose`.

mod caches;
mod claim;
mod context;
mod decoration;
mod drain_delay;
mod lifecycle;
mod loose;
mod operation;
mod options;
mod pod;
mod revision;
mod rules;
mod set;
#[cfg(test)]
mod tests;
mod traffic;
mod updater;

use drover_api::collaset as api;
use drover_runtime::{Manager, Program};
pub use options::Options;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program = Program {
    name: "drover-collaset-updater",
    lease: "drover-collaset-updater",
    crds: "crds/collaset/",
};

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: &Options) {
    let caches = caches::Caches::watch(manager);
    set::register(manager, &caches, options);
    loose::register(manager, &caches);
    decoration::register(manager, &caches);
    rules::register(manager, &caches);
}

//! The controllers for CollaSet and the kinds that go with it. A CollaSet ("set" for short) is a set of
//! pods that are updated in place where that is possible. The API is that of KusionStack, a Go project
//! whose controllers these can replace.
//!
//! ```text
//! CollaSet ──controls──▶ ControllerRevision, Pod, PersistentVolumeClaim
//!     ├──keeps its ids in──▶ ResourceContext
//!     ├──renders with──────▶ PodDecoration ──controls──▶ ControllerRevision
//!     └──waits for─────────▶ PodTransitionRule
//! OperationJob ──asks the set to replace or restart──▶ Pod
//! ```
//!
//! `set`, `decoration`, `transition_rule`, `operation_job` and `pod_lifecycle` are the controllers. They
//! share `model`, and never import each other. Only one controller operates on each pod: `set`, or
//! `pod_lifecycle` if the pod has the label `kusionstack.io/control` but belongs to no set.

mod caches;
mod compat;
mod decoration;
mod model;
mod operation_job;
mod options;
mod pod_lifecycle;
mod reasons;
mod set;
#[cfg(test)]
mod testing;
mod transition_rule;

use drover_api::collaset as api;
use drover_runtime::{Manager, Program};
pub use options::Options;
pub use set::preview;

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
    pod_lifecycle::register(manager, &caches);
    decoration::register(manager, &caches);
    transition_rule::register(manager, &caches, options);
    operation_job::register(manager, &caches);
}

//! The controller for CollaSet: a set of pods that are updated in place where they can be.
//!
//! ```text
//! CollaSet ──controls──▶ ControllerRevision <set>-<hash>
//!     └─────controls──▶ Pod <set>-<suffix>
//! ```

pub mod api;
mod decide;
mod observe;
mod revision;
mod status;
#[cfg(test)]
mod tests;
mod updater;

use std::sync::Arc;

use api::{CollaSet, CollaSetStatus};
use drover_core::{conditions, meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Program, Watch};
use jiff::Timestamp;
use observe::Observed;
use revision::Revision;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program =
    Program { name: "drover-collaset-updater", lease: "drover-collaset-updater", crds: "crds/collaset/" };

/// Adds the controller and its watches to `manager`.
pub fn register(manager: &mut Manager) {
    let sets = manager.watch::<CollaSet>(Watch::all());
    let pods = manager.watch::<PodView>(Watch::labelled(api::CONTROL_LABEL));
    let revisions = manager.watch::<Revision>(Watch::labelled(revision::HASH_LABEL));
    let controller = CollaSets {
        pods: pods.index_by_controller(),
        own_revisions: revisions.index_by_controller(),
        revisions: revisions.clone(),
    };
    manager.control(&sets, controller).wake_controller_of(&pods).wake_controller_of(&revisions);
}

struct CollaSets {
    pods: Index<PodView>,
    own_revisions: Index<Revision>,
    revisions: Cache<Revision>,
}

impl Controller for CollaSets {
    type Object = CollaSet;
    type Observed = Observed;
    const NAME: &'static str = "collaset";

    fn observe(&self, set: Arc<CollaSet>) -> Observed {
        let is_taken = |name: &str| self.revisions.lookup(&Key::beside(&*set, name)).is_some();
        Observed::new(
            set.clone(),
            self.pods.get(&*set, set.id()),
            self.own_revisions.get(&*set, set.id()),
            is_taken,
        )
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<CollaSetStatus> {
        status::status(observed, failures, now)
    }

    fn is_milestone(old: &CollaSetStatus, new: &CollaSetStatus) -> bool {
        !conditions::same_verdicts(&old.conditions, &new.conditions)
    }
}

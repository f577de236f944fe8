//! The controller for BatchSandbox: a number of isolated pods, made from a template, that expire.
//!
//! ```text
//! BatchSandbox ──controls──▶ Pod <sandbox>-<index>
//! ```

pub mod api;
mod decide;
mod observe;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use api::{BatchSandbox, BatchSandboxStatus};
use drover_core::{conditions, meta::MetaExt, pod::PodView};
use drover_runtime::{Controller, Failure, Index, Manager, Plan, Program, Watch};
use jiff::Timestamp;
use observe::Observed;

/// The Lease is OpenSandbox's own, so that its controller and this one never act together.
pub const PROGRAM: Program =
    Program { name: "drover-sandbox", lease: "2fa1c467.opensandbox.io", crds: "crds/sandbox/" };

/// Adds the controller and its watches to `manager`.
pub fn register(manager: &mut Manager) {
    let sandboxes = manager.watch::<BatchSandbox>(Watch::all());
    let pods = manager.watch::<PodView>(Watch::labelled(api::NAME_LABEL));
    manager.control(&sandboxes, Sandboxes { pods: pods.index_by_controller() }).wake_controller_of(&pods);
}

struct Sandboxes {
    pods: Index<PodView>,
}

impl Controller for Sandboxes {
    type Object = BatchSandbox;
    type Observed = Observed;
    const NAME: &'static str = "batchsandbox";

    fn observe(&self, sandbox: Arc<BatchSandbox>) -> Observed {
        let pods = self.pods.get(&*sandbox, sandbox.id());
        Observed::new(sandbox, pods)
    }

    fn decide(observed: &Observed, now: Timestamp) -> Plan {
        decide::plan(observed, now)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<BatchSandboxStatus> {
        status::status(observed, failures, now)
    }

    fn is_milestone(old: &BatchSandboxStatus, new: &BatchSandboxStatus) -> bool {
        old.phase != new.phase || !conditions::same_verdicts(&old.conditions, &new.conditions)
    }
}

//! The controller for RadixBatch: a list of jobs, each with its own input and status.
//!
//! ```text
//! RadixBatch ──controls──▶ Job <batch>-<job>
//!     └──may refer to──▶ RadixDeployment
//! ```

pub mod api;
mod decide;
mod deployment;
mod observe;
mod render;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use api::{RadixBatch, RadixBatchStatus};
use deployment::RadixDeployment;
use drover_core::{
    conditions::{same_verdicts, stored_time},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Program, Watch};
use jiff::Timestamp;
use observe::Observed;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program = Program { name: "drover-batch", lease: "drover-batch", crds: "crds/batch/" };

/// Adds the controller and its watches to `manager`.
pub fn register(manager: &mut Manager) {
    let batches = manager.watch::<RadixBatch>(Watch::all());
    let jobs = manager.watch::<JobView>(Watch::labelled(api::BATCH_LABEL));
    let deployments = manager.watch::<RadixDeployment>(Watch::all().if_installed());
    let by_deployment = batches.index(|batch| Some(&batch.spec.radix_deployment_job_ref.as_ref()?.name));
    manager
        .control(&batches, Batches { jobs: jobs.index_by_controller(), deployments: deployments.clone() })
        .wake_controller_of(&jobs)
        .wake_referrers_of(&deployments, by_deployment);
}

struct Batches {
    jobs: Index<JobView>,
    deployments: Cache<RadixDeployment>,
}

impl Controller for Batches {
    type Object = RadixBatch;
    type Observed = Observed;
    const NAME: &'static str = "radixbatch";

    fn observe(&self, batch: Arc<RadixBatch>) -> Observed {
        let jobs = self.jobs.get(&*batch, batch.id());
        let reference = batch.spec.radix_deployment_job_ref.as_ref();
        let deployment =
            reference.and_then(|reference| self.deployments.lookup(&Key::beside(&*batch, &reference.name)));
        Observed::new(batch, jobs, deployment)
    }

    fn decide(observed: &Observed, _now: Timestamp) -> Plan {
        decide::plan(observed)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<RadixBatchStatus> {
        status::status(observed, failures, now)
    }

    fn is_milestone(old: &RadixBatchStatus, new: &RadixBatchStatus) -> bool {
        // Radix's own CRD prunes the conditions, so they would differ each time.
        let new_verdict = !old.conditions.is_empty() && !same_verdicts(&old.conditions, &new.conditions);
        new_verdict || old.condition != new.condition || old.observed_generation != new.observed_generation
    }

    fn stamp(status: &mut RadixBatchStatus, now: Timestamp) {
        status.reconciled = Some(stored_time(now));
    }
}

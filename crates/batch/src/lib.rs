//! The controller for RadixBatch: a list of jobs, each with its own input and status.
//!
//! ```text
//! RadixBatch ──controls──▶ Job and Service <batch>-<job>
//!     └──may refer to──▶ RadixDeployment
//! ```

pub mod api;
mod decide;
mod deployment;
mod inputs;
mod item;
mod observe;
mod options;
mod render;
mod start;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use api::{BATCH_LABEL, RadixBatch, RadixBatchStatus};
use deployment::RadixDeployment;
use drover_core::{
    conditions::{same_verdicts, stored_time},
    job::JobView,
    meta::MetaExt,
    pod::PodView,
};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Program, Watch};
use inputs::{Inputs, Reader};
use jiff::Timestamp;
use observe::{Observed, ServiceView, Surroundings};
pub use options::Options;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program = Program { name: "drover-batch", lease: "drover-batch", crds: "crds/batch/" };

/// Adds the controller and its watches to `manager`.
pub fn register(manager: &mut Manager, options: Options) {
    let batches = manager.watch::<RadixBatch>(Watch::all());
    let jobs = manager.watch::<JobView>(Watch::labelled(BATCH_LABEL));
    let services = manager.watch::<ServiceView>(Watch::labelled(BATCH_LABEL));
    let pods = manager.watch::<PodView>(Watch::labelled(BATCH_LABEL));
    let deployments = manager.watch::<RadixDeployment>(Watch::all().if_installed());
    let by_deployment = batches.index(|batch| Some(&batch.spec.radix_deployment_job_ref.as_ref()?.name));
    let reader = Reader::new(manager.client());
    let controller = Batches {
        options: Arc::new(options),
        jobs: jobs.index_by_controller(),
        services: services.index_by_controller(),
        pods: pods.index(|pod| pod.label(BATCH_LABEL)),
        deployments: deployments.clone(),
        reader: reader.clone(),
    };
    let queue = manager.control(&batches, controller);
    queue
        .wake_controller_of(&jobs)
        .wake_controller_of(&services)
        .wake_on(&pods, |pod| {
            pod.label(BATCH_LABEL).map(|batch| Key::beside(pod, batch)).into_iter().collect()
        })
        .wake_referrers_of(&deployments, by_deployment);
    reader.report_to(queue);
}

struct Batches {
    options: Arc<Options>,
    jobs: Index<JobView>,
    services: Index<ServiceView>,
    pods: Index<PodView>,
    deployments: Cache<RadixDeployment>,
    reader: Reader,
}

impl Controller for Batches {
    type Object = RadixBatch;
    /// `None` for a batch that is left to Radix's operator, or is being deleted.
    type Observed = Option<Observed>;
    const NAME: &'static str = "radixbatch";

    fn observe(&self, batch: Arc<RadixBatch>) -> Option<Observed> {
        let this = Some(&*batch).filter(|batch| self.options.serves(batch) && !batch.is_terminating())?;
        let reference = this.spec.radix_deployment_job_ref.as_ref();
        let surroundings = Surroundings {
            jobs: self.jobs.get(this, this.id()),
            services: self.services.get(this, this.id()),
            pods: self.pods.get(this, this.name()),
            deployment: reference
                .and_then(|reference| self.deployments.lookup(&Key::beside(this, &reference.name))),
            inputs: Inputs::new(self.reader.answers(this)),
            lot: fastrand::usize(..),
        };
        Some(Observed::new(batch, surroundings, self.options.clone()))
    }

    fn direct(&self, observed: &Option<Observed>) {
        match observed {
            Some(observed) if observed.starts.is_empty() => self.reader.forget(&Key::of(&*observed.batch)),
            Some(observed) => self.reader.ask(&observed.batch, &observed.due_reads),
            None => {}
        }
    }

    fn forget(&self, key: &Key) {
        self.reader.forget(key);
    }

    fn decide(observed: &Option<Observed>, now: Timestamp) -> Plan {
        observed.as_ref().map(|observed| decide::plan(observed, now)).unwrap_or_default()
    }

    fn status(observed: &Option<Observed>, failures: &[Failure], now: Timestamp) -> Option<RadixBatchStatus> {
        status::status(observed.as_ref()?, failures, now)
    }

    fn is_milestone(old: &RadixBatchStatus, new: &RadixBatchStatus) -> bool {
        // Radix's own CRD prunes the conditions, so they would differ each time.
        let new_verdict = !old.conditions.is_empty() && !same_verdicts(&old.conditions, &new.conditions);
        // Such a job keeps its Job, and so its slot, until this is stored.
        let timeouts = |status: &RadixBatchStatus| {
            status.job_statuses.iter().filter(|job| job.reason == item::START_TIMEOUT).count()
        };
        // A restarted job cannot start, and keeps a slot idle, until this is stored.
        let new_run =
            old.job_statuses.iter().zip(&new.job_statuses).any(|(old, new)| old.restart != new.restart);
        new_verdict
            || new_run
            || old.condition != new.condition
            || old.observed_generation != new.observed_generation
            || timeouts(old) < timeouts(new)
    }

    fn stamp(status: &mut RadixBatchStatus, now: Timestamp) {
        status.reconciled.get_or_insert_with(|| stored_time(now));
    }
}

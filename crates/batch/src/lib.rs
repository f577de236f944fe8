//! The controller for RadixBatch: a list of jobs, each with its own input and status.
//!
//! ```text
//! RadixBatch ──controls──▶ Job and Service <batch>-<job>
//!     └──may refer to──▶ RadixDeployment
//! ```

mod attempts;
mod decide;
mod deployment;
mod disruption;
mod finalizer;
mod inputs;
mod item;
mod observe;
mod options;
mod outcome;
mod pod;
mod render;
mod start;
mod status;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, sync::Arc};

use api::{BATCH_LABEL, RadixBatch, RadixBatchStatus};
use deployment::RadixDeployment;
use disruption::{CleanEnds, is_disruption};
use drover_api::batch as api;
use drover_core::{
    conditions::{same_verdicts, stored_time},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Program, Watch};
use inputs::{Inputs, Reader};
use jiff::Timestamp;
use observe::{Observed, ServiceView, Surroundings};
pub use options::Options;
use pod::JobPod;

/// The binary's name, Lease and CRDs.
pub const PROGRAM: Program = Program {
    name: "drover-batch",
    lease: "drover-batch",
    crds: "crds/batch/",
};

/// Adds the controller and its watches to `manager`.
pub fn register(manager: &mut Manager, options: Options) {
    let batches = manager.watch::<RadixBatch>(Watch::all());
    let jobs = manager.watch::<JobView>(Watch::labelled(BATCH_LABEL));
    let services = manager.watch::<ServiceView>(Watch::labelled(BATCH_LABEL));
    let pods = manager.watch::<JobPod>(Watch::labelled(BATCH_LABEL));
    let deployments = manager.watch::<RadixDeployment>(Watch::all().if_installed());
    let by_deployment =
        batches.index(|batch| Some(&batch.spec.radix_deployment_job_ref.as_ref()?.name));
    let reader = Reader::new(manager.client());
    let (options, clean_ends) = (Arc::new(options), CleanEnds::default());
    let pods_by_batch = pods.index(|pod| pod.label(BATCH_LABEL));
    finalizer::register(manager, &batches, &pods, pods_by_batch.clone());
    let controller = Batches {
        options,
        all_jobs: jobs.clone(),
        jobs: jobs.index_by_controller(),
        services: services.index_by_controller(),
        pods: pods_by_batch,
        clean_ends: clean_ends.clone(),
        deployments: deployments.clone(),
        reader: reader.clone(),
    };
    let queue = manager.control(&batches, controller);
    queue
        .wake_controller_of(&jobs)
        .wake_controller_of(&services)
        .wake_on_difference(&pods, move |old, new| {
            clean_ends.note(old.map(|pod| &**pod), new.map(|pod| &**pod));
            let batch = |pod: &Arc<JobPod>| Some(Key::beside(&**pod, pod.label(BATCH_LABEL)?));
            old.into_iter().chain(new).filter_map(batch).collect()
        })
        .wake_referrers_of(&deployments, by_deployment);
    reader.report_to(queue);
}

struct Batches {
    options: Arc<Options>,
    all_jobs: Cache<JobView>,
    jobs: Index<JobView>,
    services: Index<ServiceView>,
    pods: Index<JobPod>,
    clean_ends: CleanEnds,
    deployments: Cache<RadixDeployment>,
    reader: Reader,
}

impl Batches {
    /// The UIDs of the Jobs that control some of `pods`, and are not among the batch's `own`.
    fn foreign_jobs(
        &self,
        batch: &RadixBatch,
        own: &[Arc<JobView>],
        pods: &[Arc<JobPod>],
    ) -> HashSet<String> {
        let own: HashSet<_> = own.iter().map(|job| job.uid_str()).collect();
        let others = pods
            .iter()
            .filter_map(|pod| pod.controller())
            .filter(|owner| !own.contains(&*owner.uid));
        let jobs = others.filter_map(|owner| self.all_jobs.get(&Key::beside(batch, &owner.name)));
        let is_foreign = |job: &Arc<JobView>| {
            job.controller()
                .is_none_or(|owner| owner.uid != batch.uid_str())
        };
        jobs.filter(is_foreign)
            .map(|job| job.uid_str().to_owned())
            .collect()
    }
}

impl Controller for Batches {
    type Object = RadixBatch;
    /// `None` for a batch that is left to Radix's operator, or is being deleted.
    type Observed = Option<Observed>;
    const NAME: &'static str = "radixbatch";

    fn observe(&self, batch: Arc<RadixBatch>) -> Option<Observed> {
        let this = Some(&*batch).filter(|batch| self.options.should_reconcile(batch))?;
        let (jobs, pods) = (
            self.jobs.get(this, this.uid_str()),
            self.pods.get(this, this.name()),
        );
        let reference = this.spec.radix_deployment_job_ref.as_ref();
        let surroundings = Surroundings {
            foreign_jobs: self.foreign_jobs(this, &jobs, &pods),
            clean_ends: self.clean_ends.among(&pods),
            jobs,
            services: self.services.get(this, this.uid_str()),
            pods,
            deployment: reference
                .and_then(|reference| self.deployments.lookup(&Key::beside(this, &reference.name))),
            inputs: Inputs::new(self.reader.answers(this)),
            lot: fastrand::usize(..),
        };
        Some(Observed::new(batch, surroundings, self.options.clone()))
    }

    fn direct(&self, observed: &Option<Observed>) {
        match observed {
            Some(observed) if observed.needs_no_reads() => {
                self.reader.forget(&Key::of(&*observed.batch))
            }
            Some(observed) => self.reader.ask(&observed.batch, &observed.due_reads),
            None => {}
        }
    }

    fn forget(&self, key: &Key) {
        self.reader.forget(key);
    }

    fn decide(observed: &Option<Observed>, now: Timestamp) -> Plan {
        observed
            .as_ref()
            .map(|observed| decide::plan(observed, now))
            .unwrap_or_default()
    }

    fn status(
        observed: &Option<Observed>,
        failures: &[Failure],
        now: Timestamp,
    ) -> Option<RadixBatchStatus> {
        status::status(observed.as_ref()?, failures, now)
    }

    fn is_milestone(old: &RadixBatchStatus, new: &RadixBatchStatus) -> bool {
        // Radix's own CRD prunes the conditions, so they would differ each time.
        let new_verdict =
            !old.conditions.is_empty() && !same_verdicts(&old.conditions, &new.conditions);
        // Such a job keeps its Job, and so its slot, until this is stored.
        let timeouts = |status: &RadixBatchStatus| {
            status
                .job_statuses
                .iter()
                .filter(|job| job.reason == item::START_TIMEOUT)
                .count()
        };
        // A restarted job cannot start, and keeps a slot idle, until this is stored.
        let new_run = old
            .job_statuses
            .iter()
            .zip(&new.job_statuses)
            .any(|(old, new)| old.restart != new.restart);
        // A disrupted pod stays, and so holds up a drain of its node, until this is stored.
        let new_disruption = (old.job_statuses.iter().zip(&new.job_statuses))
            .any(|(old, new)| is_disruption(&new.reason) && old != new);
        new_verdict
            || new_disruption
            || new_run
            || old.condition != new.condition
            || old.observed_generation != new.observed_generation
            || timeouts(old) < timeouts(new)
    }

    fn stamp(status: &mut RadixBatchStatus, now: Timestamp) {
        status.reconciled.get_or_insert_with(|| stored_time(now));
    }
}

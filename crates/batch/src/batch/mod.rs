//! Reconciles RadixBatches: runs each item of `spec.jobs`, or of an array, as a Job, and records its result in the status.

mod actions;
mod array;
mod attempts;
mod budget;
mod deadlines;
mod decide;
mod finalizer;
mod holds;
mod item;
mod job_state;
mod memory;
mod observe;
mod outcome;
mod plan;
mod predecessors;
mod problems;
mod refusal;
mod render;
mod results;
mod spec;
mod start;
mod status;
#[cfg(test)]
mod tests;
mod waiting;

use std::sync::Arc;

use array::sources::SourceReader;
use decide::Decision;
use drover_api::{
    batch::{BATCH_LABEL, RadixBatch},
    results::OWNER_LABEL,
};
use drover_core::{conditions::Cause, job::JobView, meta::MetaExt, pod::PodView};
use drover_runtime::{
    Cache, Controller, Failure, Index, Key, Manager, Plan, StatusUpdate, Watch, results::Page,
};
use jiff::Timestamp;
use observe::{Observed, Observer};

use crate::{
    inputs::Reader,
    model::{ServiceView, disruption::UndisruptedPods},
    options::Options,
    radix::RadixDeployment,
};

pub(crate) fn register(
    manager: &mut Manager,
    batches: &Cache<RadixBatch>,
    pods: &Cache<PodView>,
    pods_by_batch: Index<PodView>,
    options: Options,
) {
    let jobs = manager.watch::<JobView>(Watch::labelled(BATCH_LABEL));
    let services = manager.watch::<ServiceView>(Watch::labelled(BATCH_LABEL));
    let deployments = manager.watch::<RadixDeployment>(Watch::all().if_installed());
    let by_deployment =
        batches.index(|batch| Some(&batch.spec.radix_deployment_job_ref.as_ref()?.name));
    let pages = manager.watch::<Page>(Watch::labelled(OWNER_LABEL));
    let dependents =
        batches.index_many(|batch| predecessors::awaited(batch).map(Into::into).collect());
    let undisrupted_pods = UndisruptedPods::track(pods);
    let scope = options.clone();
    let mut builder = manager
        .controller("radixbatch", batches)
        .with_predicate(move |batch| scope.should_reconcile(batch))
        .owns(&jobs)
        .owns(&services)
        .owns(&pages)
        .watches_referenced(batches, dependents.clone())
        // A batch outlives its TTL until its dependents have recorded that it is complete.
        .watches(batches, |batch| {
            let keys = predecessors::awaited(batch).map(|name| Key::in_namespace_of(batch, name));
            keys.collect::<Vec<_>>()
        })
        .watches(pods, |pod| {
            Some(Key::in_namespace_of(pod, pod.label(BATCH_LABEL)?))
        })
        .watches_referenced(&deployments, by_deployment);
    let observer = Observer {
        options: Arc::new(options),
        jobs_by_controller: jobs.index_by_controller(),
        services_by_controller: services.index_by_controller(),
        pages_by_controller: pages.index_by_controller(),
        batches: batches.clone(),
        dependents,
        source_reads: builder.tasks(SourceReader::new(manager)),
        jobs,
        pods_by_batch,
        undisrupted_pods,
        deployments,
        reads: builder.tasks(Reader::new(manager)),
    };
    builder.build(manager, Batches(observer));
}

struct Batches(Observer);

impl Controller for Batches {
    type Object = RadixBatch;
    type Observed = Observed;
    /// The decision fails if the batch was restored from a backup, and its saved status cannot be parsed.
    type Decision<'a> = Result<Decision<'a>, &'a Cause>;

    fn observe(&self, batch: Arc<RadixBatch>) -> Observed {
        self.0.observe(batch)
    }

    fn decide<'a>(
        observed: &'a Observed,
        failures: &'a [Failure],
        now: Timestamp,
    ) -> Self::Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(observed: &Observed, decision: &Self::Decision<'_>) -> Plan {
        match decision {
            Ok(decision) => plan::plan(observed, decision),
            Err(cause) => Plan::default().warn([Cause::clone(cause)]),
        }
    }

    fn status(observed: &Observed, decision: &Self::Decision<'_>) -> StatusUpdate<RadixBatch> {
        match decision {
            Ok(decision) => status::update(observed, decision),
            // The saved status is in an annotation, and is used only while the batch has no status of its own.
            // Storing one would make the controller ignore the annotation even after it is corrected.
            Err(_) => StatusUpdate::skip(),
        }
    }
}

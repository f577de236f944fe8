//! Turns the decision for a batch into writes and background reads.
//!
//! No write depends on another write of the same plan, because every start, deletion and restart is decided
//! from what is already stored.

use drover_api::batch::{BATCH_UID_ANNOTATION, MemoryStatus, POD_FINALIZER};
use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Plan, Write};
use kube::ResourceExt;
use serde_json::json;

use super::{
    actions::{Create, JobAction},
    array::sources::SourceReader,
    decide::{Decision, JobDecision},
    finalizer::FinalizerChange,
    observe::Observed,
    render,
};
use crate::{inputs::Reader, model::ServiceView};

/// How long a finished Job and its pods are kept, so that their logs can be read.
const DEFAULT_JOB_TTL_SECONDS: i32 = 86_400;

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    if decision.is_expired {
        return Plan::default().write([Write::delete(&*observed.batch)]);
    }
    let jobs = || decision.jobs.iter();
    let create = |job: &JobDecision<'_>| create(decision, job);
    let removals = decision.removed_jobs.iter().map(|job| delete(job));
    let services = decision.obsolete_services.iter();
    let finalizers = decision.finalizer_changes.iter();
    let mut plan = Plan::default()
        .warn(decision.warning.clone())
        .requeue_at(decision.requeue_at)
        .run_tasks::<Reader>(decision.reads.clone())
        .run_tasks::<SourceReader>(decision.source_reads.clone())
        .write(decision.result_writes.iter().cloned())
        // The garbage collector updates a pod as soon as its Job is deleted, and a later patch would conflict.
        .write(finalizers.filter_map(|change| change_finalizer(observed, change)))
        .write(jobs().filter_map(deletion).chain(removals))
        .write(jobs().filter(|job| !job.is_backing_off).filter_map(create))
        .write(services.map(|service| Write::delete(*service)))
        .write(jobs().filter_map(set_ttl));
    // Every failed create must stay in the plan, or the runtime forgets its back-off. One call to `write` takes
    // a limited number of writes, so these creates get calls of their own.
    let backing_off: Vec<_> = jobs().filter(|job| job.is_backing_off).collect();
    for chunk in backing_off.chunks(plan.write_budget()) {
        plan = plan.write(chunk.iter().copied().filter_map(create));
    }
    plan
}

fn deletion(job: &JobDecision<'_>) -> Option<Write> {
    match job.action.as_ref()? {
        JobAction::Delete(old) => Some(delete(old)),
        JobAction::DeleteIfReplaceable(old, template) => {
            let successor = render::job(template, &job.item, None, &MemoryStatus::default());
            // The tag gives this deletion a back-off of its own, so that a dry run that fails in a
            // webhook does not delay the deletion of stopped jobs' Jobs.
            let deletion = delete(old).tagged("restart");
            Some(deletion.if_valid::<JobView>(&job.item.child_name, successor))
        }
        JobAction::SetTtl(_) => None,
    }
}

/// An unfinished Job stays until its pods are gone. It therefore keeps its name, and counts against
/// `maxParallel`, even while the cache of pods lags.
fn delete(job: &JobView) -> Write {
    if job.is_finished() {
        Write::delete(job)
    } else {
        Write::delete_in_foreground(job)
    }
}

fn create(decision: &Decision<'_>, job: &JobDecision<'_>) -> Option<Write> {
    let (item, template) = (&job.item, decision.template.as_ref());
    Some(match job.create.as_ref()? {
        Create::Service => {
            let labels = match item.current_job() {
                Some(job) => render::pod_labels(job),
                None => render::labels(template?, item),
            };
            let service = render::service(item, &labels);
            Write::create::<ServiceView>(&item.child_name, service)
        }
        Create::Job(validation) => {
            let input = decision.array_inputs.get(&*item.spec.name);
            Write::create::<JobView>(
                &item.child_name,
                render::job(template?, item, input, &decision.memory),
            )
            .with_field_validation(*validation)
        }
    })
}

fn set_ttl(job: &JobDecision<'_>) -> Option<Write> {
    let Some(JobAction::SetTtl(finished)) = job.action else {
        return None;
    };
    let ttl = job.item.observed.batch.spec.job_ttl_seconds_after_finished;
    let patch =
        json!({"spec": {"ttlSecondsAfterFinished": ttl.unwrap_or(DEFAULT_JOB_TTL_SECONDS)}});
    Some(Write::patch(finished, patch))
}

fn change_finalizer(observed: &Observed, change: &FinalizerChange<'_>) -> Option<Write> {
    match *change {
        FinalizerChange::Remove(pod) => Write::remove_finalizer(pod, POD_FINALIZER),
        FinalizerChange::Add(pod) => {
            let finalizers = [pod.finalizers(), &[POD_FINALIZER.into()]].concat();
            // A replica that does not watch this batch needs its UID to confirm that the batch exists.
            let annotations = json!({BATCH_UID_ANNOTATION: observed.batch.uid_str()});
            let metadata = json!({"finalizers": finalizers, "annotations": annotations});
            Some(Write::patch(pod, json!({"metadata": metadata})))
        }
    }
}

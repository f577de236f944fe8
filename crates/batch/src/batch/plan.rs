//! Turns the decision into writes and reads. No write depends on another write of the same plan, because
//! slots, results and restarts are all decided from what is already stored.

use drover_api::batch::{BATCH_UID_ANNOTATION, POD_FINALIZER};
use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Plan, Write};
use kube::ResourceExt;
use serde_json::json;

use super::{
    decide::{Action, Create, Decision, JobDecision},
    finalizer::FinalizerChange,
    observe::Observed,
    render,
};
use crate::{inputs::Reader, model::ServiceView};

/// How long a finished Job and its pods are kept, so that their logs can be read.
const FINISHED_JOB_TTL_SECONDS: i32 = 86_400;

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    if decision.is_expired {
        return Plan::default().write([Write::delete(&*observed.batch)]);
    }
    let jobs = || decision.jobs.iter();
    let create = |job: &JobDecision<'_>| create(observed, decision, job);
    let removals = decision.removed_jobs.iter().map(|job| delete(job));
    let mut plan = Plan::default()
        .warn(decision.warning.clone())
        .requeue_at(decision.requeue_at)
        .run_tasks::<Reader>(decision.reads.clone())
        .write(
            jobs()
                .filter_map(|job| deletion(observed, job))
                .chain(removals),
        )
        .write(jobs().filter(|job| !job.is_backing_off).filter_map(create))
        .write(
            decision
                .obsolete_services
                .iter()
                .map(|service| Write::delete(*service)),
        )
        .write(jobs().filter_map(set_ttl))
        .write(
            decision
                .finalizer_changes
                .iter()
                .filter_map(|change| change_finalizer(observed, change)),
        );
    // Every failed create must stay in the plan, and must not use up the write budget of the new creates.
    let backing_off: Vec<_> = jobs().filter(|job| job.is_backing_off).collect();
    for chunk in backing_off.chunks(plan.write_budget()) {
        plan = plan.write(chunk.iter().copied().filter_map(create));
    }
    plan
}

fn deletion(observed: &Observed, job: &JobDecision<'_>) -> Option<Write> {
    match job.action.as_ref()? {
        Action::Delete(old) => Some(delete(old)),
        Action::DeleteIfReplaceable(old, template) => {
            let successor = render::job(observed, template, &job.item);
            // With its own tag, a dry run that fails in a webhook does not delay the deletion of stopped jobs.
            Some(
                delete(old)
                    .if_valid::<JobView>(&job.item.child_name, successor)
                    .tagged("restart"),
            )
        }
        Action::SetTtl(_) => None,
    }
}

/// An unfinished Job stays until its pods are gone. It therefore holds its name and its slot even while the
/// cache of pods lags.
fn delete(job: &JobView) -> Write {
    if job.is_finished() {
        Write::delete(job)
    } else {
        Write::delete_in_foreground(job)
    }
}

fn create(observed: &Observed, decision: &Decision<'_>, job: &JobDecision<'_>) -> Option<Write> {
    let (item, template) = (&job.item, decision.template.as_ref());
    Some(match job.create.as_ref()? {
        Create::Service => {
            let labels = match item.current_job() {
                Some(job) => job.labels().clone(),
                None => render::labels(observed, template?, item),
            };
            let service = render::service(&observed.batch, observed.spec.as_ref().ok()?, &labels);
            Write::create::<ServiceView>(&item.child_name, service)
        }
        Create::Job(validation) => {
            Write::create::<JobView>(&item.child_name, render::job(observed, template?, item))
                .with_field_validation(*validation)
        }
    })
}

fn set_ttl(job: &JobDecision<'_>) -> Option<Write> {
    let Some(Action::SetTtl(finished)) = job.action else {
        return None;
    };
    Some(Write::patch(
        finished,
        json!({"spec": {"ttlSecondsAfterFinished": FINISHED_JOB_TTL_SECONDS}}),
    ))
}

fn change_finalizer(observed: &Observed, change: &FinalizerChange<'_>) -> Option<Write> {
    match *change {
        FinalizerChange::Remove(pod) => Write::remove_finalizer(pod, POD_FINALIZER),
        FinalizerChange::Add(pod) => {
            let finalizers: Vec<_> = pod
                .finalizers()
                .iter()
                .map(String::as_str)
                .chain([POD_FINALIZER])
                .collect();
            // Without the batch's UID, another shard could not confirm that the pod's batch exists.
            let annotations = json!({BATCH_UID_ANNOTATION: observed.batch.uid_str()});
            Some(Write::patch(
                pod,
                json!({"metadata": {"finalizers": finalizers, "annotations": annotations}}),
            ))
        }
    }
}

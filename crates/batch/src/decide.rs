//! The writes that a batch needs.

use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Plan, Write};
use serde_json::json;

use crate::{
    api::{BatchPhase, JobPhase},
    observe::{Item, Observed},
};

/// How long a finished Job and its pods stay, for their logs.
const KEEP_FINISHED_SECONDS: i32 = 86_400;

pub(crate) fn plan(observed: &Observed) -> Plan {
    if observed.batch.is_terminating() {
        return Plan::default();
    }
    let completed = match observed.record() {
        Ok(record) => record.is_some_and(|status| status.condition.type_ == Some(BatchPhase::Completed)),
        Err(unreadable) => return Plan::default().warn([unreadable.clone()]),
    };
    let items = observed.items();
    let abandoned = observed.abandoned_jobs().filter(|job| !job.is_terminating()).map(Write::delete);
    let endings = items.iter().filter_map(|item| stop(item, completed).or_else(|| expire(item)));
    let plan = Plan::default().write(endings.chain(abandoned));
    let mut unstarted: Vec<_> = items.iter().filter(|item| item.needs_job()).collect();
    let blueprint = match &observed.blueprint {
        Ok(blueprint) => blueprint,
        Err(cause) => return plan.warn(unstarted.first().map(|_| cause.clone())),
    };
    // A job that cannot start must not keep a slot from those behind it.
    unstarted.sort_by_key(|item| item.was_refused());
    unstarted.retain(|item| blueprint.admit(item.spec).is_ok());
    plan.write(unstarted.into_iter().take(observed.free_slots()).map(|item| {
        Write::create::<JobView>(&item.job_name, blueprint.job(&observed.batch, item.spec, &item.job_name))
    }))
}

/// Stopping needs no blueprint, so it works after the deployment has gone.
fn stop(item: &Item<'_>, batch_completed: bool) -> Option<Write> {
    let job = item.job.filter(|job| !job.is_terminating())?;
    let delete = match item.result() {
        Some(JobPhase::Stopped) => true,
        Some(_) => item.is_stop_requested() && !batch_completed,
        // An outcome that came before the stop is recorded first: the Job is its only evidence.
        None => item.is_stop_requested() && job.success().or(job.failure()).is_none(),
    };
    delete.then(|| Write::delete(job))
}

/// A Job may expire only once its result is in the status, or it would be run again.
fn expire(item: &Item<'_>) -> Option<Write> {
    let job =
        item.job.filter(|job| job.spec.ttl_seconds_after_finished.is_none() && !job.is_terminating())?;
    item.result()?;
    job.is_finished()
        .then(|| Write::patch(job, json!({"spec": {"ttlSecondsAfterFinished": KEEP_FINISHED_SECONDS}})))
}

//! The writes that a batch needs.

use std::collections::HashSet;

use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Plan, Write};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::JobPhase,
    inputs::{FRESHNESS, Hold},
    item::Item,
    observe::{Observed, ServiceView, after},
    start::Start,
    status::entry::patience_ends,
};

/// How long a finished Job and its pods stay, for their logs.
const KEEP_FINISHED_SECONDS: i32 = 86_400;

pub(crate) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    if let Err(unreadable) = observed.record() {
        return Plan::default().warn([unreadable.clone()]);
    }
    let items = observed.items();
    let expiry = expiry(observed, &items);
    if expiry.is_some_and(|expiry| expiry <= now) {
        return Plan::default().write([Write::delete(&*observed.batch)]);
    }

    let is_overdue = observed.deadline().is_some_and(|deadline| deadline <= now);
    let wait = items.iter().find_map(|item| match observed.starts.of(item)? {
        Start::Held(Hold::Waiting(cause)) => Some(cause),
        _ => None,
    });
    let timers =
        items.iter().flat_map(|item| patience_ends(observed, item)).chain(observed.deadline()).chain(expiry);
    let blocked = observed.source.as_ref().err().filter(|_| !observed.starts.is_empty());
    let listed: HashSet<_> = items.iter().map(|item| &item.child_name).collect();
    let removed_jobs =
        observed.jobs.iter().filter(|(name, _)| !listed.contains(name)).filter_map(|(_, job)| delete(job));
    let removed_services =
        observed.services.iter().filter(|(name, _)| !listed.contains(name)).map(|(_, service)| &**service);
    let spent_services = items
        .iter()
        .filter(|item| item.result().is_some() || observed.due_restart(item).is_some())
        .filter_map(|item| item.service);

    Plan::default()
        .warn(blocked.or(wait).cloned())
        .wake_at(timers.filter(|time| *time > now).min())
        .wake_at(wait.and_then(|_| now.checked_add(FRESHNESS).ok()))
        .write(items.iter().filter_map(|item| end(observed, item)).chain(removed_jobs))
        .write(items.iter().filter(|_| !is_overdue).filter_map(|item| next_child(observed, item)))
        .write(
            removed_services
                .chain(spent_services)
                .filter(|service| !service.is_terminating())
                .map(Write::delete),
        )
        .write(items.iter().filter(|item| end(observed, item).is_none()).filter_map(expire))
}

/// When a batch that has nothing left to do is deleted.
fn expiry(observed: &Observed, items: &[Item<'_>]) -> Option<Timestamp> {
    let completed = observed.record().ok()??.condition.completion_time.as_ref()?;
    let is_over = items.iter().all(|item| item.result().is_some() && item.next_run().is_none());
    after(completed.0, observed.batch.spec.ttl_seconds_after_finished.filter(|_| is_over)?)
}

/// One that may have a running pod stays until that is gone, and so holds its name and its slot even while
/// our cache of pods lags.
fn delete(job: &JobView) -> Option<Write> {
    (!job.is_terminating())
        .then(|| if job.is_finished() { Write::delete(job) } else { Write::delete_in_foreground(job) })
}

/// Ending a run needs no source, so it works after the deployment has gone.
fn end(observed: &Observed, item: &Item<'_>) -> Option<Write> {
    let is_over = match (item.live_job(), item.result()) {
        _ if observed.due_restart(item).is_some() => true,
        (None, _) | (_, Some(JobPhase::Stopped)) => true,
        (Some(job), Some(_)) => {
            job.success().or(job.failure()).is_none()
                || (item.is_stop_requested() && !observed.is_recorded_as_completed())
        }
        // An outcome that came before the stop is recorded first: the Job is its only evidence.
        (Some(job), None) => item.is_stop_requested() && !item.has_outcome(job),
    };
    delete(item.job.filter(|_| is_over)?)
}

/// The Service comes first, so that a job whose Service cannot be made does not run.
fn next_child(observed: &Observed, item: &Item<'_>) -> Option<Write> {
    let (batch, name) = (&*observed.batch, &item.child_name);
    let service = |labels| {
        let service =
            observed.source.as_ref().ok().filter(|_| item.service.is_none())?.service(batch, labels)?;
        Some(Write::create::<ServiceView>(name, service))
    };
    if let Some(job) = item.live_job() {
        return (item.is_wanted() && !item.has_outcome(job)).then(|| service(job.labels()))?;
    }
    let blueprint = observed
        .starts
        .blueprint
        .as_ref()?
        .as_ref()
        .ok()
        .filter(|_| observed.starts.of(item) == Some(&Start::Now))?;
    let labels = blueprint.labels(batch, item.spec);
    service(&labels)
        .or_else(|| Some(Write::create::<JobView>(name, blueprint.job(batch, item, &observed.options))))
}

/// A Job may expire only once its result is in the status, or it would be run again.
fn expire(item: &Item<'_>) -> Option<Write> {
    item.result()?;
    let job =
        item.live_job().filter(|job| job.is_finished() && job.spec.ttl_seconds_after_finished.is_none())?;
    Some(Write::patch(job, json!({"spec": {"ttlSecondsAfterFinished": KEEP_FINISHED_SECONDS}})))
}

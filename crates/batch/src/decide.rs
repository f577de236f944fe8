//! The writes that a batch needs.

use std::collections::HashSet;

use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{FieldValidation, Plan, Write};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    api::JobPhase,
    attempts::{Attempts, is_open},
    disruption::REJECTED,
    finalizer,
    inputs::{FRESHNESS, Hold, Inputs},
    item::Item,
    observe::{Observed, ServiceView, after},
    outcome::OutcomeKind,
    render::Source,
    start::Start,
    status::waiting::deadlines,
};

/// How long a finished Job and its pods stay, for their logs.
const KEEP_FINISHED_SECONDS: i32 = 86_400;
/// A node rejects a pod at once and may reject the next too, so without a delay Jobs would be replaced in a tight loop.
const REJECTION_DELAY_SECONDS: i64 = 30;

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
    let wait = items
        .iter()
        .find_map(|item| match observed.starts.of(item)? {
            Start::Held(Hold::Waiting(cause)) => Some(cause),
            _ => None,
        });
    let awaits_pods = items
        .iter()
        .filter_map(|item| item.outcome)
        .any(|it| it.kind == OutcomeKind::Unconfirmed);
    let timers = items
        .iter()
        .flat_map(|item| deadlines(observed, item))
        .chain(observed.deadline())
        .chain(expiry);
    let timers = timers.chain(items.iter().filter_map(earliest_rerun));
    let blocked = observed
        .source
        .as_ref()
        .err()
        .filter(|_| !observed.starts.is_empty());
    let listed: HashSet<_> = items.iter().map(|item| &item.child_name).collect();
    let removed_jobs = observed
        .jobs
        .iter()
        .filter(|(name, _)| !listed.contains(name))
        .filter_map(|(_, job)| delete(job));
    let removed_services = observed
        .services
        .iter()
        .filter(|(name, _)| !listed.contains(name))
        .map(|(_, service)| &**service);
    let spent_services = items
        .iter()
        .filter(|item| item.result().is_some() || observed.due_restart(item).is_some())
        .filter_map(|item| item.service);

    Plan::default()
        .warn(blocked.or(wait).cloned())
        .requeue_at(timers.filter(|time| *time > now).min())
        .requeue_at(
            now.checked_add(FRESHNESS)
                .ok()
                .filter(|_| wait.is_some() || awaits_pods),
        )
        .write(
            items
                .iter()
                .filter_map(|item| end(observed, item, now))
                .chain(removed_jobs),
        )
        .write(
            items
                .iter()
                .filter(|_| !is_overdue)
                .filter_map(|item| next_child(observed, item)),
        )
        .write(
            removed_services
                .chain(spent_services)
                .filter(|service| !service.is_terminating())
                .map(Write::delete),
        )
        .write(
            items
                .iter()
                .filter(|item| end(observed, item, now).is_none())
                .filter_map(expire),
        )
        .write(finalizer::writes(observed, &items))
}

/// When a batch that has nothing left to do is deleted.
fn expiry(observed: &Observed, items: &[Item<'_>]) -> Option<Timestamp> {
    let completed = observed
        .record()
        .ok()??
        .condition
        .completion_time
        .as_ref()?;
    let is_over = items
        .iter()
        .all(|item| item.result().is_some() && item.next_run().is_none());
    after(
        completed.0,
        observed
            .batch
            .spec
            .ttl_seconds_after_finished
            .filter(|_| is_over)?,
    )
}

/// One that may have a running pod stays until that is gone, and so holds its name and its slot even while
/// our cache of pods lags.
fn delete(job: &JobView) -> Option<Write> {
    (!job.is_terminating()).then(|| {
        if job.is_finished() {
            Write::delete(job)
        } else {
            Write::delete_in_foreground(job)
        }
    })
}

/// Ending a run needs no source, so it works after the deployment has gone.
fn end(observed: &Observed, item: &Item<'_>, now: Timestamp) -> Option<Write> {
    let is_over = match (item.live_job(), item.result()) {
        _ if observed.due_restart(item).is_some() => true,
        (None, _) | (_, Some(JobPhase::Stopped)) => true,
        (Some(job), Some(_)) => {
            job.success().or(job.failure()).is_none()
                || (item.is_stop_requested() && !observed.is_recorded_as_completed())
        }
        // An outcome that came before the stop is recorded first: the Job is its only evidence.
        (Some(job), None) => {
            (item.is_stop_requested() && !item.has_outcome(job))
                || (is_rerun_recorded(item, job)
                    && earliest_rerun(item).is_none_or(|time| time <= now))
        }
    };
    let deletion = delete(item.job.filter(|_| is_over)?)?;
    Some(match trial_of_restart(observed, item) {
        Some(trial) => deletion.if_valid::<JobView>(&item.child_name, trial),
        None => deletion,
    })
}

/// Whether a disruption has ended `job`, and the status holds all that its replacement needs.
fn is_rerun_recorded(item: &Item<'_>, job: &JobView) -> bool {
    let rerun = item
        .outcome
        .filter(|outcome| outcome.kind == OutcomeKind::Rerun);
    rerun.zip(item.entry()).is_some_and(|(rerun, entry)| {
        entry.reason == rerun.cause.reason
            && entry.creation_time == job.metadata.creation_timestamp
            && entry.failed == Attempts::of(item).failures(job)
            && !entry.pod_statuses.iter().any(is_open)
    })
}

/// When a Job whose last pod was rejected by its node may be replaced.
fn earliest_rerun(item: &Item<'_>) -> Option<Timestamp> {
    let rejected = item
        .entry()?
        .pod_statuses
        .last()
        .filter(|last| last.reason == REJECTED)?;
    after(rejected.creation_time.as_ref()?.0, REJECTION_DELAY_SECONDS)
}

/// The Job that must be acceptable before a restart ends a run that is under way, as the template may
/// have been edited since.
fn trial_of_restart(observed: &Observed, item: &Item<'_>) -> Option<Value> {
    observed.due_restart(item)?;
    item.live_job()
        .filter(|job| item.result().is_none() && !job.is_finished())?;
    let source = observed
        .source
        .as_ref()
        .ok()
        .filter(|source| matches!(source, Source::Template { .. }))?;
    let blueprint = source
        .blueprint(&Inputs::default(), &observed.options)
        .ok()?;
    Some(blueprint.job(&observed.batch, item, &observed.options))
}

/// The Service comes first, so that a job whose Service cannot be made does not run.
fn next_child(observed: &Observed, item: &Item<'_>) -> Option<Write> {
    let (batch, name) = (&*observed.batch, &item.child_name);
    let service = |labels| {
        let service = observed
            .source
            .as_ref()
            .ok()
            .filter(|_| item.service.is_none())?
            .service(batch, labels)?;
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
    service(&labels).or_else(|| {
        let job = Write::create::<JobView>(name, blueprint.job(batch, item, &observed.options));
        Some(
            job.with_field_validation(match observed.tolerates_unknown_fields(item) {
                true => FieldValidation::Warn,
                false => FieldValidation::Strict,
            }),
        )
    })
}

/// A Job may expire only once its result is in the status, or it would be run again.
fn expire(item: &Item<'_>) -> Option<Write> {
    item.result()?;
    let job = item
        .live_job()
        .filter(|job| job.is_finished() && job.spec.ttl_seconds_after_finished.is_none())?;
    Some(Write::patch(
        job,
        json!({"spec": {"ttlSecondsAfterFinished": KEEP_FINISHED_SECONDS}}),
    ))
}

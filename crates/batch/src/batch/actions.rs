//! Decides which of a batch's Jobs and Services are created, deleted or given a TTL.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.

use std::{collections::HashSet, sync::Arc};

use drover_api::batch::JobPhase;
use drover_core::{job::JobView, meta::MetaExt};
use drover_runtime::{Failure, FailureReason, FieldValidation};
use jiff::Timestamp;

use super::{
    attempts::Attempts,
    deadlines::earliest_rerun,
    item::{Item, OutcomeKind, has_end_condition},
    job_state::JobContext,
    observe::Observed,
    spec::ValidatedSpec,
    start::Start,
};
use crate::model::{ServiceView, pod::is_unfinished, template::JobTemplate, time::add_seconds};

/// A failed Job has the logs that users want most, so it stays this long even if the batch needs its quota.
const FAILED_JOB_GRACE_SECONDS: i64 = 60;

/// What happens to a job's existing Job.
pub(super) enum JobAction<'a> {
    Delete(&'a JobView),
    /// The Job is deleted for a restart, but only if the API server accepts a dry run of its successor. The
    /// template may have been edited since the Job was created, and a mistake must not end a running job.
    DeleteIfReplaceable(&'a JobView, &'a JobTemplate),
    /// The Job gets `ttlSecondsAfterFinished`. The field is set only after the result is stored,
    /// because a job would run again if its Job expired before then.
    SetTtl(&'a JobView),
}

/// The child that a job gets next. The Service comes first, so that no job runs without its Service.
pub(super) enum Create {
    Service,
    Job(FieldValidation),
}

/// What happens to the job's existing Job. Only a restart needs a valid spec, so that a job can still be
/// stopped after the RadixDeployment that defines its pods is gone.
pub(super) fn action<'a>(item: &Item<'a>, now: Timestamp) -> Option<JobAction<'a>> {
    let job = item.live_job()?;
    let is_current = item.current_job().is_some();
    if item.due_restart().is_some() {
        let is_running = is_current && item.result().is_none() && !job.is_finished();
        return Some(match &item.observed.spec {
            Ok(ValidatedSpec::Inline(template)) if is_running => {
                JobAction::DeleteIfReplaceable(job, template)
            }
            _ => JobAction::Delete(job),
        });
    }
    let should_delete = match item.result() {
        _ if !is_current => true,
        Some(JobPhase::Stopped) => true,
        Some(_) => {
            !has_end_condition(job) || (item.is_stop_requested() && !item.observed.was_completed())
        }
        // A result that came before the stop is stored first, because the Job is its only record.
        None if item.is_stop_requested() && !item.has_result_from(job) => true,
        None => is_rerun_stored(item, job) && earliest_rerun(item).is_none_or(|time| time <= now),
    };
    if should_delete {
        return Some(JobAction::Delete(job));
    }
    let lacks_ttl = job.spec.ttl_seconds_after_finished.is_none();
    (item.result().is_some() && job.is_finished() && lacks_ttl).then_some(JobAction::SetTtl(job))
}

/// Whether a disruption, such as an eviction, has ended `job`, and the status holds everything that the
/// replacement Job needs.
fn is_rerun_stored(item: &Item<'_>, job: &JobView) -> bool {
    let (Some(outcome), Some(entry)) = (&item.outcome, item.entry()) else {
        return false;
    };
    outcome.kind == OutcomeKind::Rerun
        && entry.reason == outcome.cause.reason
        && entry.creation_time == job.metadata.creation_timestamp
        && entry.failed == Attempts::of(item).failures(job)
        && !entry.pod_statuses.iter().any(is_unfinished)
}

pub(super) fn create(item: &Item<'_>, context: &JobContext<'_>) -> Option<Create> {
    let may_start = matches!(context.start, Some(Start::Now | Start::BackingOff(_)));
    match item.current_job() {
        _ if context.is_past_deadline => None,
        Some(job) if !item.should_run() || item.has_result_from(job) => None,
        None if !may_start => None,
        _ if item.lacks_service() => Some(Create::Service),
        Some(_) => None,
        None if item.tolerates_unknown_fields() => Some(Create::Job(FieldValidation::Warn)),
        None => Some(Create::Job(FieldValidation::Strict)),
    }
}

/// The Jobs and the Services to delete, apart from the Jobs that [`action`] deletes.
pub(super) fn obsolete_children<'a>(
    observed: &'a Observed,
    items: &[Item<'a>],
) -> (Vec<&'a JobView>, Vec<&'a ServiceView>) {
    let in_spec: HashSet<_> = items.iter().map(|item| &*item.child_name).collect();
    let mut jobs: Vec<_> = observed.jobs.values().map(Arc::as_ref).collect();
    jobs.retain(|job| !in_spec.contains(job.name()) && !job.is_terminating());

    let mut services: Vec<_> = observed.services.values().map(Arc::as_ref).collect();
    services.retain(|service| !in_spec.contains(service.name()));
    let has_ended = |item: &&Item<'_>| item.result().is_some() || item.due_restart().is_some();
    services.extend(
        items
            .iter()
            .filter(has_ended)
            .filter_map(|item| item.service),
    );
    services.retain(|service| !service.is_terminating());
    (jobs, services)
}

/// The finished Jobs to delete early, because a quota on the number of Jobs has refused the next one.
pub(super) fn jobs_that_fill_the_quota<'a>(
    items: &[Item<'a>],
    failures: &[Failure],
    now: Timestamp,
) -> Vec<&'a JobView> {
    if !failures
        .iter()
        .any(|it| it.reason == FailureReason::QuotaExceeded && it.kind == "Job")
    {
        return Vec::new();
    }
    let has_only_failed_jobs = items
        .iter()
        .all(|item| item.job.is_none() || item.result() == Some(JobPhase::Failed));
    let can_go = |item: &&Item<'a>| match item.entry() {
        Some(entry) if entry.phase == JobPhase::Failed => {
            let kept_until = entry
                .end_time
                .as_ref()
                .and_then(|end| add_seconds(end, FAILED_JOB_GRACE_SECONDS));
            has_only_failed_jobs && kept_until.is_none_or(|time| time <= now)
        }
        _ => item.result().is_some(),
    };
    items
        .iter()
        .filter(can_go)
        .filter_map(Item::live_job)
        .collect()
}

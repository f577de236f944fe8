//! Decides what a batch and each of its jobs need.

use std::collections::{HashMap, HashSet};

use drover_api::batch::JobPhase;
use drover_core::{
    conditions::{Cause, Readiness},
    job::JobView,
    meta::MetaExt,
};
use drover_runtime::{Failure, FieldValidation, UNKNOWN_FIELD, spec::LIMIT_EXCEEDED};
use jiff::Timestamp;

use super::{
    attempts::{Attempts, is_unfinished},
    finalizer::{self, FinalizerChange},
    item::{Item, OutcomeKind, has_end_condition},
    observe::Observed,
    outcome,
    refusal::{self, Culprit},
    spec::ValidatedSpec,
    start::{self, Start, Starts},
    verdict::{Context, Verdict},
    waiting,
};
use crate::{
    inputs::{Blocked, Inputs, Query, ReadRequest},
    model::{ServiceView, template::JobTemplate, time::after},
    reasons,
};

/// A node rejects a pod at once, and may reject the next pod too. Without this delay, the controller would
/// replace the Job in a tight loop.
const REJECTION_DELAY_SECONDS: i64 = 30;

pub(super) struct Decision<'a> {
    pub(super) now: Timestamp,
    /// Whether the batch has outlived `spec.ttlSecondsAfterFinished`, and is deleted.
    pub(super) is_expired: bool,
    /// The decision for each job, in the order of the spec.
    pub(super) jobs: Vec<JobDecision<'a>>,
    /// How many jobs have no result, or have a pending restart.
    pub(super) unfinished: usize,
    /// The template for the children that are created.
    pub(super) template: Option<JobTemplate>,
    /// The Jobs that are deleted because their job was removed from the spec.
    pub(super) removed_jobs: Vec<&'a JobView>,
    /// The Services that are deleted because their job was removed, has ended or is restarting.
    pub(super) obsolete_services: Vec<&'a ServiceView>,
    pub(super) finalizer_changes: Vec<FinalizerChange<'a>>,
    pub(super) reads: HashMap<Query, ReadRequest>,
    /// Why no job of the batch can start.
    pub(super) blocked: Option<Cause>,
    /// What prevents the controller from doing all that the spec asks.
    pub(super) problem: Option<Readiness>,
    pub(super) warning: Option<Cause>,
    pub(super) requeue_at: Option<Timestamp>,
}

pub(super) struct JobDecision<'a> {
    pub(super) item: Item<'a>,
    pub(super) verdict: Verdict<'a>,
    pub(super) action: Option<Action<'a>>,
    pub(super) create: Option<Create>,
    /// Whether the create has failed, so that the runtime delays it.
    pub(super) is_backing_off: bool,
}

/// What happens to a job's existing Job.
pub(super) enum Action<'a> {
    Delete(&'a JobView),
    /// The Job is deleted for a restart, but only if the API server accepts a dry run of its successor. The
    /// template may have been edited since the run began, and a mistake must not end a running job.
    DeleteIfReplaceable(&'a JobView, &'a JobTemplate),
    /// The Job gets a time to live. If it expired before its result was stored, the job would run again.
    SetTtl(&'a JobView),
}

/// The child that a job gets next. The Service comes first, so that no job runs without its Service.
pub(super) enum Create {
    Service,
    Job(FieldValidation),
}

/// Fails if the status from a backup cannot be read, because it is then unknown which jobs have run.
pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &'a [Failure],
    now: Timestamp,
) -> Result<Decision<'a>, &'a Cause> {
    observed.restored_status.as_ref()?;
    let inputs = Inputs::new(&observed.reads, observed.batch.metadata.generation, now);
    let mut items = observed.items();
    for item in &mut items {
        item.outcome = outcome::of(observed, item, &inputs);
    }
    let starts = Starts::decide(observed, &items, &inputs, failures, now);
    let blocked = why_batch_is_blocked(observed, &starts, failures);
    let problem = problem(observed, &items, &starts, failures, blocked.as_ref());
    let invalid_restart = items.iter().find_map(Item::invalid_restart);
    let warning = match validate(observed) {
        Err(invalid) if !starts.is_empty() => Some(invalid),
        _ => first_missing_input(&items, &starts).map(|(_, cause)| cause.clone()),
    };

    let (deadline, expiry) = (active_deadline(observed), expiry(observed, &items));
    let mut timers: Vec<_> = items
        .iter()
        .flat_map(|item| timers(observed, item))
        .collect();
    timers.extend(deadline.into_iter().chain(expiry));
    if polls_inputs(&items, &starts) {
        timers.extend(inputs.next_expiry());
    }
    let needs_reads = !starts.is_empty() || items.iter().any(|item| item.outcome.is_some());
    let (removed_jobs, obsolete_services) = obsolete_children(observed, &items);
    let finalizer_changes = finalizer::changes(observed, &items);

    let failures_by_name: HashMap<_, _> = failures
        .iter()
        .map(|failure| (&failure.name, failure))
        .collect();
    let decide_job = |item: Item<'a>| {
        let context = Context {
            observed,
            start: starts.of(&item),
            failure: failures_by_name.get(&item.child_name).copied(),
            batch_blocked: blocked.as_ref(),
            is_past_deadline: deadline.is_some_and(|deadline| deadline <= now),
            now,
        };
        JobDecision {
            verdict: Verdict::of(&item, &context),
            action: action(observed, &item, now),
            create: create(&item, &context),
            is_backing_off: matches!(context.start, Some(Start::BackingOff(_))),
            item,
        }
    };
    let jobs: Vec<_> = items.into_iter().map(decide_job).collect();
    // A restarted job shows its old result until its old Job has been deleted.
    let is_open =
        |job: &&JobDecision<'_>| !job.verdict.phase().is_done() || job.item.next_run().is_some();
    let unfinished = jobs.iter().filter(is_open).count();
    let (blocked, problem) = if unfinished > 0 {
        (blocked, problem)
    } else {
        (None, None)
    };
    Ok(Decision {
        now,
        is_expired: expiry.is_some_and(|expiry| expiry <= now),
        jobs,
        unfinished,
        template: starts.template.and_then(Result::ok),
        removed_jobs,
        obsolete_services,
        finalizer_changes,
        reads: if needs_reads {
            inputs.into_tasks()
        } else {
            HashMap::new()
        },
        blocked,
        problem: invalid_restart.map(Readiness::Stalled).or(problem),
        warning,
        requeue_at: timers.into_iter().filter(|time| *time > now).min(),
    })
}

fn validate(observed: &Observed) -> Result<(), Cause> {
    observed.spec.as_ref().map_err(Cause::clone)?;
    observed.budget.check()
}

/// When the batch exceeds `spec.activeDeadlineSeconds`. A completed batch that is being reopened has no
/// deadline until its `reopenTime` is stored.
fn active_deadline(observed: &Observed) -> Option<Timestamp> {
    if observed.was_completed() {
        return None;
    }
    let reopen_time = observed
        .previous_status()
        .and_then(|status| status.reopen_time.as_ref());
    let start = reopen_time.or(observed.batch.metadata.creation_timestamp.as_ref())?;
    after(start.0, observed.batch.spec.active_deadline_seconds?)
}

/// When a batch that has nothing left to do is deleted.
fn expiry(observed: &Observed, items: &[Item<'_>]) -> Option<Timestamp> {
    let ttl = observed.batch.spec.ttl_seconds_after_finished?;
    if items
        .iter()
        .any(|item| item.result().is_none() || item.next_run().is_some())
    {
        return None;
    }
    after(
        observed
            .previous_status()?
            .condition
            .completion_time
            .as_ref()?
            .0,
        ttl,
    )
}

/// The times at which the decision for a job changes without any event.
fn timers(observed: &Observed, item: &Item<'_>) -> impl Iterator<Item = Timestamp> + use<> {
    let timers = item.result().is_none().then(|| {
        let start_deadline = waiting::start_deadline(observed, item).map(|(deadline, _)| deadline);
        [
            start_deadline,
            waiting::no_pod_deadline(item),
            earliest_rerun(item),
        ]
    });
    timers.into_iter().flatten().flatten()
}

/// Whether inputs are read again as soon as they are stale. A create that is backing off needs that too:
/// if its retry had to wait for a read, the runtime would reset its back-off.
fn polls_inputs(items: &[Item<'_>], starts: &Starts<'_>) -> bool {
    starts.all().any(|start| {
        matches!(
            start,
            Start::Blocked(Blocked::Waiting(_)) | Start::BackingOff(_)
        )
    }) || items
        .iter()
        .any(|item| item.outcome_kind() == Some(OutcomeKind::Unconfirmed))
}

fn obsolete_children<'a>(
    observed: &'a Observed,
    items: &[Item<'a>],
) -> (Vec<&'a JobView>, Vec<&'a ServiceView>) {
    let listed: HashSet<_> = items.iter().map(|item| &item.child_name).collect();
    let jobs = observed
        .jobs
        .iter()
        .filter(|(name, job)| !listed.contains(name) && !job.is_terminating());
    let removed = observed
        .services
        .iter()
        .filter(|(name, _)| !listed.contains(name));
    let ended = items
        .iter()
        .filter(|item| item.result().is_some() || item.due_restart().is_some());
    let services = removed
        .map(|(_, service)| &**service)
        .chain(ended.filter_map(|item| item.service));
    (
        jobs.map(|(_, job)| &**job).collect(),
        services
            .filter(|service| !service.is_terminating())
            .collect(),
    )
}

/// Only a restart depends on a valid spec, so jobs can be stopped after their RadixDeployment is gone.
fn action<'a>(observed: &'a Observed, item: &Item<'a>, now: Timestamp) -> Option<Action<'a>> {
    let job = item.job.filter(|job| !job.is_terminating())?;
    let is_current = item.current_job().is_some();
    if item.due_restart().is_some() {
        let is_running = is_current && item.result().is_none() && !job.is_finished();
        return Some(match &observed.spec {
            Ok(ValidatedSpec::Inline(template)) if is_running => {
                Action::DeleteIfReplaceable(job, template)
            }
            _ => Action::Delete(job),
        });
    }
    let should_delete = match item.result() {
        _ if !is_current => true,
        Some(JobPhase::Stopped) => true,
        Some(_) => {
            !has_end_condition(job) || (item.is_stop_requested() && !observed.was_completed())
        }
        // A result that came before the stop is stored first, because the Job is its only evidence.
        None => {
            (item.is_stop_requested() && !item.is_concluded_by(job))
                || (is_rerun_stored(item, job)
                    && earliest_rerun(item).is_none_or(|time| time <= now))
        }
    };
    if should_delete {
        return Some(Action::Delete(job));
    }
    let needs_ttl = item.result().is_some()
        && job.is_finished()
        && job.spec.ttl_seconds_after_finished.is_none();
    needs_ttl.then_some(Action::SetTtl(job))
}

/// Whether a disruption has ended `job`, and the status holds everything that its replacement needs.
fn is_rerun_stored(item: &Item<'_>, job: &JobView) -> bool {
    item.outcome
        .as_ref()
        .zip(item.entry())
        .is_some_and(|(outcome, entry)| {
            outcome.kind == OutcomeKind::Rerun
                && entry.reason == outcome.cause.reason
                && entry.creation_time == job.metadata.creation_timestamp
                && entry.failed == Attempts::of(item).failures(job)
                && !entry.pod_statuses.iter().any(is_unfinished)
        })
}

/// When the Job may be replaced, if a node has rejected its last pod.
fn earliest_rerun(item: &Item<'_>) -> Option<Timestamp> {
    let rejected = item
        .stored_attempts()
        .last()
        .filter(|last| last.reason == reasons::REJECTED_BY_KUBELET)?;
    after(rejected.creation_time.as_ref()?.0, REJECTION_DELAY_SECONDS)
}

fn create(item: &Item<'_>, context: &Context<'_>) -> Option<Create> {
    let lacks_service = start::lacks_service(context.observed.spec.as_ref().ok()?, item);
    match (item.current_job(), context.start) {
        _ if context.is_past_deadline => None,
        (Some(job), _) => (lacks_service && item.should_run() && !item.is_concluded_by(job))
            .then_some(Create::Service),
        (None, Some(Start::Now | Start::BackingOff(_))) => Some(if lacks_service {
            Create::Service
        } else if start::tolerates_unknown_fields(context.observed, item) {
            Create::Job(FieldValidation::Warn)
        } else {
            Create::Job(FieldValidation::Strict)
        }),
        _ => None,
    }
}

fn why_batch_is_blocked(
    observed: &Observed,
    starts: &Starts<'_>,
    failures: &[Failure],
) -> Option<Cause> {
    if let Err(cause) = validate(observed) {
        return Some(cause);
    }
    if let Some(Err(Blocked::Waiting(cause))) = &starts.template {
        return Some(cause.clone());
    }
    if let Some(failure) = failures
        .iter()
        .find(|failure| failure.cause.reason == UNKNOWN_FIELD)
    {
        return Some(failure.cause.clone());
    }
    // No create is sent while inputs are being read, so nothing new is known about the template.
    let is_reading = starts
        .all()
        .any(|start| matches!(start, Start::Blocked(Blocked::Reading)));
    if is_reading {
        observed.reported_unknown_field()
    } else {
        None
    }
}

/// The name of the first job that waits for an input, and the reason.
fn first_missing_input<'s>(
    items: &'s [Item<'_>],
    starts: &'s Starts<'_>,
) -> Option<(&'s str, &'s Cause)> {
    items.iter().find_map(|item| match starts.of(item)? {
        Start::Blocked(Blocked::Waiting(cause)) => Some((&*item.spec.name, cause)),
        _ => None,
    })
}

fn problem(
    observed: &Observed,
    items: &[Item<'_>],
    starts: &Starts<'_>,
    failures: &[Failure],
    blocked: Option<&Cause>,
) -> Option<Readiness> {
    if let Some(cause) = blocked.cloned() {
        // The RadixDeployment, or an object that it needs, may be about to be created.
        let may_resolve = cause.reason == reasons::INVALID_DEPLOYMENT_REFERENCE
            || (observed.spec.is_ok()
                && ![UNKNOWN_FIELD, LIMIT_EXCEEDED].contains(&&*cause.reason));
        return Some(if may_resolve {
            Readiness::Working(cause)
        } else {
            Readiness::Stalled(cause)
        });
    }
    let of_failure = |failure: &Failure| {
        let item = items.iter().find(|item| item.child_name == failure.name);
        let culprit = item.and_then(|item| refusal::culprit(observed, item.spec, failure));
        match (culprit, item.and_then(|item| starts.of(item))) {
            // The job fails, and the batch continues.
            (Some(Culprit::Job), Some(_)) => None,
            (Some(_), _) => Some(Readiness::Stalled(failure.cause.clone())),
            (None, _) => Some(Readiness::Working(failure.cause.clone())),
        }
    };
    let stalled_first = |readiness: &Readiness| !matches!(readiness, Readiness::Stalled(_));
    failures
        .iter()
        .filter_map(of_failure)
        .min_by_key(stalled_first)
        .or_else(|| {
            let (job, cause) = first_missing_input(items, starts)?;
            Some(Readiness::working(
                &cause.reason,
                format!("job {job}: {}", cause.message),
            ))
        })
}

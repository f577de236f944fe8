//! Decides which of the jobs without a Job may start now.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.
//! A job needs a *slot*, which is one unit of `spec.maxParallel`, and its *inputs*, which are objects such as
//! Secrets. A job is *refused* if the API server has rejected the create of its Job or its Service.

use std::collections::{HashMap, HashSet};

use drover_core::{
    conditions::{Cause, Readiness},
    job::JobView,
    meta::MetaExt,
    names::{LABEL_LIMIT, is_dns_subdomain},
};
use drover_runtime::{Failure, FailureReason, UNKNOWN_FIELD, WRITES_PER_RECONCILE, Write};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::{
    array::{self, items::JobInput, sources::Sources},
    holds::Holds,
    item::Item,
    observe::{Observed, max_parallel},
    refusal::is_job_refused,
    render::payload,
    spec::ValidatedSpec,
};
use crate::{
    inputs::{Blocked, Inputs},
    model::{ServiceView, template::JobTemplate},
    reasons,
};

/// How many refused jobs are retried after each back-off. It is low because a refusal usually lasts.
const RETRIES_PER_BACKOFF: usize = 4;
/// Refused jobs take turns to be retried first, and each turn lasts this long. The value equals the
/// runtime's longest back-off.
const ROTATION_SECONDS: i64 = 60;

/// Whether a job starts, or why it does not.
#[derive(Debug)]
pub(super) enum Start<'a> {
    Now,
    /// The job's create has failed. The create stays in the plan, and the runtime delays it until its
    /// back-off is over. If it left the plan, the runtime would forget the back-off.
    BackingOff(&'a Failure),
    /// The job has a slot, but other jobs are tried first.
    Deferred,
    /// A policy of the batch, such as `suspend`, keeps the job from starting.
    Held(Readiness),
    /// All slots are taken.
    Queued,
    /// A full quota has just refused this create for another job, and would refuse it for this job too.
    QuotaExceeded(&'a Failure),
    /// The job's earlier Job, or one of its pods, still exists.
    AfterPreviousRun(Cause),
    /// The batch's spec is invalid, or the batch is too large.
    BatchBlocked,
    /// The job has an invalid name, or its inputs are not ready.
    Blocked(Blocked),
}

/// The [`Start`] of each job that needs a Job.
#[derive(Default)]
pub(super) struct Starts<'a> {
    by_job_name: HashMap<&'a str, Start<'a>>,
    /// The template is built only once a job could start, because building it may need reads.
    pub(super) template: Option<Result<JobTemplate, Blocked>>,
    /// Whether the template was built from reads that are recent enough to start a job.
    is_template_fresh: bool,
    /// The input of each job of an array that starts.
    pub(super) array_inputs: HashMap<&'a str, JobInput>,
}

impl<'a> Starts<'a> {
    pub(super) fn decide(
        observed: &Observed,
        items: &[Item<'a>],
        holds: &Holds<'_>,
        (inputs, sources): (&Inputs<'_>, &Sources<'a>),
        failures: &'a [Failure],
        now: Timestamp,
    ) -> Self {
        let (queue, create_limit) = queue(observed, items, failures, now);
        let is_too_large = observed.budget.check().is_err();
        let mut slots = free_slots(observed, items);
        let mut retries = failed_retries(&queue, failures);
        let (mut taken, mut starts) = (0, Self::default());
        for item in queue {
            // A job whose old Job is being removed keeps its slot, however many reconciles that takes.
            let is_restarting = item.due_restart().is_some();
            let keeps_slot = item.job.map_or(is_restarting, has_no_foreign_finalizer);
            if keeps_slot && !item.has_unfinished_children() {
                slots = slots.saturating_sub(1);
            }
            if is_restarting {
                continue;
            }
            let is_out_of_retries = item.was_refused() && retries >= RETRIES_PER_BACKOFF;
            let must_defer = taken >= create_limit || is_out_of_retries;
            let start = match (&observed.spec, check_name(item), previous_run(item)) {
                (_, Err(invalid), _) => Start::Blocked(Blocked::Terminal(invalid)),
                (_, _, Some(cause)) => Start::AfterPreviousRun(cause),
                (Err(_), ..) => Start::BatchBlocked,
                _ if let Some(hold) = holds.on(item) => Start::Held(hold.clone()),
                _ if is_too_large && !item.needs_replacement() => Start::BatchBlocked,
                (Ok(spec), ..) => match (failed_create(item, failures), full_quota(item, failures))
                {
                    (None, _) if taken >= slots => Start::Queued,
                    (None, Some(quota)) => Start::QuotaExceeded(quota),
                    (None, _) if must_defer => Start::Deferred,
                    (failure, _) => match starts.load_items(item, sources) {
                        Ok(()) => starts.check_inputs(spec, item, inputs, failure),
                        Err(blocked) => Start::Blocked(blocked),
                    },
                },
            };
            taken += usize::from(start.takes_slot(item));
            let is_tried = matches!(start, Start::Now | Start::Blocked(Blocked::Reading));
            retries += usize::from(item.was_refused() && is_tried);
            starts.by_job_name.insert(&item.spec.name, start);
        }
        starts
    }

    /// Looks up the input of `item`, if it is a job of an array.
    fn load_items(&mut self, item: &Item<'a>, sources: &Sources<'a>) -> Result<(), Blocked> {
        let observed = item.observed;
        if let Some((array, layout)) = observed.batch.spec.array.as_ref().zip(observed.layout()) {
            let (status, name) = (
                array::status_of(observed.previous_status()),
                &item.spec.name,
            );
            let input = array::items::input(array, status, layout.items_of(name), sources)?;
            self.array_inputs.insert(name, input);
        }
        Ok(())
    }

    /// Only fresh reads of its inputs let a job start. Stale reads are enough if the job's create has a
    /// `failure`, because that create is delayed anyway.
    fn check_inputs(
        &mut self,
        spec: &ValidatedSpec,
        item: &Item<'_>,
        inputs: &Inputs<'_>,
        failure: Option<&'a Failure>,
    ) -> Start<'a> {
        let template = self.template.get_or_insert_with(|| {
            let options = &item.observed.options;
            let (template, is_fresh) = inputs.with_freshness(|| spec.job_template(inputs, options));
            self.is_template_fresh = is_fresh;
            template
        });
        let template = match template {
            Ok(template) if self.is_template_fresh || failure.is_some() => template,
            Ok(_) => return Start::Blocked(Blocked::Reading),
            Err(blocked) => return Start::Blocked(blocked.clone()),
        };
        let (result, is_fresh) =
            inputs.with_freshness(|| payload::check(item, &template.payload_path, inputs));
        let is_stored = |cause: &Cause| item.has_stored_reason(&cause.reason);
        match (result, failure) {
            (Ok(()), Some(failure)) => Start::BackingOff(failure),
            (Ok(()), None) if is_fresh => Start::Now,
            (Ok(()), None) => Start::Blocked(Blocked::Reading),
            // A stale response may prolong a wait, but must not make a job lose its slot to the next job.
            (Err(Blocked::Waiting(cause)), _) if !is_fresh && !is_stored(&cause) => {
                Start::Blocked(Blocked::Reading)
            }
            (Err(blocked), _) => Start::Blocked(blocked),
        }
    }

    pub(super) fn of(&self, item: &Item<'_>) -> Option<&Start<'a>> {
        self.by_job_name.get(&*item.spec.name)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Start<'a>> {
        self.by_job_name.values()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_job_name.is_empty()
    }
}

impl Start<'_> {
    fn takes_slot(&self, item: &Item<'_>) -> bool {
        match self {
            Self::Now | Self::Deferred | Self::QuotaExceeded(_) => true,
            Self::Blocked(blocked) => *blocked == Blocked::Reading,
            // A refused job leaves its slot to the next job once the refusal is stored, unless a full quota
            // would refuse that job too. After any other failure, its Job may exist.
            Self::BackingOff(failure) => !(is_job_refused(failure) && item.has_non_quota_refusal()),
            _ => false,
        }
    }
}

/// The jobs that need a Job, in the order in which they get slots, and how many creates one plan may try.
fn queue<'i, 'a>(
    observed: &Observed,
    items: &'i [Item<'a>],
    failures: &[Failure],
    now: Timestamp,
) -> (Vec<&'i Item<'a>>, usize) {
    let needs_job = |item: &&Item<'_>| {
        item.due_restart().is_some()
            || (item.should_run() && item.current_job().is_none() && item.outcome.is_none())
    };
    // Refused jobs go last, so that they do not keep slots from the others. They take turns to be retried.
    let (mut refused, mut queue): (Vec<_>, Vec<_>) = items
        .iter()
        .filter(needs_job)
        .partition(|item| item.has_non_quota_refusal() && item.due_restart().is_none());
    let period = usize::try_from(now.as_second() / ROTATION_SECONDS).unwrap_or(0);
    let offset = period.wrapping_mul(RETRIES_PER_BACKOFF) % refused.len().max(1);
    refused.rotate_left(offset);

    let mut create_limit = WRITES_PER_RECONCILE;
    if observed.reported_unknown_field().is_some() || unknown_field(failures).is_some() {
        // One job is enough to learn whether the API server still refuses the template.
        queue.sort_by_key(|item| !item.tolerates_unknown_fields());
        let exempt = queue.iter().filter(|item| item.tolerates_unknown_fields());
        create_limit = create_limit.min(1 + exempt.count());
    }
    queue.append(&mut refused);
    (queue, create_limit)
}

/// The cause of a create that has failed because the template has a field that the API server does not know.
pub(super) fn unknown_field(failures: &[Failure]) -> Option<&Cause> {
    let mut causes = failures.iter().map(|failure| &failure.cause);
    causes.find(|cause| cause.reason == UNKNOWN_FIELD)
}

/// How many more jobs may start. A job holds its slot while it has an unfinished Job or pod, and while it may
/// still run again after a disruption.
fn free_slots(observed: &Observed, items: &[Item<'_>]) -> usize {
    let jobs = observed.jobs.iter().filter(|(_, job)| !job.is_finished());
    let pods = observed.pods.iter();
    let pods = pods.filter(|(_, pods)| pods.iter().any(|pod| !pod.is_finished()));
    let may_rerun = |item: &&Item<'_>| item.outcome_kind().is_some_and(|kind| !kind.is_final());
    let mut occupying_slots: HashSet<_> = jobs.map(|(name, _)| name).collect();
    occupying_slots.extend(pods.map(|(name, _)| name));
    occupying_slots.extend(items.iter().filter(may_rerun).map(|item| &item.child_name));
    let max_parallel = max_parallel(&observed.batch, &observed.options);
    let slots = max_parallel.min(observed.budget.max_running_jobs());
    slots.saturating_sub(occupying_slots.len())
}

/// The failure of the create that `item` needs next.
fn failed_create<'a>(item: &Item<'_>, failures: &'a [Failure]) -> Option<&'a Failure> {
    if failures
        .iter()
        .all(|failure| failure.name != item.child_name)
    {
        return None;
    }
    // The runtime matches creates by kind and name, so the body does not matter.
    let create = if item.lacks_service() {
        Write::create::<ServiceView>(&item.child_name, json!({}))
    } else {
        Write::create::<JobView>(&item.child_name, json!({}))
    };
    create.failure(failures)
}

/// A failed create which shows that the quota is full for a kind that `item` needs. Quotas count
/// Jobs and Services regardless of their content.
fn full_quota<'a>(item: &Item<'_>, failures: &'a [Failure]) -> Option<&'a Failure> {
    failures.iter().find(|failure| {
        failure.reason == FailureReason::QuotaExceeded
            && (failure.kind == "Job" || (failure.kind == "Service" && item.lacks_service()))
    })
}

/// How many jobs in `queue` have used up one of the [`RETRIES_PER_BACKOFF`]. A create whose name is taken does
/// not count. The runtime watches the name only while the create has a failure, so all such creates are retried.
fn failed_retries(queue: &[&Item<'_>], failures: &[Failure]) -> usize {
    queue
        .iter()
        .filter(|item| item.due_restart().is_none())
        .filter_map(|item| failed_create(item, failures))
        .filter(|failure| is_job_refused(failure) && failure.reason != FailureReason::NameTaken)
        .count()
}

/// Whether the removal of `job` depends on Kubernetes alone. Another controller's finalizer may stay for ever.
fn has_no_foreign_finalizer(job: &JobView) -> bool {
    job.finalizers()
        .iter()
        .all(|name| name == "foregroundDeletion")
}

fn check_name(item: &Item<'_>) -> Result<(), Cause> {
    let name = &item.child_name;
    if name.len() <= LABEL_LIMIT && is_dns_subdomain(name) && is_dns_subdomain(&item.spec.name) {
        return Ok(());
    }
    let rule = "up to 63 lower-case letters, digits, dashes and dots, with a letter or digit at each end of the job's name";
    let message = format!("its Job would be called {name:?}, and that must be {rule}");
    Err(Cause::new(reasons::INVALID_NAME, message))
}

/// The reason to wait, if an earlier Job with the same name, or an unfinished pod of one, still exists.
fn previous_run(item: &Item<'_>) -> Option<Cause> {
    let unfinished_pod = item.pods.iter().find(|pod| !pod.is_finished());
    let object = match item.job {
        Some(job) => format!("Job {}", job.name()),
        None => format!("pod {}", unfinished_pod?.name()),
    };
    let message = format!("waiting for the earlier {object} to be removed");
    Some(Cause::new(reasons::PREVIOUS_RUN_ENDING, message))
}

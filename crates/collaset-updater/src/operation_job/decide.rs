//! Decides which writes an OperationJob needs, and what its status is.

use std::collections::{HashMap, HashSet};

use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{
    Failure, Write,
    spec::{self, count_i32},
};
use jiff::{SignedDuration, Timestamp};

use super::{
    observe::Observed,
    target::{RESTART, Target},
};
use crate::{
    api::{
        OperationJob, OperationJobStatus, OperationProgress, TargetStatus,
        keys::PROTECTED_FINALIZER,
    },
    reasons,
};

const MOST_TARGETS: usize = 1000;
const DEFAULT_TTL_SECONDS: i32 = 30 * 60;

#[derive(Default)]
pub(super) struct Decision {
    pub(super) writes: Vec<Write>,
    /// `None` leaves the status as it is.
    pub(super) status: Option<OperationJobStatus>,
    pub(super) requeue_at: Option<Timestamp>,
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let job = &*observed.job;
    let mut status = job.status.clone().unwrap_or_default();
    let validity = validate(job);
    let is_finished = status.progress.is_some_and(OperationProgress::is_finished);
    let may_start = validity.is_ok() && !is_finished;
    let mut targets = targets(observed, &status.target_details, may_start, now);
    let mut decision = Decision::default();
    if is_finished || job.is_terminating() {
        decision
            .writes
            .extend(targets.iter().filter_map(Target::release));
        if decision.writes.is_empty() {
            clean_up(job, &status, now, &mut decision);
        }
        if job.is_terminating() {
            return decision;
        }
    } else if let Some(write) = Write::add_finalizer(job, PROTECTED_FINALIZER) {
        decision.writes.push(write);
    } else {
        let partition = job
            .spec
            .partition
            .map_or(usize::MAX, |it| it.try_into().unwrap_or(0));
        for (position, target) in targets.iter_mut().enumerate() {
            if (may_start && position < partition)
                || target.progress() != OperationProgress::Pending
            {
                decision.writes.extend(target.advance());
            }
        }
        decision.requeue_at = targets.iter().filter_map(Target::deadline).min();
    }

    status.target_details = targets.into_iter().map(|target| target.status).collect();
    if may_start {
        count(&mut status, now);
    }
    status.observed_generation = job.metadata.generation;
    let readiness = match validity {
        Err(cause) if !is_finished => Readiness::Stalled(cause),
        _ => Failure::readiness(failures).unwrap_or_else(|| readiness(&status)),
    };
    Editor::standard(&mut status.conditions, job.metadata.generation, now).readiness(&readiness);
    decision.status = Some(status);
    decision
}

fn validate(job: &OperationJob) -> Result<(), Cause> {
    if !["Replace", RESTART].contains(&&*job.spec.action) {
        return Err(spec::invalid("spec.action", "must be Replace or Restart"));
    }
    if job.spec.targets.is_empty() {
        return Err(spec::invalid("spec.targets", "must name at least one pod"));
    }
    spec::within(
        "the length of spec.targets",
        job.spec.targets.len(),
        MOST_TARGETS,
    )
    .map(drop)
}

/// The targets of the spec, each once, if `may_start`. They are followed by the other `stored` ones that have
/// started, so that no pod keeps its marks after an edit of the spec.
fn targets<'a>(
    observed: &'a Observed,
    stored: &[TargetStatus],
    may_start: bool,
    now: Timestamp,
) -> Vec<Target<'a>> {
    let (listed, mut seen) = (&observed.job.spec.targets, HashSet::new());
    let by_name = HashMap::<_, _>::from_iter(stored.iter().map(|status| (&status.name, status)));
    let listed = listed
        .iter()
        .filter(|it| may_start || by_name.contains_key(&it.name));
    let started = stored
        .iter()
        .filter(|it| it.progress.unwrap_or_default() != OperationProgress::Pending);
    let all = listed
        .map(|it| (&it.name, &*it.containers))
        .chain(started.map(|it| (&it.name, &[][..])));
    let target = |(name, containers): (&String, &'a [String])| {
        let pending = || TargetStatus {
            name: name.clone(),
            progress: Some(OperationProgress::Pending),
            ..TargetStatus::default()
        };
        let status = by_name
            .get(name)
            .map_or_else(pending, |stored| (*stored).clone());
        Target {
            observed,
            status,
            containers,
            now,
        }
    };
    all.filter(|(name, _)| seen.insert(*name))
        .map(target)
        .collect()
}

/// Removes the finalizer of a job whose pods have no marks left, and deletes the job after its TTL.
fn clean_up(
    job: &OperationJob,
    status: &OperationJobStatus,
    now: Timestamp,
    decision: &mut Decision,
) {
    let ttl = SignedDuration::from_secs(
        job.spec
            .ttl_seconds_after_finished
            .unwrap_or(DEFAULT_TTL_SECONDS)
            .into(),
    );
    let expiry = status
        .end_time
        .as_ref()
        .and_then(|end| end.0.checked_add(ttl).ok());
    let is_expired = expiry.is_some_and(|expiry| expiry <= now) && !job.is_terminating();
    let removal = Write::remove_finalizer(job, PROTECTED_FINALIZER);
    decision
        .writes
        .extend(removal.or_else(|| is_expired.then(|| Write::delete(job))));
    decision.requeue_at = expiry.filter(|expiry| *expiry > now);
}

fn count(status: &mut OperationJobStatus, now: Timestamp) {
    use OperationProgress::*;
    let count = |progress| {
        count_i32(
            status
                .target_details
                .iter()
                .filter(|it| it.progress == Some(progress)),
        )
    };
    let (pending, succeeded, failed) = (count(Pending), count(Succeeded), count(Failed));
    let total = count_i32(&status.target_details);
    let progress = match succeeded + failed == total {
        true if failed > 0 => Failed,
        true => Succeeded,
        false if pending == total => Pending,
        false => Processing,
    };
    (
        status.total_pod_count,
        status.succeeded_pod_count,
        status.failed_pod_count,
    ) = (total, succeeded, failed);
    status.progress = Some(progress);
    status.start_time.get_or_insert_with(|| stored_time(now));
    status.end_time = progress.is_finished().then(|| stored_time(now));
}

fn readiness(status: &OperationJobStatus) -> Readiness {
    let counts = format!(
        "{} of {} targets have succeeded",
        status.succeeded_pod_count, status.total_pod_count
    );
    let first = |progress| {
        status
            .target_details
            .iter()
            .find(|it| it.progress == Some(progress))
    };
    match (
        status.progress,
        first(OperationProgress::Failed),
        first(OperationProgress::Processing),
    ) {
        (Some(OperationProgress::Succeeded), ..) => Readiness::done(reasons::SUCCEEDED, counts),
        (Some(OperationProgress::Failed), Some(target), _) => {
            let error = target.error.clone().unwrap_or_default();
            let reason = if error.reason.is_empty() {
                "Failed"
            } else {
                &error.reason
            };
            Readiness::Stalled(Cause::new(
                reason,
                format!("{counts}; pod {}: {}", target.name, error.message),
            ))
        }
        (.., Some(target)) => Readiness::working(
            reasons::PROCESSING,
            format!("{counts}; pod {} waits for its CollaSet", target.name),
        ),
        _ => Readiness::working(
            reasons::PROCESSING,
            format!("{counts}; spec.partition holds the others"),
        ),
    }
}

//! Decides which jobs the batch's policies keep from starting.
//!
//! A hold stops no running job and stores nothing, so the jobs start as soon as its cause has ended.

use std::collections::{HashMap, HashSet};

use drover_api::batch::{FinalPhase, JobPhase, RadixBatch, RadixBatchStatus};
use drover_core::conditions::{Cause, Readiness};
use drover_runtime::spec::{self, IntOrPercent};

use super::{
    array,
    item::{Item, OutcomeKind},
    observe::Observed,
};
use crate::reasons;

const DEFAULT_TRIAL_JOBS: i32 = 5;

pub(super) struct Holds<'a> {
    /// The hold on every job.
    on_all: Option<Readiness>,
    /// The hold on the jobs that have not started their run.
    on_new: Option<Readiness>,
    /// The hold on the new jobs that are not in the trial, and the names of those that are.
    on_others: Option<(Readiness, HashSet<String>)>,
    /// The holds that come from `spec.jobs[].after`.
    by_job: HashMap<&'a str, Readiness>,
    pub(super) has_passed_trial: bool,
    /// A fault of the spec that holds some jobs until it is corrected.
    pub(super) invalid: Option<Cause>,
}

impl<'a> Holds<'a> {
    pub(super) fn of(observed: &'a Observed, items: &[Item<'a>]) -> Self {
        let suspended = observed
            .batch
            .spec
            .suspend
            .then(|| Readiness::working(reasons::SUSPENDED, "spec.suspend is true"));
        let (by_job, invalid_order) = job_predecessors(items);
        let too_many_failures = too_many_failures(observed, items);
        let on_others = trial(observed, items);
        let was_passed = observed.previous_status().trial_passed;
        Self {
            on_all: suspended.or_else(|| observed.predecessors.hold.clone()),
            invalid: invalid_order.or(too_many_failures.clone().err()),
            on_new: too_many_failures
                .unwrap_or_else(Some)
                .map(Readiness::Stalled),
            has_passed_trial: was_passed
                || (observed.batch.spec.trial.is_some() && on_others.is_none()),
            on_others,
            by_job,
        }
    }

    /// Why `item` may not get a Job now.
    pub(super) fn on(&self, item: &Item<'_>) -> Option<&Readiness> {
        let name = &*item.spec.name;
        let outside_trial = self
            .on_others
            .as_ref()
            .filter(|(_, trial)| !trial.contains(name));
        let on_new = (self.on_new.as_ref())
            .or(outside_trial.map(|(hold, _)| hold))
            .or(self.by_job.get(name));
        self.on_all
            .as_ref()
            .or(on_new.filter(|_| !item.needs_replacement()))
    }
}

/// The result of the job's current run, even if it is not stored yet. A job that is to run again has none.
fn result(item: &Item<'_>) -> Option<JobPhase> {
    let unstored = match item.outcome_kind() {
        Some(OutcomeKind::Succeeded) => Some(JobPhase::Succeeded),
        Some(OutcomeKind::Failed) => Some(JobPhase::Failed),
        _ => None,
    };
    item.result()
        .or(unstored)
        .filter(|_| item.next_run().is_none())
}

/// Fails if `spec.maxFailed` is invalid.
fn too_many_failures(observed: &Observed, items: &[Item<'_>]) -> Result<Option<Cause>, Cause> {
    let Some(max_failed) = &observed.batch.spec.max_failed else {
        return Ok(None);
    };
    let failed_jobs = items
        .iter()
        .filter(|item| result(item) == Some(JobPhase::Failed));
    let (failed, total) = match observed.layout() {
        None => (failed_jobs.count(), items.len()),
        Some(layout) => {
            let recent = failed_jobs
                .map(|item| layout.items_of(&item.spec.name))
                .collect();
            let stored = &array::status_of(observed.previous_status()).failed;
            (stored.union(&recent).len() as usize, layout.items as usize)
        }
    };
    let limit = match IntOrPercent::parse("spec.maxFailed", max_failed)? {
        IntOrPercent::Number(number) => number,
        IntOrPercent::Percent(percent) => total.saturating_mul(percent) / 100,
    };
    let message = format!(
        "{failed} have failed, and spec.maxFailed allows {limit}; restart them or raise it to go on"
    );
    Ok((failed > limit).then(|| Cause::new(reasons::MAX_FAILED_EXCEEDED, message)))
}

/// The number of jobs in the trial, until it is passed.
pub(super) fn trial_size(batch: &RadixBatch, status: &RadixBatchStatus) -> Option<usize> {
    let trial = batch.spec.trial.as_ref().filter(|_| !status.trial_passed)?;
    trial.jobs.unwrap_or(DEFAULT_TRIAL_JOBS).try_into().ok()
}

/// The hold on the other jobs and the names of the trial's jobs, until the trial is passed.
fn trial(observed: &Observed, items: &[Item<'_>]) -> Option<(Readiness, HashSet<String>)> {
    let trial = observed.batch.spec.trial.as_ref()?;
    let size = trial_size(&observed.batch, observed.previous_status())?;
    let results: Vec<_> = match observed.layout() {
        None => {
            let independent = items.iter().filter(|item| item.spec.after.is_empty());
            independent
                .take(size)
                .map(|item| (item.spec.name.clone(), result(item)))
                .collect()
        }
        Some(layout) => {
            let status = array::status_of(observed.previous_status());
            let open: HashMap<_, _> = items
                .iter()
                .map(|item| (&*item.spec.name, result(item)))
                .collect();
            let result_at = |index: u32| match open.get(&*index.to_string()) {
                Some(result) => *result,
                None => status.result_without_entry(index).map(|phase| match phase {
                    FinalPhase::Succeeded => JobPhase::Succeeded,
                    FinalPhase::Failed | FinalPhase::Stopped => JobPhase::Failed,
                }),
            };
            // An array whose items are not counted yet has one job here, so that its trial is not passed.
            let firsts = (0..layout.items.max(1)).step_by(layout.items_per_job as usize);
            firsts
                .take(size)
                .map(|index| (index.to_string(), result_at(index)))
                .collect()
        }
    };
    let count = |wanted| {
        results
            .iter()
            .filter(|(_, result)| *result == wanted)
            .count()
    };
    let (size, failed) = (
        results.len(),
        count(Some(JobPhase::Failed)) + count(Some(JobPhase::Stopped)),
    );
    let hold = if failed > trial.max_failed.try_into().unwrap_or(0) {
        let message = format!(
            "{failed} of the trial's {size} jobs have failed or were stopped; restart them, or remove spec.trial, to go on"
        );
        Readiness::Stalled(Cause::new(reasons::TRIAL_FAILED, message))
    } else if count(None) > 0 {
        Readiness::working(
            reasons::WAITING_FOR_TRIAL,
            format!("waiting for the trial of {size} jobs"),
        )
    } else {
        return None;
    };
    Some((hold, results.into_iter().map(|(name, _)| name).collect()))
}

/// The hold on each job that waits for another, and the first fault in `after`.
fn job_predecessors<'a>(items: &[Item<'a>]) -> (HashMap<&'a str, Readiness>, Option<Cause>) {
    let (mut holds, mut invalid) = (HashMap::new(), None);
    if items.iter().all(|item| item.spec.after.is_empty()) {
        return (holds, invalid);
    }
    let by_name: HashMap<_, _> = items.iter().map(|item| (&*item.spec.name, item)).collect();
    let unordered = jobs_in_or_after_a_cycle(items, &by_name);
    for item in items {
        let name = &*item.spec.name;
        let mut stall = |cause: Cause| Readiness::Stalled(invalid.get_or_insert(cause).clone());
        let hold_for = |other: &str| match by_name.get(other) {
            None => Some(stall(spec::invalid(
                &format!("spec.jobs[name={name}].after"),
                &format!("there is no job {other:?}"),
            ))),
            Some(_) if unordered.contains(other) => {
                let message = format!(
                    "job {name} can never start, because it waits for {other} and spec.jobs[].after has a cycle"
                );
                Some(stall(Cause::new(reasons::DEPENDENCY_CYCLE, message)))
            }
            // Only a stored result counts, so that no job starts before its predecessor's success is recorded.
            Some(predecessor) => match predecessor
                .result()
                .filter(|_| predecessor.next_run().is_none())
            {
                Some(JobPhase::Succeeded) => None,
                Some(_) => {
                    let message =
                        format!("job {other} has failed or was stopped; restart it to go on");
                    Some(Readiness::Stalled(Cause::new(
                        reasons::PREDECESSOR_FAILED,
                        message,
                    )))
                }
                None => Some(Readiness::working(
                    reasons::WAITING_FOR_PREDECESSOR,
                    format!("waiting for job {other} to succeed"),
                )),
            },
        };
        let all = item
            .spec
            .after
            .iter()
            .map(|it| &*it.job)
            .filter_map(hold_for);
        holds.extend(most_severe(all).map(|hold| (name, hold)));
    }
    (holds, invalid)
}

/// The first of `holds` that needs a person, or else the first.
pub(super) fn most_severe(holds: impl Iterator<Item = Readiness>) -> Option<Readiness> {
    holds.min_by_key(|hold| !matches!(hold, Readiness::Stalled(_)))
}

/// The jobs that a topological sort leaves over.
fn jobs_in_or_after_a_cycle<'a>(
    items: &[Item<'a>],
    by_name: &HashMap<&str, &Item<'a>>,
) -> HashSet<&'a str> {
    let (mut successors, mut remaining) = (HashMap::<&str, Vec<&str>>::new(), HashMap::new());
    for item in items {
        let known = item
            .spec
            .after
            .iter()
            .filter(|it| by_name.contains_key(&*it.job));
        remaining.insert(&*item.spec.name, known.clone().count());
        known.for_each(|it| successors.entry(&it.job).or_default().push(&item.spec.name));
    }
    let mut ready: Vec<_> = remaining
        .iter()
        .filter(|(_, count)| **count == 0)
        .map(|(name, _)| *name)
        .collect();
    while let Some(name) = ready.pop() {
        remaining.remove(name);
        for successor in successors.remove(name).unwrap_or_default() {
            if let Some(count) = remaining.get_mut(successor) {
                *count -= 1;
                ready.extend((*count == 0).then_some(successor));
            }
        }
    }
    remaining.into_keys().collect()
}

//! Computes the next `status.array`: it records the results of finished jobs, and applies new requests.

use std::{cmp::Reverse, collections::HashSet};

use drover_api::{
    batch::{
        Array, ArrayRequest, ArrayStatus, FailureCount, FinalPhase, JobCounts, JobPhase, Layout,
        RequestAction,
    },
    index_set::IndexSet,
};
use drover_core::conditions::Cause;
use drover_runtime::spec;

use crate::{
    batch::{decide::JobDecision, job_state::JobState},
    reasons::{self, BACKOFF_LIMIT_EXCEEDED, POD_FAILURE_POLICY},
};

const DEFAULT_FAILED_JOBS_KEPT: i32 = 20;
const MAX_CAUSES: usize = 20;

pub(in crate::batch) struct Progress {
    pub(in crate::batch) status: ArrayStatus,
    /// The number of items in each phase.
    pub(in crate::batch) counts: JobCounts,
    /// The names of the jobs that keep an entry.
    pub(in crate::batch) listed: HashSet<String>,
    /// Whether a request has yet to be applied.
    pub(in crate::batch) has_open_request: bool,
    pub(in crate::batch) invalid_request: Option<Cause>,
}

/// The items in each state. All other items have succeeded.
struct Sets {
    waiting: IndexSet,
    /// The items of the unfinished jobs that have an entry.
    open: IndexSet,
    failed: IndexSet,
    /// This set also has the open items that are being stopped.
    stopped: IndexSet,
}

impl Progress {
    /// `status` is the stored status, with the sources that have been read since.
    pub(in crate::batch) fn new(
        array: &Array,
        mut status: ArrayStatus,
        jobs: &[JobDecision<'_>],
        is_past_deadline: bool,
    ) -> Self {
        let layout = Layout::of(array, &status);
        let items_where = |is_wanted: &dyn Fn(JobPhase) -> bool| -> IndexSet {
            let jobs = jobs.iter().filter(|job| is_wanted(job.state.phase()));
            jobs.map(|job| layout.items_of(&job.item.spec.name))
                .collect()
        };
        let items_in = |wanted| items_where(&|phase| phase == wanted);
        // A job that was to be stopped keeps a result that came first.
        let with_own_result = items_in(JobPhase::Succeeded).union(&items_in(JobPhase::Failed));
        let mut sets = Sets {
            waiting: status.waiting().difference(&items_where(&|_| true)),
            open: items_where(&|phase| !phase.is_done()),
            failed: status.failed.union(&items_in(JobPhase::Failed)),
            stopped: status.stopped.difference(&with_own_result),
        };
        for job in jobs {
            if let Some((reason, exit_code)) = cause_of_new_failure(job) {
                let items = layout.items_of(&job.item.spec.name);
                count_failure(
                    &mut status.failures,
                    reason,
                    exit_code,
                    items.end - items.start,
                );
            }
        }
        if is_past_deadline && !sets.waiting.is_empty() {
            count_failure(
                &mut status.failures,
                reasons::DEADLINE_EXCEEDED,
                0,
                sets.waiting.len(),
            );
            sets.failed = sets.failed.union(&std::mem::take(&mut sets.waiting));
        }

        let invalid_request = sets.apply_requests(array, layout, &mut status).err();
        if sets.failed.is_empty() {
            status.failures.clear();
        }
        let counts = sets.counts(
            layout,
            items_in(JobPhase::Active),
            items_in(JobPhase::Running),
        );
        let listed = listed_jobs(array, layout, jobs, &sets.failed);
        let last_not_waiting = sets.waiting.last_missing(layout.items);
        let next = last_not_waiting.map_or(0, |index| index + 1);
        status.next = next.cast_signed();
        status.queued = sets.waiting.difference(&(next..layout.items).into());
        (status.failed, status.stopped) = (sets.failed, sets.stopped);
        Self {
            has_open_request: has_open_request(array, &status),
            status,
            counts,
            listed,
            invalid_request,
        }
    }
}

pub(in crate::batch) fn has_open_request(array: &Array, status: &ArrayStatus) -> bool {
    array.requests.iter().any(|it| it.id > status.last_request)
}

impl Sets {
    /// Applies the new requests in order, as far as they can be applied now.
    fn apply_requests(
        &mut self,
        array: &Array,
        layout: Layout,
        status: &mut ArrayStatus,
    ) -> Result<(), Cause> {
        let mut requests: Vec<_> = array
            .requests
            .iter()
            .filter(|it| it.id > status.last_request)
            .collect();
        requests.sort_by_key(|request| request.id);
        for request in requests.into_iter().filter(|_| layout.items > 0) {
            let selected = selection(request, layout)?;
            match request.action {
                RequestAction::Stop => {
                    let unfinished = self.waiting.union(&self.open).intersection(&selected);
                    self.stopped = self.stopped.union(&unfinished);
                    self.waiting = self.waiting.difference(&unfinished);
                }
                // The jobs of an earlier Stop have yet to end, and this request must find them stopped.
                RequestAction::Rerun if !self.open.intersection(&self.stopped).is_empty() => break,
                RequestAction::Rerun => self.rerun(&selected, &request.phases),
            }
            status.last_request = request.id;
        }
        Ok(())
    }

    fn rerun(&mut self, selected: &IndexSet, phases: &[FinalPhase]) {
        let unsuccessful = self.failed.union(&self.stopped);
        let mut items = selected.difference(&self.open).difference(&self.waiting);
        let skips = |phase| !phases.is_empty() && !phases.contains(&phase);
        if skips(FinalPhase::Succeeded) {
            items = items.intersection(&unsuccessful);
        }
        for (phase, set) in [
            (FinalPhase::Failed, &mut self.failed),
            (FinalPhase::Stopped, &mut self.stopped),
        ] {
            if skips(phase) {
                items = items.difference(set);
            } else {
                *set = set.difference(&items);
            }
        }
        self.waiting = self.waiting.union(&items);
    }

    fn counts(&self, layout: Layout, active: IndexSet, running: IndexSet) -> JobCounts {
        let [active, running, failed] =
            [active.len(), running.len(), self.failed.len()].map(u32::cast_signed);
        let stopped = self.stopped.difference(&self.open).len().cast_signed();
        let unfinished = (self.waiting.len() + self.open.len()).cast_signed();
        JobCounts {
            waiting: unfinished - active - running,
            active,
            running,
            succeeded: layout.items.cast_signed() - unfinished - failed - stopped,
            failed,
            stopped,
        }
    }
}

fn selection(request: &ArrayRequest, layout: Layout) -> Result<IndexSet, Cause> {
    if request.indexes.is_empty() {
        return Ok((0..layout.items).into());
    }
    let invalid = |fault: String| {
        spec::invalid(
            &format!("spec.array.requests[id={}].indexes", request.id),
            &fault,
        )
    };
    let indexes = request
        .indexes
        .parse::<IndexSet>()
        .map_err(|error| invalid(error.to_string()))?;
    if indexes
        .ranges()
        .last()
        .is_some_and(|last| last.start >= layout.items)
    {
        return Err(invalid(format!("the last index is {}", layout.items - 1)));
    }
    Ok(indexes
        .ranges()
        .map(|range| layout.whole_jobs(range))
        .collect())
}

/// The reason and the exit code, if `job` has failed and the stored status does not say so yet.
fn cause_of_new_failure<'a>(job: &'a JobDecision<'_>) -> Option<(&'a str, i32)> {
    let JobState::Current(JobPhase::Failed, Some(cause), attempts) = &job.state else {
        return None;
    };
    let is_caused_by_pod = matches!(&*cause.reason, BACKOFF_LIMIT_EXCEEDED | POD_FAILURE_POLICY);
    Some(
        match attempts
            .last()
            .filter(|last| is_caused_by_pod && !last.reason.is_empty())
        {
            Some(last) => (&last.reason, last.exit_code),
            None => (&cause.reason, 0),
        },
    )
}

fn count_failure(failures: &mut Vec<FailureCount>, reason: &str, exit_code: i32, items: u32) {
    let position = |cause: (&str, i32)| {
        failures
            .iter()
            .position(|it| (&*it.reason, it.exit_code) == cause)
    };
    let mut cause = (reason, exit_code);
    if position(cause).is_none() && failures.len() >= MAX_CAUSES {
        cause = ("Other", 0);
    }
    match position(cause) {
        Some(at) => failures[at].count = failures[at].count.saturating_add(items.cast_signed()),
        None => failures.push(FailureCount {
            reason: cause.0.to_owned(),
            exit_code: cause.1,
            count: items.cast_signed(),
        }),
    }
    failures.sort_by_key(|failure| Reverse(failure.count));
}

/// The unfinished jobs, and the latest of the jobs that are still in `failed`.
fn listed_jobs(
    array: &Array,
    layout: Layout,
    jobs: &[JobDecision<'_>],
    failed: &IndexSet,
) -> HashSet<String> {
    let (mut finished, unfinished): (Vec<_>, Vec<_>) =
        jobs.iter().partition(|job| job.state.phase().is_done());
    finished.retain(|job| failed.contains(layout.items_of(&job.item.spec.name).start));
    // A job that has only just failed has no stored end time, and counts as the latest.
    let end = |job: &JobDecision<'_>| job.item.entry().and_then(|entry| entry.end_time.clone());
    finished.sort_by_key(|job| (end(job).is_some(), Reverse(end(job))));
    let limit = array
        .failed_jobs_history_limit
        .unwrap_or(DEFAULT_FAILED_JOBS_KEPT);
    finished.truncate(limit.try_into().unwrap_or(0));
    unfinished
        .into_iter()
        .chain(finished)
        .map(|job| job.item.spec.name.clone())
        .collect()
}

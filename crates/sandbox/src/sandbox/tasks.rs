//! Decides which task belongs in which pod, and which phase each task is in.
//!
//! A task is a user's command, and the executor is the HTTP server in the pod that runs it. A
//! sandbox has one task for each of its replicas.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::sandbox::{BatchSandboxStatus, TASK_FINALIZER};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_executor::api::Process;

use super::{
    executors::report::TaskState,
    observe::Observed,
    pods::SandboxPod,
    task_outcomes,
    task_results::{self, ResultChanges},
    task_spec::Processes,
};
use crate::{
    compat::task_placement::assign_tasks,
    model::{allocation::MAX_POOLED, state::TaskOutcome},
    reasons,
};

#[derive(Default)]
pub(super) struct TaskSummary {
    /// How the task at each index has ended, whether or not that is stored yet. An outcome is final.
    pub(super) outcomes: BTreeMap<usize, TaskOutcome>,
    /// The phase at each index. The list is empty if the sandbox has no tasks.
    pub(super) phases: Vec<TaskPhase>,
    pub(super) results: ResultChanges,
    pub(super) first_failure: Option<Cause>,
    /// The error of the first executor that does not answer.
    pub(super) first_unreachable: Option<Cause>,
    // The counts for the status.
    pub(super) running: i32,
    pub(super) succeeded: i32,
    pub(super) failed: i32,
    pub(super) pending: i32,
    pub(super) unknown: i32,
}

#[derive(Debug, PartialEq)]
pub(super) enum TaskPhase {
    /// The task has no pod, or is starting.
    Pending,
    /// The pod is known to run nothing, and should run the task with this number.
    ReadyToStart(usize, Arc<Process>),
    /// The executor has not answered since the controller started.
    NotYetKnown,
    Running,
    Succeeded,
    Failed(Cause),
    /// The executor does not answer, for this reason.
    Unreachable(Cause),
    /// The pod went back to its Pool before the task ended, or the task template was removed.
    Unknown,
}

impl TaskSummary {
    pub(super) fn new(observed: &Observed) -> Self {
        let (sandbox, mut summary) = (&observed.sandbox, Self::default());
        let processes = Processes::of(sandbox);
        if processes.is_none() && !sandbox.has_finalizer(TASK_FINALIZER) {
            return summary;
        }
        let count = sandbox.replicas().min(MAX_POOLED);
        let pods = observed.pods.iter();
        let pods = pods.filter(|pod| pod.index < count && !pod.is_terminating());
        let pods: BTreeMap<_, _> = pods.map(|pod| (pod.index, pod)).collect();
        let mut outcomes = task_outcomes::collect(observed, &pods);
        summary.results = task_results::sync(observed, count, &pods, &mut outcomes);
        let tasks = assign_tasks(count, |index| match outcomes.get(&index) {
            Some(outcome) => Some(outcome.task.unwrap_or(index)),
            None => observed.report(pods.get(&index)?)?.state.task(),
        });
        let may_start = pods
            .values()
            .all(|pod| outcomes.contains_key(&pod.index) || !may_have_unseen_task(observed, pod));

        for (index, task) in tasks.into_iter().enumerate() {
            let pod = pods.get(&index).copied();
            summary.phases.push(match outcomes.get(&index) {
                None if summary.results.unstored.contains(&index) => TaskPhase::Running,
                Some(outcome) if outcome.rerun => TaskPhase::Pending,
                Some(outcome) if outcome.code == 0 => TaskPhase::Succeeded,
                Some(outcome) => {
                    TaskPhase::Failed(task_outcomes::failure(sandbox.name(), index, outcome))
                }
                None if observed.allocated.is_released_at(index) => TaskPhase::Unknown,
                // A pause stops a task that has not ended, and the task runs again after the resume.
                None if sandbox.is_pausing_or_paused() => TaskPhase::Pending,
                None => match unfinished_phase(observed, pod, task, processes.as_ref()) {
                    TaskPhase::ReadyToStart(..) if !may_start => TaskPhase::Pending,
                    phase => phase,
                },
            });
        }
        summary.outcomes = outcomes;
        summary.count_phases(sandbox.stored_status());
        summary
    }

    fn count_phases(&mut self, stored: &BatchSandboxStatus) {
        let mut not_yet_known = 0;
        for phase in &self.phases {
            match phase {
                TaskPhase::Pending | TaskPhase::ReadyToStart(..) => self.pending += 1,
                TaskPhase::NotYetKnown => not_yet_known += 1,
                TaskPhase::Running => self.running += 1,
                TaskPhase::Succeeded => self.succeeded += 1,
                TaskPhase::Unknown => self.unknown += 1,
                TaskPhase::Failed(cause) => {
                    self.failed += 1;
                    self.first_failure.get_or_insert_with(|| cause.clone());
                }
                TaskPhase::Unreachable(cause) => {
                    self.unknown += 1;
                    self.first_unreachable.get_or_insert_with(|| cause.clone());
                }
            }
        }
        // The stored counts must not drop while a restarted controller waits for the executors.
        let mut with_not_yet_known = |known: i32, stored: i32| {
            let kept = stored.saturating_sub(known).clamp(0, not_yet_known);
            not_yet_known -= kept;
            known + kept
        };
        self.running = with_not_yet_known(self.running, stored.task_running);
        self.unknown = with_not_yet_known(self.unknown, stored.task_unknown);
        self.pending += not_yet_known;
    }

    /// How many tasks have failed, and why the first of them did.
    pub(super) fn failure_summary(&self) -> Option<Cause> {
        let (first, all) = (self.first_failure.as_ref()?, self.phases.len());
        let message = format!("{} of {all} tasks failed; {}", self.failed, first.message);
        Some(Cause::new(&first.reason, message))
    }
}

/// Whether the pod may run a task that the controller has not seen yet. No task starts while any
/// pod may do so.
fn may_have_unseen_task(observed: &Observed, pod: &SandboxPod) -> bool {
    if !pod.has_usable_ip() || pod.is_released {
        return false;
    }
    // In a sandbox that has run tasks, one missed answer must not count as an empty pod.
    let has_run_tasks = task_outcomes::stored_counts(observed) != [0; 3];
    observed.report(pod).is_none_or(|it| match it.state {
        TaskState::NotPolled => true,
        TaskState::NeverAnswered => has_run_tasks && it.error.is_none() && pod.is_serving(),
        _ => false,
    })
}

/// The phase of `task`, which has no outcome and belongs in `pod`.
fn unfinished_phase(
    observed: &Observed,
    pod: Option<&SandboxPod>,
    task: usize,
    processes: Option<&Processes<'_>>,
) -> TaskPhase {
    let pod = pod.filter(|pod| pod.has_usable_ip());
    let report = pod.and_then(|pod| observed.report(pod));
    if let Some(pod) = pod.filter(|pod| pod.is_serving())
        && let Some(error) = report.and_then(|report| report.error.as_ref())
    {
        let pod = pod.name();
        let message = format!("the task executor of pod {pod} does not answer: {error}");
        return TaskPhase::Unreachable(Cause::new(reasons::EXECUTOR_UNREACHABLE, message));
    }
    let state = pod.map(|_| report.map_or(&TaskState::NotPolled, |report| &report.state));
    let process = match state.and_then(TaskState::task) {
        Some(_) => None,
        None => processes.map(|processes| processes.get(task)),
    };
    match (state, process) {
        (Some(TaskState::Running(_) | TaskState::Missing(_)), _) => TaskPhase::Running,
        (_, Some(Err(invalid))) => TaskPhase::Failed(invalid),
        (Some(TaskState::NotPolled | TaskState::NeverAnswered), _) => TaskPhase::NotYetKnown,
        (Some(TaskState::NoTask | TaskState::Refusing(..)), Some(Ok(process))) => {
            TaskPhase::ReadyToStart(task, process)
        }
        (Some(TaskState::NoTask) | None, None) => TaskPhase::Unknown,
        _ => TaskPhase::Pending,
    }
}

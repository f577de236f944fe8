//! Decides which task belongs in which pod, and which phase each task is in.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_api::sandbox::TASK_FINALIZER;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_executor::api::Process;

use super::{
    executors::report::TaskState, observe::Observed, pods::SandboxPod, task_outcomes,
    task_spec::Processes,
};
use crate::{
    model::{allocation::MAX_POOLED, state::TaskOutcome},
    reasons,
};

#[derive(Default)]
pub(super) struct TaskSummary {
    /// The stored outcomes, and the outcomes that have become known since. An outcome is final.
    pub(super) outcomes: BTreeMap<usize, TaskOutcome>,
    /// The phase at each index. The list is empty if the sandbox has no tasks.
    pub(super) phases: Vec<TaskPhase>,
}

#[derive(Debug, PartialEq)]
pub(super) enum TaskPhase {
    /// The task has no pod, or is starting.
    Pending,
    /// The pod is known to run nothing, and should run the task of this index.
    ReadyToStart(usize, Arc<Process>),
    /// The executor has not answered since this process started.
    NotYetKnown,
    Running,
    Succeeded,
    Failed(Cause),
    /// The executor does not answer, for this reason.
    Unreachable(Cause),
    /// The pod was released before the task ended.
    Unknown,
}

impl TaskSummary {
    pub(super) fn new(observed: &Observed) -> Self {
        let sandbox = &observed.sandbox;
        let processes = Processes::of(sandbox);
        if processes.is_none() && !sandbox.has_finalizer(TASK_FINALIZER) {
            return Self::default();
        }
        let count = sandbox.replicas().min(MAX_POOLED);
        let live = observed
            .pods
            .iter()
            .filter(|member| member.index < count && !member.pod.is_terminating());
        let pods: BTreeMap<_, _> = live.map(|member| (member.index, member)).collect();
        let outcomes = task_outcomes::collect(
            sandbox,
            &observed.stored_state,
            &pods,
            observed.allocated.as_ref(),
            &observed.reports,
        );
        let tasks = assign_tasks(count, |index| match outcomes.get(&index) {
            Some(outcome) => Some(outcome.task.unwrap_or(index)),
            None => observed.report(pods.get(&index)?)?.state.task(),
        });
        let mut unfinished = pods
            .values()
            .filter(|member| !outcomes.contains_key(&member.index));
        let may_start = !unfinished.any(|member| may_have_unknown_task(observed, member));

        let phase = |(index, task)| match outcomes.get(&index) {
            Some(outcome) if outcome.code == 0 => TaskPhase::Succeeded,
            Some(outcome) => TaskPhase::Failed(task_outcomes::failure(sandbox, index, outcome)),
            None if observed
                .allocated
                .as_ref()
                .is_some_and(|it| it.is_released_at(index)) =>
            {
                TaskPhase::Unknown
            }
            // A pause stops a task that has not ended, and the task runs again after the resume.
            None if sandbox.is_suspended() => TaskPhase::Pending,
            None => unfinished_phase(
                observed,
                pods.get(&index).copied(),
                task,
                processes.as_ref(),
                may_start,
            ),
        };
        Self {
            phases: tasks.into_iter().enumerate().map(phase).collect(),
            outcomes,
        }
    }

    pub(super) fn first_failure(&self) -> Option<&Cause> {
        self.phases.iter().find_map(|state| {
            if let TaskPhase::Failed(cause) = state {
                Some(cause)
            } else {
                None
            }
        })
    }
}

/// The task for the pod of each index. `task_at` returns the task that a pod is known to have.
///
/// OpenSandbox's controller puts a task in any pod. A pod whose own task is elsewhere therefore
/// takes the task that was displaced.
fn assign_tasks(count: usize, task_at: impl Fn(usize) -> Option<usize>) -> Vec<usize> {
    let places: HashMap<_, _> = (0..count)
        .filter_map(|index| Some((task_at(index)?, index)))
        .collect();
    let task_for = |index| {
        std::iter::successors(Some(index), |task| places.get(task).copied())
            .take(count + 1)
            .last()
            .unwrap_or(index)
    };
    (0..count).map(task_for).collect()
}

/// Whether the pod may run a task that the controller has not seen yet. No task starts until that
/// is known.
fn may_have_unknown_task(observed: &Observed, member: &SandboxPod) -> bool {
    if member.executor_address().is_none() || member.is_released {
        return false;
    }
    observed
        .report(member)
        .is_none_or(|report| match report.state {
            TaskState::NotPolled => true,
            // In a sandbox that has run tasks, one missed answer must not count as an empty pod.
            TaskState::NeverAnswered => {
                task_outcomes::counted(&observed.sandbox) != [0; 3]
                    && report.error.is_none()
                    && member.pod.is_serving()
            }
            _ => false,
        })
}

/// The phase of `task`, which has no outcome and belongs in the pod `member`.
fn unfinished_phase(
    observed: &Observed,
    member: Option<&SandboxPod>,
    task: usize,
    processes: Option<&Processes<'_>>,
    may_start: bool,
) -> TaskPhase {
    let member = member.filter(|member| member.executor_address().is_some());
    if let Some(member) = member
        && member.pod.is_serving()
        && let Some(error) = observed
            .report(member)
            .and_then(|report| report.error.as_ref())
    {
        let message = format!(
            "the task executor of pod {} does not answer: {error}",
            member.pod.name()
        );
        return TaskPhase::Unreachable(Cause::new(reasons::EXECUTOR_UNREACHABLE, message));
    }
    let state = member.map(|member| {
        observed
            .report(member)
            .map_or(&TaskState::NotPolled, |report| &report.state)
    });
    let process = match state.and_then(TaskState::task) {
        Some(_) => None,
        None => processes.map(|processes| processes.get(task)),
    };
    match (state, process) {
        (Some(TaskState::Running(_) | TaskState::Missing(_)), _) => TaskPhase::Running,
        (_, Some(Err(invalid))) => TaskPhase::Failed(invalid),
        (Some(TaskState::NotPolled | TaskState::NeverAnswered), _) => TaskPhase::NotYetKnown,
        (Some(TaskState::NoTask | TaskState::Refusing(..)), Some(Ok(process))) if may_start => {
            TaskPhase::ReadyToStart(task, process)
        }
        (Some(TaskState::NoTask) | None, None) => TaskPhase::Unknown,
        _ => TaskPhase::Pending,
    }
}

//! Works out the outcome of each task, which says how the task has ended.
//!
//! A task is a user's command, and the executor is the HTTP server in the pod that runs it. A task
//! has ended when its executor reports that, or when its container has exited.

use std::collections::BTreeMap;

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, PodView},
    text::shorten,
};
use drover_executor::api::START_ERROR;

use super::{
    executors::report::TaskState, observe::Observed, pods::SandboxPod, restarts, task_results,
    task_spec::Processes,
};
use crate::{
    compat::task_counts,
    model::{allocation::MAX_POOLED, containers, pause_state, state::TaskOutcome},
    reasons::{self, FAILED, OOM_KILLED, POD_FAILED},
};

/// How many failed tasks keep their reason and message. Further failures keep only their exit code,
/// which limits the size of the annotation.
const FAILURES_WITH_MESSAGES: usize = 10;
/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 137;
/// The exit code of a task that could not be started, as containerd reports it for a container.
const NOT_STARTED: i32 = 128;

/// The numbers of running, succeeded and failed tasks in the stored status.
pub(super) fn stored_counts(observed: &Observed) -> [i32; 3] {
    let status = observed.sandbox.stored_status();
    [status.task_running, status.task_succeed, status.task_failed]
}

/// The outcome of each index that has one. `pods` holds the pods that are not terminating, by index.
pub(super) fn collect(
    observed: &Observed,
    pods: &BTreeMap<usize, &SandboxPod>,
) -> BTreeMap<usize, TaskOutcome> {
    let (sandbox, status) = (&observed.sandbox, observed.sandbox.stored_status());
    // A pod that a pause is saving is not released.
    let releases_pods = sandbox.releases_pods() && !sandbox.is_pausing_or_paused();
    // A sandbox has a status but no stored outcomes after `kubectl replace`, and if another
    // controller has managed it. The outcomes for pods that are gone then come from the counts.
    let has_no_state = observed.stored_state.uid.is_empty();
    let is_rerun_requested =
        !has_no_state && applied_rerun(observed) > observed.stored_state.rerun_failed;
    // A task that has a stored result gets its exit code from there, and is taken out of the counts.
    let count = sandbox.replicas().min(MAX_POOLED);
    let exit_codes =
        task_results::stored_exit_codes(observed, if has_no_state { count } else { 0 });
    let mut counts = stored_counts(observed);
    for code in exit_codes.values() {
        let count = &mut counts[if *code == 0 { 1 } else { 2 }];
        *count = count.saturating_sub(1);
    }
    let mut from_counts = task_counts::outcomes(counts);
    let had_released_all = releases_pods
        && status.replicas == 0
        && status.task_succeed.saturating_add(status.task_failed) == sandbox.spec.replicas;

    let processes = Processes::of(sandbox);
    let (mut outcomes, mut failure_count) = (BTreeMap::new(), 0);
    for index in 0..count {
        let is_released = observed.allocated.is_released_at(index);
        let pod = pods.get(&index).copied();
        let mut outcome = observed.stored_state.outcomes.get(&index).cloned();
        if let Some(code) = exit_codes.get(&index) {
            let pod = pod.map(|pod| short_uid(pod)).unwrap_or_default();
            outcome = Some(TaskOutcome {
                pod,
                code: *code,
                ..TaskOutcome::default()
            });
        }
        if outcome.is_none() && !sandbox.is_pausing_or_paused() && !is_released {
            outcome = match observed.allocated.ended.get(&index) {
                Some(ended_pod) => killed_outcome(ended_pod),
                None => pod
                    .filter(|pod| is_killed(observed, pod))
                    .and_then(|pod| killed_outcome(pod)),
            };
        }
        outcome = outcome.or_else(|| reported_outcome(observed, pod?));
        if outcome.is_none() && sandbox.spec.max_parallel.is_some() {
            outcome = pod.and_then(|pod| invalid_outcome(observed, pod, processes.as_ref()?));
        }
        if outcome.is_none() && has_no_state && (is_released || had_released_all) {
            outcome = from_counts.next();
        }
        let Some(mut outcome) = outcome else { continue };
        outcome.rerun |= is_rerun_requested && outcome.code != 0;
        if releases_pods || is_released || outcome.rerun {
            outcome.pod.clear();
        }
        failure_count += usize::from(outcome.code != 0);
        if failure_count > FAILURES_WITH_MESSAGES {
            (outcome.reason, outcome.message) = Default::default();
        }
        outcomes.insert(index, outcome);
    }
    outcomes
}

/// The value of `spec.rerunFailed` that is applied now. A request waits for the end of a pause.
pub(super) fn applied_rerun(observed: &Observed) -> i32 {
    if pause_state::is_in_pause(&observed.sandbox) {
        return observed.stored_state.rerun_failed;
    }
    observed.sandbox.spec.rerun_failed
}

/// The outcome that follows from what the executor of `pod` has reported.
fn reported_outcome(observed: &Observed, pod: &SandboxPod) -> Option<TaskOutcome> {
    let (task, mut outcome) = match &observed.report(pod)?.state {
        TaskState::Ended(task, end) => {
            (task, outcome(pod, end.exit_code, &end.reason, &end.message))
        }
        TaskState::Lost(task) => {
            let message = "its executor no longer lists it";
            (task, outcome(pod, KILLED, reasons::TASK_LOST, message))
        }
        // Until the pod is ready, an executor in a sidecar may only be waiting for the main
        // container.
        TaskState::Refusing(task, message) if pod.is_serving() => {
            (task, outcome(pod, NOT_STARTED, START_ERROR, message))
        }
        _ => return None,
    };
    outcome.task = (*task != pod.index).then_some(*task);
    Some(outcome)
}

/// The outcome of an invalid task that is due to start in `pod`. Without one, the task would keep the pod, and with
/// `maxParallel` the later tasks would wait for ever.
fn invalid_outcome(
    observed: &Observed,
    pod: &SandboxPod,
    processes: &Processes<'_>,
) -> Option<TaskOutcome> {
    let is_due = matches!(observed.report(pod)?.state, TaskState::NoTask);
    let cause = is_due.then(|| processes.get(pod.index).err()).flatten()?;
    Some(outcome(pod, NOT_STARTED, &cause.reason, &cause.message))
}

/// Whether the task has died with a container. On cgroup v2, the OOM killer ends the executor
/// together with the task. The task may well be the cause, so it is not started again.
fn is_killed(observed: &Observed, pod: &SandboxPod) -> bool {
    let report = observed.report(pod);
    if pod.is_finished() {
        return pod.exits_at_handover.is_some()
            && report.is_none_or(|it| !matches!(it.state, TaskState::Ended(..)));
    }
    let Some(report) = report else { return false };
    // A controller that has just started knows only from the stored counts that tasks were started.
    let status = observed.sandbox.stored_status();
    let was_running = status.task_running > 0 || status.task_unknown > 0;
    let mut statuses = pod.status.container_statuses.iter();
    let is_gone = match report.state {
        TaskState::Missing(_) | TaskState::Lost(_) => true,
        TaskState::Ended(..) => false,
        TaskState::NoTask => was_running,
        _ => was_running && report.error.is_some() && statuses.any(containers::is_down),
    };
    is_gone && pod.has_lost_a_container()
}

/// The outcome of a task that has died in `pod`. After a disruption, such as an eviction, the task
/// has no outcome and runs in the next pod.
fn killed_outcome(pod: &PodView) -> Option<TaskOutcome> {
    if restarts::is_disrupted(pod) {
        return None;
    }
    if let Some(failure) = pod::Failure::of(pod).filter(|failure| failure.permanent) {
        let is_oom = failure.reason == OOM_KILLED;
        let reason = if is_oom { OOM_KILLED } else { POD_FAILED };
        return Some(outcome(pod, KILLED, reason, &failure.message));
    }
    let (container, exit) = restarts::latest_exit(pod)?;
    let message = match restarts::reason(exit) {
        OOM_KILLED => format!("container {container:?} ran out of memory"),
        _ => format!("container {container:?} was restarted"),
    };
    Some(outcome(pod, KILLED, restarts::reason(exit), &message))
}

fn short_uid(pod: &PodView) -> String {
    pod.uid_str().get(..8).unwrap_or(pod.uid_str()).into()
}

fn outcome(pod: &PodView, code: i32, reason: &str, message: &str) -> TaskOutcome {
    let mut outcome = TaskOutcome {
        pod: short_uid(pod),
        code,
        ..TaskOutcome::default()
    };
    // The texts are sanitized, because the pod's user can make its executor say anything.
    if code != 0 {
        let reason = reason.chars().filter(char::is_ascii_alphanumeric);
        outcome.reason = reason.take(40).collect();
        outcome.message = shorten(&message.replace(char::is_control, " "), 300);
    }
    outcome
}

/// Describes the failed task in the pod at `index`.
pub(super) fn failure(sandbox_name: &str, index: usize, outcome: &TaskOutcome) -> Cause {
    let reason = match &*outcome.reason {
        "" => FAILED,
        reason => reason,
    };
    let task = format!("{sandbox_name}-{}", outcome.task.unwrap_or(index));
    let (code, details) = (outcome.code, &outcome.message);
    let message = format!("task {task} ended with code {code} ({reason}): {details}");
    Cause::new(reason, message.trim_end_matches([':', ' ']))
}

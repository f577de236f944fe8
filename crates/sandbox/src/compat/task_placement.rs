//! Keeps each task, which is a command in a sandbox's pod, in the pod in which it was started by the
//! controller of OpenSandbox, the project that defines this API.

use std::collections::HashMap;

/// The task for the pod of each index. `task_at` returns the task that a pod is known to have.
///
/// Task `i` normally runs in pod `i`. But the controller of OpenSandbox, which may have managed the
/// sandbox before, puts a task in any pod. A pod whose own task is elsewhere therefore takes the
/// task that was displaced.
pub(crate) fn assign_tasks(count: usize, task_at: impl Fn(usize) -> Option<usize>) -> Vec<usize> {
    let pod_of_task: HashMap<_, _> = (0..count)
        .filter_map(|index| Some((task_at(index)?, index)))
        .collect();
    let task_for = |index| {
        let displaced = std::iter::successors(Some(index), |task| pod_of_task.get(task).copied());
        displaced.take(count + 1).last().unwrap_or(index)
    };
    (0..count).map(task_for).collect()
}

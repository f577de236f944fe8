//! Stores the result of each task in the sandbox's [result store](drover_runtime::results).
//!
//! A task counts as ended only once its result is stored, so its pod is kept until then. From then on the result
//! does not change, unless the task is rerun.

use std::collections::{BTreeMap, BTreeSet};

use drover_api::results::OWNER_LABEL;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_executor::api::Terminated;
use drover_runtime::{
    Write,
    results::{self, Excerpt, Store},
};
use serde::Deserialize;
use serde_json::json;

use super::{
    executors::report::TaskState, observe::Observed, pods::SandboxPod, tasks::TaskSummary,
};
use crate::{model::state::TaskOutcome, reasons};

pub(super) type Page = results::Page<ExitCode>;

/// The exit code in a stored result, from which a lost outcome can be rebuilt.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ExitCode {
    exit_code: Option<i32>,
}

impl Excerpt for ExitCode {
    fn of(result: &str) -> Self {
        serde_json::from_str(result).unwrap_or_default()
    }
}

/// The exit code of each of `count` tasks that has a stored result.
pub(super) fn stored_exit_codes(observed: &Observed, count: usize) -> BTreeMap<usize, i32> {
    let pages = &observed.inputs.related.pages;
    let code = |task: usize| {
        pages
            .iter()
            .find_map(|page| page.excerpt(&task.to_string())?.exit_code)
    };
    (0..count)
        .filter_map(|task| Some((task, code(task)?)))
        .collect()
}

#[derive(Default)]
pub(super) struct ResultChanges {
    pub(super) writes: Vec<Write>,
    /// The indexes whose task has ended, and whose result is not stored yet.
    pub(super) unstored: BTreeSet<usize>,
}

/// Returns the changes to the store for `count` tasks, and removes the outcomes that must wait for them.
pub(super) fn sync(
    observed: &Observed,
    count: usize,
    pods: &BTreeMap<usize, &SandboxPod>,
    outcomes: &mut BTreeMap<usize, TaskOutcome>,
) -> ResultChanges {
    let sandbox = &observed.sandbox;
    let Some(limits) = sandbox
        .result_limits()
        .filter(|_| !sandbox.is_terminating())
    else {
        return ResultChanges::default();
    };
    let mut wanted = Vec::new();
    let new = outcomes
        .iter_mut()
        .filter(|(index, _)| !observed.stored_state.outcomes.contains_key(index));
    for (index, outcome) in new {
        // A task that has died with its container has left nothing to read.
        if let Some(report) = pods.get(index).and_then(|pod| observed.report(pod))
            && let TaskState::Ended(task, end) = &report.state
            && *task == outcome.task.unwrap_or(*index)
        {
            outcome.dropped = end.output.as_ref().is_some_and(|it| it.result_too_large);
            wanted.push((*index, task.to_string(), Some(to_json(end))));
        }
    }
    // The result of an earlier run must not pass for that of a task which has not ended. But a controller that has just
    // started may find a result whose outcome was not stored yet, so it keeps that until the executor has answered.
    let ended = BTreeSet::from_iter(outcomes.iter().map(|(index, it)| it.task.unwrap_or(*index)));
    let has_answered = |pod: &&SandboxPod| {
        let state = observed.report(pod).map(|it| &it.state);
        !matches!(
            state,
            None | Some(TaskState::NotPolled | TaskState::NeverAnswered)
        )
    };
    let unfinished =
        (0..count).filter(|task| !ended.contains(task) && pods.get(task).is_none_or(has_answered));
    wanted.extend(unfinished.map(|task| (task, task.to_string(), None)));
    let store = Store {
        pages: observed.inputs.related.pages.clone(),
        label: OWNER_LABEL,
        // The executor has applied `maxBytes` to each part of a result.
        max_bytes: usize::MAX,
        max_total_bytes: limits.max_total_bytes(),
    };
    let changes = store.changes(
        &**sandbox,
        wanted
            .iter()
            .map(|(_, key, result)| (&**key, result.as_deref())),
    );
    let mut unstored = BTreeSet::new();
    for (index, key, _) in wanted.iter().filter(|(.., result)| result.is_some()) {
        if changes.pending.contains(key) {
            outcomes.remove(index);
            unstored.insert(*index);
        } else if let Some(outcome) = outcomes.get_mut(index) {
            outcome.dropped |= changes.dropped.contains(key);
        }
    }
    ResultChanges {
        writes: changes.writes,
        unstored,
    }
}

fn to_json(end: &Terminated) -> String {
    let mut result = end
        .output
        .as_ref()
        .map_or_else(|| json!({}), |output| json!(output));
    (result["exitCode"], result["reason"]) = (json!(end.exit_code), json!(end.reason));
    result.to_string()
}

/// The cause of the condition `ResultsDropped`.
pub(super) fn dropped_cause(tasks: &TaskSummary) -> Option<Cause> {
    let mut dropped = tasks.outcomes.iter().filter(|(_, outcome)| outcome.dropped);
    let (first, _) = dropped.next()?;
    let count = 1 + dropped.count();
    let message = format!(
        "a result was over a limit of spec.results for {count} of the tasks; the first is task {first}"
    );
    Some(Cause::new(reasons::RESULTS_DROPPED, message))
}

//! How each task has ended: by its executor's word, or with its container.

use std::collections::{BTreeMap, HashMap};

use drover_core::{
    conditions::Cause,
    meta::MetaExt,
    pod::{self, PodView},
    text::shorten,
};
use drover_executor::api::START_ERROR;

use super::{
    executors::{Report, Seen},
    holdings::Holdings,
    observe::Member,
    restarts::{self, CONTAINER_RESTARTED, OOM_KILLED},
};
use crate::{
    api::BatchSandbox,
    containers,
    grant::{MAX_POOLED, Notes, Outcome},
};

/// The failures beyond these keep only their exit code, for the sake of the annotation's size.
const FAILURES_IN_WORDS: usize = 10;
/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 137;

/// The running, succeeded and failed tasks of the stored status.
pub(super) fn counted(sandbox: &BatchSandbox) -> [i32; 3] {
    sandbox.status.as_ref().map_or([0; 3], |status| {
        [status.task_running, status.task_succeed, status.task_failed]
    })
}

/// The outcome of each index that has one. `pods` are those that are not being deleted.
pub(super) fn collect(
    sandbox: &BatchSandbox,
    notes: &Notes,
    pods: &BTreeMap<usize, &Member>,
    holdings: Option<&Holdings>,
    reports: &HashMap<String, Report>,
) -> BTreeMap<usize, Outcome> {
    // A pod that is being saved is not given up.
    let releases =
        sandbox.spec.task_resource_policy_when_completed == "Release" && !sandbox.is_suspended();
    let mut inherited = inherited(if notes.uid.is_empty() {
        counted(sandbox)
    } else {
        [0; 3]
    });
    // `kubectl replace` drops the notes, and keeps the status.
    let was_over = releases
        && notes.uid.is_empty()
        && sandbox.status.as_ref().is_some_and(|status| {
            status.replicas == 0
                && status.task_succeed.saturating_add(status.task_failed) == sandbox.spec.replicas
        });
    let (mut outcomes, mut in_words) = (BTreeMap::new(), 0);
    for index in 0..sandbox.replicas().min(MAX_POOLED) {
        let is_given_back = holdings.is_some_and(|holdings| holdings.has_given_back(index));
        let member = pods.get(&index).copied();
        let report = member.and_then(|member| reports.get(member.pod.uid_str()));
        let ended_with_container = || {
            if sandbox.is_suspended() || is_given_back {
                return None;
            }
            match holdings.and_then(|holdings| holdings.ended.get(&index)) {
                Some(pod) => killed(pod),
                None => member
                    .filter(|member| is_killed(sandbox, member, report))
                    .and_then(|member| killed(&member.pod)),
            }
        };
        let outcome = (notes.outcomes.get(&index).cloned())
            .or_else(ended_with_container)
            .or_else(|| reported(index, member?, report?))
            .or_else(|| (is_given_back || was_over).then(|| inherited.next())?);
        let Some(mut outcome) = outcome else { continue };
        if releases || is_given_back {
            outcome.pod.clear();
        }
        in_words += usize::from(outcome.code != 0);
        if in_words > FAILURES_IN_WORDS {
            (outcome.reason, outcome.message) = Default::default();
        }
        outcomes.insert(index, outcome);
    }
    outcomes
}

fn reported(index: usize, member: &Member, report: &Report) -> Option<Outcome> {
    let (task, outcome) = match &report.seen {
        Seen::Ended(task, end) => (
            task,
            outcome(&member.pod, end.exit_code, &end.reason, &end.message),
        ),
        Seen::Lost(task) => (
            task,
            outcome(
                &member.pod,
                KILLED,
                "TaskLost",
                "its executor no longer lists it",
            ),
        ),
        // Until the pod is ready, a sidecar's main container may just be late.
        Seen::Refusing(task, message) if member.pod.is_serving() => {
            (task, outcome(&member.pod, 128, START_ERROR, message))
        }
        _ => return None,
    };
    Some(Outcome {
        task: Some(*task).filter(|task| *task != index),
        ..outcome
    })
}

/// Whether the task has died with a container. On cgroup v2, the OOM killer ends the executor together with it.
/// The task may well be the cause, so it is not sent again.
fn is_killed(sandbox: &BatchSandbox, member: &Member, report: Option<&Report>) -> bool {
    if member.pod.is_finished() {
        return member.exits_at_handover.is_some()
            && report.is_none_or(|it| !matches!(it.seen, Seen::Ended(..)));
    }
    let is_down = || {
        member
            .pod
            .status
            .container_statuses
            .iter()
            .any(containers::is_down)
    };
    // A controller that has just started knows only from the stored counts that tasks were sent.
    let was_running = sandbox
        .status
        .as_ref()
        .is_some_and(|status| status.task_running > 0 || status.task_unknown > 0);
    let is_gone = |report: &Report| match report.seen {
        Seen::Missing(_) | Seen::Lost(_) => true,
        Seen::Ended(..) => false,
        Seen::Nothing => was_running,
        _ => was_running && report.trouble.is_some() && is_down(),
    };
    member.has_lost_a_container() && report.is_some_and(is_gone)
}

/// The outcome of a task that has died in `pod`. After a disruption it has none, and runs in the next pod.
fn killed(pod: &PodView) -> Option<Outcome> {
    if restarts::is_disrupted(pod) {
        return None;
    }
    if let Some(failure) = pod::Failure::of(pod).filter(|failure| failure.permanent) {
        let reason = if failure.reason == OOM_KILLED {
            OOM_KILLED
        } else {
            "PodFailed"
        };
        return Some(outcome(pod, KILLED, reason, &failure.message));
    }
    let (container, exit) = restarts::latest_exit(pod)?;
    Some(match exit {
        Some(exit) if exit.reason == OOM_KILLED => outcome(
            pod,
            KILLED,
            OOM_KILLED,
            &format!("container {container:?} ran out of memory"),
        ),
        _ => outcome(
            pod,
            KILLED,
            CONTAINER_RESTARTED,
            &format!("container {container:?} was restarted"),
        ),
    })
}

/// OpenSandbox's controller stores only counts, so these stand for the tasks whose pods it has released.
fn inherited([_, succeeded, failed]: [i32; 3]) -> impl Iterator<Item = Outcome> {
    let failure = Outcome {
        code: 1,
        message: "its true code and index were not stored".into(),
        ..Outcome::default()
    };
    (0..succeeded)
        .map(|_| Outcome::default())
        .chain((0..failed).map(move |_| failure.clone()))
}

fn outcome(pod: &PodView, code: i32, reason: &str, message: &str) -> Outcome {
    let mut outcome = Outcome {
        pod: pod.uid_str().get(..8).unwrap_or(pod.uid_str()).into(),
        code,
        ..Outcome::default()
    };
    // The pod's user can make its executor say anything.
    if code != 0 {
        outcome.reason = reason
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(40)
            .collect();
        outcome.message = shorten(&message.replace(char::is_control, " "), 300);
    }
    outcome
}

pub(super) fn failure(sandbox: &BatchSandbox, index: usize, outcome: &Outcome) -> Cause {
    let reason = if outcome.reason.is_empty() {
        "Failed"
    } else {
        &outcome.reason
    };
    let message = format!(
        "task {}-{} ended with code {} ({reason}): {}",
        sandbox.name(),
        outcome.task.unwrap_or(index),
        outcome.code,
        outcome.message
    );
    Cause::new(reason, message.trim_end_matches([':', ' ']))
}

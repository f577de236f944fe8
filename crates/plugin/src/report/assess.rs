//! The health of one of Drover's custom resources, and whether the `wait` command is finished with
//! it. [`Kind`] describes each kind.

use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus, PauseReason};
use drover_core::{
    conditions::{READY, RECONCILING, STALLED},
    health::{self, Code, Health},
};

use super::Progress;
use crate::{
    kind::Kind,
    object::{Fields, Object, unsigned},
    sandbox,
};

/// The way in which a wait ends.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum WaitResult {
    Done,
    Failed,
}

/// Assesses an object with `drover-core`, or by its phase if the status lacks the conditions that
/// `drover-core` reads.
pub(crate) fn health(object: &Object) -> Health {
    // A BatchSandbox's `Ready` condition is true as soon as one pod is ready. Its `AllReady`
    // condition means what `Ready` means for the other kinds.
    let ready = if object.kind == Kind::BatchSandbox {
        "AllReady"
    } else {
        READY
    };
    let has_conditions = [ready, RECONCILING, STALLED]
        .iter()
        .any(|type_| object.condition(type_).is_some());
    let is_built_in = !Kind::CUSTOM.contains(&object.kind);
    if object.is_unobserved() && !is_built_in && !object.is_terminating() {
        let message = if is_served(object) {
            "no controller has reported on it yet"
        } else {
            "it has no spec.podTemplate, so Drover leaves it to MatrixOne's operator"
        };
        return Health {
            status: Code::Progressing,
            message: message.into(),
        };
    }
    let can_use_core_rules =
        has_conditions || is_built_in || object.is_terminating() || object.has_stale_status();
    let mut health = if can_use_core_rules && let Some(health) = health::assess(&object.json) {
        health
    } else {
        health_from_phase(object)
    };
    // The ready condition's message says what the object has reached, or what a paused object still
    // lacks.
    let summary = object
        .condition(ready)
        .map(|ready| ready.message)
        .unwrap_or_default();
    match health.status {
        Code::Healthy if !summary.is_empty() => health.message = summary,
        Code::Suspended if !summary.is_empty() => health.message += &format!("; {summary}"),
        _ => {}
    }
    // These conditions do not make an object unhealthy, but its user should still see them.
    for type_ in [
        "PodReplaced",
        "TaskPatchesIgnored",
        "ExecutorUnprotected",
        "Shrunk",
        "ShrinkFailed",
        "OtherNetworkPolicies",
        "Restarted",
        "NodesNotWatched",
    ] {
        if let Some(condition) = object.true_condition(type_) {
            health.message += &format!("; {}", condition.message);
        }
    }
    health
}

/// Whether Drover's controller for the object's kind acts on this object.
pub(crate) fn is_served(object: &Object) -> bool {
    object.kind != Kind::CNPool || object.at("/spec/podTemplate").is_object()
}

/// Assesses an object by its phase and counts. Drover's APIs come from other projects, and the
/// controllers can run on those projects' own CRDs, which prune Drover's conditions.
fn health_from_phase(object: &Object) -> Health {
    let (phase, progress) = (object.text("/status/phase"), Progress::of(object));
    let is_incomplete = progress.is_some_and(|progress| progress.done < progress.total);
    let failed_jobs = object.jobs().filter(|job| job.phase() == "Failed").count() as u64;
    let failed = failed_jobs + unsigned(task_counts(object).task_failed);
    let stopped = object.jobs().filter(|job| job.phase() == "Stopped").count();
    let status = match phase {
        "Failed" | "Lost" => Code::Degraded,
        "Paused" => Code::Suspended,
        "Completed" if failed == 0 => Code::Healthy,
        "Pending" | "Pausing" | "Resuming" | "Committing" => Code::Progressing,
        "" if matches!(object.kind, Kind::CNClaim | Kind::SandboxSnapshot) => Code::Progressing,
        _ if is_incomplete => Code::Progressing,
        _ if failed > 0 || stopped > 0 => Code::Degraded,
        _ => Code::Healthy,
    };
    let explanation = ["PodFailed", "Failed", "Paused"]
        .into_iter()
        .find_map(|type_| object.true_condition(type_));
    let message = match (explanation, progress) {
        (Some(condition), _) => condition.message,
        (None, Some(progress)) if failed > 0 => format!("{progress}, {failed} failed"),
        (None, Some(progress)) if stopped > 0 => format!("{progress}, {stopped} stopped"),
        (None, Some(progress)) if is_incomplete || phase.is_empty() => progress.to_string(),
        _ if phase.is_empty() => "it has no phase".into(),
        _ => format!("its phase is {phase}"),
    };
    Health { status, message }
}

/// Returns the status that counts a BatchSandbox's tasks, which are the commands that it runs in
/// its pods. The counts are 0 for any other kind.
fn task_counts(object: &Object) -> BatchSandboxStatus {
    if object.kind == Kind::BatchSandbox {
        object.status::<BatchSandbox>()
    } else {
        BatchSandboxStatus::default()
    }
}

/// Whether all jobs of a batch, or all tasks of a sandbox, have ended.
pub(crate) fn has_finished(object: &Object) -> bool {
    let has_ended = match object.kind {
        Kind::BatchSandbox => {
            sandbox::has_tasks(object) && Progress::of(object).is_some_and(|it| it.done >= it.total)
        }
        _ => object.text("/status/condition/type") == "Completed",
    };
    has_ended && !object.has_stale_status()
}

/// Returns the result of waiting for the object, or `None` if the wait must continue.
pub(crate) fn outcome(object: &Object) -> Option<WaitResult> {
    let tasks = task_counts(object);
    let has_unfinished_tasks =
        tasks.task_pending > 0 || tasks.task_running > 0 || tasks.task_unknown > 0;
    let message = |type_| object.true_condition(type_).map(|it| it.message);
    let is_done = match health(object).status {
        // A failed task does not keep the others from running.
        Code::Degraded
            if has_unfinished_tasks
                && message(STALLED).is_some()
                && message(STALLED) == message("TaskFailed") =>
        {
            false
        }
        Code::Degraded | Code::Unknown => return Some(WaitResult::Failed),
        Code::Healthy => !has_unfinished_tasks,
        Code::Suspended if object.kind == Kind::BatchSandbox => stays_paused(object),
        Code::Suspended => object.is_condition_true(READY),
        _ => false,
    };
    is_done.then_some(WaitResult::Done)
}

/// Whether no resume is due for a paused sandbox. One that was requested during the pause starts only afterwards.
fn stays_paused(sandbox: &Object) -> bool {
    let (status, request) = (
        sandbox.status::<BatchSandbox>(),
        sandbox.at("/spec/pause").as_bool(),
    );
    match status.pause.unwrap_or_default().reason {
        _ if request == Some(true) => true,
        PauseReason::Requested => request.is_none(),
        PauseReason::Idle => {
            status.idle.is_some_and(|it| it.since.is_some())
                && sandbox::is_activity_observed(sandbox)
        }
        PauseReason::NodeDrain => false,
    }
}

//! The health of one of Drover's objects, and whether there is more to wait for.

use drover_core::health::{self, Code, Health};

use super::Progress;
use crate::{
    kind::Kind,
    object::{Fields, Object},
};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Outcome {
    Done,
    Failed,
}

/// The core's verdict, wherever the status has the conditions that it goes by.
pub(crate) fn health(object: &Object) -> Health {
    let ready = if object.kind == Kind::BatchSandbox {
        "AllReady"
    } else {
        "Ready"
    };
    let has_conditions = [ready, "Reconciling", "Stalled"]
        .iter()
        .any(|type_| object.condition(type_).is_some());
    let is_built_in = !Kind::OURS.contains(&object.kind);
    let is_unseen =
        object.at("/status").is_null() || *object.at("/status/observedGeneration") == -1;
    if is_unseen && !is_built_in && !object.is_terminating() {
        return Health {
            status: Code::Progressing,
            message: "no controller has reported on it yet".into(),
        };
    }
    let is_readable = has_conditions || is_built_in || object.is_terminating() || object.is_stale();
    let mut health = health::assess(&object.json)
        .filter(|_| is_readable)
        .unwrap_or_else(|| by_phase(object));
    // What the object has reached, or what a paused one is short of.
    let summary = object
        .condition(ready)
        .map_or("", |ready| ready.text("/message"));
    match health.status {
        Code::Healthy if !summary.is_empty() => health.message = summary.to_owned(),
        Code::Suspended if !summary.is_empty() => health.message += &format!("; {summary}"),
        _ => {}
    }
    // These leave a sandbox healthy, and its user must still know of them.
    for type_ in ["PodReplaced", "TaskPatchesIgnored", "ExecutorUnprotected"] {
        if let Some(condition) = object.condition(type_).filter(|it| it["status"] == "True") {
            health.message += &format!("; {}", condition.text("/message"));
        }
    }
    health
}

/// The original projects' CRDs drop those conditions, which leaves phases and counts.
fn by_phase(object: &Object) -> Health {
    let (phase, progress) = (object.text("/status/phase"), Progress::of(object));
    let is_short = progress.is_some_and(|progress| progress.done < progress.total);
    let failed_jobs = object.jobs().filter(|job| job.phase() == "Failed").count() as u64;
    let failed = failed_jobs + object.count("/status/taskFailed");
    let stopped = object.jobs().filter(|job| job.phase() == "Stopped").count();
    let status = match phase {
        "Failed" | "Lost" => Code::Degraded,
        "Paused" => Code::Suspended,
        "Completed" if failed == 0 => Code::Healthy,
        "Pending" | "Pausing" | "Resuming" | "Committing" => Code::Progressing,
        "" if matches!(object.kind, Kind::CNClaim | Kind::SandboxSnapshot) => Code::Progressing,
        _ if is_short => Code::Progressing,
        _ if failed > 0 || stopped > 0 => Code::Degraded,
        _ => Code::Healthy,
    };
    let telling = ["PodFailed", "Failed", "Paused"]
        .into_iter()
        .find(|type_| object.holds(type_));
    let message = match (telling.and_then(|type_| object.condition(type_)), progress) {
        (Some(condition), _) => condition.text("/message").to_owned(),
        (None, Some(progress)) if failed > 0 => format!("{progress}, {failed} failed"),
        (None, Some(progress)) if stopped > 0 => format!("{progress}, {stopped} stopped"),
        (None, Some(progress)) if is_short || phase.is_empty() => progress.to_string(),
        _ if phase.is_empty() => "it has no phase".into(),
        _ => format!("its phase is {phase}"),
    };
    Health { status, message }
}

/// How a wait for the object ends; `None` while it goes on.
pub(crate) fn outcome(object: &Object) -> Option<Outcome> {
    let has_open_tasks = ["taskPending", "taskRunning", "taskUnknown"]
        .iter()
        .any(|count| object.count(&format!("/status/{count}")) > 0);
    let is_done = match health(object).status {
        Code::Degraded | Code::Unknown => return Some(Outcome::Failed),
        Code::Healthy => !has_open_tasks,
        // A resume that came during the pause is answered only after it.
        Code::Suspended if object.kind == Kind::BatchSandbox => *object.at("/spec/pause") != false,
        Code::Suspended => object.holds("Ready"),
        _ => false,
    };
    is_done.then_some(Outcome::Done)
}

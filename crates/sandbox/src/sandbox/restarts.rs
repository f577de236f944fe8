//! Finds the container exits in which a sandbox's user has lost files and memory.
//!
//! The handover is the moment when the user gets a pod. An exit before it loses nothing, so the
//! number of exits at the handover is stored. For a pod from a Pool, the Pool stores the number when
//! it assigns the pod. For a pod that the sandbox has created, a [`PodRecord`] has the number.

use drover_api::sandbox::SandboxPhase;
use drover_core::{
    conditions,
    meta::MetaExt,
    pod::{self, PodView, Terminated},
};

use super::{executors::report::ExecutorReport, spec::ParsedSandbox};
use crate::{
    model::{
        containers,
        pod_records::{PodRecord, short_uid},
        state::StateAnnotation,
    },
    reasons::{self, ALL_READY, POD_FAILED},
};

/// An earlier release of Drover stores no pod records. It puts this annotation on a pod that has
/// lost a container.
const RESTARTED_ANNOTATION: &str = "drover.dev/restarted";

/// How often the containers of a pod that the sandbox has created had exited at the handover. The
/// handover is when the pod first became ready, or was first seen with its task.
pub(super) fn exits_at_handover(
    sandbox: &ParsedSandbox,
    stored_state: &StateAnnotation,
    index: usize,
    pod: &PodView,
    report: Option<&ExecutorReport>,
) -> Option<i32> {
    if let Some(PodRecord::Started { uid, exits }) = stored_state.pod_record(index)
        && (uid == short_uid(pod) && exits.is_some())
    {
        return *exits;
    }
    if stored_state.pods.is_none() && has_exited_in_use(sandbox, pod) {
        return Some(containers::exits(pod) - 1);
    }
    let has_task = report.is_some_and(|report| report.state.task().is_some());
    let is_pausing = sandbox.stored_phase() == Some(SandboxPhase::Pausing);
    (pod.is_serving() || has_task || is_pausing).then(|| containers::exits(pod))
}

/// Whether a container has exited after the handover, for a sandbox without pod records. A sandbox
/// has none after an upgrade, after `kubectl replace`, and if another controller has managed it.
fn has_exited_in_use(sandbox: &ParsedSandbox, pod: &PodView) -> bool {
    let stored = &sandbox.stored_status().conditions;
    let subject = format!("pod {}: container", pod.name());
    let is_reported = conditions::find_true(stored, POD_FAILED)
        .is_some_and(|failed| failed.message.starts_with(&subject));
    let ready_since =
        conditions::find_true(stored, ALL_READY).and_then(|it| it.last_transition_time.as_ref());
    let statuses = pod.status.container_statuses.iter();
    pod.annotation(RESTARTED_ANNOTATION).is_some()
        || statuses.filter_map(containers::last_exit).any(|exit| {
            is_reported || ready_since.is_some_and(|since| exit.finished_at.as_ref() > Some(since))
        })
}

/// Whether the pod is being stopped from outside, as by an eviction or the shutdown of its node.
pub(super) fn is_disrupted(pod: &PodView) -> bool {
    pod.is_terminating() || conditions::is_true(&pod.status.conditions, pod::DISRUPTION_TARGET)
}

/// The name of the app container that has exited last, and how, if the kubelet still knows.
pub(super) fn latest_exit(pod: &PodView) -> Option<(&str, Option<&Terminated>)> {
    let all = pod.status.container_statuses.iter();
    let exited =
        all.filter(|status| status.restart_count > 0 || containers::last_exit(status).is_some());
    let exits = exited.map(|status| (&*status.name, containers::last_exit(status)));
    exits.max_by_key(|(_, exit)| exit.map(|exit| &exit.finished_at))
}

/// The reason to report for a container that was restarted after `exit`.
pub(super) fn reason(exit: Option<&Terminated>) -> &'static str {
    match exit {
        Some(exit) if exit.reason == reasons::OOM_KILLED => reasons::OOM_KILLED,
        _ => reasons::CONTAINER_RESTARTED,
    }
}

//! Finds the container exits that have cost a sandbox's user the container's files and memory.
//!
//! An exit before the pod was handed over costs nothing, so the number of exits at that moment is
//! stored. A pool pod has the number in its grant, and a sandbox's own pod has it in its record.

use drover_api::sandbox::{BatchSandbox, SandboxPhase};
use drover_core::{
    conditions,
    meta::MetaExt,
    pod::{self, PodView, Terminated},
};

use crate::{
    model::{
        containers,
        pod_records::{PodRecord, short_uid},
        state::StateAnnotation,
    },
    reasons::{ALL_READY, POD_FAILED},
};

/// Format version 1 has no pod records, and marks a pod that has lost a container with this
/// annotation.
const RESTARTED_ANNOTATION: &str = "drover.dev/restarted";

/// How often the containers of one of the sandbox's own pods had exited when the pod was handed
/// over. The handover is when the pod first became ready, or was first seen with its task.
pub(super) fn exits_at_handover(
    sandbox: &BatchSandbox,
    stored_state: &StateAnnotation,
    index: usize,
    pod: &PodView,
    has_task: bool,
) -> Option<i32> {
    match stored_state.pod_record(index) {
        Some(PodRecord::Started {
            uid,
            exits: Some(exits),
        }) if uid == short_uid(pod) => Some(*exits),
        _ if stored_state.pods.is_none() && has_exited_in_use(sandbox, pod) => {
            Some(containers::exits(pod) - 1)
        }
        _ if pod.is_serving()
            || has_task
            || sandbox.stored_phase() == Some(SandboxPhase::Pausing) =>
        {
            Some(containers::exits(pod))
        }
        _ => None,
    }
}

/// Whether a container has exited after the handover, for a sandbox without pod records. A sandbox
/// has none after an upgrade, a takeover or `kubectl replace`.
fn has_exited_in_use(sandbox: &BatchSandbox, pod: &PodView) -> bool {
    let stored = sandbox
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    let is_reported = conditions::find_true(stored, POD_FAILED).is_some_and(|failed| {
        failed
            .message
            .starts_with(&format!("pod {}: container", pod.name()))
    });
    let ready_since =
        conditions::find_true(stored, ALL_READY).and_then(|it| it.last_transition_time.as_ref());
    let mut exits = pod
        .status
        .container_statuses
        .iter()
        .filter_map(containers::last_exit);
    pod.annotation(RESTARTED_ANNOTATION).is_some()
        || exits.any(|exit| {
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

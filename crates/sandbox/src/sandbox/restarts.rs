//! Container exits that have cost a sandbox's user the container's files and memory.
//!
//! An exit before the pod was handed over costs nothing. So the number of exits at that moment is stored: with
//! the grant of a pool's pod, and in the sandbox's record of a pod from a template.

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod::{self, PodView, Terminated},
};

use super::{
    losses,
    observe::{Member, Observed},
    status::{ALL_READY, POD_FAILED},
};
use crate::{
    api::{BatchSandbox, SandboxPhase},
    containers,
    grant::{Notes, PodRecord},
};

pub(super) const OOM_KILLED: &str = "OOMKilled";
pub(super) const CONTAINER_RESTARTED: &str = "ContainerRestarted";
/// Format version 1 has no pod records, and marks a pod that has lost a container with this annotation.
const RESTARTED_ANNOTATION: &str = "drover.dev/restarted";

/// How often the containers of one of the sandbox's own pods had exited when it was handed over: when it first was
/// ready, or was seen to have its task.
pub(super) fn exits_at_handover(
    sandbox: &BatchSandbox,
    notes: &Notes,
    index: usize,
    pod: &PodView,
    has_task: bool,
) -> Option<i32> {
    match notes.pod_record(index) {
        Some(PodRecord::Started {
            uid,
            exits: Some(exits),
        }) if uid == losses::short_uid(pod) => Some(*exits),
        _ if notes.pods.is_none() && has_exited_in_use(sandbox, pod) => {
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

/// For a sandbox without pod records, as after an upgrade, a takeover or `kubectl replace`.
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

impl Member {
    /// Whether one of the template's containers has exited since the pod was handed over.
    pub(super) fn has_lost_a_container(&self) -> bool {
        self.exits_at_handover
            .is_some_and(|before| containers::exits(&self.pod) > before)
    }

    /// That loss in words.
    pub(super) fn lost_container(&self) -> Option<Cause> {
        if !self.has_lost_a_container() {
            return None;
        }
        let (container, exit) = latest_exit(&self.pod)?;
        let is_oom = exit.is_some_and(|exit| exit.reason == OOM_KILLED);
        let how = exit.map(|exit| format!(" after exit code {} ({})", exit.exit_code, exit.reason));
        let (pod, how) = (self.pod.name(), how.unwrap_or_default());
        Some(Cause::new(
            if is_oom {
                OOM_KILLED
            } else {
                CONTAINER_RESTARTED
            },
            format!(
                "pod {pod}: container {container:?} was restarted{how}, and has lost its files and memory"
            ),
        ))
    }
}

/// The first such restart in a pod that the sandbox still has. A pod that has ended for good is reported as that.
pub(super) fn first(observed: &Observed) -> Option<Cause> {
    if observed.step.is_saved() {
        return None;
    }
    let is_restarted = |member: &&Member| {
        member.has_lost_a_container()
            && !member.pod.is_terminating()
            && pod::Failure::of(&member.pod).is_none_or(|failure| !failure.permanent)
    };
    observed
        .members()
        .filter(is_restarted)
        .find_map(Member::lost_container)
}

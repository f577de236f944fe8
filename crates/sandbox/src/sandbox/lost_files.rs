//! Reports that a sandbox has lost a pod or a container, and with it the user's files.

use drover_core::{conditions::Cause, meta::MetaExt, pod};

use super::{assessment::Assessment, pods::SandboxPod, restarts};
use crate::{
    model::{restore::Restore, state::Loss},
    reasons,
};

/// The most pods that one event names.
const NAMES_IN_EVENT: usize = 5;

/// Whether the kubelet has stopped a pod that the sandbox has created, for node pressure or a
/// shutdown. Such a pod stays until it is deleted, and its name blocks the replacement.
pub(super) fn is_evicted(assessed: &Assessment<'_>, pod: &SandboxPod) -> bool {
    pod.pool_pod.is_none()
        && assessed.sandbox.wants_pods()
        && (pod.is_finished() && !pod.is_terminating() && restarts::is_disrupted(pod))
        && !assessed.has_completed(pod.index)
}

/// A warning about the first pod in use that has failed permanently, and has therefore lost its
/// files.
pub(super) fn first_ended(assessed: &Assessment<'_>) -> Option<Cause> {
    let (pod, failure) = assessed
        .uncompleted_pods()
        .filter(|pod| pod.exits_at_handover.is_some() && pod.is_permanently_down())
        .find_map(|pod| Some((pod.name(), pod::Failure::of(pod)?)))?;
    let message = format!("pod {pod}: {}; its files are lost", failure.message);
    Some(Cause::new(failure.reason, message))
}

/// The first container restart in a pod that the sandbox still uses. A pod that has failed
/// permanently is reported as a failed pod instead.
pub(super) fn first_restart(assessed: &Assessment<'_>) -> Option<Cause> {
    if assessed.step.is_saved() {
        return None;
    }
    assessed.live_pods().find_map(|pod| {
        let restart = pod.lost_container()?;
        let has_failed = pod::Failure::of(pod).is_some_and(|failure| failure.permanent);
        (!has_failed).then_some(restart)
    })
}

/// The stored losses together with the new ones.
pub(super) fn total(assessed: &Assessment<'_>) -> Option<Loss> {
    let stored = assessed.stored_state.lost.as_ref();
    let Some(last) = assessed.lost.last() else {
        return stored.cloned();
    };
    let stored_count = stored.map_or(0, |loss| loss.count);
    let restore = Restore::of(&assessed.sandbox).ok().flatten();
    Some(Loss {
        count: stored_count.saturating_add(assessed.lost.len()),
        last: last.clone(),
        snapshot: restore.as_ref().map(Restore::describe).unwrap_or_default(),
    })
}

/// The cause of the condition `PodReplaced`, if the sandbox has ever lost a pod.
pub(super) fn cause(assessed: &Assessment<'_>) -> Option<Cause> {
    let loss = total(assessed)?;
    let (count, last, rollback) = (loss.count, &loss.last, describe_rollback(assessed, &loss));
    let message = format!("pods lost with their files: {count}; the last was {last}{rollback}");
    Some(Cause::new(reasons::POD_LOST, message))
}

/// The message of the event for the new losses. A sandbox that is being deleted gets none.
pub(super) fn event(assessed: &Assessment<'_>) -> Option<String> {
    let lost = &assessed.lost;
    if lost.is_empty() || assessed.sandbox.is_terminating() {
        return None;
    }
    let mut names = lost[..lost.len().min(NAMES_IN_EVENT)].join(", ");
    if lost.len() > NAMES_IN_EVENT {
        names += &format!(" and {} more", lost.len() - NAMES_IN_EVENT);
    }
    let rollback = describe_rollback(assessed, &total(assessed)?);
    let files = if assessed.inputs.related.workspaces.is_empty() {
        "its files"
    } else {
        "the files outside its volumes"
    };
    Some(format!("Lost pod {names} with {files}{rollback}"))
}

/// The replacement of a resumed sandbox's pod starts from the snapshot of the last pause.
fn describe_rollback(assessed: &Assessment<'_>, loss: &Loss) -> String {
    let mut text = match &*loss.snapshot {
        "" => String::new(),
        snapshot => format!("; the files went back to {snapshot}"),
    };
    if !assessed.inputs.related.workspaces.is_empty() {
        text += if assessed.sandbox.is_pooled() {
            "; its replacement has new volumes, and the old PVCs stay until the sandbox is deleted"
        } else {
            "; its persistent volumes were kept"
        };
    }
    text
}

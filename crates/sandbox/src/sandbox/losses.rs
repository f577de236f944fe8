//! Reports that a sandbox has lost a pod or a container, and with it the user's files.

use drover_core::{conditions::Cause, meta::MetaExt, pod};

use super::{assessment::Assessment, pods::SandboxPod, restarts, restore::Restore};
use crate::{model::state::Loss, reasons};

/// Whether the kubelet has stopped one of the sandbox's own pods, for node pressure or a shutdown.
/// Such a pod stays until it is deleted, and its name blocks the replacement.
pub(super) fn is_evicted(assessed: &Assessment<'_>, member: &SandboxPod) -> bool {
    let pod = &*member.pod;
    member.pool_pod.is_none()
        && assessed.sandbox.wants_pods()
        && (pod.is_finished() && !pod.is_terminating() && restarts::is_disrupted(pod))
        && !assessed.has_completed(member.index)
}

/// A warning about the first pod in use that has ended for good, and has therefore lost its files.
pub(super) fn first_ended(assessed: &Assessment<'_>) -> Option<Cause> {
    let in_use = assessed
        .active_pods()
        .filter(|it| it.exits_at_handover.is_some() && !assessed.has_completed(it.index));
    in_use
        .filter(|member| member.pod.is_permanently_down())
        .find_map(|member| {
            let failure = pod::Failure::of(&member.pod)?;
            Some(Cause::new(
                failure.reason,
                format!(
                    "pod {}: {}; its files are lost",
                    member.pod.name(),
                    failure.message
                ),
            ))
        })
}

/// The stored losses together with the new ones.
pub(super) fn total(assessed: &Assessment<'_>) -> Option<Loss> {
    let stored = assessed.stored_state.lost.as_ref();
    let Some(last) = assessed.lost.last() else {
        return stored.cloned();
    };
    let restore = Restore::of(&assessed.sandbox).ok().flatten();
    Some(Loss {
        count: stored
            .map_or(0, |loss| loss.count)
            .saturating_add(assessed.lost.len()),
        last: last.clone(),
        snapshot: restore
            .map(|restore| restore.describe())
            .unwrap_or_default(),
    })
}

/// The cause of the condition `PodReplaced`.
pub(super) fn cause(loss: &Loss) -> Cause {
    let Loss { count, last, .. } = loss;
    Cause::new(
        reasons::POD_LOST,
        format!(
            "pods lost with their files: {count}; the last was {last}{}",
            rollback(loss)
        ),
    )
}

/// The message of the event for the new losses.
pub(super) fn event(assessed: &Assessment<'_>) -> Option<String> {
    const NAMED: usize = 5;
    if assessed.lost.is_empty() {
        return None;
    }
    let loss = total(assessed)?;
    let mut names = assessed.lost[..assessed.lost.len().min(NAMED)].join(", ");
    if assessed.lost.len() > NAMED {
        names += &format!(" and {} more", assessed.lost.len() - NAMED);
    }
    Some(format!(
        "Lost pod {names} with its files{}",
        rollback(&loss)
    ))
}

fn rollback(loss: &Loss) -> String {
    match &*loss.snapshot {
        "" => String::new(),
        snapshot => format!("; the files went back to {snapshot}"),
    }
}

/// The first container restart in a pod that the sandbox still uses. A pod that has ended for good
/// is reported as a failed pod instead.
pub(super) fn first_restart(assessed: &Assessment<'_>) -> Option<Cause> {
    if assessed.step.is_saved() {
        return None;
    }
    let is_restarted = |member: &&SandboxPod| {
        member.has_lost_a_container()
            && !member.pod.is_terminating()
            && pod::Failure::of(&member.pod).is_none_or(|failure| !failure.permanent)
    };
    assessed
        .active_pods()
        .filter(is_restarted)
        .find_map(SandboxPod::lost_container)
}

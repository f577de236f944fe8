//! Notices that a sandbox has lost a pod, and with it the user's files.

use std::collections::BTreeMap;

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
    pod::{self, Phase, PodView},
};

use super::{
    blueprint, completion,
    observe::{Member, Observed},
    pause::{Restore, Step},
    restarts,
    status::{self, ALL_READY},
};
use crate::{
    api::BatchSandbox,
    grant::{Loss, Notes, Outcome, PodRecord, PodRecords},
};

/// The records of a sandbox's own pods as they are now, and the names of the recorded pods that are lost.
pub(super) fn compare(
    sandbox: &BatchSandbox,
    notes: &Notes,
    pods: &[Member],
    step: &Step,
) -> (PodRecords, Vec<String>) {
    let living = pods.iter().filter(|member| !member.pod.is_terminating());
    let living: BTreeMap<_, _> = living.map(|member| (member.index, member)).collect();
    // The stored status is all that there is to go by after an upgrade, a takeover or `kubectl replace`.
    let had_all_pods = notes.pods.is_none() && was_all_ready(sandbox);
    let completed =
        (notes.pods.is_none() && status::was_completed(sandbox)).then_some(&PodRecord::Completed);
    let (mut records, mut lost) = (BTreeMap::new(), Vec::new());
    for index in 0..sandbox.replicas().min(super::observe::MAX_REPLICAS) {
        if notes.outcomes.get(&index).is_some_and(Outcome::is_released) {
            continue;
        }
        let (stored, member) = (notes.pod_record(index).or(completed), living.get(&index));
        let is_gone = match stored {
            Some(PodRecord::Started { uid, .. }) => {
                member.is_none_or(|it| short_uid(&it.pod) != uid)
            }
            Some(PodRecord::Completed) => false,
            None => had_all_pods && member.is_none(),
        };
        // A snapshot that is under way may yet have saved the pod that is gone.
        let is_kept =
            stored == Some(&PodRecord::Completed) || (is_gone && matches!(step, Step::Saving));
        let record = if is_kept {
            stored.cloned()
        } else {
            member.and_then(|member| record(member))
        };
        records.extend(record.map(|record| (index, record)));
        if is_gone && !is_kept && !step.is_saved() {
            lost.push(blueprint::pod_name(sandbox, index));
        }
    }
    (PodRecords(records), lost)
}

fn was_all_ready(sandbox: &BatchSandbox) -> bool {
    sandbox.status.as_ref().is_some_and(|status| {
        status.observed_generation == sandbox.metadata.generation
            && status.ready == sandbox.spec.replicas
            && conditions::is_true(&status.conditions, ALL_READY)
    })
}

fn record(member: &Member) -> Option<PodRecord> {
    if completion::main_exit(&member.pod).is_some() {
        return Some(PodRecord::Completed);
    }
    let has_run = member.pod.status.phase == Phase::Running
        || member.exits_at_handover.is_some()
        || member
            .pod
            .status
            .container_statuses
            .iter()
            .any(|container| !container.container_id.is_empty());
    has_run.then(|| PodRecord::Started {
        uid: short_uid(&member.pod).into(),
        exits: member.exits_at_handover,
    })
}

pub(super) fn short_uid(pod: &PodView) -> &str {
    pod.uid_str().get(..6).unwrap_or(pod.uid_str())
}

/// Whether the kubelet has stopped one of the sandbox's own pods, for node pressure or a shutdown. Such a pod stays
/// until it is deleted, and keeps its name from a new one.
pub(super) fn is_evicted(observed: &Observed, member: &Member) -> bool {
    let pod = &*member.pod;
    member.grant.is_none()
        && observed.sandbox.wants_pods()
        && (pod.is_finished() && !pod.is_terminating() && restarts::is_disrupted(pod))
        && !observed.has_completed(member.index)
}

/// A warning of the first pod in use that has ended for good, and so has lost its files.
pub(super) fn first_ended(observed: &Observed) -> Option<Cause> {
    let in_use = observed
        .members()
        .filter(|it| it.exits_at_handover.is_some() && !observed.has_completed(it.index));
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
pub(super) fn total(observed: &Observed) -> Option<Loss> {
    let stored = observed.notes.lost.as_ref();
    let Some(last) = observed.lost.last() else {
        return stored.cloned();
    };
    let restore = Restore::of(&observed.sandbox).ok().flatten();
    Some(Loss {
        count: stored
            .map_or(0, |loss| loss.count)
            .saturating_add(observed.lost.len()),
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
        "PodLost",
        format!(
            "pods lost with their files: {count}; the last was {last}{}",
            rollback(loss)
        ),
    )
}

/// The message of the event for the new losses.
pub(super) fn event(observed: &Observed) -> Option<String> {
    const NAMED: usize = 5;
    let loss = total(observed).filter(|_| !observed.lost.is_empty())?;
    let mut names = observed.lost[..observed.lost.len().min(NAMED)].join(", ");
    if observed.lost.len() > NAMED {
        names += &format!(" and {} more", observed.lost.len() - NAMED);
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

//! Compares the pods that a sandbox has created with their stored records.

use std::collections::BTreeMap;

use drover_api::sandbox::BatchSandbox;
use drover_core::{conditions, meta::MetaExt, pod::Phase};

use super::{completion, pause::step::PauseStep, pods::SandboxPod, render, spec::MAX_REPLICAS};
use crate::{
    model::{
        pod_records::{PodRecord, PodRecords, short_uid},
        state::{StateAnnotation, TaskOutcome},
    },
    reasons::ALL_READY,
};

/// The records of a sandbox's own pods as they are now, and the names of the recorded pods that are
/// lost.
pub(super) fn compare(
    sandbox: &BatchSandbox,
    stored_state: &StateAnnotation,
    pods: &[SandboxPod],
    step: &PauseStep,
) -> (PodRecords, Vec<String>) {
    let live = pods.iter().filter(|member| !member.pod.is_terminating());
    let live: BTreeMap<_, _> = live.map(|member| (member.index, member)).collect();
    // The stored status is the only evidence after an upgrade, a takeover or `kubectl replace`.
    let had_all_pods = stored_state.pods.is_none() && was_all_ready(sandbox);
    let completed = (stored_state.pods.is_none() && completion::was_completed(sandbox))
        .then_some(&PodRecord::Completed);
    let (mut records, mut lost) = (BTreeMap::new(), Vec::new());
    for index in 0..sandbox.replicas().min(MAX_REPLICAS) {
        if stored_state
            .outcomes
            .get(&index)
            .is_some_and(TaskOutcome::is_pod_released)
        {
            continue;
        }
        let (stored, member) = (
            stored_state.pod_record(index).or(completed),
            live.get(&index),
        );
        let is_gone = match stored {
            Some(PodRecord::Started { uid, .. }) => {
                member.is_none_or(|it| short_uid(&it.pod) != uid)
            }
            Some(PodRecord::Completed) => false,
            None => had_all_pods && member.is_none(),
        };
        // A snapshot that is under way may yet have saved the pod that is gone.
        let is_kept =
            stored == Some(&PodRecord::Completed) || (is_gone && matches!(step, PauseStep::Saving));
        let record = if is_kept {
            stored.cloned()
        } else {
            member.and_then(|member| record(member))
        };
        records.extend(record.map(|record| (index, record)));
        if is_gone && !is_kept && !step.is_saved() {
            lost.push(render::pod_name(sandbox, index));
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

fn record(member: &SandboxPod) -> Option<PodRecord> {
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

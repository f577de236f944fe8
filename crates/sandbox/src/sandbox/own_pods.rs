//! Finds out which of the pods that a sandbox has created are lost or have completed. The sandbox
//! stores a [`PodRecord`] for each pod that has run, and this module compares the pods with those
//! records.

use std::collections::BTreeMap;

use drover_core::pod::Phase;

use super::{
    completion, observe::Observed, pause::step::PauseStep, pods::SandboxPod, render,
    spec::MAX_REPLICAS,
};
use crate::{
    model::pod_records::{PodRecord, PodRecords, short_uid},
    reasons::ALL_READY,
};

/// Returns the records of the pods as they are now, and the names of the recorded pods that are lost.
pub(super) fn compare(observed: &Observed, step: &PauseStep) -> (PodRecords, Vec<String>) {
    let (sandbox, stored_state) = (&observed.sandbox, &observed.stored_state);
    let live: BTreeMap<_, _> = observed.live_pods().map(|pod| (pod.index, pod)).collect();
    // A sandbox has no records after an upgrade, after `kubectl replace`, and if another controller
    // has managed it. Only the stored status then tells which pods it had.
    let (has_no_records, status) = (stored_state.pods.is_none(), sandbox.stored_status());
    let had_all_pods = has_no_records
        && status.observed_generation == sandbox.metadata.generation
        && status.ready == sandbox.spec.replicas
        && sandbox.condition(ALL_READY).is_some();
    let had_completed = has_no_records && completion::is_stored(status);
    let default_record = had_completed.then_some(&PodRecord::Completed);

    let (mut records, mut lost) = (BTreeMap::new(), Vec::new());
    for index in 0..sandbox.replicas().min(MAX_REPLICAS) {
        let outcome = stored_state.outcomes.get(&index);
        if outcome.is_some_and(|outcome| outcome.is_pod_released()) {
            continue;
        }
        let stored = stored_state.pod_record(index).or(default_record);
        let pod = live.get(&index).copied();
        let is_gone = match stored {
            Some(PodRecord::Started { uid, .. }) => pod.is_none_or(|pod| short_uid(pod) != uid),
            Some(PodRecord::Completed) => false,
            None => had_all_pods && pod.is_none(),
        };
        // A snapshot that is under way may yet have saved the pod that is gone.
        let may_be_saved = is_gone && matches!(step, PauseStep::Saving);
        if may_be_saved || stored == Some(&PodRecord::Completed) {
            records.extend(stored.map(|record| (index, record.clone())));
            continue;
        }
        records.extend(pod.and_then(record).map(|record| (index, record)));
        if is_gone && !step.is_saved() {
            lost.push(render::pod_name(sandbox, index));
        }
    }
    (PodRecords(records), lost)
}

/// Returns `None` if nothing has run in `pod`, so that it holds no files to lose.
fn record(pod: &SandboxPod) -> Option<PodRecord> {
    if completion::main_exit(pod).is_some() {
        return Some(PodRecord::Completed);
    }
    let mut containers = pod.status.container_statuses.iter();
    let has_run = pod.status.phase == Phase::Running
        || pod.exits_at_handover.is_some()
        || containers.any(|container| !container.container_id.is_empty());
    has_run.then(|| PodRecord::Started {
        uid: short_uid(pod).into(),
        exits: pod.exits_at_handover,
    })
}

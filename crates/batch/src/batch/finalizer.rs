//! Decides which pods need the finalizer that keeps a pod until its batch's status says how it ended.
//!
//! An evicted pod is removed as soon as it has ended, and its Job keeps no record of the eviction. Without
//! the finalizer, a controller that was down at that moment would find only a Job that is `Complete`.

use std::collections::HashSet;

use drover_api::batch::POD_FINALIZER;
use drover_core::{
    meta::MetaExt,
    pod::{Phase, PodView},
};

use super::{
    attempts::is_stored,
    item::{Item, OutcomeKind},
    observe::Observed,
};
use crate::model::pod::is_uncounted;

pub(super) enum FinalizerChange<'a> {
    /// The pod was created without the finalizer, for example by the Radix operator that Drover has replaced.
    Add(&'a PodView),
    Remove(&'a PodView),
}

pub(super) fn changes<'a>(observed: &'a Observed, items: &[Item<'a>]) -> Vec<FinalizerChange<'a>> {
    let needed: HashSet<_> = items
        .iter()
        .filter(|item| item.result().is_none())
        .flat_map(|item| item.pods_of_run().filter(|pod| is_needed(item, pod)))
        .map(|pod| pod.name())
        .collect();
    let mut changes = Vec::new();
    for pod in &observed.labelled_pods {
        let needs_finalizer = needed.contains(pod.name());
        match (needs_finalizer, pod.has_finalizer(POD_FINALIZER)) {
            (true, false) if !pod.is_finished() && !pod.is_terminating() => {
                changes.push(FinalizerChange::Add(pod));
            }
            // The Job controller is about to update the pod, and the two writes would conflict.
            (false, true) if pod.is_finished() && is_uncounted(pod) => {}
            (false, true) => changes.push(FinalizerChange::Remove(pod)),
            _ => {}
        }
    }
    changes
}

/// Whether the result of `item`, which is not stored yet, may still depend on `pod`.
fn is_needed<'a>(item: &Item<'a>, pod: &'a PodView) -> bool {
    let outcome = item.outcome_kind();
    if outcome.is_some_and(|kind| kind.is_final() || kind == OutcomeKind::StoringResult) {
        return true;
    }
    let Some(job) = item.current_job() else {
        return outcome == Some(OutcomeKind::RetriesUnknown)
            || (!pod.is_finished() && !pod.is_terminating());
    };
    let may_end_the_job = (outcome.is_none() && job.failure().is_some())
        || (pod.status.phase == Phase::Succeeded && item.disruption(pod).is_none());
    // A pod that is deleted while it runs never counts as a success, so its exit code is not awaited.
    let is_end_known =
        pod.is_finished() || (pod.is_terminating() && item.disruption(pod).is_some());
    !is_end_known || may_end_the_job || !is_stored(item, pod)
}

//! Decides which pods have the finalizer that keeps a pod until the status says how it ended.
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
use crate::model::pod::JobPodExt;

pub(super) enum FinalizerChange<'a> {
    /// The pod was created without the finalizer, as the pods of Radix's operator are.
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
    let change = |pod: &'a PodView| match (
        needed.contains(pod.name()),
        pod.has_finalizer(POD_FINALIZER),
    ) {
        (true, false) if !pod.is_finished() && !pod.is_terminating() => {
            Some(FinalizerChange::Add(pod))
        }
        // The Job controller is about to update the pod, and the two writes would conflict.
        (false, true) if pod.is_finished() && pod.is_uncounted() => None,
        (false, true) => Some(FinalizerChange::Remove(pod)),
        _ => None,
    };
    observed
        .labelled_pods
        .iter()
        .filter_map(|pod| change(pod))
        .collect()
}

/// Whether the result of a job, which is not stored yet, may still depend on `pod`.
fn is_needed(item: &Item<'_>, pod: &PodView) -> bool {
    let outcome = item.outcome_kind();
    if outcome.is_some_and(OutcomeKind::is_final) {
        return true;
    }
    let Some(job) = item.current_job() else {
        return outcome == Some(OutcomeKind::RetriesUnknown)
            || (!pod.is_finished() && !pod.is_terminating());
    };
    let may_end_the_job = (outcome.is_none() && job.failure().is_some())
        || (pod.status.phase == Phase::Succeeded && item.disruption(pod).is_none());
    // A pod that is deleted while it runs counts as disrupted however it exits, so its exit is not awaited.
    let is_end_known =
        pod.is_finished() || (pod.is_terminating() && item.disruption(pod).is_some());
    !is_end_known || may_end_the_job || !is_stored(item, pod)
}

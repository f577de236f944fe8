//! The finalizer that keeps a pod until the batch's status says how it ended.
//!
//! An evicted pod is deleted as soon as it has ended, and nothing on its Job tells of the eviction. Without
//! the finalizer, a controller that was down at that moment would find only a Job that is `Complete`.

use std::{collections::HashSet, sync::Arc};

use drover_core::{meta::MetaExt, pod::Phase};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan, Write};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::{BATCH_LABEL, BATCH_UID_ANNOTATION, POD_FINALIZER, RadixBatch},
    attempts::is_recorded,
    item::Item,
    observe::Observed,
    outcome::OutcomeKind,
    pod::JobPod,
};

/// The finalizers to remove from the batch's pods, and to add to those that started without one.
pub(crate) fn writes(observed: &Observed, items: &[Item<'_>]) -> Vec<Write> {
    let open = items.iter().filter(|item| item.result().is_none());
    let needed: HashSet<_> = open
        .flat_map(|item| item.pods_of_run().filter(|pod| is_needed(item, pod)))
        .map(JobPod::name)
        .collect();
    let write = |pod: &JobPod| match needed.contains(pod.name()) {
        // The Job controller is about to update the pod, and the two writes would conflict.
        false if pod.is_finished() && pod.is_uncounted() => None,
        false => Write::remove_finalizer(pod, POD_FINALIZER),
        true if pod.is_finished() || pod.is_terminating() => None,
        true => add(pod, &observed.batch),
    };
    observed
        .labelled_pods
        .iter()
        .filter_map(|pod| write(pod))
        .collect()
}

/// The batch's UID goes with the finalizer, or another shard would take the pod for abandoned.
fn add(pod: &JobPod, batch: &RadixBatch) -> Option<Write> {
    (!pod.has_finalizer(POD_FINALIZER)).then(|| {
        let finalizers: Vec<_> = pod
            .finalizers()
            .iter()
            .map(String::as_str)
            .chain([POD_FINALIZER])
            .collect();
        let annotations = json!({BATCH_UID_ANNOTATION: batch.uid_str()});
        Write::patch(
            pod,
            json!({"metadata": {"finalizers": finalizers, "annotations": annotations}}),
        )
    })
}

/// Whether a job that has no stored result may still need `pod` to get one.
fn is_needed(item: &Item<'_>, pod: &JobPod) -> bool {
    let outcome = item.outcome.map(|outcome| outcome.kind);
    if matches!(outcome, Some(OutcomeKind::Succeeded | OutcomeKind::Failed)) {
        return true;
    }
    let Some(job) = item.live_job() else {
        return outcome == Some(OutcomeKind::RetriesUnknown)
            || (!pod.is_finished() && !pod.is_terminating());
    };
    let may_end_the_job = (outcome.is_none() && job.failure().is_some())
        || (pod.status.phase == Phase::Succeeded && item.disruption(pod).is_none());
    // A pod that is deleted while it runs is disrupted however it ends, so its end need not be awaited.
    let is_settled = pod.is_finished() || (pod.is_terminating() && item.disruption(pod).is_some());
    !is_settled || may_end_the_job || !is_recorded(item, pod)
}

/// Adds the controller that removes the finalizer from the pods whose batch is gone or is being deleted.
pub(crate) fn register(
    manager: &mut Manager,
    batches: &Cache<RadixBatch>,
    pods: &Cache<JobPod>,
    by_batch: Index<JobPod>,
) {
    let controller = AbandonedPods {
        batches: batches.clone(),
    };
    manager
        .control(pods, controller)
        .wake_on_difference(batches, move |old, new| {
            let is_same =
                |new: &&Arc<RadixBatch>| old.is_some_and(|old| old.uid_str() == new.uid_str());
            let remains = new
                .filter(is_same)
                .is_some_and(|batch| !batch.is_terminating());
            let pods = old
                .filter(|_| !remains)
                .map(|batch| by_batch.get(&**batch, batch.name()));
            pods.iter().flatten().map(|pod| Key::of(&**pod)).collect()
        });
}

struct AbandonedPods {
    batches: Cache<RadixBatch>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Owner {
    /// The controller that serves the batch removes the finalizer. That may be another release.
    Present,
    /// The batch is being deleted.
    Terminating,
    /// The cache does not have the batch.
    Missing,
}

impl Owner {
    /// `batch` is the one whose name is in the pod's label.
    pub(crate) fn of(pod: &JobPod, batch: &RadixBatch) -> Self {
        if pod
            .annotation(BATCH_UID_ANNOTATION)
            .is_some_and(|uid| uid != batch.uid_str())
        {
            Self::Missing
        } else if batch.is_terminating() {
            Self::Terminating
        } else {
            Self::Present
        }
    }
}

impl Controller for AbandonedPods {
    type Object = JobPod;
    type Observed = (Arc<JobPod>, Owner);
    const NAME: &'static str = "radixbatchpod";
    /// A batch that is gone is in no shard.
    const IS_SHARDED: bool = false;

    fn observe(&self, pod: Arc<JobPod>) -> Self::Observed {
        let batch = self.batches.lookup(&Key::beside(
            &*pod,
            pod.label(BATCH_LABEL).unwrap_or_default(),
        ));
        let owner = match batch {
            None => Owner::Missing,
            Some(Ok(batch)) => Owner::of(&pod, &batch),
            Some(Err(_)) => Owner::Present,
        };
        (pod, owner)
    }

    fn decide((pod, owner): &Self::Observed, _: Timestamp) -> Plan {
        let release = || Write::remove_finalizer(&**pod, POD_FINALIZER);
        let batch = pod.label(BATCH_LABEL).filter(|name| !name.is_empty());
        Plan::default().write(
            match (owner, batch.zip(pod.annotation(BATCH_UID_ANNOTATION))) {
                (Owner::Present, _) => None,
                // Another shard's batch may be newer than our cache.
                (Owner::Missing, Some((name, uid))) => {
                    release().map(|write| write.if_gone::<RadixBatch>(name, uid))
                }
                _ => release(),
            },
        )
    }

    fn status(_: &Self::Observed, _: &[Failure], _: Timestamp) -> Option<()> {
        None
    }
}

//! Removes the finalizer `drover.dev/job-result` from the pods whose batch is gone or is being deleted.
//!
//! The finalizer keeps a pod until its batch's status says how the pod ended. The batch reconciler normally
//! removes it, but that reconciler does not run for a deleted batch.

mod decide;
mod observe;
mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use decide::Decision;
use drover_api::batch::{POD_FINALIZER, RadixBatch};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan};
use jiff::Timestamp;
use observe::Observed;

pub(crate) fn register(
    manager: &mut Manager,
    batches: &Cache<RadixBatch>,
    pods: &Cache<PodView>,
    pods_by_batch: Index<PodView>,
) {
    let controller = AbandonedPods {
        batches: batches.clone(),
    };
    manager
        .controller("radixbatchpod", pods)
        .with_predicate(|pod| pod.has_finalizer(POD_FINALIZER))
        // A batch's labels decide which shard it belongs to. A batch that is gone has no labels, so
        // every replica reconciles these pods.
        .unsharded()
        .watches_changes(batches, move |old, new| {
            let Some(old) = old else { return Vec::new() };
            if new.is_some_and(|new| new.uid_str() == old.uid_str() && !new.is_terminating()) {
                return Vec::new();
            }
            let pods = pods_by_batch.get(&**old, old.name());
            pods.iter().map(|pod| Key::of(&**pod)).collect()
        })
        .build(manager, controller);
}

struct AbandonedPods {
    batches: Cache<RadixBatch>,
}

impl Controller for AbandonedPods {
    type Object = PodView;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, pod: Arc<PodView>) -> Observed {
        Observed::new(pod, &self.batches)
    }

    fn decide<'a>(observed: &'a Observed, _: &'a [Failure], _: Timestamp) -> Decision<'a> {
        decide::decide(observed)
    }

    fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(observed, decision)
    }
}

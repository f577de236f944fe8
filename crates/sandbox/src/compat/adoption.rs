//! Takes over the pool pods that the controller of OpenSandbox, the project that defines this API,
//! has assigned to sandboxes. That controller records an assignment only in the sandbox's
//! [`Allocation`] annotations. The sandbox to which a pod is assigned is the pod's holder.

use std::{collections::HashMap, sync::Arc};

use drover_api::sandbox::BatchSandbox;
use drover_core::meta::MetaExt;

use crate::model::{
    allocation::Allocation,
    containers,
    ledger::Ledger,
    pool_pod::{Holder, PoolPod},
};

/// The holder of each pod that only a sandbox's own annotations assign to it, by the name of the
/// pod.
///
/// `sandboxes` are in order of age, each with its allocation if that can be read. If two list a
/// pod, a readable allocation wins over a malformed one, and then the older sandbox wins.
pub(crate) fn holders_by_pod<'a>(
    sandboxes: impl Iterator<Item = (&'a BatchSandbox, Option<&'a Allocation>)>,
    pods: &[Arc<PoolPod>],
    ledger: &Ledger,
) -> HashMap<String, Holder> {
    let unheld: HashMap<_, _> = pods
        .iter()
        .filter(|pod| ledger.holder_of(pod).is_none())
        .map(|pod| (pod.name(), pod))
        .collect();
    let mut adopted = HashMap::new();
    let (readable, malformed): (Vec<_>, Vec<_>) =
        sandboxes.partition(|(_, allocation)| allocation.is_some());
    for (sandbox, allocation) in readable.into_iter().chain(malformed) {
        let listed: Vec<_> = match allocation {
            Some(Allocation { pods, released, .. }) => {
                let kept = pods.iter().filter(|pod| !released.contains(*pod));
                kept.filter_map(|pod| unheld.get(&**pod)).collect()
            }
            None => unheld
                .values()
                .filter(|pod| Allocation::mentions_pod(sandbox, pod))
                .collect(),
        };
        for pod in listed {
            if pod.is_adoptable_by(sandbox.uid_str()) {
                adopted.entry(pod.name().into()).or_insert_with(|| Holder {
                    name: sandbox.name().into(),
                    uid: sandbox.uid_str().into(),
                    restarts: containers::exits(&pod.view),
                });
            }
        }
    }
    adopted
}

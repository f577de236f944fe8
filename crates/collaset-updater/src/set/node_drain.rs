//! Replaces the pods on a drained node, for a CollaSet with `onNodeDrain: Replace`. Meanwhile a
//! [budget](drover_runtime::drain) keeps them from being evicted.

use std::collections::HashSet;

use drover_api::drain::NodeDrainStatus;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::drain::{self, Drain};
use jiff::Timestamp;

use super::{
    inputs::{Desired, Inputs},
    instances::{Instance, Instances},
    pvcs::pvc_volumes,
};
use crate::{model::pod::Pod, reasons};

#[derive(Default)]
pub(super) struct NodeDrain {
    pub(super) status: Option<NodeDrainStatus>,
    /// The number of pods that the set's budget protects.
    pub(super) protected: usize,
    /// When the pods that are being replaced lose their protection.
    pub(super) deadline: Option<Timestamp>,
}

/// Marks the instances whose pods have to move, and labels the pods that must not be evicted.
pub(super) fn sync(instances: &mut Instances, desired: &Desired<'_>) {
    let inputs = desired.inputs;
    let (set, observed) = (inputs.set, inputs.observed);
    let Some(nodes) = &observed.draining_nodes else {
        instances.warnings.extend(
            set.replaces_on_node_drain()
                .then(|| drain::nodes_not_watched("spec.onNodeDrain")),
        );
        return instances
            .iter_mut()
            .for_each(|it| it.set_label(drain::LABEL, None));
    };
    let has_pvc = |pod: &Pod| pvc_volumes(pod).next().is_some();
    if observed.pods.iter().any(|pod| has_pvc(pod)) {
        let message =
            "spec.onNodeDrain has no effect on pods with PVCs, which two pods cannot share";
        instances
            .warnings
            .push(Cause::new(reasons::CANNOT_MOVE, message));
    }
    let drain = ongoing_drain(instances, inputs, nodes);
    let mut outcome = NodeDrain::default();
    for instance in instances.iter_mut() {
        let Some(pod) = instance.active_pod().cloned() else {
            continue;
        };
        let is_movable = !has_pvc(&pod) && !instance.entry.is_surge && !instance.is_surplus;
        let is_on_drained_node = nodes.contains(&pod.view.spec.node_name);
        // Nothing is lost if a pod that does not serve is evicted.
        instance.is_leaving_node = is_movable
            && is_on_drained_node
            && (pod.view.is_ready() || instance.entry.replacement.is_some())
            && drain
                .as_ref()
                .is_some_and(|drain| drain.waits_for(&pod.view, inputs.now));
        if instance.is_leaving_node {
            // The replacement gets the revision that is known to work, so that a failing rollout holds up no drain.
            let is_going_back = desired.updated_is_current && instance.is_in_rollout;
            instance.target = pod.variant.with_revision(if is_going_back {
                &desired.current
            } else {
                &pod.variant.revision
            });
            outcome.deadline = drain.as_ref().map(|drain| drain.deadline);
        }
        // The API server refuses to evict a pod that two budgets select, even after the deadline.
        let has_other_budget = observed.budgets.iter().any(|budget| budget.selects(&pod));
        let is_protected =
            is_movable && (!is_on_drained_node || instance.is_leaving_node) && !has_other_budget;
        instance.set_label(drain::LABEL, is_protected.then(|| set.uid_str()));
        outcome.protected += usize::from(is_protected);
    }
    outcome.status = drain.map(|Drain { start, nodes, .. }| NodeDrainStatus {
        start_time: start,
        nodes,
    });
    instances.node_drain = outcome;
}

/// The drain of those of `nodes` that have pods of the set.
fn ongoing_drain(
    instances: &Instances,
    inputs: &Inputs<'_>,
    nodes: &HashSet<String>,
) -> Option<Drain> {
    let pods = instances.iter().filter_map(Instance::active_pod);
    let affected = Vec::from_iter(
        pods.map(|pod| &pod.view.spec.node_name)
            .filter(|it| nodes.contains(*it)),
    );
    let stored = inputs
        .set
        .status
        .as_ref()
        .and_then(|status| status.node_drain.as_ref());
    let stored = stored.map(|drain| (&drain.start_time, &*drain.nodes));
    let timeout = inputs.set.spec.node_drain_timeout_seconds;
    (!affected.is_empty()).then(|| Drain::new(stored, affected, timeout, inputs.now))
}

//! Decides whether a sandbox with `onNodeDrain: Move` has to leave a node. A move is a pause and a resume, during
//! which a [budget](drover_runtime::drain) keeps the pods from being evicted.

use drover_api::{
    drain::NodeDrainStatus,
    sandbox::{BatchSandbox, NodeDrainPolicy},
};
use drover_core::conditions::Cause;
use drover_runtime::drain::{self, Drain};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{observe::Observed, pause::step::check_mode, pods::SandboxPod};
use crate::{model::pause_state, reasons};

pub(super) fn should_move(sandbox: &BatchSandbox) -> bool {
    sandbox.spec.on_node_drain == Some(NodeDrainPolicy::Move)
}

#[derive(Default)]
pub(super) struct NodeDrain {
    /// Whether the sandbox should have a budget.
    pub(super) is_protected: bool,
    /// Why the sandbox could not be moved. It has no budget then, which would only delay a drain.
    pub(super) problem: Option<Cause>,
    /// The drain of a node that has, or had, one of the pods.
    pub(super) drain: Option<Drain>,
    is_move_due: bool,
}

impl NodeDrain {
    pub(super) fn of(observed: &Observed, now: Timestamp) -> Self {
        let sandbox = &observed.sandbox;
        if !should_move(sandbox) {
            return Self::default();
        }
        let problem = match (
            &observed.inputs.related.draining_nodes,
            check_mode(observed),
        ) {
            (None, _) => Some(drain::nodes_not_watched("spec.onNodeDrain")),
            (_, Err(cause)) => Some(Cause::new(
                reasons::CANNOT_MOVE,
                format!("spec.onNodeDrain has no effect: {}", cause.message),
            )),
            _ => None,
        };
        if problem.is_some() {
            return Self {
                problem,
                ..Self::default()
            };
        }
        let stored = sandbox
            .stored_status()
            .node_drain
            .as_ref()
            .map(|it| (&it.start_time, &*it.nodes));
        let affected = Vec::from_iter(
            observed
                .live_pods()
                .filter(|pod| is_on_drained_node(observed, pod)),
        );
        // The start is kept through the move, so that a pod which comes back to a drained node is recognised.
        let is_ongoing =
            !affected.is_empty() || (stored.is_some() && pause_state::is_in_pause(sandbox));
        let nodes = affected.iter().map(|pod| &pod.spec.node_name);
        let drain = is_ongoing
            .then(|| Drain::new(stored, nodes, sandbox.spec.node_drain_timeout_seconds, now));
        Self {
            is_protected: true,
            problem: None,
            is_move_due: drain
                .as_ref()
                .is_some_and(|drain| affected.iter().any(|pod| drain.waits_for(pod, now))),
            drain,
        }
    }

    /// The start of the drain, if the sandbox should be paused for it.
    pub(super) fn move_due_since(&self) -> Option<&Time> {
        Some(&self.drain.as_ref()?.start).filter(|_| self.is_move_due)
    }

    pub(super) fn status(&self) -> Option<NodeDrainStatus> {
        let Drain { start, nodes, .. } = self.drain.clone()?;
        Some(NodeDrainStatus {
            start_time: start,
            nodes,
        })
    }

    /// When the pods that have yet to be moved lose their protection.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        Some(self.drain.as_ref()?.deadline).filter(|_| self.is_move_due)
    }

    /// Whether the drain of the node of `pod` may go on without waiting for a move.
    pub(super) fn lets_go(&self, observed: &Observed, pod: &SandboxPod, now: Timestamp) -> bool {
        is_on_drained_node(observed, pod)
            && self
                .drain
                .as_ref()
                .is_some_and(|drain| !drain.waits_for(pod, now))
    }
}

fn is_on_drained_node(observed: &Observed, pod: &SandboxPod) -> bool {
    let nodes = observed.inputs.related.draining_nodes.as_ref();
    !pod.is_finished() && nodes.is_some_and(|nodes| nodes.contains(&pod.spec.node_name))
}

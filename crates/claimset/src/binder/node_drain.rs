//! Decides how a CNClaim with `onNodeDrain: Move` leaves a node that is being drained.
//!
//! A move is a migration whose target the controller chooses. The status records the drain, which puts the claim in
//! the queue for an idle pod. The claim binds that pod, and then names it in its spec as a client would. A
//! [budget](drover_runtime::drain) keeps both pods from being evicted until the old one has finished its work.

use drover_api::drain::NodeDrainStatus;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{
    Write,
    drain::{self, Drain},
};
use jiff::Timestamp;

use super::{observe::Observed, render, spec::ValidatedSpec};
use crate::{
    model::{PoolPod, claim::must_move, pod_patch},
    reasons,
};

pub(super) struct NodeDrain<'a> {
    observed: &'a Observed,
    /// The drain of a node that has one of the claim's pods.
    drain: Option<Drain>,
    now: Timestamp,
}

impl<'a> NodeDrain<'a> {
    pub(super) fn of(observed: &'a Observed, now: Timestamp) -> Self {
        let claim = &*observed.claim;
        let affected = observed
            .own_pods()
            .filter(|pod| observed.is_on_drained_node(pod));
        let nodes = Vec::from_iter(affected.map(|pod| &pod.view.spec.node_name));
        let stored = claim.status.as_ref().and_then(|it| it.node_drain.as_ref());
        let stored = stored.map(|it| (&it.start_time, &*it.nodes));
        let timeout = claim.spec.node_drain_timeout_seconds;
        Self {
            observed,
            drain: (!nodes.is_empty()).then(|| Drain::new(stored, nodes, timeout, now)),
            now,
        }
    }

    /// When the pods on the drained nodes lose their protection, if that is still to come.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        Some(self.drain.as_ref()?.deadline).filter(|deadline| *deadline > self.now)
    }

    /// Whether the claim's budget should select `pod`.
    pub(super) fn protects(&self, pod: &PoolPod) -> bool {
        self.observed.drained_nodes.is_some()
            && (!self.observed.is_on_drained_node(pod)
                || self.drain.is_none()
                || self.deadline().is_some())
    }

    /// The next write of a move away from `current`, which is the pod in `spec.podName`.
    pub(super) fn next_write(&self, current: &PoolPod) -> Option<Write> {
        let (observed, claim) = (self.observed, &*self.observed.claim);
        if !must_move(claim) || !observed.is_on_drained_node(current) {
            return None;
        }
        let mut others = observed.held.iter().map(|held| &*held.pod);
        match others.find(|pod| pod.name() != current.name()) {
            Some(target) => (target.view.is_serving() && !observed.is_on_drained_node(target))
                .then(|| render::start_migration(claim, current, target)),
            None => {
                let idle = observed.candidates.first()?;
                let deployment = idle.deployment.as_ref();
                Some(pod_patch::bind(&idle.pod, claim, deployment, [].into()))
            }
        }
    }

    /// Names the old pod again if the new one has ended during a move, so that the claim can choose another.
    pub(super) fn undo_failed_move(&self) -> Option<Write> {
        let observed = self.observed;
        let source = observed.source.as_deref()?;
        let has_failed = observed.named.as_ref().is_none_or(|pod| !pod.is_alive());
        (has_failed && source.is_held_by(&observed.claim) && observed.is_on_drained_node(source))
            .then(|| render::undo_migration(&observed.claim, source))
    }

    /// The cause for the condition `Migrating` while the claim waits for a pod to move to.
    pub(super) fn waiting_cause(&self) -> Option<Cause> {
        let (observed, claim) = (self.observed, &*self.observed.claim);
        self.drain.as_ref()?;
        let node = &claim.spec.node_name;
        let mut message =
            format!("node {node} is being drained, and the claim needs a pod on another node");
        if let Some((shortage, spec)) = observed
            .shortage
            .as_ref()
            .zip(ValidatedSpec::of(claim).ok())
        {
            message += &format!("; {}", shortage.cause(claim, &spec).message);
        }
        Some(Cause::new(reasons::NODE_DRAIN, message))
    }

    /// Why `spec.onNodeDrain` has no effect.
    pub(super) fn problem(&self) -> Option<Cause> {
        let observed = self.observed;
        (observed.claim.moves_on_node_drain() && observed.drained_nodes.is_none())
            .then(|| drain::nodes_not_watched("spec.onNodeDrain"))
    }

    pub(super) fn status(&self) -> Option<NodeDrainStatus> {
        let Drain { start, nodes, .. } = self.drain.clone()?;
        Some(NodeDrainStatus {
            start_time: start,
            nodes,
        })
    }
}

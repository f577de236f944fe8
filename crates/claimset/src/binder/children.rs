//! Decides the writes for a CNClaim's Service, PodDisruptionBudget and Lease, and the pod labels that the Service
//! and the budget select.

use drover_core::meta::MetaExt;
use drover_runtime::{Write, drain, service};

use super::{lease, node_drain::NodeDrain, observe::Observed};
use crate::model::{PoolPod, pod_patch::Labels};

/// The children of a claim that has not ended.
pub(super) struct Children<'a> {
    observed: &'a Observed,
    drain: &'a NodeDrain<'a>,
    /// The pod that the tenant should use.
    serving: Option<&'a PoolPod>,
    budget_write: Option<Write>,
}

impl<'a> Children<'a> {
    pub(super) fn new(
        observed: &'a Observed,
        drain: &'a NodeDrain<'a>,
        serving: Option<&'a PoolPod>,
    ) -> Self {
        let claim = &*observed.claim;
        // The budget counts a pod before the pod gets its label, and until it has lost it. Otherwise the budget
        // would allow an eviction in between.
        let counted = observed
            .own_pods()
            .filter(|pod| drain.protects(pod) || observed.is_protected(pod));
        let pods = match observed.drained_nodes {
            Some(_) => counted.count().max(1),
            None => 0,
        };
        Self {
            budget_write: drain::sync_budget(claim, pods, observed.budget.as_deref()),
            observed,
            drain,
            serving,
        }
    }

    pub(super) fn writes(&self) -> impl Iterator<Item = Write> + use<> {
        let (observed, claim) = (self.observed, &*self.observed.claim);
        let ports = claim.spec.service.as_ref().map(|it| &it.ports);
        let writes = [
            service::sync(claim, ports, observed.service.as_deref()),
            self.budget_write.clone(),
            lease::create(claim).filter(|_| observed.lease.is_none()),
        ];
        writes.into_iter().flatten()
    }

    /// The labels that have to change on `pod`, which is one of the claim's own or is about to be bound.
    pub(super) fn changed_labels(&self, pod: &PoolPod) -> Labels {
        let uid = self.observed.claim.uid_str();
        [
            (service::LABEL, self.gets_traffic(pod).then_some(uid)),
            (drain::LABEL, self.is_in_budget(pod).then_some(uid)),
        ]
        .into_iter()
        .filter(|(key, value)| pod.label(key) != *value)
        .map(|(key, value)| (key.to_owned(), value.map(str::to_owned)))
        .collect()
    }

    /// In a migration, the old pod is in the Service unless the new one is in it and ready.
    fn gets_traffic(&self, pod: &PoolPod) -> bool {
        let claim = &*self.observed.claim;
        let is_selected = |pod: &PoolPod| pod.label(service::LABEL) == Some(claim.uid_str());
        let other = self.serving.filter(|serving| serving.name() != pod.name());
        claim.spec.service.is_some()
            && other.is_none_or(|other| {
                pod.is_held_by(claim) && !(is_selected(other) && other.view.is_ready())
            })
    }

    fn is_in_budget(&self, pod: &PoolPod) -> bool {
        let observed = self.observed;
        let is_counted = self.budget_write.is_none() && pod.is_held_by(&observed.claim);
        let is_first = !observed.own_pods().any(|it| observed.is_protected(it));
        self.drain.protects(pod) && (observed.is_protected(pod) || is_counted || is_first)
    }
}

/// Deletes the Service and the budget of a lost claim. The Lease goes with the claim.
pub(super) fn deletions(observed: &Observed) -> impl Iterator<Item = Write> + use<> {
    let claim = &*observed.claim;
    let writes = [
        service::sync(claim, None::<()>, observed.service.as_deref()),
        drain::sync_budget(claim, 0, observed.budget.as_deref()),
    ];
    writes.into_iter().flatten()
}

//! Maintains a CNClaimSet's number of CNClaims, each of which holds one pod. A claim whose pod is outdated is
//! replaced without dropping below that number.

mod decide;
mod disruption_budget;
mod ids;
mod members;
mod observe;
mod order;
mod plan;
mod readiness;
mod render;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod zones;

use std::sync::Arc;

use decide::Decision;
use drover_api::claimset::{CNClaim, CNClaimSet, keys};
use drover_core::meta::MetaExt;
use drover_runtime::{
    Cache, Controller, Failure, Key, Manager, Plan, StatusUpdate, drain::NodeView,
};
use jiff::Timestamp;
use members::MembersBySet;
use observe::{Observed, Sources, is_adoptable};

use crate::model::{PoolPod, claim};

pub(crate) fn register(
    manager: &mut Manager,
    sets: &Cache<CNClaimSet>,
    claims: &Cache<CNClaim>,
    pods: &Cache<PoolPod>,
    nodes: Option<Cache<NodeView>>,
    has_binder: bool,
) {
    let sources = Sources {
        members: MembersBySet::track(claims, pods),
        orphans: claims.index_if(is_adoptable),
        idle_pods: pods.index_if(PoolPod::is_idle_or_starting),
        nodes,
        binder_shard: has_binder.then(|| manager.shard()),
    };
    let sets_with_selector = sets.index_if(|set| set.spec.selector.is_some());
    // Pods affect only the zones of new claims and the order of deletions, so a pod's change does not enqueue its set.
    manager
        .controller("cnclaimset", sets)
        .owns_if(claims, affects_set)
        .watches(claims, move |claim| {
            let adopters = if is_adoptable(claim) {
                sets_with_selector.all(claim)
            } else {
                Vec::new()
            };
            adopters.into_iter().map(|set| Key::of(&*set))
        })
        .build(manager, SetController(sources));
}

/// Whether an update changes anything that the set reads. A binding updates each claim several times.
fn affects_set(old: &CNClaim, new: &CNClaim) -> bool {
    if old.is_terminating() {
        return old.has_finalizer(claim::FINALIZER) != new.has_finalizer(claim::FINALIZER);
    }
    new.is_terminating()
        || old.status != new.status
        || old.label(keys::INSTANCE_ID_LABEL) != new.label(keys::INSTANCE_ID_LABEL)
        || old.spec.source_pod.is_some() != new.spec.source_pod.is_some()
        || old.accepts_outdated_pod() != new.accepts_outdated_pod()
}

struct SetController(Sources);

impl Controller for SetController {
    type Object = CNClaimSet;
    type Observed = Observed;
    type Decision<'a> = Decision<'a>;

    fn observe(&self, set: Arc<CNClaimSet>) -> Observed {
        observe::observe(set, &self.0)
    }

    fn decide<'a>(observed: &'a Observed, failures: &'a [Failure], now: Timestamp) -> Decision<'a> {
        decide::decide(observed, failures, now)
    }

    fn plan(_: &Observed, decision: &Decision<'_>) -> Plan {
        plan::plan(decision)
    }

    fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNClaimSet> {
        status::update(observed, decision)
    }
}

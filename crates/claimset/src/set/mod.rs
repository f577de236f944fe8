//! Keeps a set's number of claims, and replaces outdated ones without dropping below it.

mod decide;
mod observe;
mod order;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan};
use jiff::Timestamp;
use observe::{Member, Observed, is_adoptable};

use crate::{
    api::{CNClaim, CNClaimSet, CNClaimSetStatus},
    pod::PoolPod,
};

pub(crate) fn register(
    manager: &mut Manager,
    sets: &Cache<CNClaimSet>,
    claims: &Cache<CNClaim>,
    pods: &Cache<PoolPod>,
) {
    let controller = ClaimSets {
        claims: claims.index_by_controller(),
        orphans: claims.index(|claim| is_adoptable(claim).then_some("")),
        pods: pods.clone(),
    };
    let adopters = sets.index(|set| set.spec.selector.as_ref().map(|_| ""));
    // Pods only rank the claims to delete, so a change of one is no reason for a pass.
    manager.control(sets, controller).wake_controller_of(claims).wake_on(claims, move |claim| {
        let sets = if is_adoptable(claim) { adopters.all(claim) } else { Vec::new() };
        sets.iter().map(|set| Key::of(&**set)).collect()
    });
}

struct ClaimSets {
    claims: Index<CNClaim>,
    orphans: Index<CNClaim>,
    pods: Cache<PoolPod>,
}

impl Controller for ClaimSets {
    type Object = CNClaimSet;
    type Observed = Observed;
    const NAME: &'static str = "cnclaimset";

    fn observe(&self, set: Arc<CNClaimSet>) -> Observed {
        let with_pod = |claim: Arc<CNClaim>| Member {
            pod: self.pods.get(&Key::beside(&*claim, claim.bound_pod().unwrap_or(&claim.spec.pod_name))),
            claim,
        };
        let members = self.claims.get(&*set, set.id()).into_iter().map(with_pod).collect();
        Observed::new(set.clone(), members, self.orphans.all(&*set))
    }

    fn decide(observed: &Observed, _now: Timestamp) -> Plan {
        decide::plan(observed)
    }

    fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<CNClaimSetStatus> {
        status::status(observed, failures, now)
    }

    fn is_milestone(old: &CNClaimSetStatus, new: &CNClaimSetStatus) -> bool {
        !conditions::same_verdicts(&old.conditions, &new.conditions)
    }
}

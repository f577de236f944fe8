//! Keeps a set's number of claims, and replaces outdated ones without dropping below it.

mod budget;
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
use kube::core::Selector;
use observe::{Member, Observed, is_adoptable};

use crate::{
    api::{CNClaim, CNClaimSet, CNClaimSetStatus, keys},
    binder::FINALIZER,
    pod::PoolPod,
};

pub(crate) fn register(
    manager: &mut Manager,
    sets: &Cache<CNClaimSet>,
    claims: &Cache<CNClaim>,
    pods: &Cache<PoolPod>,
    has_binder: bool,
) {
    let controller = ClaimSets {
        claims: claims.index_by_controller(),
        orphans: claims.index(|claim| is_adoptable(claim).then_some("")),
        pods: pods.clone(),
        binder: has_binder.then(|| manager.shard()),
    };
    let adopters = sets.index(|set| set.spec.selector.as_ref().map(|_| ""));
    let queue = manager.control(sets, controller);
    let sets = sets.clone();
    // Pods only rank the claims to delete, so a change of one is no reason for a pass.
    queue
        .wake_on_difference(claims, move |old, new| {
            let [old, new] = [old, new].map(|claim| claim.map(Arc::as_ref));
            let owners = old
                .into_iter()
                .chain(new)
                .filter_map(|claim| Some(Key::beside(claim, &claim.set()?.name)));
            let is_ending = |set: &Key| sets.get(set).is_some_and(|set| set.is_terminating());
            let [had_pod, has_pod] =
                [old, new].map(|claim| claim.is_some_and(|it| it.has_finalizer(FINALIZER)));
            owners
                .filter(|set| gist(old) != gist(new) || (had_pod && !has_pod) || is_ending(set))
                .collect()
        })
        .wake_on(claims, move |claim| {
            let sets = if is_adoptable(claim) {
                adopters.all(claim)
            } else {
                Vec::new()
            };
            sets.iter().map(|set| Key::of(&**set)).collect()
        });
}

/// What a set that stays reads of a claim. A pass looks at all claims, and a binding changes each often.
fn gist(claim: Option<&CNClaim>) -> Option<impl PartialEq> {
    let claim = claim.filter(|claim| !claim.is_terminating())?;
    let identity = (
        claim.uid_str(),
        claim.controller(),
        claim.label(keys::INSTANCE_ID),
    );
    Some((
        identity,
        claim.spec.source_pod.is_some(),
        claim.accepts_outdated_pod(),
        &claim.status,
    ))
}

struct ClaimSets {
    claims: Index<CNClaim>,
    orphans: Index<CNClaim>,
    pods: Cache<PoolPod>,
    binder: Option<Selector>,
}

impl Controller for ClaimSets {
    type Object = CNClaimSet;
    type Observed = Observed;
    const NAME: &'static str = "cnclaimset";

    fn observe(&self, set: Arc<CNClaimSet>) -> Observed {
        let claims = self.claims.get(&*set, set.uid_str());
        let members = claims
            .into_iter()
            .map(|claim| Member { claim, pod: None })
            .collect();
        let mut observed = Observed::new(set.clone(), members, self.orphans.all(&*set));
        observed.binder.clone_from(&self.binder);
        if self.binder.is_some() {
            observed.counted_pod = observed.owned.iter().find_map(|Member { claim, .. }| {
                let pod = self.pods.get(&Key::beside(&*set, claim.bound_pod()?))?;
                budget::is_counted(&pod, claim).then_some(pod)
            });
        }
        if observed.surplus_count() > 0 || !observed.lost.is_empty() {
            for Member { claim, pod } in &mut observed.owned {
                *pod = self.pods.get(&Key::beside(
                    &*set,
                    claim.bound_pod().unwrap_or(&claim.spec.pod_name),
                ));
            }
        }
        observed
    }

    fn decide(observed: &Observed, _now: Timestamp) -> Plan {
        decide::plan(observed)
    }

    fn status(
        observed: &Observed,
        failures: &[Failure],
        now: Timestamp,
    ) -> Option<CNClaimSetStatus> {
        status::status(observed, failures, now)
    }

    fn add_details(observed: &Observed, status: &mut CNClaimSetStatus) {
        status.claims = status::bindings(observed);
    }

    fn is_milestone(old: &CNClaimSetStatus, new: &CNClaimSetStatus) -> bool {
        !conditions::same_verdicts(&old.conditions, &new.conditions)
    }
}

//! Keeps a set's number of claims, and replaces outdated ones without dropping below it.

mod decide;
mod observe;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_core::{conditions, meta::MetaExt, pod::PodView};
use drover_runtime::{Cache, Controller, Failure, Index, Key, Manager, Plan};
use jiff::Timestamp;
use observe::{Member, Observed};

use crate::api::{CNClaim, CNClaimSet, CNClaimSetStatus};

pub(crate) fn register(
    manager: &mut Manager,
    sets: &Cache<CNClaimSet>,
    claims: &Cache<CNClaim>,
    pods: &Cache<PodView>,
) {
    // Pods only rank the claims to delete, so a change of one is no reason for a pass.
    manager
        .control(sets, ClaimSets { claims: claims.index_by_controller(), pods: pods.clone() })
        .wake_controller_of(claims);
}

struct ClaimSets {
    claims: Index<CNClaim>,
    pods: Cache<PodView>,
}

impl Controller for ClaimSets {
    type Object = CNClaimSet;
    type Observed = Observed;
    const NAME: &'static str = "cnclaimset";

    fn observe(&self, set: Arc<CNClaimSet>) -> Observed {
        let with_pod = |claim: Arc<CNClaim>| Member {
            pod: self.pods.get(&Key::beside(&*claim, &claim.spec.pod_name)),
            claim,
        };
        let members = self.claims.get(&*set, set.id()).into_iter().map(with_pod).collect();
        Observed::new(set, members)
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

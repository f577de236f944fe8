//! Spreads the pods of a CNClaimSet with `spec.spreadOverZones`. The set chooses a zone for each new CNClaim, and the
//! claim prefers a pod in that zone.

use std::{collections::BTreeMap, iter::from_fn, sync::Arc};

use drover_api::claimset::ClaimPhase;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::observe::Observed;
use crate::model::PoolPod;

/// A pod that no claim holds, and its zone.
pub(super) struct IdlePodInZone {
    pub(super) pod: Arc<PoolPod>,
    pub(super) zone: String,
}

#[derive(Default)]
struct ZoneCounts {
    claims: usize,
    /// The idle pods that no pending claim is expected to take.
    idle_pods: usize,
}

/// The zones for the next claims, which accept the pods that `selector` matches. Each is the zone with the fewest
/// claims, among those that have an idle pod left if there are any. Outdated claims do not count, because they are
/// about to be replaced.
pub(super) fn for_new_claims<'a>(
    observed: &'a Observed,
    selector: &Selector,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let mut zones = BTreeMap::<&str, ZoneCounts>::new();
    for idle in &observed.idle_pods {
        if selector.matches(idle.pod.labels()) {
            zones.entry(&idle.zone).or_default().idle_pods += 1;
        }
    }
    let replicas = observed.members.active.values();
    for replica in replicas.take_while(|_| observed.spreads_over_zones()) {
        let Some(zone) = &replica.zone else { continue };
        let counts = zones.entry(zone).or_default();
        counts.claims += usize::from(replica.claim.phase() != ClaimPhase::Outdated);
        counts.idle_pods = counts
            .idle_pods
            .saturating_sub(replica.pod.is_none().into());
    }
    from_fn(move || {
        let (zone, counts) = zones
            .iter_mut()
            .min_by_key(|(_, it)| (it.idle_pods == 0, it.claims))?;
        counts.claims += 1;
        counts.idle_pods = counts.idle_pods.saturating_sub(1);
        Some(*zone)
    })
}

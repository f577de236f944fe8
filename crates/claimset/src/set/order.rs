//! The order in which a CNClaimSet deletes its CNClaims.

use std::{
    cmp::{Ordering, Reverse},
    collections::HashMap,
};

use drover_api::claimset::ClaimPhase;
use drover_core::{meta::MetaExt, pod};

use super::members::Replica;

/// Sorts `replicas` so that the first is deleted first. Among claims that are otherwise equally useful, those of the
/// zone that has the most come first.
pub(super) fn sort(replicas: &mut Vec<&Replica>) {
    replicas.sort_by(|a, b| compare(a, b));
    let mut counts = HashMap::new();
    let mut ranked = Vec::new();
    for replica in replicas.drain(..).rev() {
        let kept_in_zone = replica.zone.as_ref().map(|zone| {
            let count = counts.entry(zone).or_insert(0_usize);
            *count += 1;
            let is_ready = replica.pod.as_ref().is_some_and(|pod| pod.view.is_ready());
            (is_ready, Reverse(*count))
        });
        ranked.push(((rank(replica), kept_in_zone), replica));
    }
    ranked.reverse();
    ranked.sort_by_key(|(key, _)| *key);
    replicas.extend(ranked.into_iter().map(|(_, replica)| replica));
}

/// The lesser claim is deleted first. The name breaks a tie, so the order is total.
pub(super) fn compare(a: &Replica, b: &Replica) -> Ordering {
    let by_pod_or_age = || match (&a.pod, &b.pod) {
        (Some(a), Some(b)) => pod::compare(pod::DELETION_ORDER, &a.view, &b.view),
        _ => {
            let [a, b] = [a, b].map(|replica| &replica.claim.metadata.creation_timestamp);
            b.cmp(a)
        }
    };
    rank(a)
        .cmp(&rank(b))
        .then_with(by_pod_or_age)
        .then_with(|| a.claim.name().cmp(b.claim.name()))
}

/// The criteria that come first: whether the pod is alive, the phase, and whether the claim is migrating.
fn rank(replica: &Replica) -> (Option<bool>, u8, bool) {
    let phase = match replica.claim.phase() {
        ClaimPhase::Pending => 0,
        ClaimPhase::Lost => 1,
        ClaimPhase::Outdated => 2,
        ClaimPhase::Bound => 3,
    };
    // The pod's state comes before the phase, because the claim's status may not report a lost pod yet.
    let is_alive = replica.pod.as_ref().map(|pod| pod.is_alive());
    (is_alive, phase, replica.is_migrating())
}

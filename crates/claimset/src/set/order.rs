//! Which claims a set gives up first.

use std::cmp::Ordering;

use drover_core::{meta::MetaExt, pod};

use super::observe::Member;
use crate::api::ClaimPhase;

/// The lesser claim is deleted first. The name breaks a tie, so the order is total.
pub(super) fn compare(a: &Member, b: &Member) -> Ordering {
    let by_pod_or_age = || match (&a.pod, &b.pod) {
        (Some(a), Some(b)) => pod::compare(pod::DELETION_ORDER, &a.view, &b.view),
        _ => b
            .claim
            .metadata
            .creation_timestamp
            .cmp(&a.claim.metadata.creation_timestamp),
    };
    rank(a)
        .cmp(&rank(b))
        .then_with(by_pod_or_age)
        .then_with(|| a.claim.name().cmp(b.claim.name()))
}

fn rank(member: &Member) -> (Option<bool>, u8, bool) {
    let phase = match member.claim.phase() {
        ClaimPhase::Pending => 0,
        ClaimPhase::Lost => 1,
        ClaimPhase::Outdated => 2,
        ClaimPhase::Bound => 3,
    };
    // The binder may not have stored yet that a claim is lost.
    (
        member.pod.as_ref().map(|pod| pod.is_alive()),
        phase,
        member.is_migrating(),
    )
}

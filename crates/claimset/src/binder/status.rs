//! What a claim says of itself.

use drover_core::{
    conditions::{Editor, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::Failure;
use jiff::Timestamp;

use super::{
    observe::{Observed, Standing, pod_gone},
    pool_pod,
};
use crate::api::{Binding, CNClaim, CNClaimStatus, ClaimPhase};

pub(super) fn status(observed: &Observed, failures: &[Failure], now: Timestamp) -> Option<CNClaimStatus> {
    let claim = &*observed.claim;
    if claim.is_terminating() {
        return None;
    }
    let mut status = claim.status.clone().unwrap_or_default();
    let (phase, readiness) = match &observed.standing {
        Standing::Foreign => return None,
        Standing::Holds(pod) if claim.spec.pod_name == pod.name() => {
            record_binding(&mut status.binding, claim, now);
            let phase = if pool_pod::is_outdated(pod) { ClaimPhase::Outdated } else { ClaimPhase::Bound };
            (phase, Readiness::done(&format!("{phase:?}"), format!("bound to pod {}", pod.name())))
        }
        Standing::Holds(pod) | Standing::MayTake(pod) => {
            (ClaimPhase::Pending, Readiness::working("Binding", format!("binding to pod {}", pod.name())))
        }
        Standing::Waits(cause) => (ClaimPhase::Pending, Readiness::Working(cause.clone())),
        Standing::Expects(deadline) if *deadline > now => {
            (ClaimPhase::Pending, Readiness::Working(pod_gone(claim)))
        }
        Standing::Expects(_) => (ClaimPhase::Lost, Readiness::Stalled(pod_gone(claim))),
        Standing::Lost(cause) => (ClaimPhase::Lost, Readiness::Stalled(cause.clone())),
        Standing::Refused(cause) => (claim.phase(), Readiness::Stalled(cause.clone())),
    };
    status.observed_generation = claim.metadata.generation;
    status.binding.phase = Some(phase);
    let failure = Failure::readiness(failures).filter(|_| phase != ClaimPhase::Lost);
    Editor::standard(&mut status.conditions, claim.metadata.generation, now)
        .readiness(&failure.unwrap_or(readiness));
    Some(status)
}

fn record_binding(binding: &mut Binding, claim: &CNClaim, now: Timestamp) {
    let store = &mut binding.store;
    if store.pod_name != claim.spec.pod_name {
        store.pod_name.clone_from(&claim.spec.pod_name);
        store.bound_time = Some(stored_time(now));
    }
    store.labels.clone_from(&claim.spec.cn_labels);
    store.labels.sort_by(|a, b| a.key.cmp(&b.key));
    binding.bound_time.get_or_insert_with(|| stored_time(now));
}

//! What a set says of itself.

use drover_core::{
    conditions::{Editor, Readiness},
    meta::MetaExt,
};
use drover_runtime::{
    Failure,
    spec::{count_i32, json_size},
};
use jiff::Timestamp;

use super::observe::{Goal, Observed};
use crate::api::{Binding, CNClaimSetStatus, keys};

/// The part of a 512 KiB status that the list of claims may take.
const ROOM_FOR_CLAIMS: usize = 480 * 1024;

/// Without the [`bindings`].
pub(super) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<CNClaimSetStatus> {
    let set = &*observed.set;
    if set.is_terminating() {
        return None;
    }
    let readiness = match &observed.goal {
        Err(cause) => Readiness::Stalled(cause.clone()),
        Ok(goal) => (goal.fault().cloned().map(Readiness::Stalled))
            .or_else(|| Failure::readiness(failures))
            .unwrap_or_else(|| readiness(observed, goal)),
    };
    let mut conditions = set
        .status
        .as_ref()
        .map(|status| status.conditions.clone())
        .unwrap_or_default();
    Editor::standard(&mut conditions, set.metadata.generation, now).readiness(&readiness);
    Some(CNClaimSetStatus {
        observed_generation: set.metadata.generation,
        replicas: count_i32(&observed.owned),
        ready_replicas: count_i32(0..observed.ready),
        updated_replicas: Some(count_i32(0..observed.updated)),
        claims: Vec::new(),
        label_selector: format!("{}={},{}=Bound", keys::SET_NAME, set.name(), keys::PHASE),
        pod_selector: String::new(),
        conditions,
    })
}

pub(super) fn bindings(observed: &Observed) -> Vec<Binding> {
    let all = observed.owned.iter().map(|member| {
        member
            .claim
            .status
            .as_ref()
            .map(|status| status.binding.clone())
    });
    let mut used = 0;
    let fits = |binding: &Binding| {
        used += json_size(binding) + 1;
        used <= ROOM_FOR_CLAIMS
    };
    all.map(Option::unwrap_or_default)
        .take_while(fits)
        .collect()
}

fn readiness(observed: &Observed, goal: &Goal) -> Readiness {
    let (ready, updated, replicas) = (observed.ready, observed.updated, goal.replicas);
    let troubled = |holds_pod: bool| {
        observed
            .owned
            .iter()
            .filter(|member| member.claim.is_ready() == holds_pod)
            .find_map(|member| {
                let why = member
                    .claim
                    .ready_condition()
                    .filter(|ready| !ready.is_true())?;
                Some(format!("claim {}: {}", member.claim.name(), why.message))
            })
    };
    let waiting = troubled(false)
        .or_else(|| troubled(true))
        .map(|why| format!("; {why}"))
        .unwrap_or_default();
    if ready < replicas {
        Readiness::working(
            "ClaimsPending",
            format!("{ready} of {replicas} claims are bound{waiting}"),
        )
    } else if let Some(moving) = observed
        .surplus()
        .into_iter()
        .find(|member| member.is_migrating())
    {
        let message = format!(
            "claim {} is to be deleted once its move has ended",
            moving.claim.name()
        );
        Readiness::working("AwaitingMigration", message)
    } else if updated < replicas {
        Readiness::working(
            "RollingOut",
            format!("{updated} of {replicas} claims hold current pods{waiting}"),
        )
    } else if observed.owned.len() > replicas {
        Readiness::working("ScalingIn", "surplus claims are being deleted")
    } else if let Some(why) = troubled(true) {
        Readiness::working("ClaimsNotReady", why)
    } else {
        Readiness::done(
            "ClaimsBound",
            format!("{ready} of {replicas} claims are bound"),
        )
    }
}

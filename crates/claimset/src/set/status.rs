//! Turns the decision about a CNClaimSet into its status.

use drover_api::claimset::{Binding, CNClaimSet, CNClaimSetStatus, keys};
use drover_core::{
    conditions::{Cause, Editor, RECONCILING},
    meta::MetaExt,
};
use drover_runtime::{
    StatusUpdate,
    drain::{NODES_NOT_WATCHED, nodes_not_watched},
    spec::{OBJECT_SIZE_LIMIT, count_i32, json_size},
};

use super::{decide::Decision, members::Members, observe::Observed};
use crate::{model::phase, reasons};

/// The maximum size of `status.claims` in bytes of JSON, however small the rest of the object is.
const CLAIMS_SIZE_LIMIT: usize = 480 * 1024;
/// The bytes that are left for the counts and conditions of the status.
const OTHER_FIELDS_SIZE: usize = 32 * 1024;

/// `status.claims` takes time for each claim, so it is filled in only when the status is due.
pub(super) fn update(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNClaimSet> {
    let Some(status) = without_claims(observed, decision) else {
        return StatusUpdate::skip();
    };
    let (set, members) = (observed.set.clone(), observed.members.clone());
    StatusUpdate::debounced_with(status, move |status: &mut CNClaimSetStatus| {
        status.claims = bindings(&members, &set)
    })
}

pub(super) fn without_claims(
    observed: &Observed,
    decision: &Decision<'_>,
) -> Option<CNClaimSetStatus> {
    let (set, readiness) = (&*observed.set, decision.readiness.as_ref()?);
    let stored = set.status.as_ref();
    let mut conditions = stored.map_or(Vec::new(), |status| status.conditions.clone());
    let mut editor = Editor::standard(&mut conditions, set.metadata.generation, decision.now);
    editor.readiness(readiness);
    let paused = Cause::new(reasons::PAUSED, "spec.paused is true");
    editor.set_while(reasons::PAUSED, set.spec.paused.then_some(&paused));
    if readiness.cause().reason == reasons::PAUSED {
        editor.remove(RECONCILING);
    }
    let lacks_nodes = set.spec.spread_over_zones && !observed.are_nodes_watched;
    let lacks_nodes = lacks_nodes.then(|| nodes_not_watched("spec.spreadOverZones"));
    editor.set_while(NODES_NOT_WATCHED, lacks_nodes.as_ref());
    let of_set = format!("{}={}", keys::SET_NAME_LABEL, set.name());
    Some(CNClaimSetStatus {
        observed_generation: set.metadata.generation,
        replicas: count_i32(0..observed.members.active.len()),
        ready_replicas: count_i32(0..observed.members.bound),
        updated_replicas: Some(count_i32(0..observed.members.updated)),
        claims: Vec::new(),
        label_selector: format!("{of_set},{}={}", keys::PHASE_LABEL, phase::BOUND),
        pod_selector: String::new(),
        conditions,
    })
}

/// The bytes that `status.claims` can take without making the whole object too large to store.
fn room_for_claims(set: &CNClaimSet) -> usize {
    let used = json_size(&set.metadata) + json_size(&set.spec) + OTHER_FIELDS_SIZE;
    CLAIMS_SIZE_LIMIT.min(OBJECT_SIZE_LIMIT.saturating_sub(used))
}

/// The state of as many claims as fit into the status.
pub(super) fn bindings(members: &Members, set: &CNClaimSet) -> Vec<Binding> {
    let (empty, room) = (Binding::default(), room_for_claims(set));
    let (mut bindings, mut used, mut size) = (Vec::new(), 0, 0);
    for replica in members.active.values() {
        let status = replica.claim.status.as_ref();
        let binding = status.map_or(&empty, |status| &status.binding);
        // All pending claims have the same `Binding`, so a binding that equals the previous one is
        // not measured again.
        if bindings.last() != Some(binding) {
            size = json_size(binding) + ",".len();
        }
        used += size;
        if used > room {
            break;
        }
        bindings.push(binding.clone());
    }
    bindings
}

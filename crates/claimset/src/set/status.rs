//! Turns the decision about a CNClaimSet into its status.

use drover_api::claimset::{Binding, CNClaimSet, CNClaimSetStatus, keys};
use drover_core::{
    conditions::{Cause, Editor, RECONCILING},
    meta::MetaExt,
};
use drover_runtime::{
    drain::{NODES_NOT_WATCHED, nodes_not_watched},
    spec::{OBJECT_SIZE_LIMIT, count_i32, json_size},
};

use super::{decide::Decision, observe::Observed};
use crate::{model::phase, reasons};

/// The maximum size of `status.claims` in bytes of JSON, however small the rest of the object is.
const CLAIMS_SIZE_LIMIT: usize = 480 * 1024;
/// The bytes that are left for the counts and conditions of the status.
const OTHER_FIELDS_SIZE: usize = 32 * 1024;

pub(super) fn status(observed: &Observed, decision: &Decision<'_>) -> Option<CNClaimSetStatus> {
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
        replicas: count_i32(0..observed.active.len()),
        ready_replicas: count_i32(0..observed.bound),
        updated_replicas: Some(count_i32(0..observed.updated)),
        claims: bindings(observed, room_for_claims(set)),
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

/// The state of as many claims as fit into `room` bytes. The cost is bounded by `room`, however large the
/// set is.
fn bindings(observed: &Observed, room: usize) -> Vec<Binding> {
    let empty = Binding::default();
    let (mut bindings, mut used, mut size) = (Vec::new(), 0, 0);
    for claim in observed.active_claims() {
        let status = claim.status.as_ref();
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

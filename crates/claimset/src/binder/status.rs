//! Turns the decision about a CNClaim into its status.

use drover_api::claimset::{Binding, CNClaim, ClaimPhase, Migration, Store};
use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{StatusUpdate, spec::json_size};

use super::{decide::Decision, readiness::StatusChange, state::SourceState};
use crate::{model::claim::SPEC_SIZE_LIMIT, reasons};

const MIGRATING: &str = "Migrating";

pub(super) fn status(claim: &CNClaim, decision: &Decision<'_>) -> StatusUpdate<CNClaim> {
    let generation = claim.metadata.generation;
    let mut status = claim.status.clone().unwrap_or_default();
    status.observed_generation = generation;
    let mut conditions = Editor::standard(&mut status.conditions, generation, decision.now);
    let binding = &mut status.binding;
    binding.pod_ip.clear();
    binding.migrate = None;
    match &decision.status_change {
        StatusChange::Unchanged => return StatusUpdate::skip(),
        StatusChange::Lost(cause) => {
            binding.phase = Some(ClaimPhase::Lost);
            conditions.readiness(&Readiness::Stalled(cause.clone()));
            conditions.remove(MIGRATING);
        }
        StatusChange::Active(readiness) => {
            record_binding(binding, claim, decision);
            conditions.readiness(readiness);
            conditions.set_while(MIGRATING, record_migration(binding, decision).as_ref());
        }
    }
    // The release of a pod, the end of a migration and the queue of pending claims all wait for the stored
    // status.
    StatusUpdate::immediate(status)
}

/// Reports the work that is left on the pod from which the claim is migrating. Returns the cause for the
/// condition `Migrating`, or `None` if there is no migration.
fn record_migration(binding: &mut Binding, decision: &Decision<'_>) -> Option<Cause> {
    let (reason, pod, state) = match decision.source.as_ref()? {
        SourceState::Held(pod) => (reasons::SOURCE_HELD, pod, "has not been released yet"),
        SourceState::Draining(pod, work) => {
            let source = work.clone();
            binding.migrate = Some(Migration { source });
            (reasons::SOURCE_DRAINING, pod, "is draining")
        }
        SourceState::Done => return None,
    };
    Some(Cause::new(reason, format!("pod {} {state}", pod.name())))
}

/// Reports the phase and the pod. `status.store` is the API's name for the bound pod.
fn record_binding(binding: &mut Binding, claim: &CNClaim, decision: &Decision<'_>) {
    let Some(serving) = decision.serving else {
        (binding.phase, binding.store) = (Some(ClaimPhase::Pending), Store::default());
        return;
    };
    let (pod, now) = (&*serving.pod, stored_time(decision.now));
    if binding.store.pod_name != pod.name() {
        binding.store = Store::default();
        binding.store.pod_name = pod.name().to_owned();
    }
    binding.phase = Some(if serving.is_outdated {
        ClaimPhase::Outdated
    } else {
        ClaimPhase::Bound
    });
    binding.pod_ip.clone_from(&pod.view.status.pod_ip);
    binding.bound_time.get_or_insert(now.clone());
    binding.store.bound_time.get_or_insert(now);
    // A bound claim keeps its pod while its spec is invalid, so the labels may be over the size limit.
    if json_size(&claim.spec.cn_labels) <= SPEC_SIZE_LIMIT {
        binding.store.labels.clone_from(&claim.spec.cn_labels);
        binding.store.labels.sort_by(|a, b| a.key.cmp(&b.key));
    }
}

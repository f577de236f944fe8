//! Turns the binder's decision into the claim's status.

use drover_api::claimset::{Binding, CNClaim, ClaimPhase, Migration, Store};
use drover_core::{
    conditions::{Cause, Editor, Readiness, stored_time},
    meta::MetaExt,
};
use drover_runtime::{StatusUpdate, spec::json_size};
use jiff::Timestamp;

use super::{decide::Decision, observe::HeldPod, readiness::Report, state::SourceState};
use crate::{model::claim::SPEC_SIZE_LIMIT, reasons};

const MIGRATING: &str = "Migrating";

pub(super) fn status(claim: &CNClaim, decision: &Decision<'_>) -> StatusUpdate<CNClaim> {
    let mut status = claim.status.clone().unwrap_or_default();
    status.observed_generation = claim.metadata.generation;
    let binding = &mut status.binding;
    binding.pod_ip.clear();
    binding.migrate = None;
    let (readiness, source) = match &decision.report {
        Report::Unchanged => return StatusUpdate::skip(),
        Report::Lost(cause) => {
            binding.phase = Some(ClaimPhase::Lost);
            (Readiness::Stalled(cause.clone()), None)
        }
        Report::Active(readiness) => {
            match decision.serving {
                Some(serving) => record_binding(binding, claim, serving, decision.now),
                None => {
                    (binding.phase, binding.store) = (Some(ClaimPhase::Pending), Store::default())
                }
            }
            (readiness.clone(), decision.source.as_ref())
        }
    };
    let migrating = match source {
        Some(SourceState::Held(pod)) => Some(Cause::new(
            reasons::SOURCE_HELD,
            format!("pod {} has not been released yet", pod.name()),
        )),
        Some(SourceState::Draining(pod, work)) => {
            binding.migrate = Some(Migration {
                source: work.clone(),
            });
            Some(Cause::new(
                reasons::SOURCE_DRAINING,
                format!("pod {} is draining", pod.name()),
            ))
        }
        Some(SourceState::Done) | None => None,
    };
    let mut conditions = Editor::standard(
        &mut status.conditions,
        claim.metadata.generation,
        decision.now,
    );
    conditions.readiness(&readiness);
    conditions.set_while(MIGRATING, migrating.as_ref());
    // The release of a pod, the end of a migration and the pending queue all wait for the stored status.
    StatusUpdate::immediate(status)
}

fn record_binding(binding: &mut Binding, claim: &CNClaim, serving: &HeldPod, now: Timestamp) {
    let pod = &*serving.pod;
    if binding.store.pod_name != pod.name() {
        binding.store = Store {
            pod_name: pod.name().to_owned(),
            ..Store::default()
        };
    }
    binding.phase = Some(if serving.is_outdated() {
        ClaimPhase::Outdated
    } else {
        ClaimPhase::Bound
    });
    binding.pod_ip.clone_from(&pod.view.status.pod_ip);
    binding.bound_time.get_or_insert(stored_time(now));
    binding.store.bound_time.get_or_insert(stored_time(now));
    // A bound claim keeps its pod while its spec is invalid, so the labels may be over the size limit.
    if json_size(&claim.spec.cn_labels) <= SPEC_SIZE_LIMIT {
        binding.store.labels.clone_from(&claim.spec.cn_labels);
        binding.store.labels.sort_by(|a, b| a.key.cmp(&b.key));
    }
}

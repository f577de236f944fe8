//! The status of a PodTransitionRule.

use drover_core::{
    conditions::{Editor, stored_time},
    meta::MetaExt,
};
use drover_runtime::StatusUpdate;

use super::{decide::Decision, observe::Observed};
use crate::api::PodTransitionRule;

pub(super) fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<PodTransitionRule> {
    let object = &*observed.object;
    if object.is_terminating() {
        return StatusUpdate::skip();
    }
    let mut status = object.status.clone().unwrap_or_default();
    let generation = object.metadata.generation;
    status.observed_generation = generation;
    status.update_time = Some(stored_time(decision.now));
    status.targets.clone_from(&decision.targets);
    status.details.clone_from(&decision.results);
    status.rule_states.clone_from(&decision.rule_states);
    Editor::standard(&mut status.conditions, generation, decision.now)
        .readiness(&decision.readiness);
    let update = if decision.has_new_pass {
        StatusUpdate::immediate(status)
    } else {
        StatusUpdate::debounced(status)
    };
    update.ignoring_field("updateTime")
}

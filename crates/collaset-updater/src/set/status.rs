//! Turns a CollaSet's decision into its status.

use drover_core::conditions::{Cause, Editor, RECONCILING};
use drover_runtime::StatusUpdate;

use super::{decide::Decision, observe::Observed};
use crate::{
    api::{CollaSet, CollaSetStatus},
    reasons,
};

pub(super) fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<CollaSet> {
    let (set, generation) = (&*observed.set, observed.set.metadata.generation);
    let mut status = decision.progress.clone();
    let mut conditions = Editor::standard(&mut status.conditions, generation, decision.now);
    if let Some(errors) = &decision.write_errors {
        for (type_, success_reason, error) in [
            (reasons::SCALE, reasons::SCALED, &errors.scale),
            (reasons::UPDATE, reasons::UPDATED, &errors.update),
        ] {
            let success = Cause::new(success_reason, "");
            conditions.set(type_, error.is_none(), error.as_ref().unwrap_or(&success));
        }
    }
    conditions.readiness(&decision.readiness);
    let paused = set
        .spec
        .paused
        .then(|| Cause::new(reasons::PAUSED, "spec.paused is true"));
    conditions.set_while(reasons::PAUSED, paused.as_ref());
    match &decision.teardown {
        Some(teardown) => {
            conditions.set(reasons::TERMINATING, teardown.is_complete, &teardown.cause)
        }
        None if set.spec.paused => conditions.remove(RECONCILING),
        None => {}
    }
    // A new `updatedRevision` is stored at once. The PodDecoration controller reads it, and the set
    // falls back to it if its next template is invalid. The set acts on `rollout` and `nodeDrain`.
    let decisions = |status: &CollaSetStatus| {
        let rollout = status
            .rollout
            .clone()
            .map(|it| (it.step, it.hold_start_time, it.failure));
        (rollout, status.node_drain.clone())
    };
    let is_stored = |old: &CollaSetStatus| decisions(old) == decisions(&status);
    if status.updated_revision == set.updated_revision()
        && set.status.as_ref().is_none_or(is_stored)
    {
        StatusUpdate::debounced(status)
    } else {
        StatusUpdate::immediate(status)
    }
}

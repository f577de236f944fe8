//! Turns a set's decision into its status.

use drover_core::conditions::{Cause, Editor, RECONCILING};
use drover_runtime::StatusUpdate;

use super::{decide::Decision, observe::Observed};
use crate::{api::CollaSet, reasons};

pub(super) fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<CollaSet> {
    let set = &*observed.set;
    let mut status = decision.progress.clone();
    let mut conditions = Editor::standard(
        &mut status.conditions,
        set.metadata.generation,
        decision.now,
    );
    if let Some(errors) = &decision.write_errors {
        for (type_, success, error) in [
            (reasons::SCALE, reasons::SCALED, &errors.scale),
            (reasons::UPDATE, reasons::UPDATED, &errors.update),
        ] {
            conditions.set(
                type_,
                error.is_none(),
                error.as_ref().unwrap_or(&Cause::new(success, "")),
            );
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
    // Decorations, and the set itself if its next template is invalid, read the stored revision.
    if status.updated_revision == set.updated_revision() {
        StatusUpdate::debounced(status)
    } else {
        StatusUpdate::immediate(status)
    }
}

//! The status of a PodDecoration.

use drover_core::conditions::Editor;
use drover_runtime::StatusUpdate;

use super::{decide::Decision, observe::Observed};
use crate::api::PodDecoration;

pub(super) fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<PodDecoration> {
    let decoration = &*observed.decoration;
    let mut status = decision.status.clone();
    let generation = decoration.metadata.generation;
    Editor::standard(&mut status.conditions, generation, decision.now)
        .readiness(&decision.readiness);
    // The controller for CollaSets reads the two revisions from the stored status.
    let has_same_revisions = decoration.status.as_ref().is_some_and(|old| {
        old.current_revision == status.current_revision
            && old.updated_revision == status.updated_revision
    });
    if has_same_revisions {
        StatusUpdate::debounced(status)
    } else {
        StatusUpdate::immediate(status)
    }
}

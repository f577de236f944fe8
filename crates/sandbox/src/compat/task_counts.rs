//! Task outcomes for a sandbox whose tasks ended under OpenSandbox's controller.

use crate::model::state::TaskOutcome;

/// OpenSandbox's controller stores only counts. These outcomes stand in for the tasks whose pods it
/// has released.
pub(crate) fn outcomes([_, succeeded, failed]: [i32; 3]) -> impl Iterator<Item = TaskOutcome> {
    let failure = TaskOutcome {
        code: 1,
        message: "its true code and index were not stored".into(),
        ..TaskOutcome::default()
    };
    (0..succeeded)
        .map(|_| TaskOutcome::default())
        .chain((0..failed).map(move |_| failure.clone()))
}

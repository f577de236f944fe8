//! The outcomes of the tasks, which are commands in a sandbox's pods, that ended under the
//! controller of OpenSandbox, the project that defines this API.

use crate::model::state::TaskOutcome;

/// OpenSandbox's controller stores only counts. These outcomes stand in for the tasks whose pods it
/// has given back to their pool or deleted.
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

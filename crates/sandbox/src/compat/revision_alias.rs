//! Keeps the revision that the controller of OpenSandbox, the project that defines this API, has
//! given to a pool's template. That controller hashes templates differently, so a takeover would
//! otherwise replace every idle pod.

use drover_api::sandbox::Pool;
use drover_core::conditions::{self, STALLED};
use drover_runtime::spec::INVALID_SPEC;

use crate::model::ledger::RevisionAlias;

/// The revision of the current template, and the alias to store in the pool's annotation.
///
/// `ours` is Drover's hash of the template, or `None` if the template is invalid.
pub(crate) fn resolve(
    pool: &Pool,
    ours: Option<String>,
    alias: Option<&RevisionAlias>,
) -> (String, Option<RevisionAlias>) {
    let stored = pool.status.as_ref().filter(|it| !it.revision.is_empty());
    let Some(ours) = ours else {
        let revision = stored.map(|status| status.revision.clone());
        return (revision.unwrap_or_default(), alias.cloned());
    };
    // OpenSandbox has no `snapshotRef`, and with one the revision can change while the spec does not.
    if pool.spec.snapshot_ref.is_some() {
        return (ours, None);
    }
    // The revision in a status that reports an invalid spec may be that of an earlier template.
    let current = stored.filter(|status| {
        let stalled = conditions::find_true(&status.conditions, STALLED);
        status.observed_generation == pool.metadata.generation
            && stalled.is_none_or(|it| it.reason != INVALID_SPEC)
    });
    let alias = match current {
        Some(status) => (status.revision != ours).then(|| RevisionAlias {
            ours: ours.clone(),
            theirs: status.revision.clone(),
        }),
        None => alias.filter(|alias| alias.ours == ours).cloned(),
    };
    let revision = alias.as_ref().map_or(ours, |alias| alias.theirs.clone());
    (revision, alias)
}

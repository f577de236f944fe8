//! What KusionStack, the Go project that defines this API, leaves on a PodTransitionRule.

use drover_runtime::Write;

use crate::api::{PodTransitionRule, keys::PROTECTED_FINALIZER};

/// The write that removes KusionStack's finalizer, if `object` has it. KusionStack adds the
/// finalizer to clean up pod annotations, which Drover does not write.
pub(crate) fn finalizer_removal(object: &PodTransitionRule) -> Option<Write> {
    Write::remove_finalizer(object, PROTECTED_FINALIZER)
}

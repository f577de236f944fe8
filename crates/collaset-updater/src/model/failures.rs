//! Tells which failed writes call for a fallback.

use drover_runtime::{Failure, FailureReason, Write};

/// The API server's refusal of `write`. A full quota does not count, because waiting can end it.
pub(crate) fn refusal<'a>(write: &Write, failures: &'a [Failure]) -> Option<&'a Failure> {
    write.failure(failures).filter(|failure| {
        failure.reason.is_refusal() && failure.reason != FailureReason::QuotaExceeded
    })
}

/// Whether the create `write` has failed because another object has the name.
pub(crate) fn is_name_taken(write: &Write, failures: &[Failure]) -> bool {
    write
        .failure(failures)
        .is_some_and(|failure| failure.reason == FailureReason::NameTaken)
}

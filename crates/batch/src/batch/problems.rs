//! Says what keeps a batch as a whole from making progress.
//!
//! A lower-case *job* is an item of a batch's `spec.jobs`, and a *Job* is the Kubernetes object that runs it.

use drover_core::conditions::{Cause, Readiness};
use drover_runtime::{Failure, UNKNOWN_FIELD, spec::LIMIT_EXCEEDED};

use super::{
    holds,
    item::{Item, OutcomeKind},
    observe::Observed,
    refusal::{InvalidPart, invalid_part},
    start::{self, Start, Starts},
};
use crate::{inputs::Blocked, reasons};

pub(super) fn why_batch_is_blocked(
    observed: &Observed,
    starts: &Starts<'_>,
    failures: &[Failure],
) -> Option<Cause> {
    if let Err(cause) = observed.validate() {
        return Some(cause);
    }
    if let Some(Err(Blocked::Waiting(cause))) = &starts.template {
        return Some(cause.clone());
    }
    let is_reading = |start: &Start<'_>| matches!(start, Start::Blocked(Blocked::Reading));
    match start::unknown_field(failures) {
        // No create is sent while inputs are being read, so nothing new is known about the template.
        None if starts.all().any(is_reading) => observed.reported_unknown_field(),
        cause => cause.cloned(),
    }
}

/// The most severe hold, if every unfinished job is held. Until then the batch is still making progress.
pub(super) fn hold_on_all(items: &[Item<'_>], starts: &Starts<'_>) -> Option<Readiness> {
    let unfinished = items
        .iter()
        .filter(|item| item.result().is_none() || item.next_run().is_some());
    let is_ending = |item: &&Item<'_>| item.outcome_kind().is_some_and(OutcomeKind::is_final);
    let holds = unfinished
        .filter(|item| !is_ending(item))
        .map(|item| match starts.of(item) {
            Some(Start::Held(hold)) => Some(hold.clone()),
            _ => None,
        });
    holds::most_severe(holds.collect::<Option<Vec<_>>>()?.into_iter())
}

/// The name of the first job that waits for an input, and the reason.
pub(super) fn first_missing_input<'s>(
    items: &'s [Item<'_>],
    starts: &'s Starts<'_>,
) -> Option<(&'s str, &'s Cause)> {
    items.iter().find_map(|item| match starts.of(item)? {
        Start::Blocked(Blocked::Waiting(cause)) => Some((&*item.spec.name, cause)),
        _ => None,
    })
}

/// A blocked batch is stalled, unless the `cause` may end without an edit of the batch.
pub(super) fn readiness_when_blocked(observed: &Observed, cause: Cause) -> Readiness {
    match &*cause.reason {
        // The RadixDeployment, or an object that it needs, may be about to be created.
        reasons::INVALID_DEPLOYMENT_REFERENCE => Readiness::Working(cause),
        UNKNOWN_FIELD | LIMIT_EXCEEDED | reasons::INVALID_ITEMS => Readiness::Stalled(cause),
        _ if observed.spec.is_ok() => Readiness::Working(cause),
        _ => Readiness::Stalled(cause),
    }
}

/// What the failed writes mean for the batch. A failure that needs an edit of the batch takes
/// precedence.
pub(super) fn readiness_after_failures(
    items: &[Item<'_>],
    starts: &Starts<'_>,
    failures: &[Failure],
) -> Option<Readiness> {
    let of_failure = |failure: &Failure| {
        let item = items.iter().find(|item| item.child_name == failure.name);
        let part = item.and_then(|item| invalid_part(item, failure));
        match (part, item.and_then(|item| starts.of(item))) {
            // The job fails, and the batch continues.
            (Some(InvalidPart::Job), Some(_)) => None,
            (Some(_), _) => Some(Readiness::Stalled(failure.cause.clone())),
            (None, _) => Some(Readiness::Working(failure.cause.clone())),
        }
    };
    holds::most_severe(failures.iter().filter_map(of_failure))
}

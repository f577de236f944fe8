//! Removes the annotations by which users approve a step, abort a rollout or retry it.
//!
//! A request is removed once the status has stored its effect. Otherwise it would apply again in a later rollout
//! of the same revision.

use drover_core::meta::MetaExt;
use drover_runtime::Write;

use crate::{
    api::{CollaSet, MAX_STEPS, keys},
    reasons,
};

/// The write that removes the next request which has been carried out, or which can have no effect.
pub(in crate::set) fn removal(set: &CollaSet) -> Option<Write> {
    let is_observed = set.status.as_ref()?.observed_generation == set.metadata.generation;
    let revision = Some(set.updated_revision()).filter(|_| is_observed)?;
    let (stored, is_rolling_out) = (set.rollout_of(revision), revision != set.current_revision());
    let has_failed = stored.is_some_and(|rollout| rollout.failure.is_some());
    let approval = stored
        .filter(|_| !has_failed)
        .map(|it| keys::approval(revision, it.step));
    // For each request, the only value that is still waiting for its effect.
    let pending = [
        (
            keys::ABORT_ANNOTATION,
            (is_rolling_out && !has_failed).then_some(revision),
        ),
        (keys::RETRY_ANNOTATION, has_failed.then_some(revision)),
        (keys::APPROVE_ANNOTATION, approval.as_deref()),
    ];
    pending.into_iter().find_map(|(key, pending)| {
        let value = set.annotation(key).filter(|value| Some(*value) != pending)?;
        let write = Write::annotate(set, key, None).tagged("request");
        let was_carried_out = match key {
            keys::APPROVE_ANNOTATION => {
                let mut earlier_steps = 1..stored.map_or(i32::MAX, |it| it.step).min(MAX_STEPS as i32 + 1);
                earlier_steps.any(|step| value == keys::approval(revision, step))
            }
            _ => value == revision && is_rolling_out,
        };
        Some(if was_carried_out {
            write
        } else {
            let message = format!("The annotation {key}={value} does not match the current state of revision {revision}");
            write.with_warning(reasons::REQUEST_IGNORED, message)
        })
    })
}

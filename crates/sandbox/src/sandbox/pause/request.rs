//! Tells a request to pause or resume from another edit of the spec, such as a renewal.
//!
//! A request is a change of `spec.pause`. A client retries one by removing the field and setting it
//! again, which the controller may see only as a higher generation of the same spec.

use drover_api::sandbox::BatchSandbox;
use drover_core::conditions;
use serde_json::json;

use crate::{
    model::{
        hash::template_hash,
        state::{PauseRequest, StateAnnotation},
    },
    reasons::PAUSE_FAILED,
};

/// The record to store, or `None` for a sandbox that has never had `spec.pause`.
pub(in crate::sandbox) fn record(
    sandbox: &BatchSandbox,
    stored_state: &StateAnnotation,
) -> Option<PauseRequest> {
    let (pause, generation) = (sandbox.spec.pause, sandbox.metadata.generation.unwrap_or(0));
    match &stored_state.pause {
        None if pause.is_none() => return None,
        Some(stored) if stored.generation == generation => return Some(stored.clone()),
        _ => {}
    }
    // The spec's JSON has whole seconds only.
    let expiry = json!(
        sandbox
            .spec
            .expire_time
            .as_ref()
            .map(|time| time.0.to_string())
    );
    // Serializing fails for a template that is nested too deeply to parse.
    let spec = serde_json::to_value(&sandbox.spec).ok();
    let spec_hash = template_hash(spec.as_ref(), Some(&expiry));
    let has_failed = sandbox
        .status
        .as_ref()
        .is_some_and(|it| conditions::is_true(&it.conditions, PAUSE_FAILED));
    let since = match &stored_state.pause {
        Some(stored) if stored.pause != pause => generation,
        Some(stored)
            if stored.spec_hash == spec_hash
                && generation > stored.generation.saturating_add(1) =>
        {
            generation
        }
        Some(stored) => stored.since,
        None if has_failed && pause == Some(true) => answered(sandbox),
        None => generation,
    };
    Some(PauseRequest {
        pause,
        since,
        generation,
        spec_hash,
    })
}

/// The request that the status has not answered yet: `true` to pause, and `false` to resume.
pub(in crate::sandbox) fn open(
    sandbox: &BatchSandbox,
    record: Option<&PauseRequest>,
) -> Option<bool> {
    record
        .filter(|record| record.since > answered(sandbox))?
        .pause
}

fn answered(sandbox: &BatchSandbox) -> i64 {
    sandbox
        .status
        .as_ref()
        .and_then(|status| status.pause_observed_generation)
        .unwrap_or(0)
}

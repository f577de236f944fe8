//! Distinguishes a pause or resume request from other spec edits, such as a later `expireTime`.
//!
//! A request is a change of `spec.pause`. A client retries a request by removing the field and
//! setting it again, which the controller may see only as a higher generation of the same spec.

use serde_json::json;

use crate::{
    model::{
        hash::template_hash,
        state::{PauseRequest, StateAnnotation},
    },
    reasons::PAUSE_FAILED,
    sandbox::{node_drain, spec::ParsedSandbox},
};

/// The latest pause or resume request, to store in the sandbox's state annotation. It is `None` for a
/// sandbox that has never had `spec.pause`, and that the controller does not pause by itself.
pub(in crate::sandbox) fn latest(
    sandbox: &ParsedSandbox,
    stored_state: &StateAnnotation,
) -> Option<PauseRequest> {
    let (pause, generation) = (sandbox.spec.pause, sandbox.metadata.generation.unwrap_or(0));
    // The failure of such a pause must not be taken for the answer to a later request.
    let may_pause_itself = sandbox.spec.idle_policy.is_some() || node_drain::should_move(sandbox);
    match &stored_state.pause {
        None if pause.is_none() && !may_pause_itself => return None,
        Some(stored) if stored.generation == generation => return Some(stored.clone()),
        _ => {}
    }
    // `expireTime` is hashed separately, because the spec's JSON drops fractions of a second.
    let expiry = sandbox.spec.expire_time.as_ref();
    let expiry = json!(expiry.map(|time| time.0.to_string()));
    // A template that is nested too deeply cannot be converted. Only `expireTime` is hashed then.
    let spec = serde_json::to_value(&sandbox.spec).ok();
    let spec_hash = template_hash(spec.as_ref(), Some(&expiry));
    let has_failed = sandbox.condition(PAUSE_FAILED).is_some();
    let requested_at_generation = match &stored_state.pause {
        Some(stored) if stored.pause != pause => generation,
        // If the spec is unchanged after two or more generations, the client has removed
        // `spec.pause` and set it again.
        Some(stored)
            if stored.spec_hash == spec_hash
                && generation > stored.generation.saturating_add(1) =>
        {
            generation
        }
        Some(stored) => stored.since,
        // The pause failed before any request was stored. It counts as handled, so it is not retried.
        None if has_failed && pause == Some(true) => observed_generation(sandbox),
        None => generation,
    };
    Some(PauseRequest {
        pause,
        since: requested_at_generation,
        generation,
        spec_hash,
    })
}

/// The request that is newer than `status.pauseObservedGeneration`: `true` to pause, `false` to resume.
pub(in crate::sandbox) fn pending(
    sandbox: &ParsedSandbox,
    request: Option<&PauseRequest>,
) -> Option<bool> {
    request
        .filter(|it| it.since > observed_generation(sandbox))?
        .pause
}

fn observed_generation(sandbox: &ParsedSandbox) -> i64 {
    sandbox
        .stored_status()
        .pause_observed_generation
        .unwrap_or(0)
}

//! Decides when a CNClaim ends because of its own spec, and when a lost claim is deleted.

use drover_api::claimset::CNClaim;
use drover_core::conditions::Cause;
use drover_runtime::deadline::after;
use jiff::{SignedDuration, Timestamp};

use super::observe::Observed;
use crate::{
    model::claim::{first_bound_at, has_ready_reason},
    reasons,
};

const DEFAULT_TTL_SECONDS: i32 = 3600;

/// Why the claim has to end now.
pub(super) fn cause(observed: &Observed, now: Timestamp) -> Option<Cause> {
    let spec = &observed.claim.spec;
    let (reason, message) = if let Some(time) = spec.expire_time.as_ref().filter(|it| it.0 <= now) {
        (reasons::EXPIRED, format!("the claim expired at {}", time.0))
    } else if wait_deadline(observed).is_some_and(|deadline| deadline <= now) {
        let seconds = spec.wait_timeout_seconds.unwrap_or_default();
        let mut message = format!("the claim got no pod within {seconds} s");
        if let Some(ready) = observed.claim.ready_condition() {
            message += &format!(": {}", ready.message);
        }
        (reasons::WAIT_TIMED_OUT, message)
    } else if observed.has_lease_expired {
        let seconds = observed.renewal.as_ref()?.duration.as_secs();
        let message = format!("the claim's Lease was not renewed for {seconds} s");
        (reasons::LEASE_EXPIRED, message)
    } else {
        return None;
    };
    Some(Cause::new(reason, message))
}

/// When the claim ends if nothing changes. The end of its Lease is not known in advance.
pub(super) fn deadline(observed: &Observed) -> Option<Timestamp> {
    let expire_time = observed.claim.spec.expire_time.as_ref().map(|it| it.0);
    expire_time.into_iter().chain(wait_deadline(observed)).min()
}

fn wait_deadline(observed: &Observed) -> Option<Timestamp> {
    let claim = &*observed.claim;
    if first_bound_at(claim).is_some() || !observed.held.is_empty() {
        return None;
    }
    // The time of the creation is truncated to whole seconds, and the claim must not end early.
    let seconds = i64::from(claim.spec.wait_timeout_seconds?) + 1;
    after(
        &claim.metadata.creation_timestamp,
        SignedDuration::from_secs(seconds),
    )
}

/// Whether the stored status has a reason that [`cause`] returns.
pub(super) fn has_expired(claim: &CNClaim) -> bool {
    [
        reasons::EXPIRED,
        reasons::LEASE_EXPIRED,
        reasons::WAIT_TIMED_OUT,
    ]
    .iter()
    .any(|reason| has_ready_reason(claim, reason))
}

/// When a lost claim is deleted. Only a claim whose spec lets it end is deleted by default.
pub(super) fn deletion_time(claim: &CNClaim) -> Option<Timestamp> {
    let spec = &claim.spec;
    let can_expire = spec.expire_time.is_some()
        || spec.lease_duration_seconds.is_some()
        || spec.wait_timeout_seconds.is_some();
    let ttl = spec.ttl_seconds_after_lost;
    let seconds = ttl.or(can_expire.then_some(DEFAULT_TTL_SECONDS))?;
    after(
        &claim.status.as_ref()?.lost_time,
        SignedDuration::from_secs(seconds.into()),
    )
}

//! Explains why a pooled sandbox lacks pods. A wait is reported only if no grant is imminent,
//! because a grant takes less time than a status write.

use drover_api::sandbox::{BatchSandbox, Pool};
use drover_core::{conditions::Cause, meta::MetaExt};
use jiff::{SignedDuration, Timestamp};

use super::assessment::Assessment;
use crate::reasons;

/// How long a pool that has available pods may take to grant them.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

/// What a pool's status means to a sandbox that lacks pods.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum PoolAvailability {
    Missing,
    /// The pool is at `poolMax`, and all its pods are held.
    Exhausted,
    Starting,
    Available,
}

impl PoolAvailability {
    pub(super) fn of(pool: Option<&Pool>) -> Self {
        let Some(pool) = pool.filter(|pool| !pool.is_terminating()) else {
            return Self::Missing;
        };
        match pool
            .status
            .as_ref()
            .map_or((0, 0), |status| (status.available, status.allocated))
        {
            (1.., _) => Self::Available,
            (_, allocated) if allocated >= pool.spec.capacity_spec.pool_max => Self::Exhausted,
            _ => Self::Starting,
        }
    }
}

/// Whether the stored status suggests that a sandbox lacks pods.
pub(super) fn may_wait(sandbox: &BatchSandbox) -> bool {
    sandbox
        .status
        .as_ref()
        .is_none_or(|status| status.allocated < sandbox.spec.replicas)
}

pub(super) struct Wait {
    pub(super) cause: Cause,
    /// Whether no pod is on its way, so that a client may as well look elsewhere.
    pub(super) is_blocked: bool,
    pub(super) is_pool_missing: bool,
}

fn shortfall(assessed: &Assessment<'_>) -> usize {
    let may_wait = assessed.allocated.is_some()
        && assessed.spec_error.is_none()
        && assessed.sandbox.wants_pods();
    if may_wait {
        assessed
            .wanted()
            .saturating_sub(assessed.active_pods().count())
    } else {
        0
    }
}

/// The time from which the wait is reported, if it is not reported yet.
pub(super) fn reported_from(assessed: &Assessment<'_>, now: Timestamp) -> Option<Timestamp> {
    let availability = PoolAvailability::of(assessed.allocated.as_ref()?.pool.as_deref());
    let is_new = assessed.sandbox.stored_phase().is_none() && assessed.pods.is_empty();
    let end = assessed
        .sandbox
        .metadata
        .creation_timestamp
        .as_ref()?
        .0
        .checked_add(GRACE)
        .ok()?;
    (shortfall(assessed) > 0 && availability == PoolAvailability::Available && is_new && end > now)
        .then_some(end)
}

pub(super) fn cause(assessed: &Assessment<'_>, now: Timestamp) -> Option<Wait> {
    if shortfall(assessed) == 0 || reported_from(assessed, now).is_some() {
        return None;
    }
    let allocated = assessed.allocated.as_ref()?;
    let (pool, lack) = (assessed.sandbox.pool(), shortfall(assessed));
    let availability = PoolAvailability::of(allocated.pool.as_deref());
    let cause = match (&assessed.assignment, availability) {
        (Some(Ok(_)), _) => return None,
        (Some(Err(cause)), _) => cause.clone(),
        (None, PoolAvailability::Missing) => Cause::new(
            reasons::POOL_NOT_FOUND,
            format!("there is no pool {pool:?} in this namespace"),
        ),
        (None, PoolAvailability::Exhausted) => Cause::new(
            reasons::POOL_EXHAUSTED,
            format!(
                "pool {pool:?} has reached its poolMax, and all its pods are in use; {lack} more are needed"
            ),
        ),
        (None, _) => Cause::new(
            reasons::WAITING_FOR_POOL,
            format!("waiting for {lack} more ready pods from pool {pool:?}"),
        ),
    };
    Some(Wait {
        cause,
        is_blocked: matches!(
            availability,
            PoolAvailability::Missing | PoolAvailability::Exhausted
        ),
        is_pool_missing: availability == PoolAvailability::Missing,
    })
}

//! Why a pooled sandbox lacks pods. That is told only once the wait is real, since a grant takes less
//! time than a status write.

use drover_core::{conditions::Cause, meta::MetaExt};
use jiff::{SignedDuration, Timestamp};

use super::observe::Observed;
use crate::api::{BatchSandbox, Pool};

/// How long a pool that has pods to spare may take to grant them.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

/// What a pool's status means to a sandbox that lacks pods.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Supply {
    Missing,
    /// All the pods that it may have are held.
    Exhausted,
    Starting,
    Available,
}

impl Supply {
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

/// Whether, by its status, a sandbox may lack pods.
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
    pub(super) needs_a_person: bool,
}

fn shortfall(observed: &Observed) -> usize {
    let may_wait =
        observed.holdings.is_some() && observed.fault.is_none() && observed.sandbox.wants_pods();
    if may_wait {
        observed.wanted().saturating_sub(observed.members().count())
    } else {
        0
    }
}

/// When a wait that cannot be explained yet will have to be.
pub(super) fn becomes_real(observed: &Observed, now: Timestamp) -> Option<Timestamp> {
    let supply = Supply::of(observed.holdings.as_ref()?.pool.as_deref());
    let is_new = observed.sandbox.stored_phase().is_none() && observed.pods.is_empty();
    let end = observed
        .sandbox
        .metadata
        .creation_timestamp
        .as_ref()?
        .0
        .checked_add(GRACE)
        .ok()?;
    (shortfall(observed) > 0 && supply == Supply::Available && is_new && end > now).then_some(end)
}

pub(super) fn cause(observed: &Observed, now: Timestamp) -> Option<Wait> {
    let holdings = observed
        .holdings
        .as_ref()
        .filter(|_| shortfall(observed) > 0 && becomes_real(observed, now).is_none())?;
    let (pool, lack) = (observed.sandbox.pool(), shortfall(observed));
    let supply = Supply::of(holdings.pool.as_deref());
    let cause = match (&observed.assignment, supply) {
        (Some(Ok(_)), _) => return None,
        (Some(Err(cause)), _) => cause.clone(),
        (None, Supply::Missing) => Cause::new(
            "PoolNotFound",
            format!("there is no pool {pool:?} in this namespace"),
        ),
        (None, Supply::Exhausted) => Cause::new(
            "PoolExhausted",
            format!(
                "pool {pool:?} has reached its poolMax, and all its pods are in use; {lack} more are needed"
            ),
        ),
        (None, _) => Cause::new(
            "WaitingForPool",
            format!("waiting for {lack} more ready pods from pool {pool:?}"),
        ),
    };
    Some(Wait {
        cause,
        is_blocked: matches!(supply, Supply::Missing | Supply::Exhausted),
        needs_a_person: supply == Supply::Missing,
    })
}

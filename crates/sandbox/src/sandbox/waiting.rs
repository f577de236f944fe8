//! Explains why a sandbox has not got all its pods from its Pool. A wait is reported only if the
//! Pool is not about to assign the pods, because a grant takes less time than a status write.

use drover_api::sandbox::Pool;
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FailureReason};
use jiff::{SignedDuration, Timestamp};

use super::assessment::Assessment;
use crate::reasons;

/// How long a Pool that has available pods may take to assign them to a new sandbox.
const GRACE_PERIOD: SignedDuration = SignedDuration::from_secs(10);

/// What a Pool's status means to a sandbox that lacks pods.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum PoolAvailability {
    /// The Pool does not exist, or is being deleted.
    Missing,
    /// The Pool is at `poolMax`, and all its pods are in use.
    Exhausted,
    /// The Pool has no ready pod to spare yet.
    Starting,
    Available,
}

impl PoolAvailability {
    pub(super) fn of(pool: Option<&Pool>) -> Self {
        let Some(pool) = pool.filter(|pool| !pool.is_terminating()) else {
            return Self::Missing;
        };
        let counts = pool.status.as_ref().map(|it| (it.available, it.allocated));
        match counts.unwrap_or_default() {
            (1.., _) => Self::Available,
            (_, allocated) if allocated >= pool.spec.capacity_spec.pool_max => Self::Exhausted,
            _ => Self::Starting,
        }
    }
}

/// A wait for pods that is worth reporting.
pub(super) struct PoolWait {
    pub(super) cause: Cause,
    pub(super) availability: PoolAvailability,
}

impl PoolWait {
    pub(super) fn of(assessed: &Assessment<'_>, now: Timestamp) -> Option<Self> {
        let (pool, missing) = (assessed.sandbox.pool(), missing_pods(assessed));
        if missing == 0 || grace_period_end(assessed, now).is_some() {
            return None;
        }
        let availability = PoolAvailability::of(assessed.pool.as_deref());
        let cause = match (&assessed.assignment, availability) {
            (Some(assignment), _) => assignment.clone().err()?,
            (None, PoolAvailability::Missing) => {
                let message = format!("there is no pool {pool:?} in this namespace");
                Cause::new(reasons::POOL_NOT_FOUND, message)
            }
            (None, PoolAvailability::Exhausted) => {
                let message = format!(
                    "pool {pool:?} has reached its poolMax, and all its pods are in use; {missing} more are needed"
                );
                Cause::new(reasons::POOL_EXHAUSTED, message)
            }
            (None, _) => {
                let message = format!("waiting for {missing} more ready pods from pool {pool:?}");
                Cause::new(reasons::WAITING_FOR_POOL, message)
            }
        };
        Some(Self {
            cause,
            availability,
        })
    }

    /// Whether no pod is on its way, so that a client may as well try another Pool.
    pub(super) fn is_pool_missing_or_exhausted(&self) -> bool {
        [PoolAvailability::Missing, PoolAvailability::Exhausted].contains(&self.availability)
    }
}

/// Says that the pods of finished tasks fill the Pool or the quota that the other tasks wait for. The sandbox is
/// stalled if those pods are all that the Pool may have.
pub(super) fn held_by_finished_tasks(
    assessed: &Assessment<'_>,
    wait: Option<&PoolWait>,
    failures: &[Failure],
) -> Option<Readiness> {
    let is_kept = |index| {
        assessed
            .tasks
            .outcomes
            .get(index)
            .is_some_and(|it| !it.is_pod_released())
    };
    let held = assessed
        .live_pods()
        .filter(|pod| is_kept(&pod.index))
        .count();
    let quota = failures
        .iter()
        .find(|it| it.kind == "Pod" && it.reason == FailureReason::QuotaExceeded);
    let exhausted = wait.filter(|it| it.availability == PoolAvailability::Exhausted);
    let limit = exhausted
        .map(|it| &it.cause)
        .or(quota.map(|it| &it.cause))
        .filter(|_| held > 0)?;
    let message = format!(
        "tasks that have ended keep their pods ({held}), while other tasks wait for one ({}); set spec.maxParallel, \
         which releases each pod when its task has ended; {}",
        assessed.tasks.pending, limit.message
    );
    let cause = Cause::new(reasons::PODS_HELD_BY_FINISHED_TASKS, message);
    let pool_max = assessed
        .pool
        .as_ref()
        .and_then(|it| usize::try_from(it.spec.capacity_spec.pool_max).ok());
    Some(match pool_max {
        Some(max) if held >= max => Readiness::Stalled(cause),
        _ => Readiness::Working(cause),
    })
}

fn missing_pods(assessed: &Assessment<'_>) -> usize {
    let sandbox = &assessed.sandbox;
    if !sandbox.is_pooled() || !sandbox.wants_pods() || assessed.spec_error.is_some() {
        return 0;
    }
    let held = assessed.active_pods().count();
    assessed.wanted_pods().saturating_sub(held)
}

/// When a new sandbox's wait will be reported, if the [`GRACE_PERIOD`] is still running.
pub(super) fn grace_period_end(assessed: &Assessment<'_>, now: Timestamp) -> Option<Timestamp> {
    let availability = PoolAvailability::of(assessed.pool.as_deref());
    let is_new = assessed.sandbox.stored_phase().is_none() && assessed.pods.is_empty();
    let created = assessed.sandbox.metadata.creation_timestamp.as_ref()?;
    let end = created.0.checked_add(GRACE_PERIOD).ok()?;
    let expects_pods = availability == PoolAvailability::Available && missing_pods(assessed) > 0;
    (is_new && expects_pods && end > now).then_some(end)
}

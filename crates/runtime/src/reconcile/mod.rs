//! The reconcile loop: which object is looked at when, and what one pass does.

mod act;
pub(crate) mod events;
mod pace;
mod pass;
mod queue;
#[cfg(test)]
mod tests;
mod workers;

use std::sync::Arc;

pub(crate) use act::Caches;
use jiff::Timestamp;
use kube::core::object::HasStatus;
pub(crate) use pass::Reconciler;
pub use queue::Queue;
use serde::Serialize;

use crate::{Failure, Key, Plan, View};

/// The status type of a controller's kind.
pub(crate) type Status<C> = <<C as Controller>::Object as HasStatus>::Status;

/// The logic for one kind. None of it does I/O.
///
/// A pass repeats [`observe`](Self::observe) and [`decide`](Self::decide), sending the planned writes
/// in between, until the plan is empty, a write fails or the pass has done its share. It then stores
/// the [`status`](Self::status) of its last observation, which includes the effects of its writes.
pub trait Controller: Send + Sync + 'static {
    /// The kind that is reconciled.
    type Object: View + HasStatus<Status: Clone + PartialEq + Serialize + Send + Sync>;

    /// The object, and whatever else the decision needs.
    type Observed: Send + Sync;

    /// The name in logs, metrics and events.
    const NAME: &'static str;

    /// The most objects to reconcile at once, whatever the flags allow.
    const MAX_WORKERS: usize = usize::MAX;

    /// Whether `--watch-label-selector` chooses among its objects. If not, every shard acts on all.
    const IS_SHARDED: bool = true;

    /// Gathers what concerns `object` from the caches.
    fn observe(&self, object: Arc<Self::Object>) -> Self::Observed;

    /// Hands what is no write, such as a call into a pod or a metric, to whatever does it in the
    /// background. It follows each observation, and must not block.
    fn direct(&self, _observed: &Self::Observed) {}

    /// Ends what [`direct`](Self::direct) began for an object that is gone, unreadable or another shard's.
    fn forget(&self, _key: &Key) {}

    /// What to do next.
    fn decide(observed: &Self::Observed, now: Timestamp) -> Plan;

    /// The status to store; `None` leaves the stored one. `failures` are this pass's failed writes.
    fn status(
        observed: &Self::Observed,
        failures: &[Failure],
        now: Timestamp,
    ) -> Option<Status<Self>>;

    /// Adds the parts of the status that are costly to build and make no milestone, such as an entry for
    /// each child. It is not called for a status that waits to be merged anyway.
    fn add_details(_observed: &Self::Observed, _status: &mut Status<Self>) {}

    /// Whether a change of status must go out at once. Others, such as counters, may wait a moment
    /// to be merged with the next.
    fn is_milestone(_old: &Status<Self>, _new: &Status<Self>) -> bool {
        true
    }

    /// Adds what is worth storing with another change, but never worth a write of its own.
    fn stamp(_status: &mut Status<Self>, _now: Timestamp) {}
}

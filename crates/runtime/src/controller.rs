//! The contract between the runtime and a controller.

use std::sync::Arc;

use jiff::Timestamp;

use crate::{Failure, Plan, StatusUpdate, View};

/// The logic for one kind. None of its methods does I/O.
///
/// A reconcile is a series of rounds. Each round calls [`observe`](Self::observe),
/// [`decide`](Self::decide) and [`plan`](Self::plan), and sends the planned writes. A round is the
/// last if it has nothing to send, or if the reconcile has reached its limit of writes or rounds.
/// The runtime stores the [`status`](Self::status) of that round, so the status describes the state
/// after the writes.
pub trait Controller: Send + Sync + 'static {
    /// The kind that is reconciled.
    type Object: View;

    /// The object, and everything else that the decision depends on.
    type Observed;

    /// The conclusions that the plan and the status share. It may borrow from the observation.
    type Decision<'a>;

    /// Reads what concerns `object` from the caches and from [`Tasks`](crate::Tasks). It must not read the
    /// clock, draw random numbers or change anything.
    fn observe(&self, object: Arc<Self::Object>) -> Self::Observed;

    /// Decides what the object needs. It is a pure function, and may be called several times in a round.
    ///
    /// `failures` are the writes that have failed and wait for their retry. The runtime does not send such
    /// a write before the retry is due, so a controller can keep planning it. A controller can also find it
    /// with [`Write::failure`](crate::Write::failure) and choose another write. A failure is dropped when its
    /// retry is due, when the object's spec changes, and when the write is no longer wanted.
    fn decide<'a>(
        observed: &'a Self::Observed,
        failures: &'a [Failure],
        now: Timestamp,
    ) -> Self::Decision<'a>;

    /// Turns the decision into writes, background tasks, warnings and a deadline.
    fn plan(observed: &Self::Observed, decision: &Self::Decision<'_>) -> Plan;

    /// Turns the decision into a status.
    fn status(
        _observed: &Self::Observed,
        _decision: &Self::Decision<'_>,
    ) -> StatusUpdate<Self::Object> {
        StatusUpdate::skip()
    }

    /// Updates the controller's own metrics after each decision. No decision may depend on what it records.
    fn record_metrics(&self, _observed: &Self::Observed, _decision: &Self::Decision<'_>) {}
}

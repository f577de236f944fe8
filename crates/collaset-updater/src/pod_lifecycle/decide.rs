//! Decides the next write to a pod that belongs to no CollaSet.

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, Write};
use jiff::Timestamp;

use super::observe::Observed;
use crate::{
    api::keys,
    model::{
        drain_delay::DrainDelays,
        operation::{Intent, LabelChanges, NextStep, Operations},
    },
};

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> NextStep {
    let pod = &*observed.pod;
    if pod.view.is_finished() && pod.has_label(keys::TO_DELETE) && !pod.is_terminating() {
        return NextStep {
            write: Some(Write::delete(pod)),
            ..NextStep::default()
        };
    }
    let delays = DrainDelays::default();
    let operations = Operations::new(&observed.rules, &observed.services, delays, failures, now);
    // If a CollaSet began an operation, such as an update, before it released the pod, that operation
    // is ended.
    operations.next_step(pod, Intent::None, LabelChanges::new())
}

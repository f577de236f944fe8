//! Decides the next write to a pod that belongs to no CollaSet.

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, Write};
use jiff::Timestamp;

use super::observe::Observed;
use crate::{
    api::keys,
    model::{
        drain_delay::DrainDelays,
        operation::{DesiredOperation, LabelChanges, NextStep, Operations},
    },
};

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> NextStep {
    let pod = &*observed.pod;
    if pod.view.is_finished() && pod.has_label(keys::TO_DELETE_LABEL) && !pod.is_terminating() {
        return NextStep {
            write: Some(Write::delete(pod)),
            ..NextStep::default()
        };
    }
    let delays = DrainDelays::default();
    let operations = Operations::new(&observed.rules, &observed.services, delays, failures, now);
    // A pod that has left its CollaSet may still be in an update or a scale-in that the set began.
    // `DesiredOperation::None` finishes an update that is already written to the pod, and undoes
    // any other operation of the set.
    operations.next_step(pod, DesiredOperation::None, LabelChanges::new())
}

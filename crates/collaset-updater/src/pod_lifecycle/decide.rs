//! Decides the next step of a pod that has no set.

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, Write};
use jiff::Timestamp;

use super::observe::Observed;
use crate::{
    api::keys,
    model::{
        drain_delay::DrainDelays,
        operation::{Intent, LabelChanges, Operations},
    },
};

pub(super) struct Decision {
    pub(super) write: Option<Write>,
    pub(super) requeue_at: Option<Timestamp>,
}

pub(super) fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
    let pod = &*observed.pod;
    if pod.view.is_finished() && pod.has_label(keys::TO_DELETE) && !pod.is_terminating() {
        return Decision {
            write: Some(Write::delete(pod)),
            requeue_at: None,
        };
    }
    let operations = Operations::new(
        &observed.rules,
        &observed.services,
        DrainDelays::default(),
        failures,
        now,
    );
    // If a set began an operation before it released the pod, that operation is ended.
    let step = operations.next_step(pod, Intent::None, LabelChanges::new());
    Decision {
        write: step.write,
        requeue_at: step.requeue_at,
    }
}

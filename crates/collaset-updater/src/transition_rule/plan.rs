//! The writes and warnings of a PodTransitionRule.

use drover_core::meta::MetaExt;
use drover_runtime::{Plan, Write};

use super::{decide::Decision, observe::Observed};
use crate::api::keys::PROTECTED_FINALIZER;

pub(super) fn plan(observed: &Observed, decision: &Decision) -> Plan {
    let object = &*observed.object;
    if object.is_terminating() {
        // KusionStack, the Go project that defines this API, adds this finalizer to clean up pod
        // annotations. Drover does not write those annotations.
        return Plan::default().write(Write::remove_finalizer(object, PROTECTED_FINALIZER));
    }
    Plan::default().warn(decision.errors.clone())
}

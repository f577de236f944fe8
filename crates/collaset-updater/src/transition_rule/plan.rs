//! The writes and warnings of a PodTransitionRule.

use drover_core::meta::MetaExt;
use drover_runtime::{Plan, Write};

use super::{decide::Decision, observe::Observed};
use crate::api::keys;

pub(super) fn plan(observed: &Observed, decision: &Decision) -> Plan {
    if observed.object.is_terminating() {
        // KusionStack adds this finalizer to clean up pod annotations, which Drover does not write.
        return Plan::default().write(Write::remove_finalizer(
            &*observed.object,
            keys::PROTECTED_FINALIZER,
        ));
    }
    Plan::default().warn(decision.errors.clone())
}

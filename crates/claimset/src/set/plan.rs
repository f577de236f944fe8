//! Turns the decision about a CNClaimSet into a plan.

use drover_runtime::{Plan, Write};

use super::decide::Decision;

pub(super) fn plan(decision: &Decision<'_>) -> Plan {
    let changes = &decision.changes;
    Plan::default()
        .warn(decision.spec_error.clone())
        .write(changes.delete.iter().copied().map(Write::delete))
        .slow_start(changes.creates.iter().cloned())
        .write(changes.patches.iter().cloned())
        .write(changes.pod_patch.clone())
}

//! Turns the binder's decision into a plan.

use drover_runtime::Plan;

use super::decide::Decision;

pub(super) fn plan(Decision { step, .. }: &Decision<'_>) -> Plan {
    Plan::default()
        .write(step.writes.iter().cloned())
        .warn(step.warning.clone())
        .requeue_at(step.requeue_at)
}

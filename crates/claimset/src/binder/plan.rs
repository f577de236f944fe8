//! Turns the decision about a CNClaim into writes, a warning and a deadline.

use drover_runtime::Plan;

use super::decide::Decision;

pub(super) fn plan(Decision { step, .. }: &Decision<'_>) -> Plan {
    Plan::default()
        .write(step.writes.iter().cloned())
        .warn(step.warning.clone())
        .requeue_at(step.requeue_at)
}

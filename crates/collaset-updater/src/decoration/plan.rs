//! The writes and the warning of a PodDecoration.

use drover_runtime::Plan;

use super::decide::Decision;

pub(super) fn plan(decision: &Decision) -> Plan {
    Plan::default()
        .write(decision.writes.iter().cloned())
        .warn(decision.warning.clone())
}

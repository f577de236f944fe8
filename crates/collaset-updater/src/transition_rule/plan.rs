//! The write and the warnings of a PodTransitionRule.

use drover_runtime::Plan;

use super::decide::Decision;

pub(super) fn plan(decision: &Decision) -> Plan {
    Plan::default()
        .write(decision.write.clone())
        .warn(decision.warnings.clone())
}

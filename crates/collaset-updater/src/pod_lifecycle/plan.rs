//! The write and the deadline of a pod that has no set.

use drover_runtime::Plan;

use super::decide::Decision;

pub(super) fn plan(decision: &Decision) -> Plan {
    Plan::default()
        .write(decision.write.clone())
        .requeue_at(decision.requeue_at)
}

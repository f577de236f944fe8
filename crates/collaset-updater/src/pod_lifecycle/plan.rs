//! The write and the deadline of a pod that belongs to no CollaSet.

use drover_runtime::Plan;

use crate::model::operation::NextStep;

pub(super) fn plan(decision: &NextStep) -> Plan {
    Plan::default()
        .write(decision.write.clone())
        .requeue_at(decision.requeue_at)
}

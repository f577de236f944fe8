//! Turns a CollaSet's decision into a plan.

use drover_runtime::Plan;

use super::{decide::Decision, observe::Observed};

pub(super) fn plan(observed: &Observed, decision: &Decision) -> Plan {
    let writes = &decision.writes;
    let plan = Plan::for_children(observed.pods.len())
        .write(writes.set.iter().cloned())
        .write(writes.pods.iter().cloned())
        .slow_start(writes.drained_updates.iter().cloned())
        .slow_start(writes.update_starts.iter().cloned())
        .write(writes.pvcs.iter().cloned())
        .slow_start(writes.pvc_updates.iter().cloned());
    writes
        .creates
        .iter()
        .fold(plan, |plan, group| plan.slow_start(group.iter().cloned()))
        .write(writes.revisions.iter().cloned())
        .warn(decision.warnings.iter().cloned())
        .requeue_at(writes.requeue_at)
}

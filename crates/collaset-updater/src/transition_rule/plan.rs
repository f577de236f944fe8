//! The write, the webhook calls and the warnings of a PodTransitionRule.

use drover_runtime::Plan;

use super::{decide::Decision, webhook::Caller};

pub(super) fn plan(decision: &Decision) -> Plan {
    Plan::default()
        .write(decision.write.clone())
        .run_tasks::<Caller>(decision.calls.clone())
        .warn(decision.warnings.clone())
}

//! Turns the decision about a CNClaim into writes, a warning, a deadline and the timer of its Lease.

use drover_runtime::Plan;

use super::{decide::Decision, lease::LeaseTimer, observe::Observed};

pub(super) fn plan(observed: &Observed, Decision { step, .. }: &Decision<'_>) -> Plan {
    Plan::default()
        .write(step.writes.iter().cloned())
        .run_tasks::<LeaseTimer>(observed.renewal.clone().map(|renewal| ((), renewal)))
        .warn(step.warning.clone())
        .requeue_at(step.requeue_at)
}

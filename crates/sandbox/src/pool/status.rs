//! Turns the decision for a pool into its status.

use drover_api::sandbox::{Pool, PoolStatus};
use drover_core::conditions::{Cause, Editor};
use drover_demand::Demand;
use drover_runtime::{StatusUpdate, spec::count_i32};

use super::{decide::Decision, observe::Observed};
use crate::reasons::{self, EXHAUSTED, OTHER_NETWORK_POLICIES};

pub(super) fn update(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<Pool> {
    let Some(readiness) = &decision.readiness else {
        return StatusUpdate::skip();
    };
    let pool = &*observed.pool;
    let stored = pool.status.clone().unwrap_or_default();
    let mut conditions = stored.conditions;
    let mut editor = Editor::standard(&mut conditions, pool.metadata.generation, decision.now);
    editor.readiness(readiness);

    let max = pool.spec.capacity_spec.pool_max;
    let needed = observed.held.len() + observed.shortfall();
    let message = format!("sandboxes need {needed} pods, and poolMax is {max}");
    let exhausted = Cause::new(reasons::POOL_MAX_REACHED, message);
    let is_exhausted = !observed.waiting.is_empty() && needed > max.try_into().unwrap_or(0);
    editor.set_while(EXHAUSTED, is_exhausted.then_some(&exhausted));
    editor.set_while(OTHER_NETWORK_POLICIES, observed.policy.others.as_ref());
    let pods = || observed.non_terminating();
    let status = PoolStatus {
        observed_generation: pool.metadata.generation,
        revision: observed.revision.clone(),
        total: count_i32(pods()),
        allocated: count_i32(&observed.held),
        available: count_i32(observed.available()),
        updated: count_i32(pods().filter(|pod| !observed.is_outdated(pod))),
        waiting: count_i32(&observed.waiting),
        demand: observed.demand.as_ref().map(Demand::to_status),
        conditions,
    };
    // The status of a waiting sandbox says whether the pool has any available pod, so a change of
    // that fact is not debounced.
    if (stored.available == 0) == (status.available == 0) {
        StatusUpdate::debounced(status)
    } else {
        StatusUpdate::immediate(status)
    }
}

//! Turns the decision for a pool into its status.

use drover_api::sandbox::{Pool, PoolStatus};
use drover_core::conditions::{Cause, Editor};
use drover_runtime::{StatusUpdate, spec::count_i32};

use super::{decide::Decision, observe::Observed};
use crate::reasons::{self, EXHAUSTED};

pub(super) fn update(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<Pool> {
    let Some(status) = build(observed, decision) else {
        return StatusUpdate::skip();
    };
    // Waiting sandboxes report whether the pool has any available pod.
    let was_empty = observed
        .pool
        .status
        .as_ref()
        .is_none_or(|stored| stored.available == 0);
    if was_empty == (status.available == 0) {
        StatusUpdate::debounced(status)
    } else {
        StatusUpdate::immediate(status)
    }
}

fn build(observed: &Observed, decision: &Decision<'_>) -> Option<PoolStatus> {
    let (pool, readiness) = (&*observed.pool, decision.readiness.as_ref()?);
    let mut conditions = pool
        .status
        .as_ref()
        .map(|status| status.conditions.clone())
        .unwrap_or_default();
    let mut editor = Editor::standard(&mut conditions, pool.metadata.generation, decision.now);
    editor.readiness(readiness);

    let max = pool.spec.capacity_spec.pool_max;
    let needed = observed.held.len() + observed.shortfall();
    let exhausted = Cause::new(
        reasons::POOL_MAX_REACHED,
        format!("sandboxes need {needed} pods, and poolMax is {max}"),
    );
    let is_exhausted = !observed.waiting.is_empty() && needed > max.try_into().unwrap_or(0);
    editor.set_while(EXHAUSTED, is_exhausted.then_some(&exhausted));
    Some(PoolStatus {
        observed_generation: pool.metadata.generation,
        revision: observed.revision.clone(),
        total: count_i32(observed.non_terminating()),
        allocated: count_i32(&observed.held),
        available: count_i32(observed.available()),
        updated: count_i32(
            observed
                .non_terminating()
                .filter(|pod| !observed.is_outdated(pod)),
        ),
        waiting: count_i32(&observed.waiting),
        conditions,
    })
}

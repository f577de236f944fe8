//! Turns the decision about a CNPool into its status.

use drover_api::claimset::{CNPool, CNPoolStatus, PoolCounts};
use drover_core::conditions::Editor;
use drover_demand::Demand;
use drover_runtime::{StatusUpdate, spec::count_i32};

use super::{
    decide::{Decision, free_names},
    observe::Observed,
};
use crate::reasons;

pub(super) fn status(observed: &Observed, decision: &Decision<'_>) -> StatusUpdate<CNPool> {
    let (stored, report) = (&observed.stored, &decision.report);
    let generation = observed.pool.metadata.generation;
    let mut conditions = stored.conditions.clone();
    let mut editor = Editor::standard(&mut conditions, generation, decision.now);
    editor.readiness(&report.readiness);
    editor.set_while(reasons::EXHAUSTED, report.exhausted.as_ref());
    editor.set_while(reasons::PODS_CANNOT_START, report.cannot_start.as_ref());
    let newest = observed.revisions.newest.as_ref();
    let status = CNPoolStatus {
        observed_generation: generation,
        counts: counts(observed, decision.changes.spares),
        revision: newest.map_or(String::new(), |it| it.hash.clone()),
        ready_revision: (newest.ok().filter(|_| decision.changes.promotes_template))
            .or(observed.revisions.ready.as_ref())
            .cloned(),
        next_serial: free_names(observed).next().map_or(0, |(serial, _)| serial),
        surplus_since: decision.changes.surplus_since.clone(),
        demand: observed.demand.as_ref().map(Demand::to_status),
        conditions,
    };
    // Creations and deletions wait for the stored revisions.
    if (&status.revision, &status.ready_revision) == (&stored.revision, &stored.ready_revision) {
        StatusUpdate::debounced(status)
    } else {
        StatusUpdate::immediate(status)
    }
}

fn counts(observed: &Observed, spares: usize) -> PoolCounts {
    let (idle, in_use) = (observed.idle.iter(), observed.in_use.iter());
    PoolCounts {
        idle: count_i32(idle.clone().filter(|pod| pod.view.is_serving())),
        starting: count_i32(idle.filter(|pod| !pod.view.is_serving())),
        bound: count_i32(in_use.clone().filter(|pod| pod.claim_name().is_some())),
        draining: count_i32(in_use.filter(|pod| pod.claim_name().is_none())),
        waiting: count_i32(0..observed.waiting),
        desired_idle: count_i32(0..spares),
    }
}

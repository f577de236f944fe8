//! What a pool says of itself.

use drover_core::{
    conditions::{Cause, Editor, Readiness},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::{Failure, spec::count_i32};
use jiff::Timestamp;

use super::{
    decide::census,
    observe::{Observed, Standing},
    update,
};
use crate::api::PoolStatus;

/// Sandboxes wait for more pods than `poolMax` allows.
const EXHAUSTED: &str = "Exhausted";

pub(super) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<PoolStatus> {
    let pool = &*observed.pool;
    // The stored revision is all that tells of another controller's, until the ledger and the record have it too.
    let is_unrecorded = (observed.alias.is_some()
        && observed.alias != observed.ledger.entries.alias)
        || observed.missing_template_record().is_some();
    if pool.is_terminating() || is_unrecorded {
        return None;
    }
    let mut conditions = pool
        .status
        .as_ref()
        .map(|status| status.conditions.clone())
        .unwrap_or_default();
    let mut editor = Editor::standard(&mut conditions, pool.metadata.generation, now);
    let obstacle = observed
        .recipe
        .fault()
        .cloned()
        .map(Readiness::Stalled)
        .or_else(|| Failure::readiness(failures));
    editor.readiness(&obstacle.unwrap_or_else(|| readiness(observed, now)));

    let most = pool.spec.capacity_spec.pool_max;
    let needed = observed.held.len() + observed.shortfall();
    let exhausted = Cause::new(
        "PoolMaxReached",
        format!("sandboxes need {needed} pods, and poolMax is {most}"),
    );
    let is_exhausted = !observed.waiters.is_empty() && needed > most.try_into().unwrap_or(0);
    editor.set_while(EXHAUSTED, is_exhausted.then_some(&exhausted));
    Some(PoolStatus {
        observed_generation: pool.metadata.generation,
        revision: observed.revision.clone(),
        total: count_i32(observed.present()),
        allocated: count_i32(&observed.held),
        available: count_i32(observed.available()),
        updated: count_i32(observed.present().filter(|pod| !observed.is_outdated(pod))),
        waiting: count_i32(&observed.waiters),
        conditions,
    })
}

fn readiness(observed: &Observed, now: Timestamp) -> Readiness {
    let (census, capacity) = (census(observed, now), &observed.pool.spec.capacity_spec);
    let wanted = census.target(capacity).saturating_sub(census.held);
    let count = format!(
        "{} of {wanted} idle pods are ready",
        census.idle - census.unready
    );
    if let Some(summary) = FailureSummary::of(
        observed
            .finished
            .iter()
            .chain(&observed.idle)
            .map(|pod| &*pod.view),
    ) {
        let cause = Cause::new(
            &summary.primary.reason,
            format!("pod {}: {}", summary.sample.name(), summary.primary.message),
        );
        // A pod that has ended is replaced, and the next may do better.
        let is_stuck = summary.primary.permanent && !summary.sample.is_permanently_down();
        return if is_stuck {
            Readiness::Stalled(cause)
        } else {
            Readiness::Working(cause)
        };
    }
    if census.surplus(capacity) > 0 {
        Readiness::working("ScalingIn", "surplus pods are being deleted")
    } else if update::next_step(observed, &census, 0).lacks_room {
        let message = "the only ready idle pod is of an older template, and poolMax leaves no room to try the new one \
            first; raise poolMax, or set updateStrategy.maxUnavailable";
        Readiness::working("UpdateNeedsRoom", message)
    } else if observed.idle.iter().any(|pod| observed.is_outdated(pod)) {
        Readiness::working(
            "Updating",
            "idle pods of an older template or executor key are being replaced",
        )
    } else if census.idle - census.unready < wanted {
        Readiness::working("PodsNotReady", count)
    } else if observed
        .held
        .iter()
        .any(|held| !matches!(held.standing, Standing::Granted | Standing::InUse))
    {
        Readiness::working("Recycling", "pods that were given back are being recycled")
    } else {
        Readiness::done("BufferReady", count)
    }
}

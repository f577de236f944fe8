//! Decides what a pool needs.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::Failure;
use jiff::Timestamp;

use super::{
    grants,
    holders::{HeldPod, HeldState},
    observe::Observed,
    recycle::{self, RecycleStep},
    restarter::RestartAttempt,
    scale::{self, Inventory, Scaling},
};
use crate::{
    model::{ledger::LedgerEntries, template_record::TemplateRecord},
    reasons,
};

pub(super) struct Decision<'a> {
    pub(super) action: Action<'a>,
    /// The restart commands that should run or have run, by the UID of the pod.
    pub(super) restarts: Vec<(String, RestartAttempt)>,
    pub(super) requeue_at: Option<Timestamp>,
    /// `None` if the stored status must stay as it is.
    pub(super) readiness: Option<Readiness>,
    pub(super) now: Timestamp,
}

pub(super) enum Action<'a> {
    StoreTemplateRecord(TemplateRecord),
    /// Everything else depends on which sandbox holds which pod, so the ledger is stored first.
    StoreLedger(LedgerEntries),
    /// The pool is being deleted, and stays until these pods are marked. The garbage collector then
    /// deletes the pods that no sandbox holds.
    MarkBeforeDeletion(Vec<&'a HeldPod>),
    SyncPods {
        recycling: Vec<(&'a HeldPod, RecycleStep)>,
        scaling: Scaling<'a>,
        to_mark: Vec<&'a HeldPod>,
    },
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let (pool, stored) = (&*observed.pool, &observed.ledger.entries);
    let inventory = Inventory::new(observed, now);
    let mut entries = LedgerEntries {
        failures: scale::failures_to_store(observed, &inventory.counts, now),
        ..grants::next_entries(observed, now)
    };
    let missing_record = observed.missing_template_record();
    // The stored status is the only trace of another controller's revision, until the ledger and
    // the template record have that revision too.
    let keeps_status = pool.is_terminating()
        || missing_record.is_some()
        || (observed.alias.is_some() && observed.alias != stored.alias);

    let mut requeue_at = None;
    let action = if pool.is_terminating() {
        entries.grants.clear();
        let unmarked: Vec<_> = grants::unmarked(observed).collect();
        if unmarked.is_empty() && entries.can_remove_finalizer(pool) {
            Action::StoreLedger(entries)
        } else {
            Action::MarkBeforeDeletion(unmarked)
        }
    } else if let Some(record) = missing_record {
        Action::StoreTemplateRecord(record)
    } else if entries != *stored || entries.can_remove_finalizer(pool) {
        Action::StoreLedger(entries)
    } else {
        let marking = grants::marking(observed, now);
        let (recycling, next_restart_at) = recycle::steps(observed, now);
        requeue_at = [marking.next_at, next_restart_at, inventory.changes_at]
            .into_iter()
            .flatten()
            .min();
        Action::SyncPods {
            recycling,
            scaling: scale::decide(observed, &inventory, marking.unpublished, failures, now),
            to_mark: marking.due,
        }
    };
    Decision {
        action,
        restarts: recycle::restart_attempts(observed),
        requeue_at,
        readiness: (!keeps_status).then(|| {
            let spec_error = observed.spec.error().cloned().map(Readiness::Stalled);
            spec_error
                .or_else(|| Failure::readiness(failures))
                .unwrap_or_else(|| readiness(observed, &inventory))
        }),
        now,
    }
}

fn readiness(observed: &Observed, inventory: &Inventory<'_>) -> Readiness {
    let (counts, capacity) = (inventory.counts, &observed.pool.spec.capacity_spec);
    let wanted = counts.target(capacity).saturating_sub(counts.held);
    let count = format!(
        "{} of {wanted} idle pods are ready",
        counts.idle - counts.unready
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
        // A pod that has ended is replaced, and its replacement may succeed.
        let is_stuck = summary.primary.permanent && !summary.sample.is_permanently_down();
        return if is_stuck {
            Readiness::Stalled(cause)
        } else {
            Readiness::Working(cause)
        };
    }
    if counts.surplus(capacity) > 0 {
        Readiness::working(reasons::SCALING_IN, "surplus pods are being deleted")
    } else if inventory.update.lacks_room {
        let message = "the only ready idle pod is of an older template, and poolMax leaves no room to try the new one \
            first; raise poolMax, or set updateStrategy.maxUnavailable";
        Readiness::working(reasons::UPDATE_NEEDS_ROOM, message)
    } else if observed.idle.iter().any(|pod| observed.is_outdated(pod)) {
        Readiness::working(
            reasons::UPDATING,
            "idle pods of an older template or executor key are being replaced",
        )
    } else if counts.idle - counts.unready < wanted {
        Readiness::working(reasons::PODS_NOT_READY, count)
    } else if observed
        .held
        .iter()
        .any(|held| !matches!(held.state, HeldState::Granted | HeldState::InUse))
    {
        Readiness::working(reasons::RECYCLING, "released pods are being recycled")
    } else {
        Readiness::done(reasons::BUFFER_READY, count)
    }
}

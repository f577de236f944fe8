//! Decides a pool's next writes, and whether the pool is ready.
//!
//! The pool grants (assigns) a pod to a sandbox by an entry in its own [ledger](crate::model::ledger)
//! annotation. It then marks the pod, which means that it records the sandbox on the pod. When the
//! sandbox releases the pod, the pool [recycles](recycle) it.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::Failure;
use jiff::Timestamp;

use super::{
    grants,
    holders::HeldPod,
    observe::Observed,
    recycle::{self, RecycleStep},
    restarter::RestartAttempt,
    scale::{Scaler, Scaling},
};
use crate::{
    model::{ledger::LedgerEntries, template_record::TemplateRecord, unready},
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
    let scaler = Scaler::new(observed, failures, now);
    let mut entries = grants::next_entries(observed, now);
    entries.failures = scaler.failures_to_store();
    let missing_record = observed.missing_template_record();
    // After a takeover, only the stored status has the revision that the earlier controller gave to
    // the template. So the status stays until the ledger and the template record are stored.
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
        let recycling = recycle::steps(observed, now);
        let restart_deadlines = recycling.iter().filter_map(|(_, step)| match step {
            RecycleStep::WaitUntil(deadline) => Some(*deadline),
            _ => None,
        });
        let deadlines = restart_deadlines.chain(marking.next_at);
        requeue_at = deadlines.chain(scaler.requeue_at).min();
        Action::SyncPods {
            recycling,
            scaling: scaler.decide(marking.unpublished, failures),
            to_mark: marking.due,
        }
    };
    Decision {
        action,
        restarts: recycle::restart_attempts(observed),
        requeue_at,
        readiness: (!keeps_status).then(|| readiness(observed, &scaler, failures)),
        now,
    }
}

fn readiness(observed: &Observed, scaler: &Scaler<'_>, failures: &[Failure]) -> Readiness {
    let spec_error = observed.spec.error().cloned().map(Readiness::Stalled);
    let problem = (observed.spec.snapshot_problem.clone())
        .or(spec_error)
        .or_else(|| Failure::readiness(failures))
        .or(observed.policy.blocker.clone());
    if let Some(readiness) = problem {
        return readiness;
    }
    let unheld = observed.ended.iter().chain(&observed.idle);
    if let Some(summary) = FailureSummary::of(unheld.map(|pod| &*pod.view)) {
        let (pod, failure) = (summary.sample, &summary.primary);
        let message = format!("pod {}: {}", pod.name(), failure.message);
        // A pod that has ended is replaced, and its replacement may succeed.
        if failure.permanent && !pod.is_permanently_down() {
            return Readiness::Stalled(Cause::new(&failure.reason, message));
        }
        return Readiness::working(&failure.reason, message);
    }
    let counts = scaler.counts;
    let ready = counts.idle - counts.unready;
    let wanted = counts.target().saturating_sub(counts.held);
    let progress = format!("{ready} of {wanted} idle pods are ready");
    if counts.surplus() > 0 {
        Readiness::working(reasons::SCALING_IN, "surplus pods are being deleted")
    } else if scaler.update.lacks_room {
        let message = "the only ready idle pod is of an older template, and poolMax leaves no room to try the new one \
            first; raise poolMax, or set updateStrategy.maxUnavailable";
        Readiness::working(reasons::UPDATE_NEEDS_ROOM, message)
    } else if observed.idle.iter().any(|pod| observed.is_outdated(pod)) {
        let message = "idle pods of an older template or executor key are being replaced";
        Readiness::working(reasons::UPDATING, message)
    } else if ready < wanted {
        let idle = observed.idle.iter().map(|pod| &*pod.view);
        Readiness::working(reasons::PODS_NOT_READY, unready::with_cause(progress, idle))
    } else if !observed.held.iter().all(HeldPod::is_needed) {
        Readiness::working(reasons::RECYCLING, "released pods are being recycled")
    } else {
        Readiness::done(reasons::BUFFER_READY, progress)
    }
}

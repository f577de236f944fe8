//! The writes that a snapshot needs.

use drover_core::{
    conditions::{self, Cause},
    meta::MetaExt,
};
use drover_runtime::{Plan, Write};
use jiff::Timestamp;

use super::{
    FAILED, FINALIZER, deletion, job,
    observe::{Observed, Stage},
    pin,
    status::JOB_REFUSED,
    thaw,
    volumes::Unsaved,
};
use crate::api::SnapshotPhase;

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Observed {
        snapshot,
        options,
        surroundings,
    } = observed;
    let (plan, snapshot) = (Plan::default(), &**snapshot);
    if snapshot.is_terminating() {
        return deletion::plan(observed, now);
    }
    match observed.stage(now) {
        Stage::Chosen {
            store: Some(write), ..
        } => plan.write([write]),
        _ if !snapshot.has_finalizer(FINALIZER) => {
            plan.write(Write::add_finalizer(snapshot, FINALIZER))
        }
        Stage::Due { source, pod, ids } => {
            plan.write([
                match pod.pool_pod.as_ref().filter(|pod| !pod.is_snapshotted()) {
                    Some(pod) => pod.mark_snapshotted(),
                    None if pin::is_for_pause(snapshot, &source.sandbox)
                        && !pin::keeps_frozen(snapshot) =>
                    {
                        pin::set_keeps_frozen(snapshot, true)
                    }
                    None if !pin::is_for_pause(snapshot, &source.sandbox)
                        && pin::keeps_frozen(snapshot)
                        && snapshot.stored_phase() == Some(SnapshotPhase::Pending) =>
                    {
                        pin::set_keeps_frozen(snapshot, false)
                    }
                    // The earlier Job, which is gone, may have left the pod frozen.
                    None if snapshot.stored_phase() == Some(SnapshotPhase::Committing) => {
                        let give_up = thaw::store(
                            snapshot,
                            Some("the commit Job is gone, and another was refused"),
                        );
                        job::commit(snapshot, &pod.view, &ids, options)
                            .if_refused(give_up, |_, _| {})
                    }
                    None => job::commit(snapshot, &pod.view, &ids, options),
                },
            ])
        }
        Stage::Committing(deadline) => plan
            .requeue_at(deadline)
            .warn(Unsaved::of(snapshot).warning()),
        Stage::Thawing {
            pod,
            cause,
            is_needed: true,
            ..
        } => thaw::plan(observed, pod, &cause.message, now),
        Stage::Thawing { pod, .. } if surroundings.unpause.is_none() => {
            plan.write([job::unpause(snapshot, &pod.view, options)])
        }
        Stage::Thawing { deadline, .. } => plan.requeue_at(deadline),
        Stage::Succeeded(report) => plan
            .write(report.store(snapshot))
            .warn(Unsaved::of(snapshot).warning()),
        Stage::Over if snapshot.stored_phase() == Some(SnapshotPhase::Failed) => {
            let failure = snapshot
                .status
                .as_ref()
                .and_then(|status| conditions::find_true(&status.conditions, FAILED));
            let event = |reason: &str| match reason {
                JOB_REFUSED => "FailedCreateJob".to_owned(),
                "CommitJobFailed" => "JobFailed".to_owned(),
                other => other.to_owned(),
            };
            after_failure(observed, now)
                .warn(failure.map(|failure| Cause::new(event(&failure.reason), &failure.message)))
        }
        _ => plan,
    }
}

/// A commit Job that was given up must not freeze the pod later, nor leave it frozen if it has run after all.
fn after_failure(observed: &Observed, now: Timestamp) -> Plan {
    deletion::stop_and_thaw(observed, "the commit was given up", now).unwrap_or_default()
}

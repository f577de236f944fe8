//! What must happen before a deleted snapshot may go: its sandbox is resumed, its pod is thawed, and its Jobs are deleted.

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::{Plan, Write};
use jiff::{SignedDuration, Timestamp};

use super::{
    FINALIZER, job,
    observe::Observed,
    outcome::{END_PATIENCE, Outcome, after},
    pin, thaw,
};
use crate::{api::SnapshotPhase, sandbox::depends_on};

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Observed {
        snapshot,
        surroundings,
        options,
    } = observed;
    if surroundings
        .source
        .as_ref()
        .is_some_and(|source| depends_on(&source.sandbox, snapshot))
    {
        let message = "the snapshot holds the files of a paused sandbox, and stays until that is resumed or deleted";
        return Plan::default().warn([Cause::new("SnapshotInUse", message)]);
    }
    let before_jobs_go = stop_and_thaw(observed, "the snapshot was deleted", now)
        .or_else(|| thaw_after_pause(observed, now));
    before_jobs_go.unwrap_or_else(|| {
        // The commit Job goes first. Without the Job that has thawed the pod, it would ask for another.
        let mut jobs = surroundings
            .commit
            .iter()
            .chain(&surroundings.unpause)
            .map(|run| &*run.job);
        match jobs.find(|job| !job.is_terminating()) {
            None => Plan::default().write(Write::remove_finalizer(&**snapshot, FINALIZER)),
            Some(job) => Plan::default().write([job::delete(job, options)]),
        }
    })
}

/// The committer could freeze the pod again after a thaw, so it ends first. `None` once both are done.
pub(super) fn stop_and_thaw(observed: &Observed, why: &str, now: Timestamp) -> Option<Plan> {
    store_need_to_thaw(observed, why, now)
        .or_else(|| stop_commit(observed, now))
        .or_else(|| thaw::finish(observed, now))
}

/// Stopping the commit Job deletes what shows that the pod may be frozen.
fn store_need_to_thaw(observed: &Observed, why: &str, now: Timestamp) -> Option<Plan> {
    let snapshot = &*observed.snapshot;
    let is_due = thaw::stored(snapshot).is_none()
        && observed.may_thaw()
        && observed.pod().is_ok()
        && thaw::is_needed(observed, now);
    is_due.then(|| Plan::default().write([thaw::store(snapshot, Some(why))]))
}

/// A committer that is told to stop thaws the pod. The next snapshot must not begin before it has.
fn stop_commit(observed: &Observed, now: Timestamp) -> Option<Plan> {
    let run = observed.surroundings.commit.as_ref()?;
    let job: &JobView = &run.job;
    if job.is_terminating() {
        // On a node that does not answer, the Job's pod never ends.
        let end = after(job.metadata.deletion_timestamp.as_ref(), END_PATIENCE)
            .filter(|end| *end > now)?;
        return Some(Plan::default().requeue_at(Some(end)));
    }
    let has_ended =
        job.is_finished() || matches!(run.outcome(&observed.options, now), Outcome::Succeeded(_));
    let stop =
        Write::delete_in_foreground(job).in_namespace(observed.options.job_namespace.as_deref());
    (!has_ended).then(|| Plan::default().write([stop]))
}

/// The pod of a pause that has succeeded is frozen for certain, even if its commit Job is long gone. Any other
/// pause that gets here shows no sign of a freeze, and tries once.
fn thaw_after_pause(observed: &Observed, now: Timestamp) -> Option<Plan> {
    let Observed {
        snapshot,
        surroundings,
        options,
    } = observed;
    let Some((_, pod)) = observed
        .pod()
        .ok()
        .filter(|_| pin::holds_frozen(snapshot) && observed.may_thaw())?
    else {
        return Some(
            Plan::default().requeue_at(now.checked_add(SignedDuration::from_secs(1)).ok()),
        );
    };
    let (plan, release) = (Plan::default(), pin::set_keeps_frozen(snapshot, false));
    Some(
        match surroundings
            .unpause
            .as_ref()
            .map(|run| run.outcome(options, now))
        {
            Some(Outcome::Succeeded(_)) => plan.write([release]),
            _ if snapshot.stored_phase() == Some(SnapshotPhase::Succeed) => {
                thaw::keep_trying(observed, pod, now)
            }
            None => plan
                .write([job::unpause(snapshot, &pod.view, options).if_refused(release, |_, _| {})]),
            Some(Outcome::Open(deadline)) => plan.requeue_at(deadline),
            Some(_) => plan.write([release]),
        },
    )
}

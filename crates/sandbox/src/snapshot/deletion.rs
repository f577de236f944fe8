//! What must happen before a deleted snapshot may go: its sandbox is resumed, its pod is thawed, and its Jobs are deleted.

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use drover_runtime::{Plan, Write};
use jiff::{SignedDuration, Timestamp};

use super::{
    FINALIZER, job,
    observe::Observed,
    outcome::{END_PATIENCE, Outcome, after},
    pin,
};
use crate::{api::SnapshotPhase, sandbox::depends_on};

/// The least time between two Jobs that are to thaw one pod.
const THAW_INTERVAL: SignedDuration = SignedDuration::from_secs(30);

pub(super) fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Observed { snapshot, surroundings, options } = observed;
    if surroundings.source.as_ref().is_some_and(|source| depends_on(&source.sandbox, snapshot)) {
        let message =
            "the snapshot holds the files of a paused sandbox, and stays until that is resumed or deleted";
        return Plan::default().warn([Cause::new("SnapshotInUse", message)]);
    }
    let before_jobs_go = match pin::holds_frozen(snapshot) {
        // The committer could freeze the pod again after a thaw, so it ends first.
        true => stop_commit(observed, now).or_else(|| thaw_after_pause(observed, now)),
        false => thaw_after_kill(observed, now).or_else(|| stop_commit(observed, now)),
    };
    before_jobs_go.unwrap_or_else(|| {
        let jobs = surroundings.commit.iter().chain(&surroundings.unpause).map(|run| &*run.job);
        let deletions: Vec<_> =
            jobs.filter(|job| !job.is_terminating()).map(|job| job::delete(job, options)).collect();
        match deletions.is_empty() {
            true => Plan::default().write(Write::remove_finalizer(&**snapshot, FINALIZER)),
            false => Plan::default().write(deletions),
        }
    })
}

/// A committer that is told to stop thaws the pod. The next snapshot must not begin before it has.
fn stop_commit(observed: &Observed, now: Timestamp) -> Option<Plan> {
    let run = observed.surroundings.commit.as_ref()?;
    let job: &JobView = &run.job;
    if job.is_terminating() {
        // On a node that does not answer, the Job's pod never ends.
        let end = after(job.metadata.deletion_timestamp.as_ref(), END_PATIENCE).filter(|end| *end > now)?;
        return Some(Plan::default().wake_at(Some(end)));
    }
    let has_ended = job.is_finished() || matches!(run.outcome(&observed.options, now), Outcome::Succeeded(_));
    let stop = Write::delete_in_foreground(job).in_namespace(observed.options.job_namespace.as_deref());
    (!has_ended).then(|| Plan::default().write([stop]))
}

/// The pod of a pause that has succeeded is frozen for certain, so that snapshot stays until the pod is
/// thawed or is being deleted. Any other tries once.
fn thaw_after_pause(observed: &Observed, now: Timestamp) -> Option<Plan> {
    let Observed { snapshot, surroundings, options } = observed;
    let Some((_, pod)) = observed.pod().ok().filter(|_| observed.may_thaw())? else {
        return Some(Plan::default().wake_at(now.checked_add(SignedDuration::from_secs(1)).ok()));
    };
    let (plan, release) = (Plan::default(), pin::set_keeps_frozen(snapshot, false));
    let has_succeeded = snapshot.stored_phase() == Some(SnapshotPhase::Succeed);
    let Some(run) = &surroundings.unpause else {
        let thaw = job::unpause(snapshot, &pod.view, options);
        return Some(plan.write([if has_succeeded { thaw } else { thaw.if_refused(release, |_, _| {}) }]));
    };
    Some(match run.outcome(options, now) {
        Outcome::Open(deadline) => plan.wake_at(deadline),
        Outcome::Failed(why) | Outcome::NotStarted(why) if has_succeeded => {
            let message = format!("pod {} is still frozen: {why}", pod.view.name());
            let plan = plan.warn([Cause::new("ThawFailed", message)]);
            match after(run.job.metadata.creation_timestamp.as_ref(), THAW_INTERVAL)
                .filter(|next| *next > now)
            {
                Some(next) => plan.wake_at(Some(next)),
                None => plan.write([job::delete(&run.job, options)]),
            }
        }
        _ => plan.write([release]),
    })
}

/// A committer that was killed could not thaw the pod. A namespace that is being deleted refuses the Job,
/// so the wait has an end.
fn thaw_after_kill(observed: &Observed, now: Timestamp) -> Option<Plan> {
    let Observed { snapshot, surroundings, options } = observed;
    let commit = &surroundings.commit.as_ref()?.job;
    let was_killed = commit.status.failed > 0
        && commit.success().is_none()
        && snapshot.stored_phase() == Some(SnapshotPhase::Committing);
    let end = after(snapshot.metadata.deletion_timestamp.as_ref(), END_PATIENCE);
    let plan = Plan::default().wake_at(Some(end.filter(|end| was_killed && *end > now)?));
    let (_, pod) = observed.pod().ok().flatten().filter(|_| observed.may_thaw())?;
    match &surroundings.unpause {
        None => Some(plan.write([job::unpause(snapshot, &pod.view, options)])),
        Some(run) => (!run.job.is_finished()).then_some(plan),
    }
}

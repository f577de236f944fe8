//! What must happen before a deleted snapshot loses its finalizer: its sandbox is resumed, its pod
//! is thawed, and its Jobs are deleted.

use drover_api::sandbox::SnapshotPhase;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Failure, FailureReason};
use jiff::Timestamp;

use super::{
    action::{Action, NextStep},
    job::Role,
    observe::Observed,
    outcome::{END_TIMEOUT, JobOutcome, after},
    target, thaw,
};
use crate::{model::pause_state, reasons};

pub(super) fn next_step<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> NextStep<'a> {
    if observed
        .source
        .as_ref()
        .is_some_and(|source| pause_state::depends_on(&source.sandbox, &observed.snapshot))
    {
        let message = "the snapshot holds the files of a paused sandbox, and stays until that is resumed or deleted";
        return NextStep::default()
            .with_warning(Some(Cause::new(reasons::SNAPSHOT_IN_USE, message)));
    }
    if let Some(step) = stop_and_thaw(observed, "the snapshot was deleted", now)
        .or_else(|| thaw_after_pause(observed, failures, now))
    {
        return step;
    }
    // The commit Job is deleted first. If it outlived the unpause Job, the pod would seem to need
    // another thaw.
    let mut jobs = observed
        .commit
        .iter()
        .chain(&observed.unpause)
        .map(|run| &*run.job);
    jobs.find(|job| !job.is_terminating())
        .map_or(Action::RemoveFinalizer, Action::DeleteJob)
        .into()
}

/// Stops the committer and then thaws the pod, because a running committer could freeze the pod
/// again. Returns `None` once both are done.
pub(super) fn stop_and_thaw<'a>(
    observed: &'a Observed,
    why: &str,
    now: Timestamp,
) -> Option<NextStep<'a>> {
    // Stopping the commit Job deletes the evidence that the pod may be frozen, so that fact is
    // stored first.
    if thaw::stored(&observed.snapshot).is_none()
        && observed.may_thaw()
        && observed.pod().is_ok()
        && thaw::is_needed(observed, now)
    {
        return Some(Action::SetNeedsThaw(Some(why.to_owned())).into());
    }
    stop_commit(observed, now).or_else(|| thaw::finish(observed, now))
}

/// A committer that is told to stop thaws the pod. The next snapshot must not begin before that.
fn stop_commit(observed: &Observed, now: Timestamp) -> Option<NextStep<'_>> {
    let run = observed.commit.as_ref()?;
    if run.job.is_terminating() {
        // On a node that does not answer, the Job's pod never ends.
        let deadline = after(run.job.metadata.deletion_timestamp.as_ref(), END_TIMEOUT)?;
        return (deadline > now).then(|| NextStep::wait_until(Some(deadline)));
    }
    let has_ended = run.job.is_finished()
        || matches!(
            run.outcome(&observed.options, now),
            JobOutcome::Succeeded(_)
        );
    (!has_ended).then(|| Action::StopJob(&run.job).into())
}

/// The pod of a pause that has succeeded is certainly frozen, even if the commit Job is long gone.
/// Any other pause that gets here shows no sign of a freeze, so its thaw is tried only once.
fn thaw_after_pause<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<NextStep<'a>> {
    if !target::is_freezing_pod(&observed.snapshot) || !observed.may_thaw() {
        return None;
    }
    let Some((_, pod)) = observed.pod().ok()? else {
        return Some(NextStep::wait_for_source(now));
    };
    let is_refused = observed
        .create_failure(Role::Unpause, failures)
        .is_some_and(|failure| {
            failure.reason.is_refusal() && failure.reason != FailureReason::QuotaExceeded
        });
    Some(
        match observed
            .unpause
            .as_ref()
            .map(|run| run.outcome(&observed.options, now))
        {
            Some(JobOutcome::Succeeded(_)) => Action::SetKeepsFrozen(false).into(),
            _ if observed.snapshot.stored_phase() == Some(SnapshotPhase::Succeed) => {
                thaw::keep_trying(observed, pod, now)
            }
            None if !is_refused => Action::CreateUnpauseJob(pod).into(),
            Some(JobOutcome::Pending(deadline)) => NextStep::wait_until(deadline),
            _ => Action::SetKeepsFrozen(false).into(),
        },
    )
}

//! What must happen before a deleted snapshot loses its finalizer: its sandbox is resumed, its forks
//! are deleted, its pod is thawed, its Jobs are deleted, and its images are recorded for deletion.
//!
//! The commit Job runs the committer, a program that freezes the pod's processes while it saves
//! their files. The unpause Job thaws the processes, which lets them continue.

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{FailureReason, deadline::after};

use super::{
    action::{Action, NextStep},
    context::Context,
    image_cleanup::record,
    job::JobRole,
    outcome::{END_TIMEOUT, JobOutcome},
    target, thaw,
};
use crate::{model::pause_state, reasons};

pub(super) fn next_step(context: Context<'_>) -> NextStep<'_> {
    let (observed, source) = (context.observed, context.observed.source.as_ref());
    if source.is_some_and(|source| pause_state::depends_on(&source.sandbox, context.snapshot)) {
        let message = "the snapshot holds the files of a paused sandbox, and stays until that is resumed or deleted";
        let warning = Cause::new(reasons::SNAPSHOT_IN_USE, message);
        return NextStep::default().with_warning(Some(warning));
    }
    if let Some(fork) = observed
        .fork
        .as_ref()
        .filter(|_| pause_state::has_succeeded(context.snapshot))
    {
        let message = format!("the snapshot stays for as long as {fork} names it in snapshotRef");
        return NextStep::default()
            .with_warning(Some(Cause::new(reasons::SNAPSHOT_IN_USE, message)));
    }
    let step = stop_and_thaw(context, "the snapshot was deleted");
    if let Some(step) = step.or_else(|| thaw_after_pause(context)) {
        return step;
    }
    // The commit Job is deleted first. If it outlived the unpause Job, the pod would seem to need
    // another thaw.
    let mut jobs = observed.commit.iter().chain(&observed.unpause);
    match jobs.find(|it| !it.job.is_terminating()) {
        Some(it) => Action::DeleteJob(&it.job).into(),
        None => record_images(context),
    }
}

/// If the record is refused, as in a namespace that is being deleted, the images stay and the snapshot goes.
fn record_images(context: Context<'_>) -> NextStep<'_> {
    let observed = context.observed;
    // A snapshot of a paused sandbox shares its images with the snapshot of the pause. If this snapshot retains them,
    // they must not be deleted after the other snapshot either.
    if record::retains_images(context.snapshot) {
        if let Some(pause) = observed
            .shared_pause
            .as_deref()
            .filter(|it| !record::retains_images(it))
        {
            return Action::RetainImagesOf(pause).into();
        }
        if let Some(record) = observed
            .records_of_images
            .iter()
            .find(|it| !it.is_terminating())
        {
            return Action::DeleteRecord(record).into();
        }
    }
    let create = record::create(context.snapshot, &observed.options);
    let Some(create) = create.filter(|_| !observed.has_image_record) else {
        return Action::RemoveFinalizer.into();
    };
    match create.failure(context.failures) {
        Some(failure) if failure.reason.is_refusal() => {
            let warning = Cause::new(reasons::IMAGES_NOT_DELETED, &failure.cause.message);
            NextStep::from(Action::RemoveFinalizer).with_warning(Some(warning))
        }
        _ => Action::RecordImages.into(),
    }
}

/// Stops the committer and then thaws the pod, because a running committer could freeze the pod
/// again. Returns `None` once both are done.
pub(super) fn stop_and_thaw<'a>(context: Context<'a>, why: &str) -> Option<NextStep<'a>> {
    let can_thaw = context.observed.may_thaw() && context.observed.pod().is_ok();
    // Stopping the commit Job deletes the evidence that the pod may be frozen, so that fact is
    // stored first.
    if can_thaw && thaw::stored(context.snapshot).is_none() && thaw::is_needed(context) {
        return Some(Action::SetNeedsThaw(Some(why.to_owned())).into());
    }
    stop_commit(context).or_else(|| thaw::finish(context))
}

/// A committer that is told to stop thaws the pod. The next snapshot must not begin before that
/// thaw.
fn stop_commit(context: Context<'_>) -> Option<NextStep<'_>> {
    let commit = context.observed.commit.as_ref()?;
    if commit.job.is_terminating() {
        // On a node that does not answer, the Job's pod never ends.
        let deadline = after(&commit.job.metadata.deletion_timestamp, END_TIMEOUT)?;
        return (deadline > context.now).then(|| NextStep::wait_until(Some(deadline)));
    }
    let has_succeeded = matches!(context.outcome(commit), JobOutcome::Succeeded(_));
    (!has_succeeded && !commit.job.is_finished()).then(|| Action::StopJob(&commit.job).into())
}

/// Thaws the pod of a snapshot that was taken to pause a sandbox. If the snapshot has succeeded,
/// the pod is certainly frozen, even if the commit Job is long gone. Otherwise nothing shows that
/// the pod is frozen, so the thaw is tried only once.
fn thaw_after_pause(context: Context<'_>) -> Option<NextStep<'_>> {
    if !target::is_freezing_pod(context.snapshot) || !context.observed.may_thaw() {
        return None;
    }
    let Some((_, pod)) = context.observed.pod().ok()? else {
        return Some(NextStep::wait_until(context.next_pod_check()));
    };
    let is_frozen = pause_state::has_succeeded(context.snapshot);
    let is_refused = context
        .create_failure(JobRole::Unpause)
        .is_some_and(|failure| {
            failure.reason.is_refusal() && failure.reason != FailureReason::QuotaExceeded
        });
    Some(match context.unpause_outcome() {
        Some(JobOutcome::Succeeded(_)) => Action::SetKeepsFrozen(None).into(),
        _ if is_frozen => thaw::keep_trying(context, pod),
        None if !is_refused => Action::CreateUnpauseJob(pod).into(),
        Some(JobOutcome::Pending(deadline)) => NextStep::wait_until(deadline),
        _ => Action::SetKeepsFrozen(None).into(),
    })
}

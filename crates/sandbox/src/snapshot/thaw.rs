//! Thaws a pod, which lets its frozen processes continue, with as many Jobs as that takes.
//!
//! The committer, the program in the commit Job, freezes the processes while it saves their files.
//! A committer that is killed leaves them frozen.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::deadline::after;
use jiff::SignedDuration;

use super::{
    action::{Action, NextStep},
    context::Context,
    outcome::JobOutcome,
    target,
};
use crate::{model::source::SourcePod, reasons};

/// A snapshot has this annotation while its pod needs a thaw, because the commit Job that shows the
/// need may be deleted first. The value says why the commit failed.
pub(super) const ANNOTATION: &str = "drover.dev/needs-thaw";
/// The minimum time between two Jobs that thaw one pod.
const INTERVAL: SignedDuration = SignedDuration::from_secs(30);

/// Why the commit failed, if the snapshot has stored that its pod needs a thaw.
pub(super) fn stored(snapshot: &SandboxSnapshot) -> Option<&str> {
    snapshot.annotation(ANNOTATION)
}

/// Whether a committer may have left the pod frozen, and no Job has thawed it since.
pub(super) fn is_needed(context: Context<'_>) -> bool {
    let (observed, snapshot) = (context.observed, context.snapshot);
    let is_stored = stored(snapshot).is_some();
    let is_for_pause = target::should_leave_pod_frozen(snapshot);
    let may_be_frozen = observed.commit.as_ref().map_or(is_stored, |commit| {
        // A deletion stops the committer of an ordinary snapshot, which then thaws the pod itself.
        let may_freeze = commit.is_running() && (is_for_pause || !snapshot.is_terminating());
        may_freeze
            || commit.has_left_frozen(is_for_pause)
            || (is_stored && commit.job.is_terminating())
    });
    may_be_frozen && !matches!(context.unpause_outcome(), Some(JobOutcome::Succeeded(_)))
}

/// The next step to thaw `pod`. `why` says why the commit failed.
pub(super) fn next_step<'a>(context: Context<'a>, pod: &'a SourcePod, why: &str) -> NextStep<'a> {
    match stored(context.snapshot) {
        None => Action::SetNeedsThaw(Some(why.to_owned())).into(),
        Some(_) => keep_trying(context, pod),
    }
}

/// Creates a Job that thaws `pod`, and replaces such a Job if it has failed.
pub(super) fn keep_trying<'a>(context: Context<'a>, pod: &'a SourcePod) -> NextStep<'a> {
    let Some(unpause) = &context.observed.unpause else {
        return Action::CreateUnpauseJob(pod).into();
    };
    match context.outcome(unpause) {
        JobOutcome::Pending(deadline) => NextStep::wait_until(deadline),
        JobOutcome::Succeeded(_) => NextStep::default(),
        JobOutcome::Failed(why) | JobOutcome::NotStarted(why) => {
            let step = match after(&unpause.job.metadata.creation_timestamp, INTERVAL) {
                Some(retry_at) if retry_at > context.now => NextStep::wait_until(Some(retry_at)),
                _ if unpause.job.is_terminating() => NextStep::default(),
                _ => Action::DeleteJob(&unpause.job).into(),
            };
            let message = format!("pod {} may still be frozen: {why}", pod.view.name());
            step.with_warning(Some(Cause::new(reasons::THAW_FAILED, message)))
        }
    }
}

/// The next step for a snapshot that has failed or is being deleted, or `None` once no thaw is
/// outstanding.
pub(super) fn finish(context: Context<'_>) -> Option<NextStep<'_>> {
    match context.observed.pod() {
        Ok(found) if context.observed.may_thaw() && is_needed(context) => Some(match found {
            Some((_, pod)) => next_step(context, pod, "the commit was abandoned"),
            None => NextStep::wait_until(context.next_pod_check()),
        }),
        _ => stored(context.snapshot).map(|_| Action::SetNeedsThaw(None).into()),
    }
}

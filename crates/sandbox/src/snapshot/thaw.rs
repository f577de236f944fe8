//! Thaws a pod that a committer may have left frozen, with as many Jobs as that takes.

use drover_api::sandbox::SandboxSnapshot;
use drover_core::{conditions::Cause, meta::MetaExt};
use jiff::{SignedDuration, Timestamp};

use super::{
    action::{Action, NextStep},
    observe::Observed,
    outcome::{JobOutcome, after},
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
pub(super) fn is_needed(observed: &Observed, now: Timestamp) -> bool {
    let snapshot = &*observed.snapshot;
    let (is_stored, is_for_pause) = (
        stored(snapshot).is_some(),
        target::should_leave_pod_frozen(snapshot),
    );
    let may_be_frozen = observed.commit.as_ref().map_or(is_stored, |run| {
        // A deletion stops the committer of an ordinary snapshot, which then thaws the pod itself.
        let may_freeze = run.is_running() && (is_for_pause || !snapshot.is_terminating());
        may_freeze || run.has_left_frozen(is_for_pause) || (is_stored && run.job.is_terminating())
    });
    may_be_frozen && !has_succeeded(observed, now)
}

fn has_succeeded(observed: &Observed, now: Timestamp) -> bool {
    let outcome = observed
        .unpause
        .as_ref()
        .map(|run| run.outcome(&observed.options, now));
    matches!(outcome, Some(JobOutcome::Succeeded(_)))
}

/// The next step to thaw `pod`. `why` says why the commit failed.
pub(super) fn next_step<'a>(
    observed: &'a Observed,
    pod: &'a SourcePod,
    why: &str,
    now: Timestamp,
) -> NextStep<'a> {
    match stored(&observed.snapshot) {
        None => Action::SetNeedsThaw(Some(why.to_owned())).into(),
        Some(_) => keep_trying(observed, pod, now),
    }
}

/// Creates a Job that thaws `pod`, and replaces such a Job if it has failed.
pub(super) fn keep_trying<'a>(
    observed: &'a Observed,
    pod: &'a SourcePod,
    now: Timestamp,
) -> NextStep<'a> {
    let Some(run) = &observed.unpause else {
        return Action::CreateUnpauseJob(pod).into();
    };
    match run.outcome(&observed.options, now) {
        JobOutcome::Pending(deadline) => NextStep::wait_until(deadline),
        JobOutcome::Succeeded(_) => NextStep::default(),
        JobOutcome::Failed(why) | JobOutcome::NotStarted(why) => {
            let step = match after(run.job.metadata.creation_timestamp.as_ref(), INTERVAL) {
                Some(retry_at) if retry_at > now => NextStep::wait_until(Some(retry_at)),
                _ if run.job.is_terminating() => NextStep::default(),
                _ => Action::DeleteJob(&run.job).into(),
            };
            let message = format!("pod {} may still be frozen: {why}", pod.view.name());
            step.with_warning(Some(Cause::new(reasons::THAW_FAILED, message)))
        }
    }
}

/// The next step for a snapshot that has failed or is being deleted, or `None` once no thaw is
/// outstanding.
pub(super) fn finish(observed: &Observed, now: Timestamp) -> Option<NextStep<'_>> {
    match observed.pod() {
        Ok(found) if observed.may_thaw() && is_needed(observed, now) => Some(match found {
            Some((_, pod)) => next_step(observed, pod, "the commit was abandoned", now),
            None => NextStep::wait_for_source(now),
        }),
        _ => stored(&observed.snapshot).map(|_| Action::SetNeedsThaw(None).into()),
    }
}

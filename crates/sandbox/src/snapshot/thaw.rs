//! Thaws a pod that a committer may have left frozen, with as many Jobs as that takes.

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{Plan, Write};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    job,
    observe::Observed,
    outcome::{Outcome, after},
    pin,
};
use crate::{api::SandboxSnapshot, sandbox::SourcePod};

/// A snapshot has this while its pod is yet to be thawed, since the commit Job that shows so may be deleted
/// before that. Its value says why the commit failed.
const ANNOTATION: &str = "drover.dev/needs-thaw";
/// The least time between two Jobs that are to thaw one pod.
const INTERVAL: SignedDuration = SignedDuration::from_secs(30);

/// Why the commit failed, if the snapshot has stored that its pod needs a thaw.
pub(super) fn stored(snapshot: &SandboxSnapshot) -> Option<&str> {
    snapshot.annotation(ANNOTATION)
}

pub(super) fn store(snapshot: &SandboxSnapshot, why: Option<&str>) -> Write {
    Write::patch(
        snapshot,
        json!({"metadata": {"annotations": {ANNOTATION: why}}}),
    )
}

/// Whether a committer may have left the pod frozen, and no Job has thawed it since.
pub(super) fn is_needed(observed: &Observed, now: Timestamp) -> bool {
    let snapshot = &*observed.snapshot;
    let (is_stored, is_for_pause) = (stored(snapshot).is_some(), pin::keeps_frozen(snapshot));
    let may_be_frozen = observed
        .surroundings
        .commit
        .as_ref()
        .map_or(is_stored, |run| {
            // A deletion stops the committer of an ordinary snapshot, which then thaws the pod itself.
            let may_freeze = run.is_running() && (is_for_pause || !snapshot.is_terminating());
            may_freeze
                || run.has_left_frozen(is_for_pause)
                || (is_stored && run.job.is_terminating())
        });
    may_be_frozen && !has_succeeded(observed, now)
}

fn has_succeeded(observed: &Observed, now: Timestamp) -> bool {
    let outcome = observed
        .surroundings
        .unpause
        .as_ref()
        .map(|run| run.outcome(&observed.options, now));
    matches!(outcome, Some(Outcome::Succeeded(_)))
}

/// The next step to thaw `pod`. `why` is why the commit failed.
pub(super) fn plan(observed: &Observed, pod: &SourcePod, why: &str, now: Timestamp) -> Plan {
    match stored(&observed.snapshot) {
        None => Plan::default().write([store(&observed.snapshot, Some(why))]),
        Some(_) => keep_trying(observed, pod, now),
    }
}

/// Makes a Job that thaws `pod`, and replaces one that has failed.
pub(super) fn keep_trying(observed: &Observed, pod: &SourcePod, now: Timestamp) -> Plan {
    let Observed {
        snapshot,
        surroundings,
        options,
    } = observed;
    let plan = Plan::default();
    let Some(run) = &surroundings.unpause else {
        return plan.write([job::unpause(snapshot, &pod.view, options)]);
    };
    match run.outcome(options, now) {
        Outcome::Open(deadline) => plan.requeue_at(deadline),
        Outcome::Succeeded(_) => plan,
        Outcome::Failed(why) | Outcome::NotStarted(why) => {
            let message = format!("pod {} may still be frozen: {why}", pod.view.name());
            let plan = plan.warn([Cause::new("ThawFailed", message)]);
            match after(run.job.metadata.creation_timestamp.as_ref(), INTERVAL)
                .filter(|next| *next > now)
            {
                Some(next) => plan.requeue_at(Some(next)),
                None => {
                    plan.write((!run.job.is_terminating()).then(|| job::delete(&run.job, options)))
                }
            }
        }
    }
}

/// For a snapshot that has failed or is being deleted. `None` once nothing is left to do for a thaw.
pub(super) fn finish(observed: &Observed, now: Timestamp) -> Option<Plan> {
    let snapshot = &*observed.snapshot;
    match observed.pod() {
        Ok(found) if observed.may_thaw() && is_needed(observed, now) => Some(match found {
            Some((_, pod)) => plan(observed, pod, "the commit was given up", now),
            None => Plan::default().requeue_at(now.checked_add(SignedDuration::from_secs(1)).ok()),
        }),
        _ => stored(snapshot).map(|_| Plan::default().write([store(snapshot, None)])),
    }
}

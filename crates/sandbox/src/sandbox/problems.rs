//! The problems that fail a sandbox or keep it waiting.

use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::{self, FailureSummary},
};
use drover_runtime::{Failure, Verb};
use jiff::Timestamp;

use super::{
    assessment::Assessment,
    image_pulls, losses,
    pause::step::{PauseStep, not_resumable},
    waiting::{self, Wait},
};
use crate::{
    model::pause_state::stored_condition,
    reasons::{self, PAUSE_FAILED},
};

pub(super) struct Problems<'a> {
    /// An invalid spec, or a write that has failed.
    pub(super) blocker: Option<Readiness>,
    pub(super) wait: Option<Wait>,
    pub(super) failed_pods: Option<FailureSummary<'a>>,
    pub(super) failing_pull: Option<Cause>,
    /// The pod was lost during a pause.
    pub(super) lost_unsaved: Option<Cause>,
    pub(super) restart: Option<Cause>,
    pub(super) pause_refusal: Option<Cause>,
}

impl<'a> Problems<'a> {
    pub(super) fn of(assessed: &Assessment<'a>, failures: &[Failure], now: Timestamp) -> Self {
        let spec_error = assessed
            .spec_error
            .as_ref()
            .or(assessed.shard_error.as_ref());
        let open = assessed
            .observed
            .active_pods()
            .filter(|member| !assessed.has_completed(member.index));
        let pods = open
            .map(|member| &*member.pod)
            .filter(|pod| !image_pulls::is_failing(assessed, pod));
        Self {
            blocker: spec_error
                .cloned()
                .map(Readiness::Stalled)
                .or_else(|| Failure::readiness(failures)),
            wait: waiting::cause(assessed, now),
            failed_pods: FailureSummary::of(pods),
            failing_pull: image_pulls::cause(assessed),
            lost_unsaved: lost_unsaved(assessed),
            restart: losses::first_restart(assessed),
            pause_refusal: pause_refusal(&assessed.step, failures),
        }
    }
}

/// The readiness that follows from the worst of the problems.
pub(super) fn unreadiness(
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    task_failure: Option<Cause>,
) -> Option<Readiness> {
    let lost_files = problems.lost_unsaved.as_ref().or(problems.restart.as_ref());
    lost_files
        .cloned()
        .map(Readiness::Stalled)
        .or_else(|| problems.blocker.clone())
        .or_else(|| Some(failure_readiness(assessed, problems.failed_pods.as_ref()?)))
        .or(task_failure.map(Readiness::Stalled))
        .or_else(|| problems.failing_pull.clone().map(Readiness::Working))
        .or_else(|| Some(Readiness::Working(problems.wait.as_ref()?.cause.clone())))
}

/// Why the requested pause ends here. A refused write is stored in the status first, and ends the
/// pause in the next reconcile.
fn pause_refusal(step: &PauseStep, failures: &[Failure]) -> Option<Cause> {
    let is_final = |failure: &&Failure| failure.verb == Verb::Create && failure.reason.is_refusal();
    match step {
        PauseStep::Refused(cause) => Some(cause.clone()),
        PauseStep::Quiescing | PauseStep::Saved(Some(_)) => {
            failures
                .iter()
                .find(is_final)
                .map(|failure| match &*failure.kind {
                    "Pod" => not_resumable(&failure.cause),
                    _ => Cause::new(reasons::SNAPSHOT_FAILED, &failure.cause.message),
                })
        }
        _ => None,
    }
}

/// Why a sandbox stays failed whatever its pods do: they no longer hold the user's files.
fn lost_unsaved(assessed: &Assessment<'_>) -> Option<Cause> {
    let pause_failure = match &assessed.step {
        PauseStep::Refused(cause) => Some(cause.clone()),
        _ => stored_condition(&assessed.sandbox, PAUSE_FAILED),
    };
    pause_failure.filter(|cause| cause.reason == reasons::POD_NOT_FOUND)
}

fn failure_readiness(assessed: &Assessment<'_>, summary: &FailureSummary<'_>) -> Readiness {
    let describe = |pod: &pod::PodView, failure: &pod::Failure| {
        Cause::new(
            &failure.reason,
            format!("pod {}: {}", pod.name(), failure.message),
        )
    };
    let lost = |pod| {
        pod::Failure::of(pod)
            .filter(|failure| failure.permanent)
            .map(|failure| describe(pod, &failure))
    };
    let retrying = || Readiness::Working(describe(summary.sample, &summary.primary));
    let open = assessed
        .active_pods()
        .filter(|member| !assessed.has_completed(member.index));
    open.map(|member| &*member.pod)
        .find_map(lost)
        .map_or_else(retrying, Readiness::Stalled)
}

//! What is wrong with a sandbox, or keeps it waiting.

use drover_core::{
    conditions::{self, Cause, Readiness},
    meta::MetaExt,
    pod::{self, FailureSummary},
};
use drover_runtime::{Failure, Refusal, Verb};
use jiff::Timestamp;

use super::{
    image_pulls,
    observe::Observed,
    pause::{self, PAUSE_FAILED, POD_NOT_FOUND, SNAPSHOT_FAILED, Step},
    restarts,
    waiting::{self, Wait},
};
use crate::api::BatchSandboxStatus;

pub(super) struct Problems<'a> {
    /// An invalid spec, or a write that has failed.
    pub(super) obstacle: Option<Readiness>,
    pub(super) wait: Option<Wait>,
    pub(super) failed_pods: Option<FailureSummary<'a>>,
    pub(super) failing_pull: Option<Cause>,
    /// The pod was lost during a pause.
    pub(super) lost_unsaved: Option<Cause>,
    pub(super) restart: Option<Cause>,
    pub(super) pause_refusal: Option<Cause>,
}

impl<'a> Problems<'a> {
    pub(super) fn of(
        observed: &'a Observed,
        stored: &BatchSandboxStatus,
        failures: &[Failure],
        now: Timestamp,
    ) -> Self {
        let fault = observed.fault.as_ref().or(observed.bad_shard.as_ref());
        let open = observed
            .members()
            .filter(|member| !observed.has_completed(member.index));
        let pods = open
            .map(|member| &*member.pod)
            .filter(|pod| !image_pulls::is_failing(observed, pod));
        Self {
            obstacle: fault
                .cloned()
                .map(Readiness::Stalled)
                .or_else(|| Failure::readiness(failures)),
            wait: waiting::cause(observed, now),
            failed_pods: FailureSummary::of(pods),
            failing_pull: image_pulls::cause(observed, &stored.conditions),
            lost_unsaved: lost_state(stored, &observed.step),
            restart: restarts::first(observed),
            pause_refusal: pause_refusal(&observed.step, failures),
        }
    }
}

/// The worst of the problems.
pub(super) fn unreadiness(
    observed: &Observed,
    problems: Problems<'_>,
    task_failure: Option<Cause>,
) -> Option<Readiness> {
    (problems
        .lost_unsaved
        .or(problems.restart)
        .map(Readiness::Stalled)
        .or(problems.obstacle))
    .or_else(|| {
        problems
            .failed_pods
            .as_ref()
            .map(|summary| failure_readiness(observed, summary))
    })
    .or(task_failure.map(Readiness::Stalled))
    .or(problems.failing_pull.map(Readiness::Working))
    .or(problems.wait.map(|wait| Readiness::Working(wait.cause)))
}

/// Why the pause that was asked for ends here. A refused write is stored first, and ends it in the next pass.
fn pause_refusal(step: &Step, failures: &[Failure]) -> Option<Cause> {
    let is_final = |failure: &&Failure| {
        failure.verb == Verb::Create
            && matches!(failure.refusal, Refusal::Invalid | Refusal::Forbidden)
    };
    match step {
        Step::Refused(cause) => Some(cause.clone()),
        Step::Quiescing | Step::Saved(Some(_)) => {
            failures
                .iter()
                .find(is_final)
                .map(|failure| match &*failure.kind {
                    "Pod" => pause::not_resumable(&failure.cause),
                    _ => Cause::new(SNAPSHOT_FAILED, &failure.cause.message),
                })
        }
        _ => None,
    }
}

/// Why a sandbox stays failed whatever its pods do: they no longer hold the user's files.
fn lost_state(stored: &BatchSandboxStatus, step: &Step) -> Option<Cause> {
    let earlier = conditions::find_true(&stored.conditions, PAUSE_FAILED)
        .map(|failed| Cause::new(&failed.reason, &failed.message));
    let latest = if let Step::Refused(cause) = step {
        Some(cause.clone())
    } else {
        earlier
    };
    latest.filter(|cause| cause.reason == POD_NOT_FOUND)
}

fn failure_readiness(observed: &Observed, summary: &FailureSummary<'_>) -> Readiness {
    let blame = |pod: &pod::PodView, failure: &pod::Failure| {
        Cause::new(
            &failure.reason,
            format!("pod {}: {}", pod.name(), failure.message),
        )
    };
    let lost = |pod| {
        pod::Failure::of(pod)
            .filter(|failure| failure.permanent)
            .map(|failure| blame(pod, &failure))
    };
    let retrying = || Readiness::Working(blame(summary.sample, &summary.primary));
    let open = observed
        .members()
        .filter(|member| !observed.has_completed(member.index));
    open.map(|member| &*member.pod)
        .find_map(lost)
        .map_or_else(retrying, Readiness::Stalled)
}

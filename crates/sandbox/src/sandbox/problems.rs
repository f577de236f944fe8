//! Collects the problems of a sandbox. The phase, the conditions and the Warning events all follow
//! from them.

use drover_core::{
    conditions::{Cause, Readiness},
    pod::FailureSummary,
};
use drover_runtime::{Failure, FailureReason, Verb};
use jiff::Timestamp;

use super::{
    assessment::Assessment,
    executor_access,
    idle::shrink::Shrinking,
    image_pulls, lost_files,
    pause::step::{PauseStep, not_resumable},
    waiting::{self, PoolWait},
};
use crate::reasons::{self, PAUSE_FAILED};

pub(super) struct Problems<'a> {
    /// Why the spec is invalid for all pods, or for a pod that is missing.
    pub(super) spec_errors: Vec<Cause>,
    /// The readiness that follows from an invalid spec, from a write that has failed, or else from what must be
    /// ready before a pod is created.
    pub(super) error: Option<Readiness>,
    pub(super) pool_wait: Option<PoolWait>,
    /// The pods of finished tasks keep the other tasks from getting one.
    pub(super) held_pods: Option<Readiness>,
    pub(super) shrinking: Shrinking<'a>,
    pub(super) failed_pods: Option<FailureSummary<'a>>,
    pub(super) failing_pull: Option<Cause>,
    /// The pod was lost during a pause, before its files were saved. The sandbox then stays failed,
    /// because a new pod does not hold the user's files.
    pub(super) lost_during_pause: Option<Cause>,
    /// A container was restarted while the user had its pod.
    pub(super) restart: Option<Cause>,
    /// Why the requested pause cannot go on.
    pub(super) pause_refusal: Option<Cause>,
    /// The conditions about who can call the pods' [executors](super::executors), by type.
    pub(super) executor_access: [(&'static str, Option<Cause>); 2],
}

impl<'a> Problems<'a> {
    pub(super) fn of(assessed: &Assessment<'a>, failures: &'a [Failure], now: Timestamp) -> Self {
        let shrinking = Shrinking::of(assessed, failures);
        let pool_wait = PoolWait::of(assessed, now);
        let held_pods = waiting::held_by_finished_tasks(assessed, pool_wait.as_ref(), failures);
        let is_explained = |it: &Failure| {
            shrinking.failures.contains(&it)
                || (held_pods.is_some()
                    && it.reason == FailureReason::QuotaExceeded
                    && it.kind == "Pod")
        };
        let unexplained = Vec::from_iter(failures.iter().filter(|it| !is_explained(it)).cloned());
        let spec_errors = [assessed.spec_error.clone(), assessed.patched_pod_error()];
        let spec_errors: Vec<_> = spec_errors.into_iter().flatten().collect();
        let invalid_spec = spec_errors.first().cloned().map(Readiness::Stalled);
        let pods = assessed.uncompleted_pods().map(|pod| &*pod.view);
        let pods = pods.filter(|pod| !image_pulls::is_failing(assessed, pod));
        let pause_failure = match &assessed.step {
            PauseStep::Refused(cause) => Some(cause.clone()),
            _ => assessed.sandbox.condition(PAUSE_FAILED),
        };
        Self {
            spec_errors,
            error: invalid_spec
                .or_else(|| Failure::readiness(&unexplained))
                .or(assessed.blocker().cloned()),
            pool_wait,
            held_pods,
            shrinking,
            failed_pods: FailureSummary::of(pods),
            failing_pull: image_pulls::cause(assessed),
            lost_during_pause: pause_failure.filter(|cause| cause.reason == reasons::POD_NOT_FOUND),
            restart: lost_files::first_restart(assessed),
            pause_refusal: pause_refusal(&assessed.step, failures),
            executor_access: executor_access::conditions(assessed),
        }
    }

    /// The cause of [`Self::error`], if retrying cannot fix it.
    pub(super) fn permanent_error(&self) -> Option<Cause> {
        match &self.error {
            Some(Readiness::Stalled(cause)) => Some(cause.clone()),
            _ => None,
        }
    }
}

/// Why the pause cannot go on. If the API server refuses a create, the refusal is stored in the
/// status first, and ends the pause in the next reconcile.
fn pause_refusal(step: &PauseStep, failures: &[Failure]) -> Option<Cause> {
    let is_final = |failure: &&Failure| {
        ["Pod", "SandboxSnapshot"].contains(&&*failure.kind)
            && failure.verb == Verb::Create
            && failure.reason.is_refusal()
    };
    let failure = match step {
        PauseStep::Refused(cause) => return Some(cause.clone()),
        PauseStep::StoppingTasks | PauseStep::RemovingPods(_) | PauseStep::Saved(Some(_)) => {
            failures.iter().find(is_final)?
        }
        _ => return None,
    };
    Some(match &*failure.kind {
        "Pod" => not_resumable(&failure.cause),
        _ => Cause::new(reasons::SNAPSHOT_FAILED, &failure.cause.message),
    })
}

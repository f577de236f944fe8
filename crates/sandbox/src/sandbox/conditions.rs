//! Decides which conditions a sandbox has, apart from `AllReady`, `Reconciling` and `Stalled`,
//! which [`readiness`](super::readiness) decides.
//!
//! OpenSandbox is the project that defines this API. Its server and its clients read the
//! conditions, so their types, reasons and some messages are fixed.

use drover_api::sandbox::{PauseReason, SandboxPhase};
use drover_core::{
    conditions::{Cause, READY},
    pod::FailureSummary,
};

use super::{
    assessment::Assessment, lost_files, pause::step::PauseStep, problems::Problems, task_results,
    task_spec,
};
use crate::model::pause_state;
use crate::reasons::{
    self, PAUSE_FAILED, PAUSED, POD_FAILED, POD_REPLACED, POOL_ALLOCATION_PENDING, PROGRESSING,
    RESUME_FAILED, TASK_FAILED, TASK_PATCHES_IGNORED,
};

/// Condition types, each with its cause if the condition is true, or with `None` if it must be
/// removed. A stored condition of any other type stays as it is.
pub(super) type Conditions = Vec<(&'static str, Option<Cause>)>;

/// If a condition's `reason` is one of these, OpenSandbox's clients compare its message word for
/// word. Other messages get the failure's details appended.
const WELL_KNOWN_REASONS: [&str; 4] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "CreateContainerConfigError",
];

const IDLE_MESSAGE: &str =
    "Sandbox is paused for lack of activity, until the annotation drover.dev/active-at changes";

pub(super) fn of(
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    phase: SandboxPhase,
) -> Conditions {
    let (mut pod_failure, mut resume_failure) = (None, None);
    if phase == SandboxPhase::Failed {
        let summary = problems.failed_pods.as_ref();
        resume_failure = summary.map(|summary| describe_failures(summary, "during resume"));
        // When the phase is `Failed`, OpenSandbox's server reads the cause from `PodFailed`. So that
        // condition is set even if no pod could be created.
        pod_failure = summary
            .map(|summary| describe_failures(summary, ""))
            .or(problems.restart.clone())
            .or(problems.permanent_error());
    }
    let mut conditions = match &assessed.step {
        _ if problems.pause_refusal.is_some() => {
            vec![(PAUSE_FAILED, problems.pause_refusal.clone())]
        }
        PauseStep::Accepted => vec![(PAUSE_FAILED, None), (RESUME_FAILED, None)],
        PauseStep::Paused(Some(cause)) => vec![(RESUME_FAILED, Some(cause.clone()))],
        PauseStep::ResumeAccepted | PauseStep::Resuming(_) => vec![(RESUME_FAILED, resume_failure)],
        _ => Vec::new(),
    };
    conditions.push((POD_FAILED, pod_failure));

    let (mut ready, mut progressing, mut paused) = (None, None, None);
    let cause = |reason, message| Some(Cause::new(reason, message));
    match phase {
        _ if assessed.needs_no_more_pods() => {}
        SandboxPhase::Completed | SandboxPhase::Failed => {}
        SandboxPhase::Pending => {
            let creating = cause(reasons::CREATING, "Sandbox is being created");
            progressing = problems.failing_pull.clone().or(creating);
        }
        SandboxPhase::Succeed => ready = cause(reasons::PODS_READY, "Sandbox is running"),
        SandboxPhase::Pausing => progressing = cause(reasons::PAUSE_IN_PROGRESS, "Pausing sandbox"),
        SandboxPhase::Paused => {
            paused = match pause_state::current(&assessed.sandbox)
                .unwrap_or_default()
                .reason
            {
                PauseReason::Idle => cause(reasons::IDLE, IDLE_MESSAGE),
                _ => cause(PAUSED, "Sandbox is paused"),
            };
        }
        SandboxPhase::Resuming => {
            progressing = cause(reasons::RESUME_IN_PROGRESS, "Resuming sandbox");
        }
    }
    // A completed sandbox keeps the condition `Ready` as false, with the time of the completion.
    if phase != SandboxPhase::Completed {
        conditions.push((READY, ready));
    }

    let blocked = problems
        .pool_wait
        .as_ref()
        .filter(|wait| wait.is_pool_missing_or_exhausted());
    let ignored_patches = task_spec::ignored_task_patches(&assessed.sandbox);
    conditions.extend([
        (PROGRESSING, progressing),
        (PAUSED, paused),
        (POOL_ALLOCATION_PENDING, blocked.map(|it| it.cause.clone())),
        (TASK_FAILED, assessed.tasks.failure_summary()),
        (TASK_PATCHES_IGNORED, ignored_patches),
        (
            reasons::RESULTS_DROPPED,
            task_results::dropped_cause(&assessed.tasks),
        ),
        (reasons::SHRUNK, problems.shrinking.shrunk.clone()),
        (reasons::SHRINK_FAILED, problems.shrinking.problem.clone()),
        (
            reasons::OTHER_NETWORK_POLICIES,
            assessed.policy.others.clone(),
        ),
        (POD_REPLACED, lost_files::cause(assessed)),
    ]);
    conditions.extend(problems.executor_access.clone());
    conditions
}

fn describe_failures(summary: &FailureSummary<'_>, occasion: &str) -> Cause {
    let (commonest_failure, example_pod) = (&summary.primary, summary.sample);
    let (reason, mut message) = (&commonest_failure.reason, summary.message(occasion));
    let app_containers = example_pod.status.container_statuses.iter();
    let mut waits = app_containers.filter_map(|container| container.state.waiting.as_ref());
    if !(WELL_KNOWN_REASONS.contains(&&**reason) && waits.any(|wait| wait.reason == *reason)) {
        message += &format!("; {}", commonest_failure.message);
    }
    Cause::new(reason, message)
}

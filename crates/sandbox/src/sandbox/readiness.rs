//! Decides a sandbox's [`Readiness`], which becomes its conditions `AllReady`, `Reconciling` and
//! `Stalled`. Tools such as `kubectl wait` and Flux read those.

use drover_api::sandbox::SandboxPhase;
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
    pod::{self, PodView},
};

use super::{assessment::Assessment, completion, pause::step::PauseStep, problems::Problems};
use crate::{
    model::unready,
    reasons::{self, PAUSE_FAILED, RESUME_FAILED},
};

/// Returns `None` for a paused sandbox, which has none of the three conditions unless its resume
/// has failed.
pub(super) fn of(
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    phase: SandboxPhase,
) -> Option<Readiness> {
    let (sandbox, step) = (&assessed.sandbox, &assessed.step);
    match phase {
        SandboxPhase::Paused if let PauseStep::Paused(Some(cause)) = step => {
            Some(Readiness::Stalled(cause.clone()))
        }
        SandboxPhase::Paused if sandbox.spec.pause == Some(false) => {
            sandbox.condition(RESUME_FAILED).map(Readiness::Stalled)
        }
        SandboxPhase::Paused => None,
        SandboxPhase::Pausing => {
            let message = match step {
                PauseStep::Saved(None) => "the files are saved, and the pod has yet to stop",
                _ => "Pausing sandbox",
            };
            let pausing = Readiness::working(reasons::PAUSE_IN_PROGRESS, message);
            problems.error.clone().or(Some(pausing))
        }
        _ => worst_problem(assessed, problems)
            .or_else(|| outstanding_pause(assessed, problems))
            .or_else(|| assessed.node_drain.problem.clone().map(Readiness::Stalled))
            .or_else(|| {
                problems
                    .shrinking
                    .pending_growth
                    .clone()
                    .map(Readiness::Working)
            })
            .or_else(|| match phase {
                SandboxPhase::Completed => Some(Readiness::Done(completion::cause(assessed))),
                _ => Some(progress(assessed)),
            }),
    }
}

fn worst_problem(assessed: &Assessment<'_>, problems: &Problems<'_>) -> Option<Readiness> {
    let lost_files = problems.lost_during_pause.clone();
    let pool_wait = problems.pool_wait.as_ref().map(|wait| wait.cause.clone());
    let wait = problems.failing_pull.clone().or(pool_wait);
    (lost_files
        .or(problems.restart.clone())
        .map(Readiness::Stalled))
    .or_else(|| problems.error.clone())
    .or_else(|| {
        problems
            .held_pods
            .clone()
            .filter(|it| matches!(it, Readiness::Stalled(_)))
    })
    .or_else(|| pod_failure(assessed, problems))
    .or_else(|| assessed.tasks.failure_summary().map(Readiness::Stalled))
    .or_else(|| problems.held_pods.clone())
    .or(wait.map(Readiness::Working))
}

/// The sandbox is stalled if any pod has failed permanently. Otherwise the kubelet is still retrying.
fn pod_failure(assessed: &Assessment<'_>, problems: &Problems<'_>) -> Option<Readiness> {
    let summary = problems.failed_pods.as_ref()?;
    let describe = |pod: &PodView, failure: &pod::Failure| {
        let message = format!("pod {}: {}", pod.name(), failure.message);
        Cause::new(&failure.reason, message)
    };
    for pod in assessed.uncompleted_pods() {
        if let Some(failure) = pod::Failure::of(pod).filter(|failure| failure.permanent) {
            return Some(Readiness::Stalled(describe(pod, &failure)));
        }
    }
    let cause = describe(summary.sample, &summary.primary);
    Some(Readiness::Working(cause))
}

/// The readiness of a running sandbox whose requested pause has not started, or has failed.
fn outstanding_pause(assessed: &Assessment<'_>, problems: &Problems<'_>) -> Option<Readiness> {
    let (sandbox, refusal) = (&assessed.sandbox, problems.pause_refusal.clone());
    if !assessed.step.has_handled(sandbox.spec.pause) {
        let message = "the sandbox is about to be paused";
        Some(Readiness::working(reasons::PAUSE_REQUESTED, message))
    } else if sandbox.spec.pause == Some(true) {
        let failure = refusal.or_else(|| sandbox.condition(PAUSE_FAILED));
        failure.map(Readiness::Stalled)
    } else {
        None
    }
}

/// The readiness of a sandbox that has no problem.
fn progress(assessed: &Assessment<'_>) -> Readiness {
    let (wanted, tasks) = (assessed.wanted_pods(), &assessed.tasks);
    let serving = assessed.active_pods().filter(|pod| pod.is_serving());
    let ready = serving.filter(|pod| !assessed.is_unwanted(pod)).count();
    let ready_count = format!("{ready} of {wanted} pods are ready");
    let indexes = assessed.pods.iter().map(|pod| pod.index);
    let uncompleted = indexes.filter(|index| !assessed.has_completed(*index));
    if ready < wanted {
        let pods = assessed
            .pods
            .iter()
            .filter(|pod| !assessed.is_unwanted(pod));
        let message = unready::with_cause(ready_count, pods.map(|pod| &*pod.view));
        Readiness::working(reasons::PODS_NOT_READY, message)
    } else if uncompleted.count() > wanted {
        let message = "pods that are no longer needed are being removed";
        Readiness::working(reasons::SCALING_IN, message)
    } else if assessed.unpublished_endpoints.is_some() {
        Readiness::working(reasons::PUBLISHING_ENDPOINTS, ready_count)
    } else if let Some(cause) = &tasks.first_unreachable {
        Readiness::Working(cause.clone())
    } else if tasks.pending > 0 {
        let message = format!("{} tasks have not started", tasks.pending);
        Readiness::working(reasons::TASKS_PENDING, message)
    } else if wanted == 0 && !tasks.outcomes.is_empty() {
        let message = "every task has ended, and its pod was released";
        Readiness::done(reasons::TASKS_FINISHED, message)
    } else {
        Readiness::done(reasons::ALL_PODS_READY, ready_count)
    }
}

//! Turns the decision for a sandbox into its status.

use drover_api::sandbox::{BatchSandbox, BatchSandboxStatus, NAME_LABEL, SandboxPhase};
use drover_core::{
    conditions::{Cause, Editor, READY, RECONCILING, Readiness, STALLED},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::{StatusUpdate, spec::count_i32};

use super::{
    assessment::Assessment,
    completion,
    decide::Decision,
    losses,
    pause::step::PauseStep,
    problems::{Problems, unreadiness},
    task_spec,
    tasks::TaskPhase,
};
use crate::reasons::{
    self, ALL_READY, PAUSE_FAILED, PAUSED, POD_FAILED, POD_REPLACED, POOL_ALLOCATION_PENDING,
    PROGRESSING, RESUME_FAILED, TASK_FAILED, TASK_PATCHES_IGNORED,
};

/// OpenSandbox's clients match the summary for these reasons word for word. For any other reason,
/// the details are appended.
const WELL_KNOWN_REASONS: [&str; 4] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "CreateContainerConfigError",
];

pub(super) fn update(decision: &Decision<'_>) -> StatusUpdate<BatchSandbox> {
    let Some(status) = build(decision) else {
        return StatusUpdate::skip();
    };
    // Later rounds read the reasons of the stored conditions, and so do OpenSandbox's clients. The
    // installed CRD may refuse some condition types, so only the stored conditions are compared.
    let stored = decision.assessed.sandbox.status.iter();
    let has_new_reason = stored.flat_map(|stored| &stored.conditions).any(|old| {
        (status.conditions.iter()).any(|new| new.type_ == old.type_ && new.reason != old.reason)
    });
    if has_new_reason {
        StatusUpdate::immediate(status)
    } else {
        StatusUpdate::debounced(status)
    }
}

pub(super) fn build(decision: &Decision<'_>) -> Option<BatchSandboxStatus> {
    let Decision {
        assessed,
        problems,
        now,
        ..
    } = decision;
    let (phase, generation) = (decision.phase?, assessed.sandbox.metadata.generation);
    let mut status = assessed.sandbox.status.clone().unwrap_or_default();
    status.observed_generation = generation;
    count_pods(&mut status, assessed);
    count_tasks(&mut status, &assessed.tasks.phases);
    if decision.is_pause_answered {
        status.pause_observed_generation = generation;
    }

    let stored_completion = completion::stored_completion(&status);
    // A CRD that does not know the phase Completed has dropped it, and its clients know only Failed
    // as an end.
    let is_dropped = phase == SandboxPhase::Completed
        && stored_completion.is_some()
        && status.phase != Some(phase);
    status.phase = Some(if is_dropped {
        SandboxPhase::Failed
    } else {
        phase
    });
    let completion = (phase == SandboxPhase::Completed).then(|| {
        stored_completion
            .or_else(|| completion::cause(assessed))
            .unwrap_or_else(|| Cause::new(reasons::COMPLETED, "every pod has completed"))
    });
    let task_failure = assessed.tasks.first_failure().map(|first| {
        let (failed, all) = (status.task_failed, assessed.tasks.phases.len());
        Cause::new(
            &first.reason,
            format!("{failed} of {all} tasks failed; {}", first.message),
        )
    });

    let mut conditions = Editor::sparse(&mut status.conditions, generation, *now);
    set_failure_conditions(&mut conditions, assessed, problems, phase);
    set_phase_conditions(&mut conditions, assessed, problems, phase);
    let blocked = problems.wait.as_ref().filter(|wait| wait.is_blocked);
    conditions.set_while(POOL_ALLOCATION_PENDING, blocked.map(|wait| &wait.cause));
    conditions.set_while(TASK_FAILED, task_failure.as_ref());
    conditions.set_while(
        TASK_PATCHES_IGNORED,
        task_spec::ignored_task_patches(&assessed.sandbox).as_ref(),
    );
    conditions.set_while(
        POD_REPLACED,
        losses::total(assessed).as_ref().map(losses::cause).as_ref(),
    );
    for (type_, cause) in &decision.executor_findings {
        conditions.set_while(type_, cause.as_ref());
    }
    match phase {
        SandboxPhase::Paused => {
            conditions.remove(ALL_READY);
            conditions.remove(RECONCILING);
            let refusal = if assessed.sandbox.spec.pause == Some(false) {
                conditions.get(RESUME_FAILED)
            } else {
                None
            };
            conditions.set_while(STALLED, refusal.as_ref());
        }
        SandboxPhase::Pausing => conditions.readiness_as(ALL_READY, &pausing(assessed, problems)),
        _ => {
            let readiness = unreadiness(assessed, problems, task_failure)
                .or_else(|| outstanding_pause(decision, &conditions))
                .or(completion.clone().map(Readiness::Done))
                .unwrap_or_else(|| progress(assessed, status.task_pending));
            conditions.readiness_as(ALL_READY, &readiness);
        }
    }
    if let Some(completion) = completion {
        Editor::standard(&mut status.conditions, generation, *now).set(READY, false, &completion);
    }
    Some(status)
}

fn count_pods(status: &mut BatchSandboxStatus, assessed: &Assessment<'_>) {
    let sandbox = &assessed.sandbox;
    status.selector = if sandbox.is_pooled() {
        String::new()
    } else {
        format!("{NAME_LABEL}={}", sandbox.name())
    };
    status.replicas = count_i32(assessed.views());
    status.allocated = count_i32(
        assessed
            .views()
            .filter(|pod| pod.is_scheduled() || !pod.status.pod_ip.is_empty()),
    );
    status.ready = count_i32(assessed.views().filter(|pod| pod.is_serving()));
}

/// The readiness of a running sandbox whose requested pause has not started, or has failed.
fn outstanding_pause(decision: &Decision<'_>, conditions: &Editor<'_>) -> Option<Readiness> {
    if !decision.is_pause_answered {
        Some(Readiness::working(
            reasons::PAUSE_REQUESTED,
            "the sandbox is about to be paused",
        ))
    } else if decision.assessed.sandbox.spec.pause == Some(true) {
        conditions.get(PAUSE_FAILED).map(Readiness::Stalled)
    } else {
        None
    }
}

fn set_failure_conditions(
    conditions: &mut Editor<'_>,
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    phase: SandboxPhase,
) {
    let has_failed = phase == SandboxPhase::Failed;
    let summary = if has_failed {
        problems.failed_pods.as_ref()
    } else {
        None
    };
    match (&assessed.step, &problems.pause_refusal) {
        (_, Some(cause)) => conditions.set(PAUSE_FAILED, true, cause),
        (PauseStep::Accepted, _) => [PAUSE_FAILED, RESUME_FAILED]
            .into_iter()
            .for_each(|type_| conditions.remove(type_)),
        (PauseStep::Paused(Some(cause)), _) => conditions.set(RESUME_FAILED, true, cause),
        (PauseStep::ResumeAccepted | PauseStep::Resuming(_), _) => {
            conditions.set_while(
                RESUME_FAILED,
                summary
                    .map(|it| failure_cause(it, "during resume"))
                    .as_ref(),
            );
        }
        _ => {}
    }
    // OpenSandbox's server looks for the cause of the phase Failed here, even if no pod could be
    // created.
    let no_pod = problems
        .blocker
        .as_ref()
        .filter(|it| matches!(it, Readiness::Stalled(_)))
        .map(Readiness::cause);
    let pod_failure = summary
        .map(|it| failure_cause(it, ""))
        .or(problems.restart.clone())
        .or(no_pod.cloned());
    conditions.set_while(
        POD_FAILED,
        if has_failed {
            pod_failure.as_ref()
        } else {
            None
        },
    );
}

fn set_phase_conditions(
    conditions: &mut Editor<'_>,
    assessed: &Assessment<'_>,
    problems: &Problems<'_>,
    phase: SandboxPhase,
) {
    let holding = match phase {
        // A completed sandbox keeps the condition Ready as false, with the time of the completion.
        SandboxPhase::Completed => {
            return [PROGRESSING, PAUSED]
                .into_iter()
                .for_each(|type_| conditions.remove(type_));
        }
        _ if assessed.is_over() => None,
        SandboxPhase::Pending => {
            let creating = || Cause::new(reasons::CREATING, "Sandbox is being created");
            Some((
                PROGRESSING,
                problems.failing_pull.clone().unwrap_or_else(creating),
            ))
        }
        SandboxPhase::Succeed => {
            Some((READY, Cause::new(reasons::PODS_READY, "Sandbox is running")))
        }
        SandboxPhase::Pausing => Some((
            PROGRESSING,
            Cause::new(reasons::PAUSE_IN_PROGRESS, "Pausing sandbox"),
        )),
        SandboxPhase::Paused => Some((PAUSED, Cause::new(PAUSED, "Sandbox is paused"))),
        SandboxPhase::Resuming => Some((
            PROGRESSING,
            Cause::new(reasons::RESUME_IN_PROGRESS, "Resuming sandbox"),
        )),
        SandboxPhase::Failed => None,
    };
    for type_ in [READY, PROGRESSING, PAUSED] {
        conditions.set_while(
            type_,
            holding
                .as_ref()
                .filter(|(held, _)| *held == type_)
                .map(|(_, cause)| cause),
        );
    }
}

fn pausing(assessed: &Assessment<'_>, problems: &Problems<'_>) -> Readiness {
    let message = match assessed.step {
        PauseStep::Saved(None) => "the files are saved, and the pod has yet to stop",
        _ => "Pausing sandbox",
    };
    problems
        .blocker
        .clone()
        .unwrap_or_else(|| Readiness::working(reasons::PAUSE_IN_PROGRESS, message))
}

/// A task whose executor has not answered since this process started keeps its place in the stored
/// counts.
fn count_tasks(status: &mut BatchSandboxStatus, phases: &[TaskPhase]) {
    let count = |test: fn(&TaskPhase) -> bool| count_i32(phases.iter().filter(|state| test(state)));
    let mut not_yet_known = count(|state| *state == TaskPhase::NotYetKnown);
    let mut with_not_yet_known = |known: i32, stored: i32| {
        let kept = stored.saturating_sub(known).clamp(0, not_yet_known);
        not_yet_known -= kept;
        known + kept
    };
    status.task_running = with_not_yet_known(
        count(|state| *state == TaskPhase::Running),
        status.task_running,
    );
    status.task_unknown = with_not_yet_known(
        count(|state| matches!(state, TaskPhase::Unreachable(_) | TaskPhase::Unknown)),
        status.task_unknown,
    );
    status.task_pending =
        count(|state| matches!(state, TaskPhase::Pending | TaskPhase::ReadyToStart(..)))
            + not_yet_known;
    status.task_succeed = count(|state| *state == TaskPhase::Succeeded);
    status.task_failed = count(|state| matches!(state, TaskPhase::Failed(_)));
}

fn failure_cause(summary: &FailureSummary<'_>, occasion: &str) -> Cause {
    let FailureSummary {
        primary, sample, ..
    } = summary;
    let mut app_waits = sample
        .status
        .container_statuses
        .iter()
        .filter_map(|container| container.state.waiting.as_ref());
    let is_well_known = WELL_KNOWN_REASONS.contains(&&*primary.reason)
        && app_waits.any(|wait| wait.reason == primary.reason);
    let line = summary.message(occasion);
    Cause::new(
        &primary.reason,
        if is_well_known {
            line
        } else {
            format!("{line}; {}", primary.message)
        },
    )
}

fn progress(assessed: &Assessment<'_>, pending_tasks: i32) -> Readiness {
    let wanted = assessed.wanted();
    let staying = assessed
        .active_pods()
        .filter(|member| !assessed.is_leaving(member));
    let ready = staying.filter(|member| member.pod.is_serving()).count();
    let count = format!("{ready} of {wanted} pods are ready");
    let unreachable = assessed.tasks.phases.iter().find_map(|state| {
        if let TaskPhase::Unreachable(cause) = state {
            Some(cause)
        } else {
            None
        }
    });
    if ready < wanted {
        Readiness::working(reasons::PODS_NOT_READY, count)
    } else if assessed
        .pods
        .iter()
        .filter(|member| !assessed.has_completed(member.index))
        .count()
        > wanted
    {
        Readiness::working(
            reasons::SCALING_IN,
            "pods that are no longer needed are being removed",
        )
    } else if assessed.unpublished_endpoints.is_some() {
        Readiness::working(reasons::PUBLISHING_ENDPOINTS, count)
    } else if let Some(cause) = unreachable {
        Readiness::Working(cause.clone())
    } else if pending_tasks > 0 {
        Readiness::working(
            reasons::TASKS_PENDING,
            format!("{pending_tasks} tasks have not started"),
        )
    } else if wanted == 0 && !assessed.tasks.outcomes.is_empty() {
        Readiness::done(
            reasons::TASKS_FINISHED,
            "every task has ended, and its pod was released",
        )
    } else {
        Readiness::done(reasons::ALL_PODS_READY, count)
    }
}

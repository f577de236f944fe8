//! What a sandbox says of itself.

use drover_core::{
    conditions::{self, Cause, Editor, READY, RECONCILING, Readiness, STALLED},
    meta::MetaExt,
    pod::FailureSummary,
};
use drover_runtime::{Failure, Refusal, spec::count_i32};
use jiff::{SignedDuration, Timestamp};

use super::{
    blueprint,
    completion::{self, COMPLETED},
    executors::protection,
    losses,
    observe::Observed,
    pause::{PAUSE_FAILED, RESUME_FAILED, Step},
    problems::{Problems, unreadiness},
    tasks::{self, State},
};
use crate::api::{BatchSandbox, BatchSandboxStatus, NAME_LABEL, SandboxPhase as Phase};

pub(super) const ALL_READY: &str = "AllReady";
pub(super) const PROGRESSING: &str = "Progressing";
pub(super) const POD_FAILED: &str = "PodFailed";
const PAUSED: &str = "Paused";
const POD_REPLACED: &str = "PodReplaced";
const TASK_FAILED: &str = "TaskFailed";
const TASK_PATCHES_IGNORED: &str = "TaskPatchesIgnored";
const POOL_ALLOCATION_PENDING: &str = "PoolAllocationPending";

/// The reasons whose summary OpenSandbox's clients know word for word. Any other gets its detail.
const FAMILIAR_REASONS: [&str; 4] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "CreateContainerConfigError",
];

pub(super) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<BatchSandboxStatus> {
    let sandbox = &*observed.sandbox;
    let generation = sandbox.metadata.generation;
    let mut status = sandbox.status.clone().unwrap_or_default();
    let problems = Problems::of(observed, &status, failures, now);
    if !has_something_to_say(observed, &problems, failures) {
        return None;
    }
    status.observed_generation = generation;
    status.selector = if sandbox.is_pooled() {
        String::new()
    } else {
        format!("{NAME_LABEL}={}", sandbox.name())
    };
    count_tasks(&mut status, &observed.tasks.states);
    status.replicas = count_i32(observed.views());
    status.allocated = count_i32(
        observed
            .views()
            .filter(|pod| pod.is_scheduled() || !pod.status.pod_ip.is_empty()),
    );
    status.ready = count_i32(observed.views().filter(|pod| pod.is_serving()));
    let phase = phase(observed, &status, &problems);
    let is_answered = is_answered(observed);
    if is_answered {
        status.pause_observed_generation = generation;
    }

    let earlier_completion = stored_completion(&status);
    // A CRD that does not know the phase Completed has dropped it, and its clients know only Failed as an end.
    let is_refused =
        phase == Phase::Completed && earlier_completion.is_some() && status.phase != Some(phase);
    status.phase = Some(if is_refused { Phase::Failed } else { phase });
    let completion = (phase == Phase::Completed).then(|| {
        let unexplained = || Cause::new(COMPLETED, "every pod has completed");
        earlier_completion
            .or_else(|| completion::cause(observed))
            .unwrap_or_else(unexplained)
    });
    let task_failure = observed.tasks.first_failure().map(|first| {
        let (failed, all) = (status.task_failed, observed.tasks.states.len());
        Cause::new(
            &first.reason,
            format!("{failed} of {all} tasks failed; {}", first.message),
        )
    });

    let mut conditions = Editor::sparse(&mut status.conditions, generation, now);
    set_failure_conditions(&mut conditions, observed, &problems, phase);
    set_phase_conditions(&mut conditions, observed, &problems, phase);
    let blocked = problems.wait.as_ref().filter(|wait| wait.is_blocked);
    conditions.set_while(POOL_ALLOCATION_PENDING, blocked.map(|wait| &wait.cause));
    conditions.set_while(TASK_FAILED, task_failure.as_ref());
    conditions.set_while(
        TASK_PATCHES_IGNORED,
        blueprint::ignored_task_patches(sandbox).as_ref(),
    );
    conditions.set_while(
        POD_REPLACED,
        losses::total(observed).as_ref().map(losses::cause).as_ref(),
    );
    protection::set_conditions(&mut conditions, observed);
    match phase {
        Phase::Paused => {
            conditions.remove(ALL_READY);
            conditions.remove(RECONCILING);
            let refused = conditions
                .get(RESUME_FAILED)
                .filter(|_| sandbox.spec.pause == Some(false));
            conditions.set_while(STALLED, refused.as_ref());
        }
        Phase::Pausing => conditions.readiness_as(ALL_READY, &pausing(observed, problems)),
        _ => {
            let pause = match conditions.get(PAUSE_FAILED) {
                _ if !is_answered => Some(Readiness::working(
                    "PauseRequested",
                    "the sandbox is about to be paused",
                )),
                failure => failure
                    .filter(|_| sandbox.spec.pause == Some(true))
                    .map(Readiness::Stalled),
            };
            let readiness = (unreadiness(observed, problems, task_failure).or(pause))
                .or(completion.clone().map(Readiness::Done))
                .unwrap_or_else(|| progress(observed, status.task_pending));
            conditions.readiness_as(ALL_READY, &readiness);
        }
    }
    if let Some(completion) = completion {
        Editor::standard(&mut status.conditions, generation, now).set(READY, false, &completion);
    }
    Some(status)
}

fn has_something_to_say(
    observed: &Observed,
    problems: &Problems<'_>,
    failures: &[Failure],
) -> bool {
    let sandbox = &*observed.sandbox;
    let is_untouched = sandbox.stored_phase().is_none()
        && observed.pods.is_empty()
        && observed.wanted() > 0
        && !observed.step.is_saved();
    // Until the pod records are stored, the stored status is the only evidence of a loss.
    let would_forget = observed.notes.pods.is_none()
        && !sandbox.is_pooled()
        && (problems.restart.is_some() || !observed.lost.is_empty())
        && failures
            .iter()
            .any(|failure| matches!(failure.refusal, Refusal::Transient | Refusal::Unauthorized));
    // A sandbox is not to be judged by pods that are not yet known to be its own.
    let is_unsettled = observed.is_undecided() || !observed.ownership.is_empty();
    !(sandbox.is_terminating()
        || is_unsettled
        || would_forget
        || (is_untouched && problems.obstacle.is_none() && problems.wait.is_none()))
}

fn is_over(observed: &Observed) -> bool {
    observed.wanted() == 0 && observed.sandbox.replicas() > 0
}

fn has_completed(observed: &Observed) -> bool {
    is_over(observed)
        && observed
            .records
            .0
            .keys()
            .any(|index| observed.has_completed(*index))
}

/// When to see whether the installed CRD has kept the phase `Completed`.
pub(super) fn next_check(observed: &Observed, now: Timestamp) -> Option<Timestamp> {
    let is_stored = matches!(
        observed.sandbox.stored_phase(),
        Some(Phase::Completed | Phase::Failed)
    );
    now.checked_add(SignedDuration::from_secs(1))
        .ok()
        .filter(|_| !is_stored && has_completed(observed))
}

pub(super) fn was_completed(sandbox: &BatchSandbox) -> bool {
    sandbox
        .status
        .as_ref()
        .is_some_and(|it| it.phase == Some(Phase::Completed) || stored_completion(it).is_some())
}

fn stored_completion(status: &BatchSandboxStatus) -> Option<Cause> {
    let ready =
        conditions::find(&status.conditions, READY).filter(|ready| ready.reason == COMPLETED)?;
    Some(Cause::new(COMPLETED, &ready.message))
}

/// `status` has the present counts, and still the stored phase.
fn phase(observed: &Observed, status: &BatchSandboxStatus, problems: &Problems<'_>) -> Phase {
    let has_failed = problems.failed_pods.is_some()
        || problems.lost_unsaved.is_some()
        || problems.restart.is_some();
    match &observed.step {
        Step::Accepted | Step::Quiescing | Step::Saving | Step::Detaching(_) => Phase::Pausing,
        Step::Saved(_) => status.phase.unwrap_or(Phase::Pausing),
        Step::Paused(_) => Phase::Paused,
        Step::ResumeAccepted | Step::Resuming(Some(_)) => Phase::Resuming,
        _ if has_failed => Phase::Failed,
        _ if has_completed(observed) => Phase::Completed,
        _ if is_over(observed) && !observed.tasks.outcomes.is_empty() => Phase::Succeed,
        // A client that sees this phase connects at once, so the address must be there first.
        _ if status.ready > 0
            && (status.phase == Some(Phase::Succeed) || observed.is_reachable()) =>
        {
            Phase::Succeed
        }
        Step::Resuming(None) => Phase::Resuming,
        _ if status.replicas == 0 && matches!(problems.obstacle, Some(Readiness::Stalled(_))) => {
            Phase::Failed
        }
        _ => Phase::Pending,
    }
}

/// Whether `spec.pause` has been answered. A request that comes while another is under way stays open for after it.
fn is_answered(observed: &Observed) -> bool {
    let pause = observed.sandbox.spec.pause;
    match &observed.step {
        Step::Running(_)
        | Step::Refused(_)
        | Step::Accepted
        | Step::ResumeAccepted
        | Step::Paused(Some(_)) => true,
        Step::Asked(_) | Step::Quiescing | Step::Saving | Step::Saved(_) | Step::Detaching(_) => {
            false
        }
        Step::Paused(None) => pause != Some(false),
        Step::Resuming(_) => pause != Some(true),
    }
}

fn set_failure_conditions(
    conditions: &mut Editor<'_>,
    observed: &Observed,
    problems: &Problems<'_>,
    phase: Phase,
) {
    let summary = problems
        .failed_pods
        .as_ref()
        .filter(|_| phase == Phase::Failed);
    match (&observed.step, &problems.pause_refusal) {
        (_, Some(cause)) => conditions.set(PAUSE_FAILED, true, cause),
        (Step::Accepted, _) => [PAUSE_FAILED, RESUME_FAILED]
            .into_iter()
            .for_each(|type_| conditions.remove(type_)),
        (Step::Paused(Some(cause)), _) => conditions.set(RESUME_FAILED, true, cause),
        (Step::ResumeAccepted | Step::Resuming(_), _) => {
            conditions.set_while(
                RESUME_FAILED,
                summary
                    .map(|it| failure_cause(it, "during resume"))
                    .as_ref(),
            );
        }
        _ => {}
    }
    // OpenSandbox's server looks for the cause of the phase Failed here, also when no pod could be made.
    let no_pod = problems
        .obstacle
        .as_ref()
        .filter(|it| matches!(it, Readiness::Stalled(_)))
        .map(Readiness::cause);
    let pod_failure = summary
        .map(|it| failure_cause(it, ""))
        .or(problems.restart.clone())
        .or(no_pod.cloned());
    conditions.set_while(
        POD_FAILED,
        pod_failure.as_ref().filter(|_| phase == Phase::Failed),
    );
}

fn set_phase_conditions(
    conditions: &mut Editor<'_>,
    observed: &Observed,
    problems: &Problems<'_>,
    phase: Phase,
) {
    let holding = match phase {
        // Its condition Ready is false, and keeps the time of the completion.
        Phase::Completed => {
            return [PROGRESSING, PAUSED]
                .into_iter()
                .for_each(|type_| conditions.remove(type_));
        }
        _ if is_over(observed) => None,
        Phase::Pending => {
            let creating = || Cause::new("Creating", "Sandbox is being created");
            Some((
                PROGRESSING,
                problems.failing_pull.clone().unwrap_or_else(creating),
            ))
        }
        Phase::Succeed => Some((READY, Cause::new("PodsReady", "Sandbox is running"))),
        Phase::Pausing => Some((
            PROGRESSING,
            Cause::new("PauseInProgress", "Pausing sandbox"),
        )),
        Phase::Paused => Some((PAUSED, Cause::new("Paused", "Sandbox is paused"))),
        Phase::Resuming => Some((
            PROGRESSING,
            Cause::new("ResumeInProgress", "Resuming sandbox"),
        )),
        Phase::Failed => None,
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

fn pausing(observed: &Observed, problems: Problems<'_>) -> Readiness {
    let message = match observed.step {
        Step::Saved(None) => "the files are saved, and the pod has yet to stop",
        _ => "Pausing sandbox",
    };
    problems
        .obstacle
        .unwrap_or_else(|| Readiness::working("PauseInProgress", message))
}

/// An executor that has not been heard since this process started is taken to be as it was.
fn count_tasks(status: &mut BatchSandboxStatus, states: &[State]) {
    let count = |test: fn(&State) -> bool| count_i32(states.iter().filter(|state| test(state)));
    let mut unheard = count(|state| *state == State::Unheard);
    let mut with_unheard = |known: i32, stored: i32| {
        let kept = stored.saturating_sub(known).clamp(0, unheard);
        unheard -= kept;
        known + kept
    };
    status.task_running =
        with_unheard(count(|state| *state == State::Running), status.task_running);
    status.task_unknown = with_unheard(
        count(|state| matches!(state, State::Unreachable(_) | State::Unknown)),
        status.task_unknown,
    );
    status.task_pending = count(|state| matches!(state, State::Pending | State::Due(..))) + unheard;
    status.task_succeed = count(|state| *state == State::Succeeded);
    status.task_failed = count(|state| matches!(state, State::Failed(_)));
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
    let familiar = FAMILIAR_REASONS.contains(&&*primary.reason)
        && app_waits.any(|wait| wait.reason == primary.reason);
    let line = summary.message(occasion);
    Cause::new(
        &primary.reason,
        if familiar {
            line
        } else {
            format!("{line}; {}", primary.message)
        },
    )
}

fn progress(observed: &Observed, pending_tasks: i32) -> Readiness {
    let wanted = observed.wanted();
    let staying = observed
        .members()
        .filter(|member| !tasks::is_leaving(observed, member));
    let ready = staying.filter(|member| member.pod.is_serving()).count();
    let count = format!("{ready} of {wanted} pods are ready");
    let unreachable = observed.tasks.states.iter().find_map(|state| {
        if let State::Unreachable(cause) = state {
            Some(cause)
        } else {
            None
        }
    });
    if ready < wanted {
        Readiness::working("PodsNotReady", count)
    } else if observed
        .pods
        .iter()
        .filter(|member| !observed.has_completed(member.index))
        .count()
        > wanted
    {
        Readiness::working(
            "ScalingIn",
            "pods that are no longer needed are being given up",
        )
    } else if observed.unpublished_endpoints.is_some() {
        Readiness::working("PublishingEndpoints", count)
    } else if let Some(cause) = unreachable {
        Readiness::Working(cause.clone())
    } else if pending_tasks > 0 {
        Readiness::working(
            "TasksPending",
            format!("{pending_tasks} tasks have not started"),
        )
    } else if wanted == 0 && !observed.tasks.outcomes.is_empty() {
        Readiness::done(
            "TasksFinished",
            "every task has ended, and its pod was given up",
        )
    } else {
        Readiness::done("AllPodsReady", count)
    }
}

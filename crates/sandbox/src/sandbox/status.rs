//! What a sandbox says of itself.

use drover_core::{
    conditions::{self, Cause, Editor, READY, RECONCILING, Readiness, STALLED},
    meta::MetaExt,
    pod::{self, FailureSummary},
};
use drover_runtime::{Failure, Refusal, Verb, spec::tally};
use jiff::Timestamp;

use super::{
    executors::protection,
    observe::Observed,
    pause::{PAUSE_FAILED, POD_NOT_FOUND, RESUME_FAILED, SNAPSHOT_FAILED, Step},
    restarts,
    tasks::{self, State},
    waiting,
};
use crate::api::{BatchSandboxStatus, NAME_LABEL, SandboxPhase as Phase};

pub(super) const ALL_READY: &str = "AllReady";
pub(super) const PROGRESSING: &str = "Progressing";
const PAUSED: &str = "Paused";
const POD_FAILED: &str = "PodFailed";
const POD_REPLACED: &str = "PodReplaced";
const TASK_FAILED: &str = "TaskFailed";
const POOL_ALLOCATION_PENDING: &str = "PoolAllocationPending";

/// The reasons whose summary OpenSandbox's clients know word for word. Any other gets its detail.
const FAMILIAR_REASONS: [&str; 4] =
    ["CrashLoopBackOff", "ImagePullBackOff", "ErrImagePull", "CreateContainerConfigError"];

pub(super) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<BatchSandboxStatus> {
    let sandbox = &*observed.sandbox;
    let generation = sandbox.metadata.generation;
    let mut status = sandbox.status.clone().unwrap_or_default();
    let fault = observed.fault.as_ref().or(observed.bad_shard.as_ref());
    let obstacle = fault.cloned().map(Readiness::Stalled).or_else(|| Failure::readiness(failures));
    let wait = waiting::cause(observed, now);
    let untouched = status.phase.is_none() && observed.pods.is_empty() && observed.wanted() > 0;
    // A new status would take away the time by which a restart that is not stored yet was found.
    let would_forget =
        failures.iter().any(|failure| matches!(failure.refusal, Refusal::Transient | Refusal::Unauthorized))
            && restarts::unrecorded(observed).next().is_some();
    if sandbox.is_terminating()
        || observed.is_undecided()
        || would_forget
        || (untouched && obstacle.is_none() && wait.is_none())
    {
        return None;
    }
    status.observed_generation = generation;
    status.selector =
        if sandbox.is_pooled() { String::new() } else { format!("{NAME_LABEL}={}", sandbox.name()) };
    count_tasks(&mut status, &observed.tasks.states);
    status.replicas = tally(observed.views());
    status.allocated =
        tally(observed.views().filter(|pod| pod.is_scheduled() || !pod.status.pod_ip.is_empty()));
    status.ready = tally(observed.views().filter(|pod| pod.is_serving()));

    let stored = status.phase;
    let summary = FailureSummary::of(observed.views());
    let refusal = pause_refusal(&observed.step, failures);
    let (loss, restart) = (lost_state(&status, &observed.step), restarts::first(observed));
    let is_over = observed.wanted() == 0 && sandbox.replicas() > 0;
    let phase = match &observed.step {
        Step::Accepted | Step::Quiescing | Step::Saving => Phase::Pausing,
        Step::Saved => stored.unwrap_or(Phase::Pausing),
        Step::Paused(_) => Phase::Paused,
        Step::ResumeAccepted | Step::Resuming(Some(_)) => Phase::Resuming,
        _ if summary.is_some() || loss.is_some() || restart.is_some() => Phase::Failed,
        _ if is_over && !observed.tasks.outcomes.is_empty() => Phase::Succeed,
        // A client that sees this phase connects at once, so the address must be there first.
        _ if status.ready > 0 && (stored == Some(Phase::Succeed) || observed.is_reachable()) => {
            Phase::Succeed
        }
        Step::Resuming(None) => Phase::Resuming,
        _ if status.replicas == 0 && matches!(obstacle, Some(Readiness::Stalled(_))) => Phase::Failed,
        _ => Phase::Pending,
    };
    status.phase = Some(phase);
    // A request that comes while another is under way stays open for after it.
    let is_answered = match &observed.step {
        Step::Running(_)
        | Step::Refused(_)
        | Step::Accepted
        | Step::ResumeAccepted
        | Step::Paused(Some(_)) => true,
        Step::Asked(_) | Step::Quiescing | Step::Saving | Step::Saved => false,
        Step::Paused(None) => sandbox.spec.pause != Some(false),
        Step::Resuming(_) => sandbox.spec.pause != Some(true),
    };
    if is_answered {
        status.pause_observed_generation = generation;
    }

    let mut conditions = Editor::sparse(&mut status.conditions, generation, now);
    let summary = summary.filter(|_| phase == Phase::Failed);
    match (&observed.step, refusal) {
        (_, Some(cause)) => conditions.set(PAUSE_FAILED, true, &cause),
        (Step::Accepted, _) => {
            [PAUSE_FAILED, RESUME_FAILED].into_iter().for_each(|type_| conditions.remove(type_))
        }
        (Step::Paused(Some(cause)), _) => conditions.set(RESUME_FAILED, true, cause),
        (Step::ResumeAccepted | Step::Resuming(_), _) => {
            conditions.set_while(
                RESUME_FAILED,
                summary.as_ref().map(|summary| failure_cause(summary, "during resume")).as_ref(),
            );
        }
        _ => {}
    }
    let pod_failure = summary.as_ref().map(|summary| failure_cause(summary, "")).or(restart.clone());
    conditions.set_while(POD_FAILED, pod_failure.as_ref().filter(|_| phase == Phase::Failed));
    set_phase_condition(&mut conditions, Some(phase).filter(|_| !is_over));
    conditions.set_while(
        POOL_ALLOCATION_PENDING,
        wait.as_ref().filter(|wait| wait.is_blocked).map(|wait| &wait.cause),
    );
    let task_failure = observed.tasks.first_failure().map(|first| {
        Cause::new(
            &first.reason,
            format!(
                "{} of {} tasks failed; {}",
                status.task_failed,
                observed.tasks.states.len(),
                first.message
            ),
        )
    });
    conditions.set_while(TASK_FAILED, task_failure.as_ref());
    let replaced = observed.notes.lost.as_ref().map(|loss| {
        Cause::new(
            "PodLost",
            format!("pods lost with their files: {}; the last was {}", loss.count, loss.last),
        )
    });
    conditions.set_while(POD_REPLACED, replaced.as_ref());
    protection::set_conditions(&mut conditions, observed);
    match phase {
        Phase::Paused => {
            conditions.remove(ALL_READY);
            conditions.remove(RECONCILING);
            let refused = conditions.get(RESUME_FAILED).filter(|_| sandbox.spec.pause == Some(false));
            conditions.set_while(STALLED, refused.as_ref());
        }
        Phase::Pausing => conditions.readiness_as(
            ALL_READY,
            &obstacle.unwrap_or_else(|| Readiness::working("PauseInProgress", "Pausing sandbox")),
        ),
        _ => {
            let readiness = (loss.or(restart).map(Readiness::Stalled).or(obstacle))
                .or_else(|| summary.as_ref().map(|summary| failure_readiness(observed, summary)))
                .or(task_failure.map(Readiness::Stalled))
                .or(wait.map(|wait| Readiness::Working(wait.cause)))
                .or_else(|| {
                    conditions
                        .get(PAUSE_FAILED)
                        .filter(|_| is_answered && sandbox.spec.pause == Some(true))
                        .map(Readiness::Stalled)
                })
                .or_else(|| {
                    (!is_answered)
                        .then(|| Readiness::working("PauseRequested", "the sandbox is about to be paused"))
                });
            conditions.readiness_as(
                ALL_READY,
                &readiness.unwrap_or_else(|| progress(observed, status.task_pending)),
            );
        }
    }
    Some(status)
}

/// An executor that has not been heard since this process started is taken to be as it was.
fn count_tasks(status: &mut BatchSandboxStatus, states: &[State]) {
    let count = |test: fn(&State) -> bool| tally(states.iter().filter(|state| test(state)));
    let mut unheard = count(|state| *state == State::Unheard);
    let mut with_unheard = |known: i32, stored: i32| {
        let kept = stored.saturating_sub(known).clamp(0, unheard);
        unheard -= kept;
        known + kept
    };
    status.task_running = with_unheard(count(|state| *state == State::Running), status.task_running);
    status.task_unknown = with_unheard(
        count(|state| matches!(state, State::Unreachable(_) | State::Unknown)),
        status.task_unknown,
    );
    status.task_pending = count(|state| matches!(state, State::Pending | State::Due(..))) + unheard;
    status.task_succeed = count(|state| *state == State::Succeeded);
    status.task_failed = count(|state| matches!(state, State::Failed(_)));
}

/// Why the pause that was asked for ends here. A refused snapshot is stored first, and ends it in the next pass.
fn pause_refusal(step: &Step, failures: &[Failure]) -> Option<Cause> {
    let is_final = |failure: &&Failure| {
        failure.verb == Verb::Create && matches!(failure.refusal, Refusal::Invalid | Refusal::Forbidden)
    };
    match step {
        Step::Refused(cause) => Some(cause.clone()),
        Step::Quiescing => {
            failures.iter().find(is_final).map(|failure| Cause::new(SNAPSHOT_FAILED, &failure.cause.message))
        }
        _ => None,
    }
}

/// Why a sandbox stays failed whatever its pods do: they no longer hold the user's files.
fn lost_state(stored: &BatchSandboxStatus, step: &Step) -> Option<Cause> {
    let earlier = conditions::find_true(&stored.conditions, PAUSE_FAILED)
        .map(|failed| Cause::new(&failed.reason, &failed.message));
    let latest = if let Step::Refused(cause) = step { Some(cause.clone()) } else { earlier };
    latest.filter(|cause| cause.reason == POD_NOT_FOUND)
}

fn failure_cause(summary: &FailureSummary<'_>, occasion: &str) -> Cause {
    let FailureSummary { primary, sample, .. } = summary;
    let mut app_waits =
        sample.status.container_statuses.iter().filter_map(|container| container.state.waiting.as_ref());
    let familiar =
        FAMILIAR_REASONS.contains(&&*primary.reason) && app_waits.any(|wait| wait.reason == primary.reason);
    let line = summary.message(occasion);
    Cause::new(&primary.reason, if familiar { line } else { format!("{line}; {}", primary.message) })
}

fn set_phase_condition(conditions: &mut Editor<'_>, phase: Option<Phase>) {
    let (holding, reason, message) = match phase.unwrap_or(Phase::Failed) {
        Phase::Pending => (PROGRESSING, "Creating", "Sandbox is being created"),
        Phase::Succeed => (READY, "PodsReady", "Sandbox is running"),
        Phase::Pausing => (PROGRESSING, "PauseInProgress", "Pausing sandbox"),
        Phase::Paused => (PAUSED, "Paused", "Sandbox is paused"),
        Phase::Resuming => (PROGRESSING, "ResumeInProgress", "Resuming sandbox"),
        Phase::Failed => ("", "", ""),
    };
    for type_ in [READY, PROGRESSING, PAUSED] {
        conditions.set(type_, type_ == holding, &Cause::new(reason, message));
    }
}

fn failure_readiness(observed: &Observed, summary: &FailureSummary<'_>) -> Readiness {
    let blame = |pod: &pod::PodView, failure: &pod::Failure| {
        Cause::new(&failure.reason, format!("pod {}: {}", pod.name(), failure.message))
    };
    let lost =
        |pod| pod::Failure::of(pod).filter(|failure| failure.permanent).map(|failure| blame(pod, &failure));
    let retrying = || Readiness::Working(blame(summary.sample, &summary.primary));
    observed.views().find_map(lost).map_or_else(retrying, Readiness::Stalled)
}

fn progress(observed: &Observed, pending_tasks: i32) -> Readiness {
    let wanted = observed.wanted();
    let staying = observed.members().filter(|member| !tasks::is_leaving(observed, member));
    let ready = staying.filter(|member| member.pod.is_serving()).count();
    let count = format!("{ready} of {wanted} pods are ready");
    let unreachable = observed
        .tasks
        .states
        .iter()
        .find_map(|state| if let State::Unreachable(cause) = state { Some(cause) } else { None });
    if ready < wanted {
        Readiness::working("PodsNotReady", count)
    } else if observed.pods.len() > wanted {
        Readiness::working("ScalingIn", "pods that are no longer needed are being given up")
    } else if observed.unpublished_endpoints.is_some() {
        Readiness::working("PublishingEndpoints", count)
    } else if let Some(cause) = unreachable {
        Readiness::Working(cause.clone())
    } else if pending_tasks > 0 {
        Readiness::working("TasksPending", format!("{pending_tasks} tasks have not started"))
    } else if wanted == 0 && !observed.tasks.outcomes.is_empty() {
        Readiness::done("TasksFinished", "every task has ended, and its pod was given up")
    } else {
        Readiness::done("AllPodsReady", count)
    }
}

//! What a sandbox says of itself.

use drover_core::{
    conditions::{self, Cause, Editor, READY, RECONCILING, Readiness, STALLED},
    meta::MetaExt,
    pod::{self, FailureSummary},
};
use drover_runtime::{
    Failure,
    spec::{self, NOT_SUPPORTED, tally},
};
use jiff::Timestamp;

use crate::{
    api::{BatchSandboxStatus, SandboxPhase as Phase},
    observe::Observed,
};

const ALL_READY: &str = "AllReady";
const PROGRESSING: &str = "Progressing";
const PAUSED: &str = "Paused";
const POD_FAILED: &str = "PodFailed";
const PAUSE_FAILED: &str = "PauseFailed";
const RESUME_FAILED: &str = "ResumeFailed";

/// The reasons whose summary OpenSandbox's clients know word for word. Any other gets its detail.
const FAMILIAR_REASONS: [&str; 4] =
    ["CrashLoopBackOff", "ImagePullBackOff", "ErrImagePull", "CreateContainerConfigError"];

pub(crate) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<BatchSandboxStatus> {
    let sandbox = &*observed.sandbox;
    let generation = sandbox.metadata.generation;
    let mut status = sandbox.status.clone().unwrap_or_default();
    let obstacle =
        observed.template.clone().err().map(Readiness::Stalled).or_else(|| Failure::readiness(failures));
    let untouched = status.phase.is_none() && observed.pods.is_empty() && observed.replicas() > 0;
    if sandbox.is_terminating() || (untouched && obstacle.is_none()) {
        return None;
    }
    status.observed_generation = generation;
    if let Some(obstacle) = obstacle.as_ref().filter(|_| observed.is_pooled()) {
        Editor::sparse(&mut status.conditions, generation, now).readiness_as(ALL_READY, obstacle);
        return Some(status);
    }

    status.replicas = tally(observed.views());
    status.allocated =
        tally(observed.views().filter(|pod| pod.is_scheduled() || !pod.status.pod_ip.is_empty()));
    status.ready = tally(observed.views().filter(|pod| pod.is_serving()));
    let resuming = status.phase == Some(Phase::Paused) && sandbox.spec.pause == Some(false);
    let refused_resume = spec::refuse_unsupported([("spec.pause", resuming)]).err();
    if status.phase != Some(Phase::Resuming) && !resuming {
        status.pause_observed_generation = generation;
    }

    let summary = FailureSummary::of(observed.views());
    let loss = lost_state(&status);
    let stored = status.phase;
    let phase = match stored {
        Some(kept @ (Phase::Pausing | Phase::Paused)) => kept,
        _ if summary.is_some() || loss.is_some() => Phase::Failed,
        // A client that sees this phase connects at once, so the address must be there first.
        _ if status.ready > 0 && (stored == Some(Phase::Succeed) || observed.is_reachable()) => {
            Phase::Succeed
        }
        Some(Phase::Resuming) => Phase::Resuming,
        _ if status.replicas == 0 && matches!(obstacle, Some(Readiness::Stalled(_))) => Phase::Failed,
        _ => Phase::Pending,
    };
    status.phase = Some(phase);

    let refused_pause =
        conditions::find(&status.conditions, PAUSE_FAILED).is_some_and(|c| c.reason == NOT_SUPPORTED);
    let mut conditions = Editor::sparse(&mut status.conditions, generation, now);
    if !matches!(phase, Phase::Pausing | Phase::Paused) {
        if let Some(summary) = summary.as_ref().filter(|_| stored == Some(Phase::Resuming)) {
            conditions.set(RESUME_FAILED, true, &failure_cause(summary, "during resume"));
        }
        conditions.set_while(POD_FAILED, summary.as_ref().map(|summary| failure_cause(summary, "")).as_ref());
        let refusal = spec::refuse_unsupported([("spec.pause", sandbox.spec.pause == Some(true))]).err();
        if refusal.is_some() || refused_pause {
            conditions.set_while(PAUSE_FAILED, refusal.as_ref());
        }
    }
    set_phase_condition(&mut conditions, phase);
    match phase {
        Phase::Paused => {
            conditions.remove(ALL_READY);
            conditions.remove(RECONCILING);
            conditions.set_while(STALLED, refused_resume.as_ref());
        }
        Phase::Pausing => {
            conditions.readiness_as(ALL_READY, &Readiness::working("PauseInProgress", "Pausing sandbox"))
        }
        _ => {
            let readiness = loss.map(Readiness::Stalled).or(obstacle);
            conditions.readiness_as(
                ALL_READY,
                &readiness.unwrap_or_else(|| pod_readiness(observed, summary.as_ref())),
            );
        }
    }
    Some(status)
}

/// Why a failed sandbox stays failed whatever its pods do: they no longer hold the user's files.
fn lost_state(stored: &BatchSandboxStatus) -> Option<Cause> {
    let find = |type_| conditions::find_true(&stored.conditions, type_);
    let loss = find(RESUME_FAILED).or(find(PAUSE_FAILED).filter(|failed| failed.reason == "PodNotFound"))?;
    (stored.phase == Some(Phase::Failed)).then(|| Cause::new(&loss.reason, &loss.message))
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

fn set_phase_condition(conditions: &mut Editor<'_>, phase: Phase) {
    let (holding, reason, message) = match phase {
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

fn pod_readiness(observed: &Observed, summary: Option<&FailureSummary<'_>>) -> Readiness {
    let blame = |pod: &pod::PodView, failure: &pod::Failure| {
        Cause::new(&failure.reason, format!("pod {}: {}", pod.name(), failure.message))
    };
    let lost =
        |pod| pod::Failure::of(pod).filter(|failure| failure.permanent).map(|failure| blame(pod, &failure));
    if let Some(summary) = summary {
        let retrying = || Readiness::Working(blame(summary.sample, &summary.primary));
        return observed.views().find_map(lost).map_or_else(retrying, Readiness::Stalled);
    }
    let wanted = observed.replicas();
    let ready =
        observed.pods.iter().filter(|member| member.index < wanted && member.pod.is_serving()).count();
    let count = format!("{ready} of {wanted} pods are ready");
    if ready < wanted {
        Readiness::working("PodsNotReady", count)
    } else if observed.pods.len() > wanted {
        Readiness::working("ScalingIn", "surplus pods are being deleted")
    } else if observed.unpublished_endpoints().is_some() {
        Readiness::working("PublishingEndpoints", count)
    } else {
        Readiness::done("AllPodsReady", count)
    }
}

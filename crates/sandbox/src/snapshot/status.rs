//! What a snapshot says of itself.

use drover_core::{
    conditions::{self, Cause, Editor, RECONCILING, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, Refusal, Verb};
use jiff::{SignedDuration, Timestamp};

use super::{
    FAILED,
    observe::{Observed, Stage, unthawed},
};
use crate::api::{SandboxSnapshotStatus, SnapshotPhase as Phase};

pub(super) const JOB_REFUSED: &str = "BuildCommitJobFailed";
/// How long an answer that says nothing about the Job must last, before a snapshot that is late fails for it.
const LASTING: SignedDuration = SignedDuration::from_mins(1);

pub(super) fn status(
    observed: &Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Option<SandboxSnapshotStatus> {
    let snapshot = &*observed.snapshot;
    if snapshot.is_terminating() {
        return None;
    }
    let mut status = snapshot.status.clone().unwrap_or_default();
    status.observed_generation = snapshot.metadata.generation;
    // Without a Job, nothing else would end the wait.
    let age = snapshot
        .metadata
        .creation_timestamp
        .as_ref()
        .map(|created| now.duration_since(created.0));
    let is_late = age.is_some_and(|age| age.unsigned_abs() > observed.options.timeout);
    let has_lasted = |failure: &Failure| {
        let reported = conditions::find_true(&status.conditions, RECONCILING);
        let since = reported
            .filter(|it| it.reason == failure.cause.reason)
            .and_then(|it| it.last_transition_time.as_ref());
        since.is_some_and(|since| now.duration_since(since.0) >= LASTING)
    };
    let is_final = |failure: &&Failure| match failure.refusal {
        Refusal::Invalid | Refusal::Forbidden => true,
        Refusal::NameTaken => is_late,
        _ => is_late && has_lasted(failure),
    };
    let refusal = failures
        .iter()
        .filter(|failure| failure.verb == Verb::Create)
        .find(is_final);
    let working = |reason, message: &str| {
        Readiness::Working(failures.first().map_or_else(
            || Cause::new(reason, message),
            |failure| failure.cause.clone(),
        ))
    };
    let unstarted = status.phase.unwrap_or(Phase::Pending);
    let (phase, readiness) = match (observed.stage(now), refusal) {
        (Stage::Over, _) => {
            for generation in status
                .conditions
                .iter_mut()
                .filter_map(|it| it.observed_generation.as_mut())
            {
                *generation = snapshot.metadata.generation.unwrap_or(*generation);
            }
            return Some(status);
        }
        (
            Stage::Thawing {
                cause,
                is_needed: false,
                ..
            },
            Some(_),
        ) => (Phase::Failed, Readiness::Stalled(unthawed(cause))),
        (Stage::Failed(cause), _) => (Phase::Failed, Readiness::Stalled(cause)),
        (Stage::Due { .. }, Some(refusal)) => {
            let hint = if refusal.cause.message.contains("PodSecurity") {
                "the commit Job needs a namespace whose Pod Security level is privileged; label this one, or name \
                 another with --commit-job-namespace (snapshots.jobNamespace in the chart); "
            } else {
                ""
            };
            (
                Phase::Failed,
                Readiness::Stalled(Cause::new(
                    JOB_REFUSED,
                    format!("{hint}{}", refusal.cause.message),
                )),
            )
        }
        (
            Stage::Chosen {
                pod,
                containers,
                store: None,
            },
            _,
        ) => {
            (status.source_pod_name, status.source_node_name) =
                (pod.view.name().into(), pod.view.spec.node_name.clone());
            status.containers = containers;
            (
                Phase::Pending,
                working("Starting", "the commit Job is about to be made"),
            )
        }
        (Stage::Chosen { .. } | Stage::Due { .. }, _) => (
            unstarted,
            working("Starting", "the commit Job is about to be made"),
        ),
        (Stage::Waiting, _) => (
            unstarted,
            working(
                "WaitingForPod",
                "the pod is busy with another snapshot, or not yet known to be the sandbox's",
            ),
        ),
        (Stage::Thawing { .. }, _) => (
            Phase::Committing,
            working(
                "Thawing",
                "the commit has failed, and the pod is being thawed",
            ),
        ),
        (Stage::Succeeded(report), _) if report.store(snapshot).is_none() => {
            for container in &mut status.containers {
                let pushed = report
                    .containers
                    .iter()
                    .find(|pushed| pushed.name == container.container_name);
                container.image_digest = pushed
                    .map(|pushed| pushed.digest.clone())
                    .unwrap_or_default();
            }
            (
                Phase::Succeed,
                Readiness::done("SnapshotReady", "Snapshot is ready"),
            )
        }
        (Stage::Committing(_) | Stage::Succeeded(_), _) => (
            Phase::Committing,
            working("Committing", "the images are being made and pushed"),
        ),
    };
    status.phase = Some(phase);
    let mut conditions = Editor::sparse(&mut status.conditions, snapshot.metadata.generation, now);
    conditions.set(FAILED, phase == Phase::Failed, readiness.cause());
    conditions.readiness(&readiness);
    Some(status)
}

//! Decides a snapshot's next step, and its phase.

use drover_api::sandbox::{SandboxSnapshot, SnapshotPhase};
use drover_core::{
    conditions::{self, Cause, RECONCILING, Readiness},
    meta::MetaExt,
};
use drover_runtime::{Failure, FailureReason};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    action::{Action, FINALIZER, NextStep},
    commit_result::CommitResult,
    deletion,
    job::Role,
    observe::Observed,
    stage::{self, Stage},
    target, thaw, volumes,
};
use crate::{
    model::{
        saved_volumes::{SAVED_ANNOTATION, UnsavedVolumes},
        snapshots::{ContainerIds, POD_ANNOTATION, PULLABLE_ANNOTATION},
        source::{SourcePod, SourceSandbox},
    },
    reasons::{self, FAILED},
};

/// How long a transient failure to create a Job must last, before a snapshot that is overdue fails
/// for it.
const TRANSIENT_FAILURE_TIMEOUT: SignedDuration = SignedDuration::from_mins(1);

pub(super) struct Decision<'a> {
    pub(super) stage: Stage<'a>,
    pub(super) next: NextStep<'a>,
    /// `None` if the stored phase is final, or the snapshot is being deleted.
    pub(super) phase: Option<(SnapshotPhase, Readiness)>,
    pub(super) now: Timestamp,
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &[Failure],
    now: Timestamp,
) -> Decision<'a> {
    let stage = stage::of(observed, now);
    if observed.snapshot.is_terminating() {
        return Decision {
            stage,
            next: deletion::next_step(observed, failures, now),
            phase: None,
            now,
        };
    }
    let next = next_step(observed, &stage, failures, now);
    let phase = phase(observed, &stage, next.action.as_ref(), failures, now);
    Decision {
        stage,
        next,
        phase,
        now,
    }
}

fn next_step<'a>(
    observed: &'a Observed,
    stage: &Stage<'a>,
    failures: &[Failure],
    now: Timestamp,
) -> NextStep<'a> {
    let snapshot = &*observed.snapshot;
    match *stage {
        Stage::Chosen {
            pod,
            ref ids,
            is_for_pause,
            ..
        } if !is_target_stored(snapshot, pod, ids, is_for_pause) => Action::StoreTarget {
            pod,
            ids: ids.clone(),
            is_for_pause,
        }
        .into(),
        _ if !snapshot.has_finalizer(FINALIZER) => Action::AddFinalizer.into(),
        Stage::ReadyToCommit {
            source,
            pod,
            ref ids,
        } => start_commit(observed, source, pod, ids, failures).into(),
        Stage::Committing(deadline) => {
            NextStep::wait_until(deadline).with_warning(UnsavedVolumes::of(snapshot).warning())
        }
        Stage::Thawing {
            pod,
            ref cause,
            is_needed: true,
            ..
        } => thaw::next_step(observed, pod, &cause.message, now),
        Stage::Thawing { pod, .. } if observed.unpause.is_none() => {
            Action::CreateUnpauseJob(pod).into()
        }
        Stage::Thawing { deadline, .. } => NextStep::wait_until(deadline),
        Stage::Succeeded(ref result) => store_result(snapshot, result)
            .map(NextStep::from)
            .unwrap_or_default()
            .with_warning(UnsavedVolumes::of(snapshot).warning()),
        // An abandoned commit Job must not freeze the pod later, nor leave it frozen if it has run
        // after all.
        Stage::Finished if snapshot.stored_phase() == Some(SnapshotPhase::Failed) => {
            deletion::stop_and_thaw(observed, "the commit was abandoned", now)
                .unwrap_or_default()
                .with_warning(failure_event(snapshot))
        }
        _ => NextStep::default(),
    }
}

/// Whether the annotations hold this choice.
fn is_target_stored(
    snapshot: &SandboxSnapshot,
    pod: &SourcePod,
    ids: &ContainerIds,
    is_for_pause: bool,
) -> bool {
    snapshot.annotation(POD_ANNOTATION) == Some(pod.view.uid_str())
        && target::stored_ids(snapshot).as_ref() == Some(ids)
        && snapshot.annotation(volumes::CHOSEN_ANNOTATION).is_some() == is_for_pause
        && !target::should_leave_pod_frozen(snapshot)
}

fn start_commit<'a>(
    observed: &Observed,
    source: &SourceSandbox,
    pod: &'a SourcePod,
    ids: &ContainerIds,
    failures: &[Failure],
) -> Action<'a> {
    let (snapshot, phase) = (&*observed.snapshot, observed.snapshot.stored_phase());
    let is_for_pause = target::is_for_pause(snapshot, &source.sandbox);
    let is_refused = observed
        .create_failure(Role::Commit, failures)
        .is_some_and(|failure| failure.reason.is_refusal());
    if let Some(pod) = pod.pool_pod.as_deref().filter(|pod| !pod.is_snapshotted()) {
        Action::MarkSnapshotted(pod)
    } else if is_for_pause != target::should_leave_pod_frozen(snapshot)
        && (is_for_pause || phase == Some(SnapshotPhase::Pending))
    {
        Action::SetKeepsFrozen(is_for_pause)
    } else if is_refused && phase == Some(SnapshotPhase::Committing) {
        // An earlier Job, which is gone, may have left the pod frozen.
        Action::SetNeedsThaw(Some(
            "the commit Job is gone, and another was refused".into(),
        ))
    } else {
        Action::CreateCommitJob(pod, ids.clone())
    }
}

/// Returns `None` if the result is already stored.
fn store_result<'a>(snapshot: &SandboxSnapshot, result: &CommitResult) -> Option<Action<'a>> {
    let saved_volumes = volumes::saved(snapshot, result).map(|saved| json!(saved).to_string());
    let is_stored = snapshot.annotation(PULLABLE_ANNOTATION) == Some(&result.pullable.to_string())
        && snapshot.annotation(SAVED_ANNOTATION) == saved_volumes.as_deref();
    (!is_stored).then_some(Action::StoreResult {
        is_pullable: result.pullable,
        saved_volumes,
    })
}

/// The Warning event of a failed snapshot, with the reason that OpenSandbox's controller uses.
fn failure_event(snapshot: &SandboxSnapshot) -> Option<Cause> {
    let failed = conditions::find_true(&snapshot.status.as_ref()?.conditions, FAILED)?;
    let reason = match &*failed.reason {
        reasons::BUILD_COMMIT_JOB_FAILED => reasons::FAILED_CREATE_JOB,
        reasons::COMMIT_JOB_FAILED => reasons::JOB_FAILED,
        other => other,
    };
    Some(Cause::new(reason, &failed.message))
}

fn phase(
    observed: &Observed,
    stage: &Stage<'_>,
    action: Option<&Action<'_>>,
    failures: &[Failure],
    now: Timestamp,
) -> Option<(SnapshotPhase, Readiness)> {
    // Only the Job that is needed now can fail the snapshot.
    let final_failure = match action {
        Some(Action::CreateCommitJob(..)) => observed.create_failure(Role::Commit, failures),
        Some(Action::CreateUnpauseJob(_)) => observed.create_failure(Role::Unpause, failures),
        _ => None,
    }
    .filter(|failure| is_final(observed, failure, now));
    let working = |phase, reason, message: &str| {
        let cause = failures.first().map_or_else(
            || Cause::new(reason, message),
            |failure| failure.cause.clone(),
        );
        (phase, Readiness::Working(cause))
    };
    let failed = |cause| (SnapshotPhase::Failed, Readiness::Stalled(cause));
    let unchanged = observed
        .snapshot
        .stored_phase()
        .unwrap_or(SnapshotPhase::Pending);
    let starting = |phase| {
        working(
            phase,
            reasons::STARTING,
            "the commit Job is about to be created",
        )
    };
    Some(match (stage, final_failure) {
        (Stage::Finished, _) => return None,
        (Stage::Failed(cause), _) => failed(cause.clone()),
        (
            Stage::Thawing {
                cause,
                is_needed: false,
                ..
            },
            Some(_),
        ) => failed(stage::unthawed(cause.clone())),
        (Stage::ReadyToCommit { .. }, Some(failure)) => failed(job_refusal(failure)),
        (Stage::Chosen { .. }, _) if !matches!(action, Some(Action::StoreTarget { .. })) => {
            starting(SnapshotPhase::Pending)
        }
        (Stage::Chosen { .. } | Stage::ReadyToCommit { .. }, _) => starting(unchanged),
        (Stage::Waiting, _) => working(
            unchanged,
            reasons::WAITING_FOR_POD,
            "the pod is busy with another snapshot, or not yet known to be the sandbox's",
        ),
        (Stage::Thawing { .. }, _) => working(
            SnapshotPhase::Committing,
            reasons::THAWING,
            "the commit has failed, and the pod is being thawed",
        ),
        (Stage::Succeeded(result), _) if store_result(&observed.snapshot, result).is_none() => (
            SnapshotPhase::Succeed,
            Readiness::done(reasons::SNAPSHOT_READY, "Snapshot is ready"),
        ),
        (Stage::Committing(_) | Stage::Succeeded(_), _) => working(
            SnapshotPhase::Committing,
            reasons::COMMITTING,
            "the images are being built and pushed",
        ),
    })
}

/// Whether a failure to create a Job ends the snapshot. Without a Job, no deadline would end the
/// wait.
fn is_final(observed: &Observed, failure: &Failure, now: Timestamp) -> bool {
    let snapshot = &*observed.snapshot;
    let is_overdue = snapshot
        .metadata
        .creation_timestamp
        .as_ref()
        .is_some_and(|created| {
            now.duration_since(created.0).unsigned_abs() > observed.options.timeout
        });
    let has_lasted = snapshot
        .status
        .as_ref()
        .and_then(|status| conditions::find_true(&status.conditions, RECONCILING))
        .filter(|reported| reported.reason == failure.cause.reason)
        .and_then(|reported| reported.last_transition_time.as_ref())
        .is_some_and(|since| now.duration_since(since.0) >= TRANSIENT_FAILURE_TIMEOUT);
    failure.reason.is_refusal()
        || (is_overdue && (failure.reason == FailureReason::NameTaken || has_lasted))
}

fn job_refusal(failure: &Failure) -> Cause {
    // Only the message tells Pod Security admission from other refusals, and only this hint depends
    // on it.
    let hint = if failure.cause.message.contains("PodSecurity") {
        "the commit Job needs a namespace whose Pod Security level is privileged; label this one, or name \
         another with --commit-job-namespace (snapshots.jobNamespace in the chart); "
    } else {
        ""
    };
    Cause::new(
        reasons::BUILD_COMMIT_JOB_FAILED,
        format!("{hint}{}", failure.cause.message),
    )
}

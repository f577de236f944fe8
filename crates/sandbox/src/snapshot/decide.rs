//! Decides a snapshot's next step and its phase, from its [`SnapshotStage`].
//!
//! The commit Job freezes the pod's processes and saves each container's files as an image. The
//! unpause Job thaws the processes, which lets them continue, if the commit Job has not done so.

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
    context::Context,
    deletion,
    job::JobRole,
    observe::Observed,
    stage::{self, SnapshotStage},
    target::{self, Target},
    thaw, volumes,
};
use crate::{
    model::{
        saved_volumes::{SAVED_ANNOTATION, UnsavedVolumes},
        snapshots::PULLABLE_ANNOTATION,
    },
    reasons::{self, FAILED},
};

/// How long a transient failure to create a Job must last, before a snapshot that is overdue fails
/// for it.
const TRANSIENT_FAILURE_TIMEOUT: SignedDuration = SignedDuration::from_mins(1);

pub(super) struct Decision<'a> {
    pub(super) stage: SnapshotStage<'a>,
    pub(super) next: NextStep<'a>,
    /// `None` if the stored phase is final, or the snapshot is being deleted.
    pub(super) phase: Option<(SnapshotPhase, Readiness)>,
    pub(super) now: Timestamp,
}

pub(super) fn decide<'a>(
    observed: &'a Observed,
    failures: &'a [Failure],
    now: Timestamp,
) -> Decision<'a> {
    let context = Context {
        observed,
        snapshot: &observed.snapshot,
        failures,
        now,
    };
    let stage = stage::of(context);
    let (phase, next) = if observed.snapshot.is_terminating() {
        (None, deletion::next_step(context))
    } else {
        let next = next_step(context, &stage);
        (phase(context, &stage, next.action.as_ref()), next)
    };
    Decision {
        stage,
        next,
        phase,
        now,
    }
}

fn next_step<'a>(context: Context<'a>, stage: &SnapshotStage<'a>) -> NextStep<'a> {
    let snapshot = context.snapshot;
    let unsaved_volumes = || UnsavedVolumes::of(snapshot).warning();
    match stage {
        SnapshotStage::Chosen(target, _) if !target.is_stored_in(snapshot) => {
            Action::StoreTarget(target.clone()).into()
        }
        _ if !snapshot.has_finalizer(FINALIZER) => Action::AddFinalizer.into(),
        SnapshotStage::Copying(source) if !stage::has_copied(snapshot, source) => {
            Action::CopyAnnotations(source).into()
        }
        SnapshotStage::ReadyToCommit(target) => start_commit(context, target).into(),
        SnapshotStage::Committing(end) => {
            NextStep::wait_until(*end).with_warning(unsaved_volumes())
        }
        SnapshotStage::Thawing(thaw) if thaw.is_needed => {
            thaw::next_step(context, thaw.pod, &thaw.cause.message)
        }
        SnapshotStage::Thawing(thaw) => match context.observed.unpause {
            None => Action::CreateUnpauseJob(thaw.pod).into(),
            Some(_) => NextStep::wait_until(thaw.deadline),
        },
        SnapshotStage::Succeeded(result) => {
            let step = store_result(snapshot, result).map(NextStep::from);
            step.unwrap_or_default().with_warning(unsaved_volumes())
        }
        // An abandoned commit Job must not freeze the pod later, nor leave it frozen if it has run
        // after all.
        SnapshotStage::Finished if snapshot.stored_phase() == Some(SnapshotPhase::Failed) => {
            deletion::stop_and_thaw(context, "the commit was abandoned")
                .unwrap_or_default()
                .with_warning(failure_event(snapshot))
        }
        _ => NextStep::default(),
    }
}

fn start_commit<'a>(context: Context<'_>, target: &Target<'a>) -> Action<'a> {
    let (snapshot, phase) = (context.snapshot, context.snapshot.stored_phase());
    let failure = context.create_failure(JobRole::Commit);
    let is_refused = failure.is_some_and(|failure| failure.reason.is_refusal());
    let pool_pod = target.pod.pool_pod.as_deref();
    if let Some(pod) = pool_pod.filter(|pod| !pod.is_snapshotted()) {
        Action::AnnotateAsSnapshotted(pod)
    } else if target.is_for_pause != target::should_leave_pod_frozen(snapshot)
        && (target.is_for_pause || phase == Some(SnapshotPhase::Pending))
    {
        Action::SetKeepsFrozen(target.is_for_pause.then_some("true"))
    } else if is_refused && phase == Some(SnapshotPhase::Committing) {
        // An earlier Job, which is gone, may have left the pod frozen.
        let why = "the commit Job is gone, and another was refused";
        Action::SetNeedsThaw(Some(why.into()))
    } else {
        Action::CreateCommitJob(target.clone())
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

/// The Warning event of a failed snapshot. Its reason is the one that the controller of
/// OpenSandbox, the project that defines this API, would give.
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
    context: Context<'_>,
    stage: &SnapshotStage<'_>,
    action: Option<&Action<'_>>,
) -> Option<(SnapshotPhase, Readiness)> {
    use SnapshotPhase::{Committing, Failed, Pending, Succeed};

    // Only the Job that is needed now can fail the snapshot.
    let failure = match action {
        Some(Action::CreateCommitJob(_)) => context.create_failure(JobRole::Commit),
        Some(Action::CreateUnpauseJob(_)) => context.create_failure(JobRole::Unpause),
        _ => None,
    };
    let final_failure = failure.filter(|failure| is_final(context, failure));
    let failed = |cause| (Failed, Readiness::Stalled(cause));
    let working = |phase, reason, message: &str| match context.failures.first() {
        Some(failure) => (phase, Readiness::Working(failure.cause.clone())),
        None => (phase, Readiness::working(reason, message)),
    };
    let ready = || Readiness::done(reasons::SNAPSHOT_READY, "Snapshot is ready");
    let unchanged = context.snapshot.stored_phase().unwrap_or(Pending);
    let starting = "the commit Job is about to be created";
    Some(match (stage, final_failure) {
        (SnapshotStage::Finished, _) => return None,
        (SnapshotStage::Failed(cause), _) => failed(cause.clone()),
        (SnapshotStage::Thawing(thaw), Some(_)) if !thaw.is_needed => {
            failed(stage::with_failed_thaw(thaw.cause.clone()))
        }
        (SnapshotStage::ReadyToCommit(_), Some(failure)) => failed(job_refusal(failure)),
        (SnapshotStage::Chosen(target, _), _) if target.is_stored_in(context.snapshot) => {
            working(Pending, reasons::STARTING, starting)
        }
        (SnapshotStage::Chosen(..) | SnapshotStage::ReadyToCommit(_), _) => {
            working(unchanged, reasons::STARTING, starting)
        }
        (SnapshotStage::Copying(_), _) if action.is_none() => (Succeed, ready()),
        (SnapshotStage::Copying(_), _) => working(
            Pending,
            reasons::STARTING,
            "the snapshot gets the images of the pause",
        ),
        (SnapshotStage::Waiting, _) => {
            let why = "the pod is busy with another snapshot, or not yet known to be the sandbox's";
            working(unchanged, reasons::WAITING_FOR_POD, why)
        }
        (SnapshotStage::Thawing(_), _) => {
            let message = "the commit has failed, and the pod is being thawed";
            working(Committing, reasons::THAWING, message)
        }
        (SnapshotStage::Succeeded(result), _)
            if store_result(context.snapshot, result).is_none() =>
        {
            (Succeed, ready())
        }
        (SnapshotStage::Committing(_) | SnapshotStage::Succeeded(_), _) => {
            let message = "the images are being built and pushed";
            working(Committing, reasons::COMMITTING, message)
        }
    })
}

/// Whether a failure to create a Job ends the snapshot. Without a Job, no deadline would end the
/// wait.
fn is_final(context: Context<'_>, failure: &Failure) -> bool {
    let status = context.snapshot.status.as_ref();
    let has_lasted = status
        .and_then(|status| conditions::find_true(&status.conditions, RECONCILING))
        .filter(|reported| reported.reason == failure.cause.reason)
        .and_then(|reported| reported.last_transition_time.as_ref())
        .is_some_and(|since| context.now.duration_since(since.0) >= TRANSIENT_FAILURE_TIMEOUT);
    failure.reason.is_refusal()
        || (context.is_overdue() && (failure.reason == FailureReason::NameTaken || has_lasted))
}

fn job_refusal(failure: &Failure) -> Cause {
    let mut message = failure.cause.message.clone();
    // Only the message tells a refusal by Pod Security admission from other refusals. Nothing but
    // this hint depends on the message's wording.
    if message.contains("PodSecurity") {
        let hint = "the commit Job needs a namespace whose Pod Security level is privileged; label this one, or name \
            another with --commit-job-namespace (snapshots.jobNamespace in the chart); ";
        message.insert_str(0, hint);
    }
    Cause::new(reasons::BUILD_COMMIT_JOB_FAILED, message)
}

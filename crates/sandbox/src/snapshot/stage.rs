//! Derives the stage of a snapshot from its status, its annotations and its Jobs.
//!
//! The commit Job runs the committer, a program that freezes the pod's processes and saves each
//! container's files as an image. If it fails, the unpause Job thaws the processes, which lets
//! them continue.

use drover_api::sandbox::{ContainerSnapshot, SandboxSnapshot, SnapshotPhase};
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::deadline::after;
use jiff::{SignedDuration, Timestamp};

use super::{
    commit_result::CommitResult,
    context::Context,
    image,
    job::CommitPod,
    observe::Observed,
    outcome::{END_TIMEOUT, JobOutcome},
    target::{self, Target},
    thaw, volumes,
};
use crate::{
    model::{
        restore::PULL_SECRETS_ANNOTATION,
        saved_volumes::{SAVED_ANNOTATION, UnsavedVolumes},
        snapshots::{POD_ANNOTATION, PULLABLE_ANNOTATION, not_configured},
        source::SourcePod,
    },
    reasons,
};

/// Once a Job has been created to thaw the pod, a commit can no longer be trusted.
const STARTED_TOO_LATE: &str = "the committer started only after its Job had been abandoned";

/// The annotations that a snapshot of a paused sandbox takes from the snapshot of the pause.
pub(super) const COPIED_ANNOTATIONS: [&str; 3] = [
    PULLABLE_ANNOTATION,
    SAVED_ANNOTATION,
    PULL_SECRETS_ANNOTATION,
];

pub(super) enum SnapshotStage<'a> {
    /// The stored phase is final.
    Finished,
    /// The pod is not known yet, or is busy with another snapshot.
    Waiting,
    /// The sandbox is paused, so the snapshot gets the images of this snapshot of the pause.
    Copying(&'a SandboxSnapshot),
    /// The pod and the images of its containers are chosen. The choice is stored in the
    /// annotations, and then in the status.
    Chosen(Target<'a>, Vec<ContainerSnapshot>),
    /// The commit Job has yet to be created.
    ReadyToCommit(Target<'a>),
    /// The value is the time at which the stage may change without a watch event.
    Committing(Option<Timestamp>),
    /// The commit has failed, and the pod may still be frozen.
    Thawing(Thaw<'a>),
    Succeeded(CommitResult),
    Failed(Cause),
}

pub(super) struct Thaw<'a> {
    pub(super) pod: &'a SourcePod,
    /// Why the commit has failed.
    pub(super) cause: Cause,
    /// Whether the thaw must succeed. If the committer has thawed the pod itself, the thaw is tried
    /// only once.
    pub(super) is_needed: bool,
    pub(super) deadline: Option<Timestamp>,
}

/// Whether `snapshot` has the [`COPIED_ANNOTATIONS`] of `source`.
pub(super) fn has_copied(snapshot: &SandboxSnapshot, source: &SandboxSnapshot) -> bool {
    COPIED_ANNOTATIONS
        .iter()
        .all(|key| snapshot.annotation(key) == source.annotation(key))
}

/// Adds to the `cause` of a failed commit that the unpause Job has failed too.
pub(super) fn with_failed_thaw(mut cause: Cause) -> Cause {
    cause.message += "; the Job that makes sure that the pod is thawed did not succeed either";
    cause
}

pub(super) fn of(context: Context<'_>) -> SnapshotStage<'_> {
    let (observed, snapshot) = (context.observed, context.snapshot);
    let phase = snapshot.stored_phase();
    if matches!(phase, Some(SnapshotPhase::Succeed | SnapshotPhase::Failed)) {
        return SnapshotStage::Finished;
    }
    if !observed.options.is_configured() {
        return SnapshotStage::Failed(not_configured());
    }
    let had_job = phase == Some(SnapshotPhase::Committing);
    if !snapshot.containers().is_empty() {
        // The push needs no pod, so a Job may succeed even if the pod is gone.
        if let Some(commit) = &observed.commit {
            return of_commit_job(context, context.outcome(commit));
        }
        if let Some(why) = thaw::stored(snapshot) {
            return fail_commit(context, why);
        }
        if !observed.legacy_pods.is_empty() || (had_job && target::stored_ids(snapshot).is_none()) {
            return of_legacy_job(context);
        }
    }
    match without_commit_job(observed) {
        Ok(stage) => stage,
        // A Job that somebody has deleted may have left the pod frozen.
        Err(cause) if had_job => fail_after_thaw(context, cause),
        Err(cause) => SnapshotStage::Failed(cause),
    }
}

fn without_commit_job(observed: &Observed) -> Result<SnapshotStage<'_>, Cause> {
    let snapshot = &*observed.snapshot;
    if let Some(pause) = observed
        .source
        .as_ref()
        .and_then(|it| it.pause_snapshot.as_deref())
        && (snapshot.annotation(POD_ANNOTATION).is_none() && snapshot.containers().is_empty())
    {
        return Ok(SnapshotStage::Copying(pause));
    }
    let Some((source, pod)) = observed.pod()? else {
        return Ok(SnapshotStage::Waiting);
    };
    if snapshot.containers().is_empty() || target::stored_ids(snapshot).is_none() {
        let names = pod.containers.clone()?;
        let target = Target::new(snapshot, &source.sandbox, pod, &names)?;
        let containers = names.into_iter().map(|name| ContainerSnapshot {
            image_uri: image::of_container(snapshot, &source.sandbox, &name, &observed.options),
            container_name: name,
            image_digest: String::new(),
        });
        return Ok(SnapshotStage::Chosen(target, containers.collect()));
    }
    let names = snapshot.containers().iter().map(|it| &it.container_name);
    let target = Target::new(snapshot, &source.sandbox, pod, names)?;
    if target.is_for_pause {
        UnsavedVolumes::of(snapshot).check()?;
    }
    let has_started = snapshot.stored_phase() == Some(SnapshotPhase::Committing)
        || target::is_freezing_pod(snapshot);
    if observed.is_pod_frozen_by_pause || (observed.is_another_snapshot_committing && !has_started)
    {
        return Ok(SnapshotStage::Waiting);
    }
    Ok(SnapshotStage::ReadyToCommit(target))
}

fn of_commit_job<'a>(context: Context<'a>, outcome: JobOutcome<'_>) -> SnapshotStage<'a> {
    let is_thawing = context.observed.unpause.is_some() || thaw::stored(context.snapshot).is_some();
    let message = match outcome {
        JobOutcome::Failed(why) => return fail_commit(context, &why),
        JobOutcome::NotStarted(why) => {
            return SnapshotStage::Failed(Cause::new(reasons::COMMIT_JOB_FAILED, why));
        }
        JobOutcome::Pending(_) if is_thawing => return fail_commit(context, STARTED_TOO_LATE),
        JobOutcome::Pending(deadline) => return SnapshotStage::Committing(deadline),
        JobOutcome::Succeeded(message) => message,
    };
    let result: CommitResult = serde_json::from_str(message).unwrap_or_default();
    let has_volumes = !volumes::chosen(context.snapshot).is_empty();
    if has_volumes && !result.containers.is_empty() && result.volumes.is_none() {
        let why = "the committer has not saved the emptyDir volumes; --image-committer-image must be of \
                   the controller's release";
        return fail_commit(context, why);
    }
    if is_thawing {
        return fail_commit(context, STARTED_TOO_LATE);
    }
    SnapshotStage::Succeeded(result)
}

/// The stage of a commit Job that an earlier release has created in the snapshot's namespace. The
/// controller has no permission on Jobs there, but it sees their pods.
fn of_legacy_job(context: Context<'_>) -> SnapshotStage<'_> {
    let pods = &context.observed.legacy_pods;
    let exits = || pods.iter().filter_map(|pod| pod.exit());
    if let Some(exit) = exits().find(|exit| exit.exit_code == 0) {
        return of_commit_job(context, JobOutcome::Succeeded(&exit.message));
    }
    let timeout = SignedDuration::try_from(context.observed.options.timeout).unwrap_or_default();
    let deadline = |pod: &CommitPod| after(&pod.metadata.creation_timestamp, timeout + END_TIMEOUT);
    let running = pods.iter().filter(|pod| !pod.has_ended());
    let last_deadline = running.filter_map(|pod| deadline(pod)).max();
    if last_deadline.is_some_and(|deadline| deadline > context.now) {
        return SnapshotStage::Committing(last_deadline);
    }
    let mut messages = exits().map(|exit| exit.message.trim());
    let default = "the commit Job from before the controller's upgrade has not succeeded";
    let why = messages.find(|message| !message.is_empty());
    fail_commit(context, why.unwrap_or(default))
}

fn fail_commit<'a>(context: Context<'a>, why: &str) -> SnapshotStage<'a> {
    fail_after_thaw(context, Cause::new(reasons::COMMIT_JOB_FAILED, why))
}

/// A failure is reported only once the unpause Job has made sure that the pod is thawed, or has
/// failed to do so after the commit's time-out.
fn fail_after_thaw(context: Context<'_>, cause: Cause) -> SnapshotStage<'_> {
    let (observed, legacy) = (context.observed, &context.observed.legacy_pods);
    let pod = match observed.pod() {
        Ok(Some((_, pod))) if observed.may_thaw() => pod,
        Ok(None) => return SnapshotStage::Committing(context.next_pod_check()),
        _ => return SnapshotStage::Failed(cause),
    };
    let may_be_frozen = |pod: &CommitPod| !pod.has_ended() || pod.has_left_frozen();
    let is_needed = match observed.commit {
        Some(_) => thaw::is_needed(context),
        None => legacy.is_empty() || legacy.iter().any(|pod| may_be_frozen(pod)),
    };
    // A committer that cannot run at all cannot thaw either. The snapshot then fails, and keeps
    // trying to thaw.
    let may_give_up = !is_needed || context.is_overdue();
    let deadline = match context.unpause_outcome() {
        Some(JobOutcome::Succeeded(_)) => return SnapshotStage::Failed(cause),
        Some(JobOutcome::Pending(deadline)) => deadline,
        Some(_) if may_give_up => return SnapshotStage::Failed(with_failed_thaw(cause)),
        _ => None,
    };
    SnapshotStage::Thawing(Thaw {
        pod,
        cause,
        is_needed,
        deadline,
    })
}

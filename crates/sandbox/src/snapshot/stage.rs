//! How far a snapshot has come.

use drover_api::sandbox::{ContainerSnapshot, SnapshotPhase};
use drover_core::conditions::Cause;
use jiff::{SignedDuration, Timestamp};

use super::{
    commit_result::CommitResult,
    image,
    observe::Observed,
    outcome::{END_TIMEOUT, JobOutcome, JobRun, after},
    target, thaw, volumes,
};
use crate::{
    model::{
        saved_volumes::UnsavedVolumes,
        snapshots::{ContainerIds, not_configured},
        source::{SourcePod, SourceSandbox},
    },
    reasons,
};

pub(super) enum Stage<'a> {
    /// The stored phase is final.
    Finished,
    /// The pod is not known yet, or is busy with another snapshot.
    Waiting,
    /// The pod and its containers are chosen. The choice is stored in the annotations, and then in
    /// the status.
    Chosen {
        pod: &'a SourcePod,
        ids: ContainerIds,
        containers: Vec<ContainerSnapshot>,
        is_for_pause: bool,
    },
    /// The commit Job has yet to be created.
    ReadyToCommit {
        source: &'a SourceSandbox,
        pod: &'a SourcePod,
        ids: ContainerIds,
    },
    /// The value is the time at which the Job is judged, even if nothing has changed.
    Committing(Option<Timestamp>),
    /// The commit has failed, and the pod may still be frozen.
    Thawing {
        pod: &'a SourcePod,
        cause: Cause,
        /// Whether the thaw must succeed. If the committer has thawed the pod itself, the thaw is
        /// tried only once.
        is_needed: bool,
        deadline: Option<Timestamp>,
    },
    Succeeded(CommitResult),
    Failed(Cause),
}

fn commit_failed(message: impl Into<String>) -> Cause {
    Cause::new(reasons::COMMIT_JOB_FAILED, message)
}

pub(super) fn unthawed(cause: Cause) -> Cause {
    Cause {
        message: format!(
            "{}; the Job that makes sure that the pod is thawed did not succeed either",
            cause.message
        ),
        ..cause
    }
}

pub(super) fn of(observed: &Observed, now: Timestamp) -> Stage<'_> {
    if matches!(
        observed.snapshot.stored_phase(),
        Some(SnapshotPhase::Succeed | SnapshotPhase::Failed)
    ) {
        return Stage::Finished;
    }
    if !observed.options.is_configured() {
        return Stage::Failed(not_configured());
    }
    let snapshot = &*observed.snapshot;
    let (is_chosen, is_target_stored) = (
        !snapshot.containers().is_empty(),
        target::stored_ids(snapshot).is_some(),
    );
    let had_job = snapshot.stored_phase() == Some(SnapshotPhase::Committing);
    // The push needs no pod, so a Job may succeed even if the pod is gone.
    if is_chosen && let Some(run) = &observed.commit {
        return stage_of(observed, run, now);
    }
    if is_chosen && let Some(why) = thaw::stored(snapshot) {
        return fail_after_thaw(observed, commit_failed(why), now);
    }
    if is_chosen && (!observed.legacy_pods.is_empty() || (had_job && !is_target_stored)) {
        return stage_of_legacy_job(observed, now);
    }
    let stage = observed.pod().and_then(|found| match found {
        None => Ok(Stage::Waiting),
        Some((source, pod)) if !is_chosen || !is_target_stored => {
            choose_source(observed, source, pod)
        }
        Some((source, pod)) => {
            let names = snapshot
                .containers()
                .iter()
                .map(|container| &container.container_name);
            let ids = target::container_ids(snapshot, &pod.view, names)?;
            UnsavedVolumes::of(snapshot).check()?;
            let has_started = had_job || target::is_freezing_pod(snapshot);
            let waits = observed.is_held_by_pause || (observed.is_behind_another && !has_started);
            Ok(if waits {
                Stage::Waiting
            } else {
                Stage::ReadyToCommit { source, pod, ids }
            })
        }
    });
    // A Job that somebody has deleted may have left the pod frozen.
    stage.unwrap_or_else(|cause| {
        if had_job {
            fail_after_thaw(observed, cause, now)
        } else {
            Stage::Failed(cause)
        }
    })
}

fn choose_source<'a>(
    observed: &Observed,
    source: &SourceSandbox,
    pod: &'a SourcePod,
) -> Result<Stage<'a>, Cause> {
    let names = pod.containers.as_ref().map_err(Cause::clone)?;
    let ids = target::container_ids(&observed.snapshot, &pod.view, names)?;
    let saved = |name: &String| ContainerSnapshot {
        container_name: name.clone(),
        image_uri: image::of_container(
            &observed.snapshot,
            &source.sandbox,
            name,
            &observed.options,
        ),
        image_digest: String::new(),
    };

    Ok(Stage::Chosen {
        pod,
        containers: names.iter().map(saved).collect(),
        ids,
        is_for_pause: target::is_for_pause(&observed.snapshot, &source.sandbox),
    })
}

fn stage_of<'a>(observed: &'a Observed, run: &JobRun, now: Timestamp) -> Stage<'a> {
    match run.outcome(&observed.options, now) {
        JobOutcome::Failed(why) => fail_after_thaw(observed, commit_failed(why), now),
        JobOutcome::NotStarted(why) => Stage::Failed(commit_failed(why)),
        JobOutcome::Succeeded(message) => stage_of_success(observed, message, now),
        JobOutcome::Pending(_) if has_begun_to_thaw(observed) => {
            fail_after_thaw(observed, too_late(), now)
        }
        JobOutcome::Pending(deadline) => Stage::Committing(deadline),
    }
}

fn stage_of_success<'a>(observed: &'a Observed, message: &str, now: Timestamp) -> Stage<'a> {
    let result: CommitResult = serde_json::from_str(message).unwrap_or_default();
    let has_ignored_volumes = !result.containers.is_empty()
        && result.volumes.is_none()
        && !volumes::chosen(&observed.snapshot).is_empty();
    if has_ignored_volumes {
        let why = "the committer has not saved the emptyDir volumes; --image-committer-image must be of \
                       the controller's release";
        return fail_after_thaw(observed, commit_failed(why), now);
    }
    if has_begun_to_thaw(observed) {
        return fail_after_thaw(observed, too_late(), now);
    }
    Stage::Succeeded(result)
}

/// The controller has no permission on Jobs outside the current Job namespace, but it sees their
/// pods.
fn stage_of_legacy_job(observed: &Observed, now: Timestamp) -> Stage<'_> {
    let pods = &observed.legacy_pods;
    if let Some(exit) = pods
        .iter()
        .filter_map(|pod| pod.exit())
        .find(|exit| exit.exit_code == 0)
    {
        return stage_of_success(observed, &exit.message, now);
    }
    let timeout =
        SignedDuration::try_from(observed.options.timeout).unwrap_or_default() + END_TIMEOUT;
    let open = pods.iter().filter(|pod| !pod.has_ended());
    match open
        .filter_map(|pod| after(pod.metadata.creation_timestamp.as_ref(), timeout))
        .max()
    {
        Some(end) if end > now => Stage::Committing(Some(end)),
        _ => {
            let message = pods
                .iter()
                .filter_map(|pod| Some(pod.exit()?.message.trim()))
                .find(|it| !it.is_empty());
            let lost = "the commit Job from before the controller's upgrade has not succeeded";
            fail_after_thaw(observed, commit_failed(message.unwrap_or(lost)), now)
        }
    }
}

fn has_begun_to_thaw(observed: &Observed) -> bool {
    observed.unpause.is_some() || thaw::stored(&observed.snapshot).is_some()
}

/// A failure is reported only once a second Job has made sure that the pod is thawed, or has failed
/// to do so after the commit's time-out.
fn fail_after_thaw(observed: &Observed, cause: Cause, now: Timestamp) -> Stage<'_> {
    let pod = match observed.pod() {
        Ok(Some((_, pod))) if observed.may_thaw() => pod,
        Ok(None) => {
            return Stage::Committing(now.checked_add(SignedDuration::from_secs(1)).ok());
        }
        _ => return Stage::Failed(cause),
    };
    let legacy = &observed.legacy_pods;
    let is_needed = match observed.commit {
        Some(_) => thaw::is_needed(observed, now),
        None => {
            legacy.is_empty()
                || legacy
                    .iter()
                    .any(|pod| !pod.has_ended() || pod.has_left_frozen())
        }
    };
    // A committer that cannot run at all cannot thaw either. The snapshot then fails, and keeps
    // trying to thaw.
    let created = observed.snapshot.metadata.creation_timestamp.as_ref();
    let is_overdue = created
        .is_some_and(|time| now.duration_since(time.0).unsigned_abs() > observed.options.timeout);
    let deadline = match observed
        .unpause
        .as_ref()
        .map(|run| run.outcome(&observed.options, now))
    {
        Some(JobOutcome::Succeeded(_)) => return Stage::Failed(cause),
        Some(JobOutcome::Pending(deadline)) => deadline,
        Some(_) if !is_needed || is_overdue => return Stage::Failed(unthawed(cause)),
        _ => None,
    };
    Stage::Thawing {
        pod,
        cause,
        is_needed,
        deadline,
    }
}

/// Once a Job has been created to thaw the pod, a commit can no longer be trusted.
fn too_late() -> Cause {
    commit_failed("the committer started only after its Job had been abandoned")
}

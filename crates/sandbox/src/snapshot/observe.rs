//! How far a snapshot has come.

use std::sync::Arc;

use drover_core::{conditions::Cause, job::JobView, meta::MetaExt, pod::Terminated};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{
    job::{self, CommitPod},
    not_configured,
};
use crate::{
    api::{ContainerSnapshot, SandboxSnapshot, SnapshotPhase},
    options::SnapshotOptions,
    sandbox::{Source, SourcePod},
};

/// The UID of the pod that the status names. It can only narrow the choice among the sandbox's own pods.
pub(super) const SOURCE_ANNOTATION: &str = "drover.dev/source-pod-uid";
/// How long a Job may be without a pod in our cache, at its start or at its end.
const POD_PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// Twice a pod's grace period.
pub(super) const END_PATIENCE: SignedDuration = SignedDuration::from_secs(60);
const HOPELESS_WAITS: [&str; 5] = [
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "CreateContainerConfigError",
    "CreateContainerError",
];

pub(super) struct Observed {
    pub(super) snapshot: Arc<SandboxSnapshot>,
    pub(super) options: Arc<SnapshotOptions>,
    pub(super) surroundings: Surroundings,
}

#[derive(Default)]
pub(super) struct Surroundings {
    /// `None` if there is no such sandbox.
    pub(super) source: Option<Source>,
    pub(super) commit: Option<Arc<JobView>>,
    pub(super) unpause: Option<Arc<JobView>>,
    /// Those of the commit Job.
    pub(super) pods: Vec<Arc<CommitPod>>,
    /// Whether another snapshot of the sandbox is being made.
    pub(super) is_behind_another: bool,
}

pub(super) enum Stage<'a> {
    /// Its stored phase is final.
    Over,
    /// Its pod cannot be told yet, or is busy with another snapshot.
    Waiting,
    /// The pod and the images are yet to be stored.
    Chosen(&'a SourcePod, Vec<ContainerSnapshot>),
    /// The commit Job is yet to be made.
    Due(&'a SourcePod),
    /// With the time at which the Job's silence will be taken for an answer.
    Committing(Option<Timestamp>),
    /// It has failed, and its pod may still be frozen.
    Thawing(&'a SourcePod, Cause),
    Succeeded(Report),
    Failed(Cause),
}

/// The committer's termination message.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    pub(super) containers: Vec<Pushed>,
    pub(super) pullable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pushed {
    pub(super) name: String,
    pub(super) digest: String,
}

/// When a Job that is failing is taken to have failed. On a node that does not answer, its pod never ends.
pub(super) fn written_off(job: &JobView) -> Option<Timestamp> {
    job.failure()
        .filter(|_| !job.is_finished())?
        .last_transition_time
        .as_ref()?
        .0
        .checked_add(END_PATIENCE)
        .ok()
}

pub(super) fn has_ended(job: &JobView, now: Timestamp) -> bool {
    job.is_finished() || written_off(job).is_some_and(|time| time <= now)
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

impl Observed {
    pub(super) fn stage(&self, now: Timestamp) -> Stage<'_> {
        if matches!(self.snapshot.stored_phase(), Some(SnapshotPhase::Succeed | SnapshotPhase::Failed)) {
            return Stage::Over;
        }
        let is_chosen = !self.snapshot.containers().is_empty();
        match (&self.surroundings.commit, self.pod()) {
            _ if !self.options.is_configured() => Stage::Failed(not_configured()),
            // The push needs no pod, so the Job may succeed even if that is gone.
            (Some(job), _) if is_chosen => self.stage_of(job, now),
            (_, Err(cause)) => Stage::Failed(cause),
            (_, Ok(None)) => Stage::Waiting,
            (_, Ok(Some((source, pod)))) if !is_chosen => {
                let saved = |name: &String| ContainerSnapshot {
                    container_name: name.clone(),
                    image_uri: job::image(&self.snapshot, &source.sandbox, name, &self.options),
                    image_digest: String::new(),
                };
                pod.containers.as_ref().map_or_else(
                    |cause| Stage::Failed(cause.clone()),
                    |names| Stage::Chosen(pod, names.iter().map(saved).collect()),
                )
            }
            (_, Ok(Some(_)))
                if self.surroundings.is_behind_another
                    && self.snapshot.stored_phase() != Some(SnapshotPhase::Committing) =>
            {
                Stage::Waiting
            }
            (_, Ok(Some((_, pod)))) => Stage::Due(pod),
        }
    }

    /// The pod to save, which is always one that the sandbox has now. `None` while that is not known.
    pub(super) fn pod(&self) -> Result<Option<(&Source, &SourcePod)>, Cause> {
        let (snapshot, name) = (&*self.snapshot, &self.snapshot.spec.sandbox_name);
        let is_meant = |source: &&Source| {
            snapshot
                .controller()
                .is_none_or(|owner| owner.kind != "BatchSandbox" || owner.uid == source.sandbox.id())
        };
        let source = self.surroundings.source.as_ref().filter(is_meant);
        let source = source.ok_or_else(|| {
            Cause::new("BatchSandboxLookupFailed", format!("there is no sandbox {name:?} in this namespace"))
        })?;
        let Some(pods) = &source.pods else { return Ok(None) };
        let chosen = snapshot
            .status
            .as_ref()
            .map(|status| &*status.source_pod_name)
            .filter(|_| !snapshot.containers().is_empty());
        let is_it = |pod: &&SourcePod| {
            chosen.is_none_or(|name| {
                pod.view.name() == name
                    && snapshot.annotation(SOURCE_ANNOTATION).is_none_or(|uid| uid == pod.view.id())
            })
        };
        let missing = || match chosen {
            Some(pod) => format!("sandbox {name} no longer runs pod {pod}"),
            None => format!("sandbox {name} has no running pod"),
        };
        pods.iter()
            .find(is_it)
            .map(|pod| Some((source, pod)))
            .ok_or_else(|| Cause::new("SourcePodNotFound", missing()))
    }

    fn stage_of(&self, job: &JobView, now: Timestamp) -> Stage<'_> {
        let containers = || {
            self.surroundings
                .pods
                .iter()
                .flat_map(|pod| &pod.status.container_statuses)
                .filter(|container| container.name == job::CONTAINER)
        };
        let exits = || containers().filter_map(|container| container.state.terminated.as_deref());
        let failed = |message: String| Cause::new("CommitJobFailed", message);
        if let Some(exit) = exits().find(|exit| exit.exit_code == 0) {
            return Stage::Succeeded(serde_json::from_str(&exit.message).unwrap_or_default());
        }
        if let Some(failure) = job.failure().filter(|_| has_ended(job, now)) {
            let last_words =
                exits().filter(|exit| !exit.message.trim().is_empty()).max_by_key(|exit| &exit.finished_at);
            let cause = failed(match (last_words, &*failure.reason) {
                (_, "DeadlineExceeded") => {
                    format!("the commit did not end within --commit-job-timeout: {}", failure.message)
                }
                (Some(Terminated { message, .. }), _) => message.trim().to_owned(),
                (None, _) => failure.message.clone(),
            });
            return match self.pod() {
                Ok(Some((_, pod))) => {
                    match self.surroundings.unpause.as_ref().filter(|job| has_ended(job, now)) {
                        None => Stage::Thawing(pod, cause),
                        Some(unpause) if unpause.success().is_some() => Stage::Failed(cause),
                        Some(_) => Stage::Failed(unthawed(cause)),
                    }
                }
                _ => Stage::Failed(cause),
            };
        }
        // After an earlier attempt, the pod may be frozen. The deadline then leads to the thaw.
        let mut waits = containers()
            .filter(|_| job.status.failed == 0)
            .filter_map(|container| container.state.waiting.as_deref());
        if let Some(wait) = waits.find(|wait| HOPELESS_WAITS.contains(&&*wait.reason)) {
            return Stage::Failed(failed(format!(
                "the committer cannot start: {}: {}",
                wait.reason, wait.message
            )));
        }

        let has_no_pod = self.surroundings.pods.is_empty() && job.status.active + job.status.failed == 0;
        let since = match job.success() {
            Some(success) => success.last_transition_time.as_ref(),
            None => job.metadata.creation_timestamp.as_ref().filter(|_| has_no_pod),
        };
        match since.and_then(|since| since.0.checked_add(POD_PATIENCE).ok()) {
            Some(end) if end <= now && job.success().is_some() => Stage::Succeeded(Report::default()),
            Some(end) if end <= now => {
                Stage::Failed(failed(format!("Job {} has made no pod; its events say why", job.name())))
            }
            end => Stage::Committing(end),
        }
    }
}

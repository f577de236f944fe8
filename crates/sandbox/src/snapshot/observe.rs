//! How far a snapshot has come.

use std::sync::Arc;

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::Write;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::json;

use super::{
    PULLABLE_ANNOTATION, image,
    job::CommitPod,
    not_configured,
    outcome::{END_PATIENCE, JobRun, Outcome, after},
    pin::{self, ContainerIds},
    thaw,
    volumes::{self, SavedVolumes},
};
use crate::{
    api::{ContainerSnapshot, SandboxSnapshot, SnapshotPhase},
    options::SnapshotOptions,
    sandbox::{Source, SourcePod},
};

pub(super) struct Observed {
    pub(super) snapshot: Arc<SandboxSnapshot>,
    pub(super) options: Arc<SnapshotOptions>,
    pub(super) surroundings: Surroundings,
}

#[derive(Default)]
pub(super) struct Surroundings {
    /// `None` if there is no such sandbox.
    pub(super) source: Option<Source>,
    pub(super) commit: Option<JobRun>,
    pub(super) unpause: Option<JobRun>,
    /// The pods of a commit Job in the snapshot's own namespace, if Jobs are now made in another.
    pub(super) earlier_pods: Vec<Arc<CommitPod>>,
    /// Whether another snapshot of the sandbox is being made.
    pub(super) is_behind_another: bool,
    /// Whether another snapshot holds the same pod frozen for a pause.
    pub(super) is_held_by_pause: bool,
}

pub(super) enum Stage<'a> {
    /// Its stored phase is final.
    Over,
    /// Its pod cannot be told yet, or is busy with another snapshot.
    Waiting,
    /// The choice is yet to be stored: first in the annotations, by `store`, and then in the status.
    Chosen {
        pod: &'a SourcePod,
        containers: Vec<ContainerSnapshot>,
        store: Option<Write>,
    },
    /// The commit Job is yet to be made.
    Due {
        source: &'a Source,
        pod: &'a SourcePod,
        ids: ContainerIds,
    },
    /// With the time at which the Job's silence will be taken for an answer.
    Committing(Option<Timestamp>),
    /// It has failed, and its pod may still be frozen.
    Thawing {
        pod: &'a SourcePod,
        cause: Cause,
        /// Whether a thaw must succeed. It is tried once if the committer has thawed the pod itself.
        is_needed: bool,
        deadline: Option<Timestamp>,
    },
    Succeeded(Report),
    Failed(Cause),
}

/// The committer's termination message.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    pub(super) containers: Vec<Pushed>,
    pub(super) volumes: Option<Vec<Pushed>>,
    pullable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pushed {
    pub(super) name: String,
    pub(super) digest: String,
    /// For a volume, the container whose user restores it.
    pub(super) container: String,
}

impl Report {
    /// The write that stores what the status has no field for; `None` if that is stored.
    pub(super) fn store(&self, snapshot: &SandboxSnapshot) -> Option<Write> {
        let pullable = self.pullable.to_string();
        let saved = SavedVolumes::reported(snapshot, self).map(|saved| json!(saved).to_string());
        let is_stored = snapshot.annotation(PULLABLE_ANNOTATION) == Some(&pullable)
            && snapshot.annotation(volumes::SAVED_ANNOTATION) == saved.as_deref();
        let annotations = json!({PULLABLE_ANNOTATION: pullable, volumes::SAVED_ANNOTATION: saved});
        let write = Write::patch(snapshot, json!({"metadata": {"annotations": annotations}}));
        (!is_stored).then(|| write.with_event("JobSucceeded", "The images are pushed"))
    }
}

fn commit_failed(message: impl Into<String>) -> Cause {
    Cause::new("CommitJobFailed", message)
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
        if matches!(
            self.snapshot.stored_phase(),
            Some(SnapshotPhase::Succeed | SnapshotPhase::Failed)
        ) {
            return Stage::Over;
        }
        if !self.options.is_configured() {
            return Stage::Failed(not_configured());
        }
        let (snapshot, surroundings) = (&*self.snapshot, &self.surroundings);
        let (is_chosen, is_pinned) = (
            !snapshot.containers().is_empty(),
            pin::stored_ids(snapshot).is_some(),
        );
        let had_job = snapshot.stored_phase() == Some(SnapshotPhase::Committing);
        // The push needs no pod, so a Job may succeed even if that is gone.
        if let Some(run) = surroundings.commit.as_ref().filter(|_| is_chosen) {
            return self.stage_of(run, now);
        }
        if let Some(why) = thaw::stored(snapshot).filter(|_| is_chosen) {
            return self.fail_after_thaw(commit_failed(why), now);
        }
        if is_chosen && (!surroundings.earlier_pods.is_empty() || (had_job && !is_pinned)) {
            return self.stage_of_earlier_job(now);
        }
        let stage = self.pod().and_then(|found| match found {
            None => Ok(Stage::Waiting),
            Some((source, pod)) if !is_chosen || !is_pinned => self.choose(source, pod),
            Some((source, pod)) => {
                let names = snapshot
                    .containers()
                    .iter()
                    .map(|container| &container.container_name);
                let ids = pin::container_ids(snapshot, &pod.view, names)?;
                volumes::Unsaved::of(snapshot).check()?;
                let has_its_turn = had_job || pin::holds_frozen(snapshot);
                let waits = surroundings.is_held_by_pause
                    || (surroundings.is_behind_another && !has_its_turn);
                Ok(if waits {
                    Stage::Waiting
                } else {
                    Stage::Due { source, pod, ids }
                })
            }
        });
        // A Job that somebody has deleted may have left the pod frozen.
        stage.unwrap_or_else(|cause| {
            if had_job {
                self.fail_after_thaw(cause, now)
            } else {
                Stage::Failed(cause)
            }
        })
    }

    fn choose<'a>(&self, source: &Source, pod: &'a SourcePod) -> Result<Stage<'a>, Cause> {
        let names = pod.containers.as_ref().map_err(Cause::clone)?;
        let ids = pin::container_ids(&self.snapshot, &pod.view, names)?;
        let saved = |name: &String| ContainerSnapshot {
            container_name: name.clone(),
            image_uri: image::of_container(&self.snapshot, &source.sandbox, name, &self.options),
            image_digest: String::new(),
        };
        let store = pin::store(&self.snapshot, &source.sandbox, pod, &ids);
        Ok(Stage::Chosen {
            pod,
            containers: names.iter().map(saved).collect(),
            store,
        })
    }

    /// Whether a Job may be made to thaw the pod.
    pub(super) fn may_thaw(&self) -> bool {
        self.options.is_configured() && !self.surroundings.is_held_by_pause
    }

    /// The pod to save, which is always one that the sandbox has now. `None` while that is not known.
    pub(super) fn pod(&self) -> Result<Option<(&Source, &SourcePod)>, Cause> {
        let (snapshot, name) = (&*self.snapshot, &self.snapshot.spec.sandbox_name);
        let is_meant = |source: &&Source| {
            snapshot.controller().is_none_or(|owner| {
                owner.kind != "BatchSandbox" || owner.uid == source.sandbox.uid_str()
            })
        };
        let source = self.surroundings.source.as_ref().filter(is_meant);
        let source = source.ok_or_else(|| {
            Cause::new(
                "BatchSandboxLookupFailed",
                format!("there is no sandbox {name:?} in this namespace"),
            )
        })?;
        let Some(pods) = &source.pods else {
            return Ok(None);
        };
        let chosen = snapshot
            .status
            .as_ref()
            .map(|status| &*status.source_pod_name)
            .filter(|_| !snapshot.containers().is_empty());
        let pinned = snapshot.annotation(pin::POD_ANNOTATION);
        let is_it = |pod: &&SourcePod| {
            chosen.is_none_or(|name| pod.view.name() == name)
                && pinned.is_none_or(|uid| uid == pod.view.uid_str())
        };
        let missing = || match (chosen, pinned) {
            (Some(pod), _) => format!("sandbox {name} no longer runs pod {pod}"),
            (None, Some(uid)) => format!("sandbox {name} has no running pod with the UID {uid:?}"),
            (None, None) => format!("sandbox {name} has no running pod"),
        };
        pods.iter()
            .find(is_it)
            .map(|pod| Some((source, pod)))
            .ok_or_else(|| Cause::new("SourcePodNotFound", missing()))
    }

    fn stage_of(&self, run: &JobRun, now: Timestamp) -> Stage<'_> {
        match run.outcome(&self.options, now) {
            Outcome::Failed(why) => self.fail_after_thaw(commit_failed(why), now),
            Outcome::NotStarted(why) => Stage::Failed(commit_failed(why)),
            Outcome::Succeeded(message) => self.stage_of_success(message, now),
            Outcome::Open(_) if self.has_begun_to_thaw() => self.fail_after_thaw(too_late(), now),
            Outcome::Open(deadline) => Stage::Committing(deadline),
        }
    }

    fn stage_of_success(&self, message: &str, now: Timestamp) -> Stage<'_> {
        let report: Report = serde_json::from_str(message).unwrap_or_default();
        let has_ignored_volumes = !report.containers.is_empty()
            && report.volumes.is_none()
            && !volumes::chosen(&self.snapshot).is_empty();
        if has_ignored_volumes {
            let why = "the committer has not saved the emptyDir volumes; --image-committer-image must be of \
                       the controller's release";
            return self.fail_after_thaw(commit_failed(why), now);
        }
        if self.has_begun_to_thaw() {
            return self.fail_after_thaw(too_late(), now);
        }
        Stage::Succeeded(report)
    }

    /// The controller has no permission on Jobs outside their present namespace, but it sees their pods.
    fn stage_of_earlier_job(&self, now: Timestamp) -> Stage<'_> {
        let pods = &self.surroundings.earlier_pods;
        if let Some(exit) = pods
            .iter()
            .filter_map(|pod| pod.exit())
            .find(|exit| exit.exit_code == 0)
        {
            return self.stage_of_success(&exit.message, now);
        }
        let patience =
            SignedDuration::try_from(self.options.timeout).unwrap_or_default() + END_PATIENCE;
        let open = pods.iter().filter(|pod| !pod.has_ended());
        match open
            .filter_map(|pod| after(pod.metadata.creation_timestamp.as_ref(), patience))
            .max()
        {
            Some(end) if end > now => Stage::Committing(Some(end)),
            _ => {
                let words = pods
                    .iter()
                    .filter_map(|pod| Some(pod.exit()?.message.trim()))
                    .find(|it| !it.is_empty());
                let lost = "the commit Job from before the controller's upgrade has not succeeded";
                self.fail_after_thaw(commit_failed(words.unwrap_or(lost)), now)
            }
        }
    }

    fn has_begun_to_thaw(&self) -> bool {
        self.surroundings.unpause.is_some() || thaw::stored(&self.snapshot).is_some()
    }

    /// A failure is reported only once a second Job has made sure that the pod is thawed, or has failed to do so
    /// after the commit's time-out.
    fn fail_after_thaw(&self, cause: Cause, now: Timestamp) -> Stage<'_> {
        let pod = match self.pod() {
            Ok(Some((_, pod))) if self.may_thaw() => pod,
            Ok(None) => {
                return Stage::Committing(now.checked_add(SignedDuration::from_secs(1)).ok());
            }
            _ => return Stage::Failed(cause),
        };
        let earlier = &self.surroundings.earlier_pods;
        let is_needed = match self.surroundings.commit {
            Some(_) => thaw::is_needed(self, now),
            None => {
                earlier.is_empty()
                    || earlier
                        .iter()
                        .any(|pod| !pod.has_ended() || pod.has_left_frozen())
            }
        };
        // A committer that cannot run at all cannot thaw either. The failed snapshot goes on trying.
        let created = self.snapshot.metadata.creation_timestamp.as_ref();
        let is_late = created
            .is_some_and(|time| now.duration_since(time.0).unsigned_abs() > self.options.timeout);
        let deadline = match self
            .surroundings
            .unpause
            .as_ref()
            .map(|run| run.outcome(&self.options, now))
        {
            Some(Outcome::Succeeded(_)) => return Stage::Failed(cause),
            Some(Outcome::Open(deadline)) => deadline,
            Some(_) if !is_needed || is_late => return Stage::Failed(unthawed(cause)),
            _ => None,
        };
        Stage::Thawing {
            pod,
            cause,
            is_needed,
            deadline,
        }
    }
}

/// Once a Job has been made to thaw the pod, a commit can no longer be trusted.
fn too_late() -> Cause {
    commit_failed("the committer started only after its Job had been given up")
}

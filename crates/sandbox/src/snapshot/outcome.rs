//! How a Job that runs the committer has ended, or why it cannot start.

use std::sync::Arc;

use drover_core::{
    job::JobView,
    meta::MetaExt,
    pod::{ContainerStatus, Phase, Terminated},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1::Event,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::Resource;
use serde::Deserialize;

use super::job::CommitPod;
use crate::{
    model::committer_pod::{CONTAINER, SOCKET_VOLUME},
    options::SnapshotOptions,
};

/// How long a Job may have no pod in the cache, at its start or at its end.
const POD_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
/// How long a Job may be suspended, and how long its pod may take to start.
const START_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);
/// How long a Job's pod may take to end. This is twice the pod's grace period.
pub(super) const END_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);
/// This text is in the message of a committer that could not thaw a container.
const STILL_FROZEN: &str = "still frozen";
/// The codes with which the committer exits by itself: after a failure, and after SIGTERM.
const OWN_EXIT_CODES: [i32; 2] = [1, 143];
const TERMINAL_WAITING_REASONS: [&str; 5] = [
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "CreateContainerConfigError",
    "CreateContainerError",
];

/// A Warning event. Only events say why a volume cannot be mounted, or why a Job creates no pod.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = Event)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WarningEvent {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    pub(super) involved_object: Involved,
    reason: String,
    message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Involved {
    pub(super) name: String,
    pub(super) uid: String,
}

/// A Job, its pods, and the warnings about them.
pub(super) struct JobRun {
    pub(super) job: Arc<JobView>,
    pub(super) pods: Vec<Arc<CommitPod>>,
    pub(super) warnings: Vec<Arc<WarningEvent>>,
}

pub(super) enum JobOutcome<'a> {
    /// The value is the time at which the Job may get an outcome although nothing has changed.
    Pending(Option<Timestamp>),
    /// The value is the committer's termination message, which is empty if the pod is gone.
    Succeeded(&'a str),
    /// The committer has run, or may have.
    Failed(String),
    /// The committer has never run, and the Job is abandoned.
    NotStarted(String),
}

pub(super) fn after(time: Option<&Time>, wait: SignedDuration) -> Option<Timestamp> {
    time?.0.checked_add(wait).ok()
}

impl CommitPod {
    /// Admission may inject other containers, whose exits say nothing about the commit.
    fn committer(&self) -> Option<&ContainerStatus> {
        self.status
            .container_statuses
            .iter()
            .find(|container| container.name == CONTAINER)
    }

    pub(super) fn exit(&self) -> Option<&Terminated> {
        self.committer()?.state.terminated.as_deref()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.exit().is_some() || matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether the committer has ended without thawing what it may have frozen, as when it was
    /// killed.
    pub(super) fn has_left_frozen(&self) -> bool {
        match self.exit() {
            Some(exit) if exit.reason == "StartError" => false,
            Some(exit) => {
                !OWN_EXIT_CODES.contains(&exit.exit_code) || exit.message.contains(STILL_FROZEN)
            }
            None => self.has_started() && self.has_ended(),
        }
    }

    fn has_started(&self) -> bool {
        self.committer()
            .is_some_and(|it| it.state.is_running() || !it.container_id.is_empty())
    }
}

impl JobRun {
    pub(super) fn outcome(&self, options: &SnapshotOptions, now: Timestamp) -> JobOutcome<'_> {
        let job = &*self.job;
        if let Some(exit) = self
            .pods
            .iter()
            .filter_map(|pod| pod.exit())
            .find(|exit| exit.exit_code == 0)
        {
            return JobOutcome::Succeeded(&exit.message);
        }
        if let Some(success) = job.success() {
            let end =
                after(success.last_transition_time.as_ref(), POD_TIMEOUT).filter(|end| *end > now);
            return end.map_or(JobOutcome::Succeeded(""), |end| {
                JobOutcome::Pending(Some(end))
            });
        }
        if let Some(failure) = job.failure() {
            // On a node that does not answer, the Job's pod never ends.
            let end = after(failure.last_transition_time.as_ref(), END_TIMEOUT);
            if !job.is_finished() && end.is_none_or(|end| end > now) {
                return JobOutcome::Pending(end);
            }
            return JobOutcome::Failed(match self.last_termination_message() {
                _ if failure.reason == "DeadlineExceeded" => format!(
                    "the commit did not end within --commit-job-timeout (snapshots.jobTimeout in the chart): {}",
                    failure.message
                ),
                message => message.unwrap_or(&failure.message).to_owned(),
            });
        }
        // The Job does not fail while an injected sidecar keeps its pod alive.
        let is_kept_alive = |pod: &&Arc<CommitPod>| {
            !pod.is_terminating()
                && pod
                    .status
                    .container_statuses
                    .iter()
                    .any(|it| it.state.is_running())
        };
        if let Some(exit) = self
            .pods
            .iter()
            .filter(is_kept_alive)
            .find_map(|pod| pod.exit())
        {
            let code = || {
                format!(
                    "the committer exited with code {} ({})",
                    exit.exit_code, exit.reason
                )
            };
            return JobOutcome::Failed(
                self.last_termination_message()
                    .map_or_else(code, str::to_owned),
            );
        }
        let Some((why, timeout)) = self.start_blocker(options) else {
            return JobOutcome::Pending(None);
        };
        match timeout {
            Some(end) if end > now => JobOutcome::Pending(Some(end)),
            _ if self.may_have_run() => JobOutcome::Failed(why),
            _ => JobOutcome::NotStarted(why),
        }
    }

    fn last_termination_message(&self) -> Option<&str> {
        let exits = self
            .pods
            .iter()
            .filter_map(|pod| pod.exit())
            .filter(|exit| !exit.message.trim().is_empty());
        exits
            .max_by_key(|exit| &exit.finished_at)
            .map(|exit| exit.message.trim())
    }

    fn may_have_run(&self) -> bool {
        self.pods.iter().any(|pod| pod.has_started()) || self.has_lost_a_pod()
    }

    /// A pod that has failed and is gone may have run, and nothing says how it ended.
    fn has_lost_a_pod(&self) -> bool {
        let failed = self.pods.iter().filter(|pod| pod.has_ended()).count();
        usize::try_from(self.job.status.failed).is_ok_and(|counted| counted > failed)
    }

    pub(super) fn is_running(&self) -> bool {
        self.pods
            .iter()
            .any(|pod| pod.has_started() && !pod.has_ended())
    }

    /// Whether a committer of this commit Job has ended, and may have left the pod frozen.
    pub(super) fn has_left_frozen(&self, is_for_pause: bool) -> bool {
        let mut exits = self.pods.iter().filter_map(|pod| pod.exit());
        if self.job.success().is_some() || exits.any(|exit| exit.exit_code == 0) {
            return is_for_pause;
        }
        self.pods.iter().any(|pod| pod.has_left_frozen())
            || (self.has_lost_a_pod() && !self.job.is_terminating())
    }

    /// What keeps the committer from starting, and the time until which that may still resolve
    /// itself.
    fn start_blocker(&self, options: &SnapshotOptions) -> Option<(String, Option<Timestamp>)> {
        let (job, created) = (&*self.job, self.job.metadata.creation_timestamp.as_ref());
        if job.spec.suspend {
            let why = format!(
                "Job {} is suspended; a queue such as Kueue must admit it at once",
                job.name()
            );
            return Some((why, Some(after(created, START_TIMEOUT)?)));
        }
        let Some(pod) = self
            .pods
            .iter()
            .max_by_key(|pod| &pod.meta().creation_timestamp)
        else {
            let why = self
                .latest_warning(job.uid_str())
                .unwrap_or_else(|| "its events say why".into());
            // A Job's start time is reset when it is resumed.
            let end = after(job.status.start_time.as_ref().or(created), POD_TIMEOUT)?;
            let why = format!("Job {} has created no pod: {why}", job.name());
            return (job.status.active + job.status.failed == 0).then_some((why, Some(end)));
        };
        if pod.has_started() {
            return None;
        }
        let cannot_start = |why: String| format!("the committer cannot start: {why}");
        let wait = pod
            .committer()
            .and_then(|committer| committer.state.waiting.as_deref());
        let lacks_socket = |warning: &Arc<WarningEvent>| {
            warning.involved_object.uid == pod.uid_str()
                && warning.message.contains(SOCKET_VOLUME)
                && warning.message.contains("hostPath type check failed")
        };
        if pod.status.phase == Phase::Failed && !pod.status.reason.is_empty() {
            return Some((
                cannot_start(format!("{}: {}", pod.status.reason, pod.status.message)),
                None,
            ));
        }
        if let Some(wait) = wait.filter(|wait| TERMINAL_WAITING_REASONS.contains(&&*wait.reason)) {
            return Some((
                cannot_start(format!("{}: {}", wait.reason, wait.message)),
                None,
            ));
        }
        if self.warnings.iter().any(lacks_socket) {
            let why = format!(
                "the node has no socket at {}; set --containerd-socket-path (snapshots.containerdSocket in the chart)",
                options.socket
            );
            return Some((cannot_start(why), None));
        }
        let state = wait.map_or("Pending", |wait| &wait.reason);
        let why = self
            .latest_warning(pod.uid_str())
            .unwrap_or_else(|| "its events may say why".into());
        let why = format!(
            "pod {} is still {state} after {} s: {why}",
            pod.name(),
            START_TIMEOUT.as_secs()
        );
        Some((
            cannot_start(why),
            Some(after(
                pod.meta().creation_timestamp.as_ref(),
                START_TIMEOUT,
            )?),
        ))
    }

    fn latest_warning(&self, uid: &str) -> Option<String> {
        let warnings = self
            .warnings
            .iter()
            .filter(|warning| warning.involved_object.uid == uid);
        let latest = warnings.max_by_key(|warning| &warning.metadata.creation_timestamp)?;
        Some(format!("{}: {}", latest.reason, latest.message))
    }
}

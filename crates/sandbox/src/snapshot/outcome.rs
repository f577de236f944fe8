//! How one of a snapshot's Jobs has ended, or why it cannot start.
//!
//! The Jobs run the committer, a program that freezes a pod's processes, saves its containers' files
//! as images, and then thaws the processes, which lets them continue.

use std::sync::Arc;

use drover_core::{
    job::JobView,
    meta::MetaExt,
    pod::{ContainerStatus, Phase, Terminated},
};
use drover_runtime::deadline::after;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::ObjectMeta};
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
/// A container that waits for one of these reasons is not expected to start.
const FINAL_WAITING_REASONS: [&str; 5] = [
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
pub(super) struct ObservedJob {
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

impl CommitPod {
    /// Admission may inject other containers, whose exits say nothing about the commit.
    fn committer(&self) -> Option<&ContainerStatus> {
        let mut statuses = self.status.container_statuses.iter();
        statuses.find(|container| container.name == CONTAINER)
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
        let committer = self.committer();
        committer.is_some_and(|it| it.state.is_running() || !it.container_id.is_empty())
    }

    fn has_running_container(&self) -> bool {
        let mut statuses = self.status.container_statuses.iter();
        !self.is_terminating() && statuses.any(|container| container.state.is_running())
    }
}

impl ObservedJob {
    pub(super) fn outcome(&self, options: &SnapshotOptions, now: Timestamp) -> JobOutcome<'_> {
        let job = &*self.job;
        if let Some(exit) = self.exits().find(|exit| exit.exit_code == 0) {
            return JobOutcome::Succeeded(&exit.message);
        }
        if let Some(success) = job.success() {
            return match after(&success.last_transition_time, POD_TIMEOUT) {
                Some(end) if end > now => JobOutcome::Pending(Some(end)),
                _ => JobOutcome::Succeeded(""),
            };
        }
        if let Some(failure) = job.failure() {
            // On a node that does not answer, the Job's pod never ends.
            let end = after(&failure.last_transition_time, END_TIMEOUT);
            if !job.is_finished() && end.is_none_or(|end| end > now) {
                return JobOutcome::Pending(end);
            }
            if failure.reason == "DeadlineExceeded" {
                let why = "the commit did not end within --commit-job-timeout (snapshots.jobTimeout in the chart)";
                return JobOutcome::Failed(format!("{why}: {}", failure.message));
            }
            return JobOutcome::Failed(self.last_message().unwrap_or(&failure.message).into());
        }
        // The Job does not fail while an injected sidecar keeps its pod alive.
        let mut alive = self.pods.iter().filter(|pod| pod.has_running_container());
        if let Some(exit) = alive.find_map(|pod| pod.exit()) {
            let (code, reason) = (exit.exit_code, &exit.reason);
            let default = format!("the committer exited with code {code} ({reason})");
            return JobOutcome::Failed(self.last_message().map_or(default, str::to_owned));
        }
        let may_have_run = self.pods.iter().any(|pod| pod.has_started()) || self.has_lost_a_pod();
        match self.start_blocker(options) {
            None => JobOutcome::Pending(None),
            Some((_, Some(end))) if end > now => JobOutcome::Pending(Some(end)),
            Some((why, _)) if may_have_run => JobOutcome::Failed(why),
            Some((why, _)) => JobOutcome::NotStarted(why),
        }
    }

    fn exits(&self) -> impl Iterator<Item = &Terminated> {
        self.pods.iter().filter_map(|pod| pod.exit())
    }

    /// The latest termination message that is not empty.
    fn last_message(&self) -> Option<&str> {
        let exits = self.exits().filter(|exit| !exit.message.trim().is_empty());
        Some(exits.max_by_key(|exit| &exit.finished_at)?.message.trim())
    }

    /// A pod that has failed and is gone may have run, and nothing says how it ended.
    fn has_lost_a_pod(&self) -> bool {
        let failed = self.pods.iter().filter(|pod| pod.has_ended()).count();
        usize::try_from(self.job.status.failed).is_ok_and(|counted| counted > failed)
    }

    pub(super) fn is_running(&self) -> bool {
        let mut pods = self.pods.iter();
        pods.any(|pod| pod.has_started() && !pod.has_ended())
    }

    /// Whether a committer of this Job has ended, and may have left the pod frozen. A committer that
    /// succeeds leaves the pod frozen only if the snapshot was taken to pause the sandbox.
    pub(super) fn has_left_frozen(&self, is_for_pause: bool) -> bool {
        if self.job.success().is_some() || self.exits().any(|exit| exit.exit_code == 0) {
            return is_for_pause;
        }
        self.pods.iter().any(|pod| pod.has_left_frozen())
            || (self.has_lost_a_pod() && !self.job.is_terminating())
    }

    /// What keeps the committer from starting, and the time until which the obstacle may still go
    /// away.
    fn start_blocker(&self, options: &SnapshotOptions) -> Option<(String, Option<Timestamp>)> {
        let (job, name) = (&*self.job, self.job.name());
        let created = &job.metadata.creation_timestamp;
        if job.spec.suspend {
            let why =
                format!("Job {name} is suspended; a queue such as Kueue must admit it at once");
            return Some((why, Some(after(created, START_TIMEOUT)?)));
        }
        let pods = self.pods.iter();
        let Some(pod) = pods.max_by_key(|pod| &pod.metadata.creation_timestamp) else {
            let warning = self.latest_warning(job.uid_str());
            let why = warning.as_deref().unwrap_or("its events say why");
            let why = format!("Job {name} has created no pod: {why}");
            // A Job's start time is reset when it is resumed.
            let end = after(&job.status.start_time, POD_TIMEOUT).or(after(created, POD_TIMEOUT))?;
            return (job.status.active + job.status.failed == 0).then_some((why, Some(end)));
        };
        if pod.has_started() {
            return None;
        }
        let wait = pod.committer().and_then(|it| it.state.waiting.as_deref());
        let lacks_socket = self.warnings_about(pod.uid_str()).any(|warning| {
            warning.message.contains(SOCKET_VOLUME)
                && warning.message.contains("hostPath type check failed")
        });
        let mut deadline = None;
        let why = if pod.status.phase == Phase::Failed && !pod.status.reason.is_empty() {
            format!("{}: {}", pod.status.reason, pod.status.message)
        } else if let Some(wait) = wait.filter(|it| FINAL_WAITING_REASONS.contains(&&*it.reason)) {
            format!("{}: {}", wait.reason, wait.message)
        } else if lacks_socket {
            let hint = "set --containerd-socket-path (snapshots.containerdSocket in the chart)";
            format!("the node has no socket at {}; {hint}", options.socket)
        } else {
            deadline = Some(after(&pod.metadata.creation_timestamp, START_TIMEOUT)?);
            let (name, seconds) = (pod.name(), START_TIMEOUT.as_secs());
            let state = wait.map_or("Pending", |wait| &wait.reason);
            let warning = self.latest_warning(pod.uid_str());
            let why = warning.as_deref().unwrap_or("its events may say why");
            format!("pod {name} is still {state} after {seconds} s: {why}")
        };
        Some((format!("the committer cannot start: {why}"), deadline))
    }

    fn warnings_about(&self, uid: &str) -> impl Iterator<Item = &Arc<WarningEvent>> {
        let warnings = self.warnings.iter();
        warnings.filter(move |warning| warning.involved_object.uid == uid)
    }

    fn latest_warning(&self, uid: &str) -> Option<String> {
        let warnings = self.warnings_about(uid);
        let latest = warnings.max_by_key(|warning| &warning.metadata.creation_timestamp)?;
        Some(format!("{}: {}", latest.reason, latest.message))
    }
}

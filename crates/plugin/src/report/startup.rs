//! Finds what keeps a pod from becoming ready, where the pod's status does not say it. The kubelet
//! reports failed mounts, probes and hooks only in events.

use drover_core::pod::{ContainerStatus, PodView};

use super::{ChildIndex, Severity};
use crate::object::{Fields, Object};

/// The reasons of the events for a pod whose volumes or network cannot be set up.
const SETUP_FAILURES: [&str; 5] = [
    "FailedMount",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "NetworkNotReady",
];

/// A phrase of the event in which the kubelet stops a container, and one of the event with the details.
const KILLS: [(&str, &str); 3] = [
    ("failed liveness probe", "Liveness probe"),
    ("failed startup probe", "Startup probe"),
    ("FailedPostStartHook", "PostStartHook failed"),
];

/// The exit codes of a process that has ended on SIGKILL or SIGTERM.
const EXIT_CODES_OF_A_STOP: [i32; 2] = [137, 143];

/// A pod, and the events about it.
pub(super) struct Startup<'a> {
    pub(super) object: &'a Object,
    pub(super) pod: &'a PodView,
    pub(super) index: &'a ChildIndex<'a>,
}

/// Why a pod is not healthy.
pub(super) struct Problem<'a> {
    pub(super) container: Option<&'a ContainerStatus>,
    pub(super) message: String,
    pub(super) severity: Severity,
}

impl<'a> Startup<'a> {
    /// Returns what a pod that has not failed is waiting for.
    pub(super) fn problem(&self, must_be_ready: bool) -> Option<Problem<'a>> {
        let probe = |container| self.failing_probe(container, must_be_ready);
        self.failed_setup()
            .or_else(|| self.pod.all_container_statuses().find_map(probe))
            .or_else(|| self.running_init_container())
    }

    /// Returns the failure of a probe or a hook for which the kubelet has stopped `container`.
    pub(super) fn stop_cause(&self, container: &ContainerStatus) -> Option<String> {
        let exit = container
            .last_exit()
            .filter(|it| it.reason != "OOMKilled")?;
        let (kill, failure) = KILLS
            .iter()
            .find_map(|(kill, failure)| Some((self.latest_event(container, kill)?, failure)))?;
        // The kubelet drops repeated events, so that of a crash loop can be older than the last run.
        let is_of_last_run = kill.last_seen() >= exit.started_at.as_ref().map(|time| time.0);
        let event = self.latest_event(container, failure).unwrap_or(kill);
        (is_of_last_run || EXIT_CODES_OF_A_STOP.contains(&exit.exit_code))
            .then(|| event.text("/message").trim().to_owned())
    }

    fn failed_setup(&self) -> Option<Problem<'a>> {
        let is_set_up = self.object.is_condition_true("PodReadyToStartContainers")
            || self
                .pod
                .all_container_statuses()
                .any(|it| it.state.waiting.is_none());
        let mut events = self.index.events(self.object).filter(|_| !is_set_up);
        let event = events.find(|event| SETUP_FAILURES.contains(&event.text("/reason")))?;
        Some(Problem {
            container: None,
            message: event.text("/message").into(),
            severity: Severity::Blocked,
        })
    }

    fn failing_probe(
        &self,
        container: &'a ContainerStatus,
        must_be_ready: bool,
    ) -> Option<Problem<'a>> {
        if container.ready || !container.state.is_running() {
            return None;
        }
        let statuses = ["/status/initContainerStatuses", "/status/containerStatuses"];
        let mut statuses = statuses.iter().flat_map(|it| self.object.list(it));
        let probe = match statuses.find(|it| it["name"] == container.name)?["started"].as_bool() {
            Some(false) => "Startup probe",
            _ if must_be_ready => "Readiness probe",
            _ => return None,
        };
        Some(Problem {
            container: Some(container),
            message: self
                .latest_event(container, probe)?
                .text("/message")
                .trim()
                .into(),
            // A probe also fails for a while during a normal start.
            severity: Severity::Starting,
        })
    }

    fn running_init_container(&self) -> Option<Problem<'a>> {
        // A sidecar keeps running, and the next container starts once the sidecar is ready.
        let mut containers = self.pod.status.init_container_statuses.iter();
        let container = containers.rfind(|it| it.state.is_running() && !it.ready)?;
        if self.object.is_condition_true("Initialized") {
            return None;
        }
        let since = container.state.started_at()?.0;
        Some(Problem {
            container: Some(container),
            message: format!(
                "has been running since {since}, and the other containers wait for this init container"
            ),
            severity: Severity::Starting,
        })
    }

    /// Returns the latest event about `container` whose message has `phrase`.
    fn latest_event(&self, container: &ContainerStatus, phrase: &str) -> Option<&'a Object> {
        let path_end = format!("{{{}}}", container.name);
        self.index.events(self.object).find(|event| {
            event.text("/involvedObject/fieldPath").ends_with(&path_end)
                && event.text("/message").contains(phrase)
        })
    }
}

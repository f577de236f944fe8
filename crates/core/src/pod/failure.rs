//! Finds out whether a pod has failed and why, and summarises the failures of many pods.

use std::collections::HashMap;

use super::{ContainerStatus, Phase, PodView, RestartPolicy, Terminated, Waiting};
use crate::meta::MetaExt;

const INVALID_IMAGE_NAME: &str = "InvalidImageName";

/// The reason why a long-running pod is not serving.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Failure {
    /// The kubelet's reason, such as `ImagePullBackOff` or `OOMKilled`.
    pub reason: String,
    /// A human-readable message. If a container failed, the message has its name and its reason or
    /// exit code.
    pub message: String,
    /// Whether the pod cannot recover by itself.
    pub permanent: bool,
}

impl Failure {
    /// Returns the failure of a pod that should run until it is deleted, so even a clean exit is a
    /// failure. A terminating pod has no failure, because its containers are expected to exit.
    pub fn of(pod: &PodView) -> Option<Self> {
        if pod.is_terminating() {
            return None;
        }
        match pod.status.phase {
            Phase::Failed => Some(failed_phase_cause(pod)),
            Phase::Succeeded => {
                Some(
                    container_that_will_not_restart(pod).unwrap_or_else(|| Self {
                        reason: "Completed".into(),
                        message: "the pod has ended".into(),
                        permanent: true,
                    }),
                )
            }
            _ => invalid_image(pod)
                .or_else(|| container_that_will_not_restart(pod))
                .or_else(|| failing_container(pod)),
        }
    }

    fn waiting(container: &ContainerStatus, waiting: &Waiting) -> Self {
        let cause = format!(
            "container {:?} is waiting: {}",
            container.name, waiting.reason
        );
        Self {
            reason: waiting.reason.clone(),
            message: with_detail(cause, &waiting.message),
            permanent: waiting.reason == INVALID_IMAGE_NAME,
        }
    }

    fn exited(container: &ContainerStatus, exit: &Terminated) -> Self {
        let reason = if exit.reason.is_empty() {
            "Error"
        } else {
            &exit.reason
        };
        let cause = format!(
            "container {:?} exited with code {} ({reason})",
            container.name, exit.exit_code
        );
        Self {
            reason: reason.to_owned(),
            message: with_detail(cause, &exit.message),
            permanent: false,
        }
    }

    fn exited_permanently(container: &ContainerStatus, exit: &Terminated) -> Self {
        Self {
            permanent: true,
            ..Self::exited(container, exit)
        }
    }
}

impl PodView {
    /// Whether the pod can never become ready again. Either the pod has finished, or one of its app
    /// containers has exited and the kubelet will not restart it.
    pub fn is_permanently_down(&self) -> bool {
        // `restartPolicyRules` can restart a container whatever its restart policy.
        let has_rules = || {
            self.spec
                .containers
                .iter()
                .any(|spec| spec.restart_policy_rules.is_some())
        };
        self.is_finished() || (container_that_will_not_restart(self).is_some() && !has_rules())
    }
}

fn with_detail(cause: String, detail: &str) -> String {
    match detail.trim() {
        "" => cause,
        detail => format!("{cause}: {detail}"),
    }
}

/// Whether a container waits because of an error, such as `ErrImagePull` or `CrashLoopBackOff`.
fn is_error(waiting: &Waiting) -> bool {
    let reason = &waiting.reason;
    reason.starts_with("Err") || reason.ends_with("Error") || reason.ends_with("BackOff")
}

fn is_failed_exit(exit: &Terminated) -> bool {
    exit.exit_code != 0 || exit.reason == "OOMKilled"
}

/// Returns the failure of the first container whose image name the kubelet cannot parse.
pub(crate) fn invalid_image(pod: &PodView) -> Option<Failure> {
    pod.all_container_statuses().find_map(|container| {
        let waiting = container.state.waiting.as_deref()?;
        (waiting.reason == INVALID_IMAGE_NAME).then(|| Failure::waiting(container, waiting))
    })
}

/// Returns the failure of the first unready container that is waiting with an error, or whose last
/// exit was a failure.
pub(crate) fn failing_container(pod: &PodView) -> Option<Failure> {
    pod.all_container_statuses()
        .filter(|container| !container.ready)
        .find_map(|container| {
            if let Some(waiting) = container.state.waiting.as_deref()
                && is_error(waiting)
            {
                return Some(Failure::waiting(container, waiting));
            }
            let exit = container.last_exit()?;
            is_failed_exit(exit).then(|| Failure::exited(container, exit))
        })
}

/// Returns the failure of the first app container that has exited and will not be restarted.
fn container_that_will_not_restart(pod: &PodView) -> Option<Failure> {
    pod.status.container_statuses.iter().find_map(|container| {
        let exit = container.state.terminated.as_deref()?;
        let spec = pod
            .spec
            .containers
            .iter()
            .find(|spec| spec.name == container.name);
        let restarts = match spec
            .and_then(|spec| spec.restart_policy)
            .unwrap_or(pod.spec.restart_policy)
        {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => is_failed_exit(exit),
            RestartPolicy::Never => false,
        };
        (pod.is_finished() || !restarts).then(|| Failure::exited_permanently(container, exit))
    })
}

/// Explains the phase `Failed`. Sidecars are checked last, because they are killed when the pod
/// ends.
pub(crate) fn failed_phase_cause(pod: &PodView) -> Failure {
    let is_sidecar = |status: &&ContainerStatus| {
        let mut specs = pod.spec.init_containers.iter();
        specs.any(|spec| {
            spec.name == status.name && spec.restart_policy == Some(RestartPolicy::Always)
        })
    };
    let init = || pod.status.init_container_statuses.iter();
    let container_failure = (init().filter(|status| !is_sidecar(status)))
        .chain(&pod.status.container_statuses)
        .chain(init().filter(is_sidecar))
        .find_map(|container| {
            let exit = container
                .state
                .terminated
                .as_deref()
                .filter(|exit| is_failed_exit(exit))?;
            Some(Failure::exited_permanently(container, exit))
        });
    let mut failure = container_failure.unwrap_or_else(|| Failure {
        reason: "Failed".into(),
        message: with_detail("the pod has failed".into(), &pod.status.reason),
        permanent: true,
    });
    if !pod.status.reason.is_empty() {
        failure.reason.clone_from(&pod.status.reason);
    }
    if !pod.status.message.is_empty() {
        failure.message.clone_from(&pod.status.message);
    }
    failure
}

/// A summary of the failures in a group of pods, short enough for one condition.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FailureSummary<'a> {
    /// The number of pods that were examined.
    pub observed: usize,
    /// The number of pods that have a [`Failure`].
    pub failed: usize,
    /// The first pod with the most common reason. If reasons are equally common, the one that
    /// reached that count first is used.
    pub sample: &'a PodView,
    /// The failure of `sample`, whose reason is the most common one.
    pub primary: Failure,
}

impl<'a> FailureSummary<'a> {
    /// Summarises `pods` in the given order. Returns `None` if no pod has failed.
    pub fn of(pods: impl IntoIterator<Item = &'a PodView>) -> Option<Self> {
        let (mut observed, mut failed, mut highest_count) = (0, 0, 0);
        let mut by_reason = HashMap::new();
        let mut most_common = None;
        for pod in pods {
            observed += 1;
            let Some(failure) = Failure::of(pod) else {
                continue;
            };
            failed += 1;
            let reason = failure.reason.clone();
            let (count, ..) = by_reason.entry(reason.clone()).or_insert((0, pod, failure));
            *count += 1;
            if *count > highest_count {
                (highest_count, most_common) = (*count, Some(reason));
            }
        }
        let (_, sample, primary) = by_reason.remove(&most_common?)?;
        Some(Self {
            observed,
            failed,
            sample,
            primary,
        })
    }

    /// Formats the summary as one line. `when` says when the pods failed, as in `during resume`,
    /// and may be empty.
    pub fn message(&self, when: &str) -> String {
        let Self {
            observed,
            failed,
            sample,
            primary,
        } = self;
        let count = format!("{failed}/{observed} observed pods failed {when}");
        format!(
            "{}; primary reason={}; sample pod={}",
            count.trim_end(),
            primary.reason,
            sample.name()
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(policy: &str, status: Value) -> PodView {
        serde_json::from_value(json!({"spec": {"restartPolicy": policy}, "status": status}))
            .unwrap()
    }

    fn waiting(name: &str, reason: &str) -> PodView {
        let state = json!({"waiting": {"reason": reason}});
        let mut pod = pod(
            "Always",
            json!({"containerStatuses": [{"name": "c", "state": state}]}),
        );
        pod.metadata.name = Some(name.into());
        pod
    }

    fn exit(code: i32, reason: &str) -> Value {
        json!([{"name": "c", "state": {"terminated": {"exitCode": code, "reason": reason}}}])
    }

    #[test]
    fn on_a_tie_the_reason_that_reached_the_count_first_is_primary() {
        let pods = [
            waiting("p0", "ErrImagePull"),
            waiting("p1", "CrashLoopBackOff"),
            waiting("p2", "CrashLoopBackOff"),
            waiting("p3", "ErrImagePull"),
            waiting("p4", "ContainerCreating"),
        ];
        let summary = FailureSummary::of(&pods).unwrap();
        assert_eq!(
            summary.message(""),
            "4/5 observed pods failed; primary reason=CrashLoopBackOff; sample pod=p1"
        );
        assert!(
            summary
                .message("during resume")
                .starts_with("4/5 observed pods failed during resume; ")
        );
        assert!(FailureSummary::of(&pods[4..]).is_none());
    }

    #[test]
    fn a_failure_is_permanent_only_if_the_kubelet_will_not_retry() {
        let cases = [
            (waiting("p", "ImagePullBackOff"), "ImagePullBackOff", false),
            (waiting("p", "InvalidImageName"), "InvalidImageName", true),
            (
                pod("Always", json!({"initContainerStatuses": exit(1, "Error")})),
                "Error",
                false,
            ),
            (
                pod("OnFailure", json!({"containerStatuses": exit(1, "Error")})),
                "Error",
                false,
            ),
            (
                pod(
                    "Never",
                    json!({"containerStatuses": exit(137, "OOMKilled")}),
                ),
                "OOMKilled",
                true,
            ),
            (
                pod(
                    "OnFailure",
                    json!({"containerStatuses": exit(0, "Completed")}),
                ),
                "Completed",
                true,
            ),
            (
                pod("Never", json!({"phase": "Succeeded"})),
                "Completed",
                true,
            ),
            (
                pod("Always", json!({"phase": "Failed", "reason": "Evicted"})),
                "Evicted",
                true,
            ),
        ];
        for (pod, reason, permanent) in cases {
            let failure = Failure::of(&pod).unwrap();
            assert_eq!(
                (failure.reason.as_str(), failure.permanent),
                (reason, permanent)
            );
        }
    }

    #[test]
    fn a_running_pod_is_permanently_down_once_a_container_will_not_be_restarted() {
        let cases = [
            ("Never", 1, true),
            ("OnFailure", 0, true),
            ("OnFailure", 1, false),
            ("Always", 0, false),
        ];
        for (policy, code, is_down) in cases {
            let pod = pod(
                policy,
                json!({"phase": "Running", "containerStatuses": exit(code, "")}),
            );
            assert_eq!(pod.is_permanently_down(), is_down, "{policy} {code}");
        }
        let container = json!({"name": "c", "restartPolicy": "Never", "restartPolicyRules": [{"action": "Restart"}]});
        let with_restart_rules = json!({"spec": {"containers": [container]}, "status": {"containerStatuses": exit(1, "")}});
        assert!(
            !serde_json::from_value::<PodView>(with_restart_rules)
                .unwrap()
                .is_permanently_down()
        );
    }

    #[test]
    fn a_finished_init_container_or_a_pod_being_deleted_is_no_failure() {
        assert_eq!(
            Failure::of(&pod(
                "Never",
                json!({"initContainerStatuses": exit(0, "Completed")})
            )),
            None
        );
        let mut killed = pod(
            "Always",
            json!({"phase": "Failed", "containerStatuses": exit(137, "Error")}),
        );
        killed.metadata.deletion_timestamp =
            Some(crate::conditions::stored_time(jiff::Timestamp::UNIX_EPOCH));
        assert_eq!(Failure::of(&killed), None);
    }
}

//! The health of a pod and of a Job.

use super::{Code, Health};
use crate::{
    conditions,
    job::JobView,
    meta::MetaExt,
    pod::{self, Phase, PodView, RestartPolicy},
};

/// Whether a pod is expected to run to completion or indefinitely.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Lifetime {
    /// The pod runs indefinitely if its restart policy is `Always`, or if it has the annotation
    /// `argocd.argoproj.io/ignore-restart-policy: "true"`.
    FromSpec,
    /// The pod runs indefinitely, whatever its restart policy.
    LongRunning,
}

/// Assesses the health of a pod. A pod that runs to completion is `Progressing` until it has
/// finished, even while it fails to start, because it could still run after a caller had given up
/// on it.
pub fn of_pod(pod: &PodView, lifetime: Lifetime) -> Health {
    if pod.is_terminating() {
        return Health::being_deleted();
    }
    match pod.status.phase {
        Phase::Succeeded => return Health::healthy(),
        Phase::Failed => return Health::new(Code::Degraded, pod::failed_phase_cause(pod).message),
        Phase::Unknown => {
            return Health::with_fallback(
                Code::Unknown,
                &pod.status.message,
                "the pod's phase is unknown",
            );
        }
        Phase::Pending | Phase::Running => {}
    }
    if let Some(failure) = pod::invalid_image(pod) {
        return Health::new(Code::Degraded, failure.message);
    }
    let long_running = lifetime == Lifetime::LongRunning
        || pod.spec.restart_policy == RestartPolicy::Always
        || pod.annotation("argocd.argoproj.io/ignore-restart-policy") == Some("true");
    if long_running && pod.is_serving() {
        return Health::healthy();
    }
    match pod::failing_container(pod) {
        Some(failure) if long_running => Health::new(Code::Degraded, failure.message),
        Some(failure) => Health::progressing(failure.message),
        None => Health::with_fallback(
            Code::Progressing,
            &pod.status.message,
            &progress_message(pod, long_running),
        ),
    }
}

/// Describes what a pod that has no failure is still waiting for.
fn progress_message(pod: &PodView, long_running: bool) -> String {
    let conditions = &pod.status.conditions;
    // `PodView` keeps the condition `PodScheduled` only while it is not true.
    if let Some(unscheduled) = conditions::find(conditions, "PodScheduled") {
        return format!(
            "the pod has no node: {}: {}",
            unscheduled.reason, unscheduled.message
        );
    }
    let mut containers = pod.all_container_statuses();
    if let Some((name, waiting)) =
        containers.find_map(|status| Some((&status.name, status.state.waiting.as_ref()?)))
    {
        return format!("container {name:?} is waiting: {}", waiting.reason);
    }
    match (
        pod.status.phase,
        conditions::find(conditions, conditions::READY),
    ) {
        (Phase::Running, _) if !long_running => "the pod is running and has not finished".into(),
        (Phase::Running, Some(ready)) if !ready.message.is_empty() => ready.message.clone(),
        (Phase::Running, _) => "the pod is running but not ready".into(),
        _ => "the pod has not started".into(),
    }
}

/// Assesses the health of a Job. Success or failure is reported as soon as it is certain, even if
/// the Job is being deleted. [`JobView::is_finished`] tells whether the Job's pods have stopped
/// too.
pub fn of_job(job: &JobView) -> Health {
    if let Some(failure) = job.failure() {
        return Health::with_fallback(Code::Degraded, &failure.message, "the Job has failed");
    }
    if let Some(success) = job.success() {
        return Health::new(Code::Healthy, &success.message);
    }
    match job.true_condition("Suspended") {
        _ if job.is_terminating() => Health::being_deleted(),
        Some(suspended) if job.spec.suspend => {
            Health::with_fallback(Code::Suspended, &suspended.message, "the Job is suspended")
        }
        _ => Health::progressing("the Job has not finished"),
    }
}

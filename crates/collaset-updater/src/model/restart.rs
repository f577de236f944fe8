//! The pod annotations that ask for a restart of containers, and those that record one.

use std::collections::BTreeMap;

use drover_api::schema::is_default;
use drover_core::{meta::MetaExt, pod::PodView};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::CollaSet;

/// An OperationJob's [`RestartRequest`]. The job removes it once it has stored the result.
pub(crate) const REQUEST_ANNOTATION: &str = "drover.dev/restart-request";
/// The UID of the job whose request the pod's set has carried out.
pub(crate) const DONE_ANNOTATION: &str = "drover.dev/restart-done";
/// The last `spec.restartAt` of the set for which the pod needs no further restart.
pub(crate) const RESTARTED_FOR_ANNOTATION: &str = "drover.dev/restarted-for";
/// The pod's total restart count once its last in-place update has been carried out.
pub(crate) const BASELINE_ANNOTATION: &str = "drover.dev/restarts-at-update";
pub(crate) const ANNOTATIONS: [&str; 4] = [
    REQUEST_ANNOTATION,
    DONE_ANNOTATION,
    RESTARTED_FOR_ANNOTATION,
    BASELINE_ANNOTATION,
];

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RestartRequest {
    /// The UID of the OperationJob.
    pub(crate) job: String,
    /// An empty list stands for all app containers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) containers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) delay_seconds: Option<i32>,
}

impl RestartRequest {
    pub(crate) fn of(pod: &PodView) -> Option<Self> {
        pod.json_annotation(REQUEST_ANNOTATION)
    }

    /// The pod's request, unless it has been carried out.
    pub(crate) fn pending(pod: &PodView) -> Option<Self> {
        Self::of(pod).filter(|request| pod.annotation(DONE_ANNOTATION) != Some(&request.job))
    }
}

/// A restart that a pod needs.
pub(crate) struct Restart {
    pub(crate) containers: Vec<String>,
    /// The annotations that are written with the restart, and say that it is no longer needed.
    pub(crate) records: BTreeMap<String, Option<String>>,
    pub(crate) is_for_job: bool,
}

impl Restart {
    /// The restart that an OperationJob asks for, or else the one that `spec.restartAt` of the `set` does.
    pub(crate) fn due(set: &CollaSet, pod: &PodView, now: Timestamp) -> Option<Self> {
        let request = RestartRequest::pending(pod);
        let is_for_job = request.is_some();
        let (mut containers, key, value) = match request {
            Some(request) => (request.containers, DONE_ANNOTATION, request.job),
            None => {
                let time = passed_restart_time(set, now)?;
                let last = pod.annotation(RESTARTED_FOR_ANNOTATION);
                let created = pod.metadata.creation_timestamp.as_ref()?.0;
                if created > time || last.and_then(|last| last.parse().ok()) >= Some(time) {
                    return None;
                }
                (Vec::new(), RESTARTED_FOR_ANNOTATION, time.to_string())
            }
        };
        if containers.is_empty() {
            containers.extend(pod.spec.containers.iter().map(|it| it.name.clone()));
        }
        Some(Self {
            containers,
            records: [(key.to_owned(), Some(value))].into(),
            is_for_job,
        })
    }
}

/// The set's `spec.restartAt`, unless that is still ahead.
pub(crate) fn passed_restart_time(set: &CollaSet, now: Timestamp) -> Option<Timestamp> {
    Some(set.spec.restart_at.as_ref()?.0).filter(|time| *time <= now)
}

/// The restart counts of all containers of `pod`, added up.
pub(crate) fn total_restarts(pod: &PodView) -> i64 {
    let status = &pod.status;
    let all = status
        .container_statuses
        .iter()
        .chain(&status.init_container_statuses);
    all.map(|container| i64::from(container.restart_count))
        .sum()
}

/// How often the containers of `pod` were restarted since its last update or its creation, beyond the restarts of
/// the update itself. A restart that waits for its back-off counts too.
pub(crate) fn restarts_since_update(pod: &PodView) -> i64 {
    let baseline = pod
        .annotation(BASELINE_ANNOTATION)
        .and_then(|text| text.parse().ok());
    let status = &pod.status;
    let all = status
        .container_statuses
        .iter()
        .chain(&status.init_container_statuses);
    let waiting = all.filter_map(|container| container.state.waiting.as_deref());
    let backing_off = waiting.filter(|waiting| waiting.reason == "CrashLoopBackOff");
    (total_restarts(pod) + backing_off.count() as i64).saturating_sub(baseline.unwrap_or(0))
}

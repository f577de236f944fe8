//! The health of a Deployment, a StatefulSet, a DaemonSet and a ReplicaSet.
//!
//! Each function is a chain of checks. The first check that finds a problem gives the health, and a
//! workload that passes them all is healthy.

use serde::Deserialize;

use super::{Code, Health};
use crate::conditions::{self, Condition};

/// The union of the fields that are read from a Deployment, StatefulSet, DaemonSet or ReplicaSet.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Workload {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
struct Metadata {
    generation: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: Option<i64>,
    paused: bool,
    update_strategy: UpdateStrategy,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: String,
    rolling_update: Option<RollingUpdate>,
}

#[derive(Deserialize)]
struct RollingUpdate {
    partition: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    conditions: Vec<Condition>,
    replicas: i64,
    ready_replicas: i64,
    available_replicas: i64,
    updated_replicas: i64,
    current_revision: String,
    update_revision: String,
    desired_number_scheduled: i64,
    updated_number_scheduled: i64,
    number_available: i64,
}

impl Workload {
    /// Returns `Progressing` if the workload's controller has not observed the latest generation.
    fn if_stale(&self) -> Option<Health> {
        Health::if_stale(self.metadata.generation, self.status.observed_generation)
    }

    fn updates_on_delete(&self) -> bool {
        self.spec.update_strategy.r#type == "OnDelete"
    }
}

/// Returns `Progressing` if `count`, the number of pods in `state`, is less than `desired`.
fn if_too_few(count: i64, desired: Option<i64>, state: &str) -> Option<Health> {
    let desired = desired.filter(|desired| count < *desired)?;
    Some(Health::progressing(format!(
        "{count} of {desired} pods are {state}"
    )))
}

pub(super) fn deployment(workload: Workload) -> Health {
    let Workload { spec, status, .. } = &workload;
    if spec.paused {
        return Health::new(Code::Suspended, "the Deployment is paused");
    }
    let deadline_exceeded = conditions::find(&status.conditions, "Progressing")
        .filter(|progress| progress.reason == "ProgressDeadlineExceeded")
        .map(|progress| {
            Health::with_fallback(
                Code::Degraded,
                &progress.message,
                "the progress deadline has passed",
            )
        });
    (workload.if_stale().or(deadline_exceeded))
        .or_else(|| if_too_few(status.updated_replicas, spec.replicas, "updated"))
        // `status.replicas` also counts the pods of old revisions that still exist.
        .or_else(|| if_too_few(status.updated_replicas, Some(status.replicas), "updated"))
        .or_else(|| {
            if_too_few(
                status.available_replicas,
                Some(status.updated_replicas),
                "available",
            )
        })
        .unwrap_or_else(Health::healthy)
}

pub(super) fn stateful_set(workload: Workload) -> Health {
    let Workload { spec, status, .. } = &workload;
    if status.observed_generation == 0 {
        return Health::progressing("the StatefulSet has not been observed yet");
    }
    let rollout = || match &spec.update_strategy.rolling_update {
        _ if workload.updates_on_delete() => None,
        Some(rolling) => {
            let desired = spec
                .replicas
                .zip(rolling.partition)
                .map(|(replicas, partition)| replicas.saturating_sub(partition));
            if_too_few(status.updated_replicas, desired, "updated")
        }
        None if status.update_revision == status.current_revision => None,
        None => Some(Health::progressing(format!(
            "updating to revision {}",
            status.update_revision
        ))),
    };
    (workload.if_stale())
        .or_else(|| if_too_few(status.ready_replicas, spec.replicas, "ready"))
        .or_else(rollout)
        .unwrap_or_else(Health::healthy)
}

pub(super) fn daemon_set(workload: Workload) -> Health {
    let status = &workload.status;
    let desired = Some(status.desired_number_scheduled);
    (workload.if_stale())
        .or_else(|| {
            if workload.updates_on_delete() {
                return None;
            }
            if_too_few(status.updated_number_scheduled, desired, "updated")
        })
        .or_else(|| if_too_few(status.number_available, desired, "available"))
        .unwrap_or_else(Health::healthy)
}

pub(super) fn replica_set(workload: Workload) -> Health {
    let failure =
        conditions::find_true(&workload.status.conditions, "ReplicaFailure").map(|failure| {
            Health::with_fallback(
                Code::Degraded,
                &failure.message,
                "a pod could not be created",
            )
        });
    (workload.if_stale().or(failure))
        .or_else(|| {
            if_too_few(
                workload.status.available_replicas,
                workload.spec.replicas,
                "available",
            )
        })
        .unwrap_or_else(Health::healthy)
}

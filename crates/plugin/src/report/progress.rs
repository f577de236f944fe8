//! The progress of an object as a count, such as `2/3 pods`. [`Kind`] describes each of Drover's
//! kinds.

use std::fmt;

use drover_api::{
    claimset::{CNClaimSet, CNPool},
    collaset::{CollaSet, PodDecoration},
    sandbox::{BatchSandbox, Pool},
};
use serde::Serialize;

use crate::{
    kind::Kind,
    object::{Fields, Object, unsigned},
    sandbox,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Progress {
    pub(crate) done: u64,
    pub(crate) total: u64,
    pub(crate) unit: &'static str,
}

impl Progress {
    /// Returns `None` for a kind that has nothing to count.
    pub(crate) fn of(object: &Object) -> Option<Self> {
        let (done, total, unit) = match object.kind {
            Kind::BatchSandbox => {
                let status = object.status::<BatchSandbox>();
                let replicas = unsigned(object.sandbox_spec()?.replicas);
                // A sandbox with a task template runs a command, its task, in each of its pods.
                if sandbox::has_tasks(object) {
                    let finished = unsigned(status.task_succeed) + unsigned(status.task_failed);
                    (finished, replicas, "tasks")
                } else {
                    (unsigned(status.ready), replicas, "pods")
                }
            }
            Kind::Pool => {
                let available = object.status::<Pool>().available;
                (unsigned(available), desired_idle_pods(object), "pods")
            }
            Kind::RadixBatch if let Some(array) = object.array() => {
                let count = |phase| object.count(&format!("/status/counts/{phase}"));
                let done = ["succeeded", "failed", "stopped"]
                    .map(count)
                    .into_iter()
                    .fold(0, u64::saturating_add);
                (done, array.layout().items.into(), "items")
            }
            Kind::RadixBatch => {
                let done = object.jobs().filter(|job| job.is_done());
                (
                    done.count() as u64,
                    object.list("/spec/jobs").len() as u64,
                    "jobs",
                )
            }
            Kind::CollaSet => {
                let updated = object.status::<CollaSet>().updated_available_replicas;
                let replicas = object.spec::<CollaSet>().replicas.unwrap_or(0);
                (unsigned(updated), unsigned(replicas), "pods")
            }
            Kind::PodDecoration => {
                let status = object.status::<PodDecoration>();
                (
                    unsigned(status.updated_available_pods),
                    unsigned(status.matched_pods),
                    "pods",
                )
            }
            Kind::OperationJob => {
                let finished = object
                    .count("/status/succeededPodCount")
                    .saturating_add(object.count("/status/failedPodCount"));
                (finished, object.count("/status/totalPodCount"), "pods")
            }
            Kind::CNPool => {
                let counts = object.status::<CNPool>().counts;
                let idle = unsigned(counts.idle);
                (idle, idle + unsigned(counts.starting), "pods")
            }
            Kind::CNClaimSet => {
                let status = object.status::<CNClaimSet>();
                // The CRD of MatrixOne, the project from which this API comes, has no
                // `updatedReplicas`.
                let updated = status.updated_replicas.unwrap_or(status.ready_replicas);
                let replicas = object.spec::<CNClaimSet>().replicas;
                (unsigned(updated), unsigned(replicas), "claims")
            }
            _ => return None,
        };
        Some(Self { done, total, unit })
    }
}

/// Returns the number of a pool's idle pods, or the minimum that its spec requires if that is
/// greater.
fn desired_idle_pods(pool: &Object) -> u64 {
    let status = pool.status::<Pool>();
    // The bounds are read as JSON, because their API type cannot be decoded if one is missing.
    let bound = |field: &str| pool.count(&format!("/spec/capacitySpec/{field}"));
    let idle = |all: u64| all.saturating_sub(unsigned(status.allocated));
    // `bufferMin` is a bound on the idle pods. `poolMin` and `poolMax` are bounds on all pods.
    let minimum = bound("bufferMin")
        .max(idle(bound("poolMin")))
        .min(idle(bound("poolMax")));
    idle(unsigned(status.total)).max(minimum)
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{} {}", self.done, self.total, self.unit)
    }
}

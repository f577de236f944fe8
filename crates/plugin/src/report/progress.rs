//! How far an object has come.

use std::fmt;

use serde::Serialize;

use crate::{
    kind::Kind,
    object::{Fields, Object},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Progress {
    pub(crate) done: u64,
    pub(crate) total: u64,
    unit: &'static str,
}

impl Progress {
    /// `None` for a kind that has nothing to count.
    pub(crate) fn of(object: &Object) -> Option<Self> {
        let status = |field: &str| object.count(&format!("/status/{field}"));
        let replicas = object.count("/spec/replicas");
        let (done, total, unit) = match object.kind {
            Kind::BatchSandbox if object.at("/spec/taskTemplate").is_object() => (
                status("taskSucceed").saturating_add(status("taskFailed")),
                replicas,
                "tasks",
            ),
            Kind::BatchSandbox => (status("ready"), replicas, "pods"),
            Kind::Pool => (status("available"), idle_wanted(object), "pods"),
            Kind::RadixBatch => {
                let done = object.jobs().filter(|job| job.is_done());
                (
                    done.count() as u64,
                    object.list("/spec/jobs").len() as u64,
                    "jobs",
                )
            }
            Kind::CollaSet => (status("updatedAvailableReplicas"), replicas, "pods"),
            Kind::PodDecoration => (
                status("updatedAvailablePods"),
                status("matchedPods"),
                "pods",
            ),
            Kind::CNClaimSet => {
                // MatrixOne's own CRD has no count of the updated ones.
                let updated = object.at("/status/updatedReplicas").as_u64();
                (
                    updated.unwrap_or_else(|| status("readyReplicas")),
                    replicas,
                    "claims",
                )
            }
            _ => return None,
        };
        Some(Self { done, total, unit })
    }
}

/// A pool's idle pods, or the fewest that its spec allows if that is more.
fn idle_wanted(pool: &Object) -> u64 {
    let bound = |field: &str| pool.count(&format!("/spec/capacitySpec/{field}"));
    let idle = |all: u64| all.saturating_sub(pool.count("/status/allocated"));
    let fewest = bound("bufferMin")
        .max(idle(bound("poolMin")))
        .min(idle(bound("poolMax")));
    idle(pool.count("/status/total")).max(fewest)
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{} {}", self.done, self.total, self.unit)
    }
}

//! The controller for OperationJobs, which replace or restart some pods of CollaSets once.
//!
//! A job only marks each of its pods, as a user could. The pod's set does the work, within its own limits, and
//! the job reports the outcome. A pod is marked only after the job's status has stored which pod it is.

mod decide;
mod marks;
mod observe;
mod target;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use decide::Decision;
use drover_core::meta::MetaExt;
use drover_runtime::{Controller, Failure, Index, Manager, Plan, StatusUpdate, Watch};
use jiff::Timestamp;
use observe::Observed;

use crate::{
    api::{OperationJob, keys},
    caches::{Caches, keys_of},
    model::pod::Pod,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let jobs = manager.watch::<OperationJob>(Watch::all().if_installed());
    let active = jobs.index_if(|job| job.has_finalizer(keys::PROTECTED_FINALIZER));
    manager
        .controller("operationjob", &jobs)
        .watches(&caches.pods, move |pod| keys_of(active.all(pod)))
        .build(manager, JobController(caches.pods_by_namespace.clone()));
}

struct JobController(Index<Pod>);

impl Controller for JobController {
    type Object = OperationJob;
    type Observed = Observed;
    type Decision<'a> = Decision;

    fn observe(&self, job: Arc<OperationJob>) -> Observed {
        Observed {
            pods: self.0.all(&*job),
            job,
        }
    }

    fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
        decide::decide(observed, failures, now)
    }

    fn plan(_: &Observed, decision: &Decision) -> Plan {
        Plan::default()
            .write(decision.writes.iter().cloned())
            .requeue_at(decision.requeue_at)
    }

    fn status(_: &Observed, decision: &Decision) -> StatusUpdate<OperationJob> {
        decision
            .status
            .clone()
            .map_or_else(StatusUpdate::skip, StatusUpdate::immediate)
    }
}

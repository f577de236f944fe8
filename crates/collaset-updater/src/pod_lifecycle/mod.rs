//! The controller for pods that have the label `kusionstack.io/control` but belong to no CollaSet.
//! These are the pods of other operators, and the pods that a CollaSet has excluded or no longer
//! selects.
//!
//! The controller takes such a pod out of service and puts it back when the pod's labels ask for
//! that, as [`Lifecycle`](crate::model::lifecycle::Lifecycle) describes.

mod decide;
mod observe;
mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_runtime::{Controller, Failure, Manager, Plan};
use jiff::Timestamp;
use observe::Observed;

use crate::{
    caches::{Caches, keys_of},
    model::{operation::NextStep, pod::Pod},
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    // Only a pod that is in an operation or out of service depends on rules and Services.
    let for_rules = caches.pods.index_if(|pod| {
        pod.set_name().is_none() && (!pod.is_available() || pod.lifecycle.has_running_operation())
    });
    let for_services = for_rules.clone();
    manager
        .controller("podopslifecycle", &caches.pods)
        .with_predicate(|pod| pod.set_name().is_none())
        .watches(&caches.rules, move |rule| keys_of(for_rules.all(rule)))
        .watches(&caches.services, move |service| {
            keys_of(for_services.all(service))
        })
        .build(manager, PodLifecycleController(caches.clone()));
}

struct PodLifecycleController(Caches);

impl Controller for PodLifecycleController {
    type Object = Pod;
    type Observed = Observed;
    type Decision<'a> = NextStep;

    fn observe(&self, object: Arc<Self::Object>) -> Observed {
        observe::observe(object, &self.0)
    }

    fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> NextStep {
        decide::decide(observed, failures, now)
    }

    fn plan(_: &Observed, decision: &NextStep) -> Plan {
        plan::plan(decision)
    }
}

//! The controller for PodDecorations, which add containers, volumes and other parts to the pods of
//! CollaSets. It keeps their ControllerRevisions and their status. The controller for CollaSets
//! applies them to pods.

mod counts;
mod decide;
mod observe;
mod plan;
mod spec;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use decide::Decision;
use drover_runtime::{Controller, Failure, Manager, Plan, StatusUpdate};
use jiff::Timestamp;
use observe::Observed;

use crate::{
    api::PodDecoration,
    caches::{Caches, keys_of},
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let [for_pods, for_sets] = [(); 2].map(|()| caches.decorations_by_namespace.clone());
    manager
        .controller("poddecoration", &caches.decorations)
        .owns(&caches.revisions)
        .watches(&caches.pods, move |pod| match pod.set_name() {
            Some(_) => keys_of(for_pods.all(pod)),
            None => Vec::new(),
        })
        .watches(&caches.sets, move |set| keys_of(for_sets.all(set)))
        .build(manager, DecorationController(caches.clone()));
}

struct DecorationController(Caches);

impl Controller for DecorationController {
    type Object = PodDecoration;
    type Observed = Observed;
    type Decision<'a> = Decision;

    fn observe(&self, object: Arc<Self::Object>) -> Observed {
        observe::observe(object, &self.0)
    }

    fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
        decide::decide(observed, failures, now)
    }

    fn plan(_: &Observed, decision: &Decision) -> Plan {
        plan::plan(decision)
    }

    fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<Self::Object> {
        status::status(observed, decision)
    }
}

//! The controller for PodTransitionRules, which hold checks that a pod must pass before it is taken
//! out of service, or put back. The controller stores in their status which pods have passed, and
//! the controller of each pod reads that status.

mod decide;
mod observe;
mod plan;
mod status;
#[cfg(test)]
mod tests;
mod webhook;

use std::sync::Arc;

use decide::Decision;
use drover_runtime::{Controller, Failure, Manager, Plan, StatusUpdate};
use jiff::Timestamp;
use observe::{Observed, Observer};

use crate::{
    Options,
    api::PodTransitionRule,
    caches::{Caches, keys_of},
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, options: &Options) {
    let [for_pods, for_sets, for_rules] = [(); 3].map(|()| caches.rules_by_namespace.clone());
    let mut builder = manager.controller("podtransitionrule", &caches.rules);
    let observer = Observer {
        caches: caches.clone(),
        allowed_hosts: options.webhook_hosts.as_slice().into(),
        calls: builder.tasks(webhook::Caller(manager.client())),
    };
    builder
        .watches(&caches.pods, move |pod| keys_of(for_pods.all(pod)))
        .watches(&caches.sets, move |set| keys_of(for_sets.all(set)))
        .watches(&caches.rules, move |changed| {
            let mut others = for_rules.all(changed);
            others.retain(|other| other.metadata.name != changed.metadata.name);
            keys_of(others)
        })
        .build(manager, TransitionRuleController(observer));
}

struct TransitionRuleController(Observer);

impl Controller for TransitionRuleController {
    type Object = PodTransitionRule;
    type Observed = Observed;
    type Decision<'a> = Decision;

    fn observe(&self, object: Arc<Self::Object>) -> Observed {
        self.0.observe(object)
    }

    fn decide(observed: &Observed, _: &[Failure], now: Timestamp) -> Decision {
        decide::decide(observed, now)
    }

    fn plan(_: &Observed, decision: &Decision) -> Plan {
        plan::plan(decision)
    }

    fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<Self::Object> {
        status::status(observed, decision)
    }
}

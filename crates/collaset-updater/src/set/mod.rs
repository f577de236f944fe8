//! The controller for CollaSets. A CollaSet runs a number of pods, as a StatefulSet does, and
//! updates them in place where it can.
//!
//! Each replica of a set is called an instance. An instance has an id, at most one pod, and an
//! entry with its state in a ResourceContext, which is a custom resource.
//!
//! `decide` gives each instance an action, in steps: `replace` ends finished pod replacements,
//! `membership` adopts and excludes pods, `scale` adds and removes instances, `targets` chooses the
//! revisions that each instance should run, `node_drain` finds the pods that have to move, `update`
//! chooses how each pod gets to its target, and `surge` adds extra pods meanwhile. `create`,
//! `pod_writes` and `pvc_writes` then turn the actions into writes. An action is carried out only
//! after the ResourceContext has stored the instance's entry.
//!
//! `rollout` says how many pods may be updated, and whether they are rolled back.

mod create;
mod decide;
mod inputs;
mod instances;
mod membership;
mod node_drain;
mod observe;
mod ownership;
mod plan;
mod pod_writes;
mod pre_pull;
pub mod preview;
mod progress;
mod pvc_template;
mod pvc_update;
mod pvc_writes;
mod pvcs;
mod readiness;
mod render;
mod replace;
mod rollout;
mod scale;
mod spec;
mod status;
mod surge;
mod targets;
mod teardown;
#[cfg(test)]
mod tests;
mod update;
mod update_checks;
mod update_choice;
mod update_limits;
mod update_spec;
mod writes;

use std::sync::Arc;

use decide::Decision;
use drover_core::{
    conditions::{self, READY},
    meta::MetaExt,
    pod::PodView,
};
use drover_runtime::{
    Controller, Failure, Key, Manager, Plan, StatusUpdate, Watch, drain::DrainCaches,
};
use jiff::Timestamp;
use observe::{Observed, Observer};

use crate::{
    Options,
    api::{CollaSet, CollaSetStatus, PodDecoration, PodTransitionRule, keys},
    caches::{Caches, keys_of},
    model::{budget::Budget, decoration::has_partition, pod::Pod},
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, options: &Options) {
    let by_context = caches.sets.index(|set| Some(set.context_name()));
    let by_uid = caches.sets.index(|set| Some(set.uid_str()));
    let by_included_pod = caches.sets.index_many(|set| {
        let names = &set.spec.scale_strategy.pod_to_include;
        names.iter().map(Into::into).collect()
    });
    let with_included_pods = caches
        .sets
        .index_if(|set| !set.spec.scale_strategy.pod_to_include.is_empty());
    let [for_pods, for_decorations, for_services, for_budgets] =
        [(); 4].map(|()| caches.sets_by_namespace.clone());
    let for_rules = caches.clone();
    let budgets = manager.watch::<Budget>(Watch::all());
    let pull_pods = manager.watch::<PodView>(Watch::labelled(keys::PRE_PULL_LABEL));
    let drains = DrainCaches::watch(&options.nodes, manager);
    let builder = manager
        .controller("collaset", &caches.sets)
        .watches_drains(drains.as_ref(), CollaSet::replaces_on_node_drain);
    let observer = Observer {
        caches: caches.clone(),
        options: options.clone(),
        budgets_by_namespace: budgets.index_by_namespace(),
        pull_pods_by_controller: pull_pods.index_by_controller(),
        drains,
    };
    builder
        .owns(&pull_pods)
        .watches(&budgets, move |budget| {
            let is_ready = |status: &CollaSetStatus| conditions::is_true(&status.conditions, READY);
            let sets = for_budgets.all(budget).into_iter();
            keys_of(sets.filter(|set| {
                set.replaces_on_node_drain() || !set.status.as_ref().is_some_and(is_ready)
            }))
        })
        .owns(&caches.pods)
        .owns(&caches.revisions)
        .watches_referenced(&caches.contexts, by_context)
        .watches_referenced(&caches.pods, by_included_pod)
        .watches_changes(&caches.pods, move |old, new| match new.or(old) {
            Some(pod) if has_ownerless_pod_changed(old, new) => keys_of(for_pods.all(&**pod)),
            _ => Vec::new(),
        })
        .watches(&caches.pvcs, move |pvc| {
            let owners = pvc.owner_uid().map(|uid| by_uid.get(pvc, uid));
            keys_of(
                owners
                    .into_iter()
                    .flatten()
                    .chain(with_included_pods.all(pvc)),
            )
        })
        .watches(&caches.services, move |service| {
            let is_waiting = |status: &CollaSetStatus| status.available_replicas < status.replicas;
            let sets = for_services.all(service).into_iter();
            keys_of(sets.filter(|set| set.status.as_ref().is_none_or(is_waiting)))
        })
        .watches_changes(&caches.decorations, move |old, new| match new.or(old) {
            Some(decoration) if has_decoration_changed(old, new) => {
                keys_of(for_decorations.all(&**decoration))
            }
            _ => Vec::new(),
        })
        .watches_changes(&caches.rules, move |old, new| {
            sets_affected_by_rule(&for_rules, old, new)
        })
        .build(manager, SetController(observer));
}

/// A set may adopt a pod that has no controller, or wait for such a pod to stop using a PVC.
fn has_ownerless_pod_changed(old: Option<&Arc<Pod>>, new: Option<&Arc<Pod>>) -> bool {
    let state = |pod: &Arc<Pod>| {
        pod.controller()
            .is_none()
            .then(|| (pod.view.metadata.labels.clone(), pod.view.is_finished()))
    };
    old.and_then(state) != new.and_then(state)
}

/// Most updates of a PodDecoration change only the pod counts in its status. Those matter to a set
/// only if a partition limits the decoration's rollout.
fn has_decoration_changed(
    old: Option<&Arc<PodDecoration>>,
    new: Option<&Arc<PodDecoration>>,
) -> bool {
    let state = |decoration: &Arc<PodDecoration>| {
        let revisions = decoration.status.as_ref().map(|status| {
            let names = [&status.current_revision, &status.updated_revision];
            (status.observed_generation, names.map(String::clone))
        });
        let generation = decoration.metadata.generation;
        (generation, decoration.is_terminating(), revisions)
    };
    old.map(state) != new.map(state) || new.is_some_and(|decoration| has_partition(decoration))
}

/// A change of a PodTransitionRule's spec may affect every set of the namespace. A change of its
/// status affects only the sets whose pods the status lists.
fn sets_affected_by_rule(
    caches: &Caches,
    old: Option<&Arc<PodTransitionRule>>,
    new: Option<&Arc<PodTransitionRule>>,
) -> Vec<Key> {
    let Some(rule) = new.or(old).map(|rule| &**rule) else {
        return Vec::new();
    };
    let generation = |rule: &Arc<PodTransitionRule>| rule.metadata.generation;
    if old.map(generation) != new.map(generation) {
        return keys_of(caches.sets_by_namespace.all(rule));
    }
    let results = rule.status.iter().flat_map(|status| &status.details);
    results
        .filter_map(|result| caches.pods.get(&Key::in_namespace_of(rule, &result.name)))
        .filter_map(|pod| Some(Key::in_namespace_of(rule, pod.set_name()?)))
        .collect()
}

struct SetController(Observer);

impl Controller for SetController {
    type Object = CollaSet;
    type Observed = Observed;
    type Decision<'a> = Decision;

    fn observe(&self, object: Arc<Self::Object>) -> Observed {
        self.0.observe(object)
    }

    fn decide(observed: &Observed, failures: &[Failure], now: Timestamp) -> Decision {
        decide::decide(observed, failures, now)
    }

    fn plan(observed: &Observed, decision: &Decision) -> Plan {
        plan::plan(observed, decision)
    }

    fn status(observed: &Observed, decision: &Decision) -> StatusUpdate<Self::Object> {
        status::status(observed, decision)
    }
}

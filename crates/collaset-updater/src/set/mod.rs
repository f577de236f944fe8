//! The controller for CollaSets.
//!
//! A pass gives each instance id a [`roster::Slot`] and settles its course: `replace` ends pairs,
//! `membership` takes pods in and lets them go, `scale` adds and removes ids, `scope` and `update` choose
//! what each is to run and how it gets there. `decide` turns the courses into writes, each only once the
//! ResourceContext says what it is for.

mod claim_template;
mod claim_update;
mod claims;
mod decide;
mod fill;
mod goal;
mod membership;
mod observe;
mod readiness;
mod render;
mod replace;
mod roster;
mod scale;
mod scope;
mod status;
mod steps;
mod teardown;
mod update;
mod update_checks;

use std::sync::Arc;

pub(crate) use decide::plan;
use drover_core::{conditions, meta::MetaExt};
use drover_runtime::{Controller, Failure, Key, Manager, Plan};
use jiff::Timestamp;
pub(crate) use observe::{Observed, observe};
pub(crate) use render::guard_decoration;
pub(crate) use status::status;

use crate::{
    Options,
    api::{CollaSet, CollaSetStatus, PodDecoration, PodTransitionRule},
    caches::{Caches, Namespace, keys_of},
    pod::Pod,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches, options: &Options) {
    let by_context = caches.sets.index(|set| Some(set.context_name()));
    let including = caches
        .sets
        .index(|set| (!set.spec.scale_strategy.pod_to_include.is_empty()).then_some(""));
    let by_uid = caches.sets.index(|set| Some(set.uid_str()));
    let [for_pods, for_decorations, for_rules, for_services] = [(); 4].map(|()| caches.clone());
    let including_claims = including.clone();
    manager
        .control(
            &caches.sets,
            CollaSets {
                caches: caches.clone(),
                options: options.clone(),
            },
        )
        .wake_controller_of(&caches.pods)
        .wake_controller_of(&caches.revisions)
        .wake_referrers_of(&caches.contexts, by_context)
        .wake_on(&caches.pods, move |pod| {
            keys_of(including.all(pod), |set| {
                set.spec
                    .scale_strategy
                    .pod_to_include
                    .iter()
                    .any(|name| name == pod.name())
            })
        })
        .wake_on_difference(&caches.pods, move |old, new| {
            let changed = new.or(old).filter(|_| ownerless_pod_matters(old, new));
            changed
                .map(|pod| keys_of(for_pods.beside(&**pod).sets(), |_| true))
                .unwrap_or_default()
        })
        .wake_on(&caches.claims, move |claim| {
            let holders = claim
                .holder()
                .map(|uid| by_uid.get(claim, uid))
                .unwrap_or_default();
            keys_of([holders, including_claims.all(claim)].concat(), |_| true)
        })
        .wake_on(&caches.services, move |service| {
            let is_short = |status: &CollaSetStatus| status.available_replicas < status.replicas;
            keys_of(for_services.beside(service).sets(), |set| {
                set.status.as_ref().is_none_or(is_short)
            })
        })
        .wake_on_difference(&caches.decorations, move |old, new| {
            let changed = new.or(old).filter(|_| decoration_matters(old, new));
            changed
                .map(|decoration| keys_of(for_decorations.beside(&**decoration).sets(), |_| true))
                .unwrap_or_default()
        })
        .wake_on_difference(&caches.rules, move |old, new| {
            concerned_by_rule(&for_rules, old, new)
        });
}

/// A set may adopt a pod that has no controller, or wait for it to stop using a claim.
fn ownerless_pod_matters(old: Option<&Arc<Pod>>, new: Option<&Arc<Pod>>) -> bool {
    let gist = |pod: &Arc<Pod>| {
        pod.controller()
            .is_none()
            .then(|| (pod.view.metadata.labels.clone(), pod.view.is_finished()))
    };
    old.and_then(gist) != new.and_then(gist)
}

/// Most changes of a decoration are its counts, which matter only to a partition.
fn decoration_matters(old: Option<&Arc<PodDecoration>>, new: Option<&Arc<PodDecoration>>) -> bool {
    let gist = |decoration: &Arc<PodDecoration>| {
        let revisions = (decoration.status.as_ref()).map(|status| {
            (
                status.observed_generation,
                status.current_revision.clone(),
                status.updated_revision.clone(),
            )
        });
        (
            decoration.metadata.generation,
            decoration.is_terminating(),
            revisions,
        )
    };
    let rolling =
        new.and_then(|decoration| decoration.spec.update_strategy.rolling_update.as_ref());
    old.map(gist) != new.map(gist) || rolling.is_some_and(|rolling| rolling.partition.is_some())
}

fn concerned_by_rule(
    caches: &Caches,
    old: Option<&Arc<PodTransitionRule>>,
    new: Option<&Arc<PodTransitionRule>>,
) -> Vec<Key> {
    let Some(rule) = new.or(old).map(|rule| &**rule) else {
        return Vec::new();
    };
    let namespace = caches.beside(rule);
    let generation = |rule: &Arc<PodTransitionRule>| rule.metadata.generation;
    if old.map(generation) != new.map(generation) {
        return keys_of(namespace.sets(), |_| true);
    }
    let judged = rule
        .status
        .iter()
        .flat_map(|status| &status.details)
        .filter_map(|verdict| namespace.pod(&verdict.name));
    judged
        .filter_map(|pod| Some(Key::beside(rule, pod.set_name()?)))
        .collect()
}

struct CollaSets {
    caches: Caches,
    options: Options,
}

impl Controller for CollaSets {
    type Object = CollaSet;
    type Observed = Observed;
    const NAME: &'static str = "collaset";

    // Courses depend on the time, so it is read here, once for the plan and the status.
    fn observe(&self, set: Arc<CollaSet>) -> Observed {
        observe(
            set.clone(),
            &self.caches.beside(&*set),
            &self.options,
            Timestamp::now(),
        )
    }

    fn decide(observed: &Observed, _: Timestamp) -> Plan {
        plan(observed)
    }

    fn status(observed: &Observed, failures: &[Failure], _: Timestamp) -> Option<CollaSetStatus> {
        Some(status(observed, failures))
    }

    fn is_milestone(old: &CollaSetStatus, new: &CollaSetStatus) -> bool {
        !conditions::same_verdicts(&old.conditions, &new.conditions)
            || old.updated_revision != new.updated_revision
    }
}

//! PodTransitionRules. Their controller writes verdicts into their status, and a pod's writer reads them.

mod check;
mod judge;
mod verdicts;

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{conditions::stored_time, meta::MetaExt};
use drover_runtime::{Controller, Failure, Manager, Plan, Write};
use jiff::Timestamp;
pub(crate) use judge::status;
use verdicts::Rules;
pub(crate) use verdicts::Verdicts;

use crate::{
    api::{CollaSet, PodTransitionRule, PodTransitionRuleStatus, keys},
    caches::{Caches, Namespace, keys_of},
    pod::Pod,
};

pub(crate) fn register(manager: &mut Manager, caches: &Caches) {
    let [for_pods, for_sets, for_rules] = [(); 3].map(|()| caches.clone());
    manager
        .control(&caches.rules, TransitionRules(caches.clone()))
        .wake_on(&caches.pods, move |pod| {
            keys_of(for_pods.beside(pod).rules(), |_| true)
        })
        .wake_on(&caches.sets, move |set| {
            keys_of(for_sets.beside(set).rules(), |_| true)
        })
        .wake_on(&caches.rules, move |rule| {
            keys_of(for_rules.beside(rule).rules(), |other| {
                other.name() != rule.name()
            })
        });
}

struct TransitionRules(Caches);

pub(crate) struct Observed {
    rules: Rules,
    others: Verdicts,
    /// The live pods that it selects.
    targets: Vec<Arc<Pod>>,
    deficits: Vec<Deficit>,
}

/// The pods that a set lacks.
struct Deficit {
    set: String,
    labels: BTreeMap<String, String>,
    pods: usize,
}

pub(crate) fn observe(object: Arc<PodTransitionRule>, namespace: &impl Namespace) -> Observed {
    let rules = Rules::read(object);
    let deficit = |set: &Arc<CollaSet>| {
        let live = namespace
            .pods_of(set.uid_str())
            .iter()
            .filter(|pod| pod.is_live())
            .count();
        let pods = usize::try_from(set.replicas()).ok()?.saturating_sub(live);
        (pods > 0 && !set.is_terminating()).then(|| Deficit {
            set: set.name().into(),
            labels: set.template_labels(),
            pods,
        })
    };
    Observed {
        others: Verdicts::of(namespace.rules()),
        targets: namespace
            .pods()
            .into_iter()
            .filter(|pod| pod.is_live() && rules.selects(pod))
            .collect(),
        deficits: namespace.sets().iter().filter_map(deficit).collect(),
        rules,
    }
}

pub(crate) fn plan(observed: &Observed) -> Plan {
    let object = &*observed.rules.object;
    if object.is_terminating() {
        // KusionStack's, for annotations on pods that we do not write.
        return Plan::default().write(Write::remove_finalizer(object, keys::PROTECTED_FINALIZER));
    }
    Plan::default().warn(
        observed
            .rules
            .checks
            .iter()
            .filter_map(|check| check.demands.as_ref().err().cloned()),
    )
}

impl Controller for TransitionRules {
    type Object = PodTransitionRule;
    type Observed = Observed;
    const NAME: &'static str = "podtransitionrule";

    fn observe(&self, object: Arc<PodTransitionRule>) -> Observed {
        observe(object.clone(), &self.0.beside(&*object))
    }

    fn decide(observed: &Observed, _: Timestamp) -> Plan {
        plan(observed)
    }

    fn status(
        observed: &Observed,
        _: &[Failure],
        now: Timestamp,
    ) -> Option<PodTransitionRuleStatus> {
        (!observed.rules.object.is_terminating()).then(|| status(observed, now))
    }

    fn is_milestone(old: &PodTransitionRuleStatus, new: &PodTransitionRuleStatus) -> bool {
        old.observed_generation != new.observed_generation
            || new
                .details
                .iter()
                .any(|verdict| verdict.passed && !old.details.contains(verdict))
    }

    fn stamp(status: &mut PodTransitionRuleStatus, now: Timestamp) {
        status.update_time = Some(stored_time(now));
    }
}

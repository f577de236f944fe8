//! Reads what the rules of one PodTransitionRule depend on.

use std::{collections::HashMap, sync::Arc};

use drover_runtime::{Key, Tasks};
use http::uri::Authority;

use super::webhook::{Caller, Output};
use crate::{
    api::PodTransitionRule,
    caches::Caches,
    model::{decoration::SetWithPods, pod::Pod},
};

pub(super) struct Observed {
    pub(super) object: Arc<PodTransitionRule>,
    /// All PodTransitionRules of the namespace.
    pub(super) all: Vec<Arc<PodTransitionRule>>,
    /// All pods of the namespace that have the label `kusionstack.io/control`.
    pub(super) pods: Vec<Arc<Pod>>,
    pub(super) sets: Vec<SetWithPods>,
    pub(super) allowed_hosts: Arc<[Authority]>,
    /// What the webhook of each rule has answered, by the position of the rule.
    pub(super) answers: HashMap<usize, Output>,
}

pub(super) struct Observer {
    pub(super) caches: Caches,
    /// The hosts that webhooks may call.
    pub(super) allowed_hosts: Arc<[Authority]>,
    pub(super) calls: Arc<Tasks<Caller>>,
}

impl Observer {
    pub(super) fn observe(&self, object: Arc<PodTransitionRule>) -> Observed {
        let (caches, calls) = (&self.caches, self.calls.of(&Key::of(&*object)).into_iter());
        let of_generation =
            calls.filter(|((generation, _), _)| *generation == object.metadata.generation);
        Observed {
            answers: of_generation
                .filter_map(|((_, position), call)| Some((position, call.output?)))
                .collect(),
            allowed_hosts: self.allowed_hosts.clone(),
            all: caches.rules_by_namespace.all(&*object),
            pods: caches.pods_by_namespace.all(&*object),
            sets: caches.sets_with_pods(&*object),
            object,
        }
    }
}

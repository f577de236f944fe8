//! Reads what the rules of one PodTransitionRule depend on.

use std::sync::Arc;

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
}

pub(super) fn observe(object: Arc<PodTransitionRule>, caches: &Caches) -> Observed {
    Observed {
        all: caches.rules_by_namespace.all(&*object),
        pods: caches.pods_by_namespace.all(&*object),
        sets: caches.sets_with_pods(&*object),
        object,
    }
}

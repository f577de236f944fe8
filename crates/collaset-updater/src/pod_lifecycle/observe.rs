//! Reads the PodTransitionRules and Services, which decide when a pod may leave service and return.

use std::sync::Arc;

use crate::{
    api::PodTransitionRule,
    caches::Caches,
    model::{pod::Pod, traffic::Service},
};

pub(super) struct Observed {
    pub(super) pod: Arc<Pod>,
    pub(super) rules: Vec<Arc<PodTransitionRule>>,
    pub(super) services: Vec<Arc<Service>>,
}

pub(super) fn observe(pod: Arc<Pod>, caches: &Caches) -> Observed {
    Observed {
        rules: caches.rules_by_namespace.all(&*pod),
        services: caches.services_by_namespace.all(&*pod),
        pod,
    }
}

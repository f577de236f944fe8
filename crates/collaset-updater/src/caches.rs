//! The caches and indexes that the controllers share. A "set" is a CollaSet, a "decoration" is
//! a PodDecoration, a "rule" is a PodTransitionRule, and a "context" is a ResourceContext.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Key, Manager, View, Watch};
use kube::Resource;

use crate::{
    api::{CollaSet, PodDecoration, PodTransitionRule, keys},
    model::{
        context::ResourceContextView,
        decoration::SetWithPods,
        pod::Pod,
        pvc::Pvc,
        revision::{self, Revision, Revisions},
        traffic::Service,
    },
};

/// The value under which the `*_by_controller` indexes list the objects that have no controller.
pub(crate) const NO_CONTROLLER: &str = "";

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) sets: Cache<CollaSet>,
    pub(crate) decorations: Cache<PodDecoration>,
    pub(crate) rules: Cache<PodTransitionRule>,
    pub(crate) services: Cache<Service>,
    pub(crate) contexts: Cache<ResourceContextView>,
    pub(crate) pods: Cache<Pod>,
    pub(crate) pvcs: Cache<Pvc>,
    pub(crate) revisions: Cache<Revision>,
    pub(crate) sets_by_namespace: Index<CollaSet>,
    pub(crate) decorations_by_namespace: Index<PodDecoration>,
    pub(crate) rules_by_namespace: Index<PodTransitionRule>,
    pub(crate) services_by_namespace: Index<Service>,
    pub(crate) pods_by_namespace: Index<Pod>,
    pub(crate) pods_by_controller: Index<Pod>,
    pub(crate) pvcs_by_controller: Index<Pvc>,
    pub(crate) revisions_by_controller: Index<Revision>,
}

impl Caches {
    pub(crate) fn watch(manager: &mut Manager) -> Self {
        fn by_controller<V: View>(cache: &Cache<V>) -> Index<V> {
            cache.index(|object| match object.controller() {
                Some(owner) => Some(&owner.uid),
                None => Some(NO_CONTROLLER),
            })
        }
        let (sets, decorations) = (manager.watch(Watch::all()), manager.watch(Watch::all()));
        let (rules, services) = (manager.watch(Watch::all()), manager.watch(Watch::all()));
        let pods = manager.watch(Watch::labelled(keys::CONTROL_LABEL));
        let pvcs = manager.watch(Watch::labelled(keys::CONTROL_LABEL));
        let revisions = manager.watch(Watch::labelled(revision::HASH_LABEL));
        Self {
            sets_by_namespace: sets.index_by_namespace(),
            decorations_by_namespace: decorations.index_by_namespace(),
            rules_by_namespace: rules.index_by_namespace(),
            services_by_namespace: services.index_by_namespace(),
            pods_by_namespace: pods.index_by_namespace(),
            pods_by_controller: by_controller(&pods),
            pvcs_by_controller: by_controller(&pvcs),
            revisions_by_controller: by_controller(&revisions),
            contexts: manager.watch(Watch::all()),
            sets,
            decorations,
            rules,
            services,
            pods,
            pvcs,
            revisions,
        }
    }

    /// The sets in the namespace of `object`, with their ResourceContexts and active pods.
    pub(crate) fn sets_with_pods(&self, object: &impl Resource) -> Vec<SetWithPods> {
        let with_pods = |set: Arc<CollaSet>| {
            let mut pods = self.pods_by_controller.get(&*set, set.uid_str());
            pods.retain(|pod| pod.is_active());
            let context = self
                .contexts
                .get(&Key::in_namespace_of(&*set, set.context_name()));
            SetWithPods { set, context, pods }
        };
        let sets = self.sets_by_namespace.all(object);
        sets.into_iter().map(with_pods).collect()
    }

    /// The revisions that `owner` controls or could adopt, and those with the given `names`.
    pub(crate) fn revisions_for<'a>(
        &self,
        owner: &impl Resource,
        names: impl Iterator<Item = &'a str>,
    ) -> Revisions {
        let mut revisions = Revisions::default();
        for controller in [owner.uid_str(), NO_CONTROLLER] {
            revisions.extend(self.revisions_by_controller.get(owner, controller));
        }
        for name in names {
            if revisions.get(name).is_none() {
                revisions.extend(self.revisions.get(&Key::in_namespace_of(owner, name)));
            }
        }
        revisions
    }
}

/// The keys of `objects`, for a watch to enqueue.
pub(crate) fn keys_of<V: View>(objects: impl IntoIterator<Item = Arc<V>>) -> Vec<Key> {
    Vec::from_iter(objects.into_iter().map(|object| Key::of(&*object)))
}

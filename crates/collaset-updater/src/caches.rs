//! What the controllers watch, and how they read one namespace of it.

use std::sync::Arc;

use drover_core::meta::MetaExt;
use drover_runtime::{Cache, Index, Key, Manager, View, Watch};
use kube::Resource;

use crate::{
    api::{CollaSet, PodDecoration, PodTransitionRule, keys},
    claim::Claim,
    context::Context,
    pod::Pod,
    revision::{self, Revision},
    traffic::Service,
};

/// The objects of one namespace. Lists are in order of name, and an `owner` is the UID of a controller,
/// or empty for the objects that have none.
pub(crate) trait Namespace {
    fn sets(&self) -> Vec<Arc<CollaSet>>;
    fn decorations(&self) -> Vec<Arc<PodDecoration>>;
    fn rules(&self) -> Vec<Arc<PodTransitionRule>>;
    fn services(&self) -> Vec<Arc<Service>>;
    fn context(&self, name: &str) -> Option<Arc<Context>>;
    fn pods(&self) -> Vec<Arc<Pod>>;
    fn pod(&self, name: &str) -> Option<Arc<Pod>>;
    fn pods_of(&self, owner: &str) -> Vec<Arc<Pod>>;
    fn claim(&self, name: &str) -> Option<Arc<Claim>>;
    fn claims_of(&self, owner: &str) -> Vec<Arc<Claim>>;
    /// Whether the name is taken, even by a revision that cannot be read.
    fn has_revision(&self, name: &str) -> bool;
    fn revision(&self, name: &str) -> Option<Arc<Revision>>;
    fn revisions_of(&self, owner: &str) -> Vec<Arc<Revision>>;
}

#[derive(Clone)]
pub(crate) struct Caches {
    pub(crate) sets: Cache<CollaSet>,
    pub(crate) decorations: Cache<PodDecoration>,
    pub(crate) rules: Cache<PodTransitionRule>,
    pub(crate) services: Cache<Service>,
    pub(crate) contexts: Cache<Context>,
    pub(crate) pods: Cache<Pod>,
    pub(crate) claims: Cache<Claim>,
    pub(crate) revisions: Cache<Revision>,
    all_sets: Index<CollaSet>,
    all_decorations: Index<PodDecoration>,
    all_rules: Index<PodTransitionRule>,
    all_services: Index<Service>,
    all_pods: Index<Pod>,
    pods_by_owner: Index<Pod>,
    claims_by_owner: Index<Claim>,
    revisions_by_owner: Index<Revision>,
}

impl Caches {
    pub(crate) fn watch(manager: &mut Manager) -> Self {
        fn by_owner<V: View>(cache: &Cache<V>) -> Index<V> {
            cache.index(|object| Some(object.controller().map_or("", |owner| &owner.uid)))
        }
        let (sets, decorations) = (manager.watch(Watch::all()), manager.watch(Watch::all()));
        let (rules, services) = (manager.watch(Watch::all()), manager.watch(Watch::all()));
        let pods = manager.watch(Watch::labelled(keys::CONTROL));
        let claims = manager.watch(Watch::labelled(keys::CONTROL));
        let revisions = manager.watch(Watch::labelled(revision::HASH_LABEL));
        Self {
            all_sets: sets.index_by_namespace(),
            all_decorations: decorations.index_by_namespace(),
            all_rules: rules.index_by_namespace(),
            all_services: services.index_by_namespace(),
            all_pods: pods.index_by_namespace(),
            pods_by_owner: by_owner(&pods),
            claims_by_owner: by_owner(&claims),
            revisions_by_owner: by_owner(&revisions),
            contexts: manager.watch(Watch::all()),
            sets,
            decorations,
            rules,
            services,
            pods,
            claims,
            revisions,
        }
    }

    /// The namespace of `object`.
    pub(crate) fn beside<'a, R: Resource>(&'a self, object: &'a R) -> impl Namespace + 'a {
        Beside {
            caches: self,
            object,
        }
    }
}

/// The keys of the `objects` that are `concerned`.
pub(crate) fn keys_of<V: View>(objects: Vec<Arc<V>>, concerned: impl Fn(&V) -> bool) -> Vec<Key> {
    objects
        .iter()
        .filter(|object| concerned(object))
        .map(|object| Key::of(&**object))
        .collect()
}

struct Beside<'a, R> {
    caches: &'a Caches,
    object: &'a R,
}

impl<R: Resource> Namespace for Beside<'_, R> {
    fn sets(&self) -> Vec<Arc<CollaSet>> {
        self.caches.all_sets.all(self.object)
    }

    fn decorations(&self) -> Vec<Arc<PodDecoration>> {
        self.caches.all_decorations.all(self.object)
    }

    fn rules(&self) -> Vec<Arc<PodTransitionRule>> {
        self.caches.all_rules.all(self.object)
    }

    fn services(&self) -> Vec<Arc<Service>> {
        self.caches.all_services.all(self.object)
    }

    fn context(&self, name: &str) -> Option<Arc<Context>> {
        self.caches.contexts.get(&Key::beside(self.object, name))
    }

    fn pods(&self) -> Vec<Arc<Pod>> {
        self.caches.all_pods.all(self.object)
    }

    fn pod(&self, name: &str) -> Option<Arc<Pod>> {
        self.caches.pods.get(&Key::beside(self.object, name))
    }

    fn pods_of(&self, owner: &str) -> Vec<Arc<Pod>> {
        self.caches.pods_by_owner.get(self.object, owner)
    }

    fn claim(&self, name: &str) -> Option<Arc<Claim>> {
        self.caches.claims.get(&Key::beside(self.object, name))
    }

    fn claims_of(&self, owner: &str) -> Vec<Arc<Claim>> {
        self.caches.claims_by_owner.get(self.object, owner)
    }

    fn has_revision(&self, name: &str) -> bool {
        self.caches
            .revisions
            .lookup(&Key::beside(self.object, name))
            .is_some()
    }

    fn revision(&self, name: &str) -> Option<Arc<Revision>> {
        self.caches.revisions.get(&Key::beside(self.object, name))
    }

    fn revisions_of(&self, owner: &str) -> Vec<Arc<Revision>> {
        self.caches.revisions_by_owner.get(self.object, owner)
    }
}

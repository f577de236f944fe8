//! Indexes, which find the objects of a cache by a value in them.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use drover_core::meta::MetaExt;
use kube::Resource;

use super::{Cache, Decoded, Key, View};

type Indexer<V> = Box<dyn Fn(&V) -> Vec<Cow<'_, str>> + Send + Sync>;

/// The contents of one index.
pub(super) struct IndexContents<V> {
    indexer: Indexer<V>,
    is_cluster_wide: bool,
    /// From a namespace and an indexed value to the objects that have the value.
    objects: HashMap<Key, BTreeMap<Key, Arc<V>>>,
}

impl<V> IndexContents<V> {
    pub(super) fn new(indexer: Indexer<V>, is_cluster_wide: bool) -> Self {
        Self {
            indexer,
            is_cluster_wide,
            objects: HashMap::new(),
        }
    }

    pub(super) fn get(&self, namespace: &str, value: &str) -> Vec<Arc<V>> {
        self.iter(namespace, value).cloned().collect()
    }

    fn iter(&self, namespace: &str, value: &str) -> impl Iterator<Item = &Arc<V>> {
        let objects = self.objects.get(&self.entry_key(namespace, value));
        objects.into_iter().flat_map(BTreeMap::values)
    }

    pub(super) fn update(&mut self, key: &Key, old: Option<&Decoded<V>>, new: Option<&Decoded<V>>) {
        let [old, new] = [old, new].map(|object| object?.0.as_ref().ok());
        let [old_values, new_values] =
            [old, new].map(|object| object.map(|it| (self.indexer)(it)).unwrap_or_default());
        for value in old_values
            .iter()
            .filter(|value| !new_values.contains(value))
        {
            let entry_key = self.entry_key(&key.namespace, value);
            if let Some(objects) = self.objects.get_mut(&entry_key) {
                objects.remove(key);
                if objects.is_empty() {
                    self.objects.remove(&entry_key);
                }
            }
        }
        let Some(new) = new else { return };
        for value in &new_values {
            let entry_key = self.entry_key(&key.namespace, value);
            self.objects
                .entry(entry_key)
                .or_default()
                .insert(key.clone(), new.clone());
        }
    }

    fn entry_key(&self, namespace: &str, value: &str) -> Key {
        Key::new(if self.is_cluster_wide { "" } else { namespace }, value)
    }

    #[cfg(test)]
    pub(super) fn value_count(&self) -> usize {
        self.objects.len()
    }
}

/// Finds the objects of a [`Cache`] by a value in them. Create all indexes before the manager runs.
#[derive(Clone)]
pub struct Index<V> {
    cache: Cache<V>,
    position: usize,
}

impl<V: View> Index<V> {
    /// The objects with this `value`, in order of name. They are in the namespace of `object`, unless
    /// the index is cluster-wide or the kind is cluster-scoped.
    pub fn get(&self, object: &impl Resource, value: &str) -> Vec<Arc<V>> {
        let namespace = object.meta().namespace.as_deref().unwrap_or_default();
        self.get_in(namespace, value)
    }

    /// The objects in `namespace` with this `value`, in order of name.
    pub fn get_in(&self, namespace: &str, value: &str) -> Vec<Arc<V>> {
        self.cache
            .0
            .store
            .read()
            .index(self.position)
            .get(namespace, value)
    }

    /// The first object that [`get`](Self::get) would return. It takes constant time.
    pub fn first(&self, object: &impl Resource, value: &str) -> Option<Arc<V>> {
        let namespace = object.meta().namespace.as_deref().unwrap_or_default();
        let store = self.cache.0.store.read();
        let mut objects = store.index(self.position).iter(namespace, value);
        objects.next().cloned()
    }

    /// The objects that an [`index_if`](Cache::index_if) lists in the namespace of `object`.
    pub fn all(&self, object: &impl Resource) -> Vec<Arc<V>> {
        self.get(object, "")
    }
}

impl<V: View> Cache<V> {
    /// Indexes each object by the value that `indexer` finds in it.
    pub fn index(&self, indexer: impl Fn(&V) -> Option<&str> + Send + Sync + 'static) -> Index<V> {
        self.index_many(move |object| indexer(object).map(Cow::from).into_iter().collect())
    }

    /// Indexes each object by all the values that `indexer` finds in it.
    pub fn index_many(
        &self,
        indexer: impl Fn(&V) -> Vec<Cow<'_, str>> + Send + Sync + 'static,
    ) -> Index<V> {
        self.add_index(
            Box::new(indexer),
            !<V::Scope as super::Scope>::IS_NAMESPACED,
        )
    }

    /// Like [`index_many`](Self::index_many), but across namespaces, as for the pods of a node.
    pub fn index_cluster_wide(
        &self,
        indexer: impl Fn(&V) -> Vec<Cow<'_, str>> + Send + Sync + 'static,
    ) -> Index<V> {
        self.add_index(Box::new(indexer), true)
    }

    /// Lists the objects that pass `predicate`, for [`Index::all`].
    pub fn index_if(&self, predicate: impl Fn(&V) -> bool + Send + Sync + 'static) -> Index<V> {
        self.index(move |object| predicate(object).then_some(""))
    }

    /// Lists all objects, for [`Index::all`].
    pub fn index_by_namespace(&self) -> Index<V> {
        self.index_if(|_| true)
    }

    /// Indexes each object by the UID of its controller.
    pub fn index_by_controller(&self) -> Index<V> {
        self.index(|object| Some(&object.controller()?.uid))
    }

    fn add_index(&self, indexer: Indexer<V>, is_cluster_wide: bool) -> Index<V> {
        let position = self
            .0
            .store
            .write()
            .add_index(IndexContents::new(indexer, is_cluster_wide));
        Index {
            cache: self.clone(),
            position,
        }
    }
}

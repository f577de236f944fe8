//! The indexed cache that sees its own writes.

mod decode;
mod requests;
mod store;
mod watch;

use std::{fmt, sync::Arc};

pub(crate) use decode::Decoded;
pub use decode::Undecodable;
use drover_core::meta::MetaExt;
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Client, Resource,
    core::{Expression, Selector},
};
use parking_lot::RwLock;
pub(crate) use requests::Writable;
use serde::de::DeserializeOwned;
use store::{Change, Store};

/// A namespaced kind, or just the part of one that a controller reads.
pub trait View:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + fmt::Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<V> View for V where
    V: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + fmt::Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// A namespace and a name.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key {
    pub(crate) namespace: Arc<str>,
    pub(crate) name: Arc<str>,
}

impl Key {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// The key of `object`.
    pub fn of(object: &impl Resource) -> Self {
        Self::beside(object, object.name())
    }

    /// The key of `name` in the namespace of `object`.
    pub fn beside(object: &impl Resource, name: &str) -> Self {
        Self::new(object.meta().namespace.as_deref().unwrap_or_default(), name)
    }

    pub(crate) fn sibling(&self, name: &str) -> Self {
        Self { namespace: self.namespace.clone(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Which objects of a kind to cache.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Watch {
    selector: Selector,
    optional: bool,
}

impl Watch {
    /// Every object.
    pub fn all() -> Self {
        Self::default()
    }

    /// The objects that have this label.
    pub fn labelled(key: &str) -> Self {
        Self { selector: Expression::Exists(key.to_owned()).into(), optional: false }
    }

    /// Takes a kind that is not installed as having no objects, until it arrives.
    pub fn if_installed(self) -> Self {
        Self { optional: true, ..self }
    }
}

type Listener<V> = Box<dyn Fn(&Decoded<V>) + Send + Sync>;

/// The objects of one kind, never older than this process's own writes to them.
#[derive(Clone)]
pub struct Cache<V>(Arc<Shared<V>>);

struct Shared<V> {
    client: Client,
    watch: Watch,
    store: RwLock<Store<V>>,
    listeners: RwLock<Vec<Listener<V>>>,
    /// Shared by requests, exclusive to a relist. A list cannot tell an object that was created
    /// just after it from one that was deleted just before, so no reply may overlap one.
    relist: tokio::sync::RwLock<()>,
}

impl<V: View> Cache<V> {
    pub(crate) fn new(client: Client, watch: Watch) -> Self {
        let (store, listeners, relist) = (RwLock::new(Store::new()), RwLock::default(), Default::default());
        Self(Arc::new(Shared { client, watch, store, listeners, relist }))
    }

    /// The object at `key`, or why it cannot be read.
    pub fn lookup(&self, key: &Key) -> Option<Result<Arc<V>, Arc<Undecodable>>> {
        self.decoded(key).map(|decoded| decoded.0)
    }

    /// The object at `key`, if there is one and it can be read.
    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.lookup(key)?.ok()
    }

    /// Indexes the objects by the value that `indexer` finds in them. Call it before the manager runs.
    pub fn index(&self, indexer: impl Fn(&V) -> Option<&str> + Send + Sync + 'static) -> Index<V> {
        Index { cache: self.clone(), position: self.0.store.write().add_index(Box::new(indexer)) }
    }

    /// Indexes the objects by the UID of their controller.
    pub fn index_by_controller(&self) -> Index<V> {
        self.index(|object| Some(&object.controller()?.uid))
    }

    pub(crate) fn decoded(&self, key: &Key) -> Option<Decoded<V>> {
        self.0.store.read().get(key).cloned()
    }

    /// Calls `listener` with the old and the new version of whatever changes.
    pub(crate) fn listen(&self, listener: impl Fn(&Decoded<V>) + Send + Sync + 'static) {
        self.0.listeners.write().push(Box::new(listener));
    }

    fn change<C: IntoIterator<Item = Change<V>>>(&self, edit: impl FnOnce(&mut Store<V>) -> C) {
        let changes = edit(&mut self.0.store.write());
        let listeners = self.0.listeners.read();
        for object in changes.into_iter().flat_map(|change| [change.old, change.new]).flatten() {
            listeners.iter().for_each(|listener| listener(&object));
        }
    }
}

/// A way to find the objects of a [`Cache`] by a value in them.
#[derive(Clone)]
pub struct Index<V> {
    cache: Cache<V>,
    position: usize,
}

impl<V: View> Index<V> {
    /// The objects with this `value` in the namespace of `neighbour`, in order of name.
    pub fn get(&self, neighbour: &impl Resource, value: &str) -> Vec<Arc<V>> {
        self.cache.0.store.read().indexed(self.position, &Key::beside(neighbour, value))
    }
}

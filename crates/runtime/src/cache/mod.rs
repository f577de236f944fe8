//! The indexed cache that sees its own writes.

mod decode;
mod pod_view;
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
pub(crate) use requests::{Live, Writable};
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
    /// The key of `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The key of `object`.
    pub fn of(object: &impl Resource) -> Self {
        Self::beside(object, object.name())
    }

    /// The key of `name` in the namespace of `object`.
    pub fn beside(object: &impl Resource, name: &str) -> Self {
        Self::new(object.meta().namespace.as_deref().unwrap_or_default(), name)
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn sibling(&self, name: &str) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: name.into(),
        }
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
    namespace: Option<String>,
    fields: Option<String>,
}

impl Watch {
    /// Every object.
    pub fn all() -> Self {
        Self::default()
    }

    /// The objects that have this label.
    pub fn labelled(key: &str) -> Self {
        Self {
            selector: Expression::Exists(key.to_owned()).into(),
            ..Self::default()
        }
    }

    /// The object with this name. Such a cache is for reading only.
    pub fn named(name: &'static str) -> Self {
        Self::with_field("metadata.name", name)
    }

    /// The objects whose `field` has this value. Such a cache is for reading only.
    pub fn with_field(field: &str, value: &str) -> Self {
        Self {
            fields: Some(format!("{field}={value}")),
            ..Self::default()
        }
    }

    /// Looks in `namespace`, if one is given, instead of those that the process serves.
    pub fn in_namespace(self, namespace: Option<&str>) -> Self {
        Self {
            namespace: namespace.map(str::to_owned),
            ..self
        }
    }

    /// Takes a kind that is not installed as having no objects, until it arrives.
    pub fn if_installed(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }
}

type Listener<V> = Box<dyn Fn(Option<&Decoded<V>>, Option<&Decoded<V>>) + Send + Sync>;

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
        let (store, listeners, relist) = (
            RwLock::new(Store::new()),
            RwLock::default(),
            Default::default(),
        );
        Self(Arc::new(Shared {
            client,
            watch,
            store,
            listeners,
            relist,
        }))
    }

    /// The object at `key`, or why it cannot be read.
    pub fn lookup(&self, key: &Key) -> Option<Result<Arc<V>, Arc<Undecodable>>> {
        self.decoded(key).map(|decoded| decoded.0)
    }

    /// The object at `key`, if there is one and it can be read.
    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.lookup(key)?.ok()
    }

    /// The keys of the objects that pass `test`. It looks at every object, so it is for rare events.
    pub fn scan(&self, test: impl Fn(&V) -> bool) -> Vec<Key> {
        self.0.store.read().scan(test)
    }

    /// Indexes the objects by the value that `indexer` finds in them. Call it before the manager runs.
    pub fn index(&self, indexer: impl Fn(&V) -> Option<&str> + Send + Sync + 'static) -> Index<V> {
        Index {
            cache: self.clone(),
            position: self.0.store.write().add_index(Box::new(indexer)),
        }
    }

    /// Indexes the objects by the UID of their controller.
    pub fn index_by_controller(&self) -> Index<V> {
        self.index(|object| Some(&object.controller()?.uid))
    }

    /// Indexes the objects by their namespace alone, for [`Index::all`].
    pub fn index_by_namespace(&self) -> Index<V> {
        self.index(|_| Some(""))
    }

    pub(crate) fn decoded(&self, key: &Key) -> Option<Decoded<V>> {
        self.0.store.read().get(key).cloned()
    }

    /// Calls `listener` with the old and the new version of whatever changes.
    pub(crate) fn listen(&self, listener: impl Fn(&Decoded<V>) + Send + Sync + 'static) {
        self.listen_to_both(move |old, new| old.into_iter().chain(new).for_each(&listener));
    }

    /// The same, in one call.
    pub(crate) fn listen_to_both(
        &self,
        listener: impl Fn(Option<&Decoded<V>>, Option<&Decoded<V>>) + Send + Sync + 'static,
    ) {
        self.0.listeners.write().push(Box::new(listener));
    }

    fn change<C: IntoIterator<Item = Change<V>>>(&self, edit: impl FnOnce(&mut Store<V>) -> C) {
        let changes = edit(&mut self.0.store.write());
        let listeners = self.0.listeners.read();
        for Change { old, new } in changes {
            listeners
                .iter()
                .for_each(|listener| listener(old.as_ref(), new.as_ref()));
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
        self.cache
            .0
            .store
            .read()
            .indexed(self.position, &Key::beside(neighbour, value))
    }

    /// The objects with the empty value in the namespace of `neighbour`, in order of name.
    pub fn all(&self, neighbour: &impl Resource) -> Vec<Arc<V>> {
        self.get(neighbour, "")
    }
}

//! The informer cache. Unlike client-go's, it also takes in the replies to the process's own writes.

mod decode;
mod derived;
mod index;
mod key;
mod pod_view;
mod requests;
mod store;
mod watch;

use std::{fmt, sync::Arc};

pub use decode::Undecodable;
pub(crate) use decode::{Decoded, same_resource_as};
pub use derived::Derived;
pub use index::Index;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
pub use key::Key;
use kube::{
    Api, Client, Resource,
    core::{Expression, Selector},
};
use parking_lot::RwLock;
pub(crate) use requests::{AnyCache, Effect, LiveObject};
use serde::de::DeserializeOwned;
use store::{Change, Store};
use tokio::sync::Notify;

/// A type that holds the fields of a kind that a controller reads. It may hold all of them.
pub trait View:
    Resource<DynamicType = (), Scope: Scope>
    + Clone
    + fmt::Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<V> View for V where
    V: Resource<DynamicType = (), Scope: Scope>
        + Clone
        + fmt::Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// Whether a kind is namespaced or cluster-scoped.
pub trait Scope: Sized {
    /// Whether the objects of the kind have a namespace.
    const IS_NAMESPACED: bool;

    /// The API for the objects in `namespace`, or for all objects.
    fn api<K: Resource<DynamicType = (), Scope = Self>>(
        client: Client,
        namespace: Option<&str>,
    ) -> Api<K>;
}

impl Scope for NamespaceResourceScope {
    const IS_NAMESPACED: bool = true;

    fn api<K: Resource<DynamicType = (), Scope = Self>>(
        client: Client,
        namespace: Option<&str>,
    ) -> Api<K> {
        match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }
}

impl Scope for ClusterResourceScope {
    const IS_NAMESPACED: bool = false;

    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: Option<&str>) -> Api<K> {
        Api::all(client)
    }
}

/// Which objects of a kind to cache.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Watch {
    selector: Selector,
    is_optional: bool,
    namespace: Option<String>,
    fields: Option<String>,
}

impl Watch {
    /// Every object.
    pub fn all() -> Self {
        Self::default()
    }

    /// The objects that have the label `key`.
    pub fn labelled(key: &str) -> Self {
        Self {
            selector: Expression::Exists(key.to_owned()).into(),
            ..Self::default()
        }
    }

    /// Leaves out the objects that have the label `key`.
    pub fn without_label(mut self, key: &str) -> Self {
        self.selector
            .extend([Expression::DoesNotExist(key.to_owned())]);
        self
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

    /// Watches `namespace`, if one is given, in place of the namespaces that the process serves.
    pub fn in_namespace(self, namespace: Option<&str>) -> Self {
        Self {
            namespace: namespace.map(str::to_owned),
            ..self
        }
    }

    /// Treats a kind whose CRD is not installed as having no objects, until the CRD is installed.
    pub fn if_installed(self) -> Self {
        Self {
            is_optional: true,
            ..self
        }
    }
}

type Listener<V> = Box<dyn Fn(Option<&Decoded<V>>, Option<&Decoded<V>>) + Send + Sync>;

/// The objects of one kind. No object is older than this process's last write to it.
#[derive(Clone)]
pub struct Cache<V>(Arc<Shared<V>>);

struct Shared<V> {
    client: Client,
    watch: Watch,
    store: RwLock<Store<V>>,
    listeners: RwLock<Vec<Listener<V>>>,
    /// Signals that an object has left the cache.
    removed: Notify,
}

impl<V: View> Cache<V> {
    pub(crate) fn new(client: Client, watch: Watch) -> Self {
        let store = RwLock::new(Store::new());
        Self(Arc::new(Shared {
            client,
            watch,
            store,
            listeners: RwLock::default(),
            removed: Notify::new(),
        }))
    }

    /// The object at `key`, or the reason why it cannot be decoded.
    pub fn lookup(&self, key: &Key) -> Option<Result<Arc<V>, Arc<Undecodable>>> {
        self.decoded(key).map(|decoded| decoded.0)
    }

    /// The object at `key`, if there is one and it can be decoded.
    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.lookup(key)?.ok()
    }

    /// The keys of the objects that pass `predicate`. It looks at every object, so use it for rare events.
    pub fn scan(&self, predicate: impl Fn(&V) -> bool) -> Vec<Key> {
        self.0.store.read().scan(predicate)
    }

    /// Calls `handler` with the old and the new version of each object that changes, before any reconcile
    /// sees the change. An object that cannot be decoded counts as absent.
    ///
    /// Use a handler to maintain in-memory state that `observe` reads.
    pub fn on_change(
        &self,
        handler: impl Fn(Option<&Arc<V>>, Option<&Arc<V>>) + Send + Sync + 'static,
    ) {
        self.listen(move |old, new| {
            let [old, new] = [old, new].map(|version| version?.0.as_ref().ok());
            handler(old, new);
        });
    }

    pub(crate) fn listen(
        &self,
        listener: impl Fn(Option<&Decoded<V>>, Option<&Decoded<V>>) + Send + Sync + 'static,
    ) {
        self.0.listeners.write().push(Box::new(listener));
    }

    pub(crate) fn decoded(&self, key: &Key) -> Option<Decoded<V>> {
        self.0.store.read().get(&key.in_scope_of::<V>()).cloned()
    }

    fn api<K: Resource<DynamicType = (), Scope = V::Scope>>(
        &self,
        namespace: Option<&str>,
    ) -> Api<K> {
        V::Scope::api(self.0.client.clone(), namespace)
    }

    fn change<C: IntoIterator<Item = Change<V>>>(&self, edit: impl FnOnce(&mut Store<V>) -> C) {
        let changes = edit(&mut self.0.store.write());
        let listeners = self.0.listeners.read();
        for Change { old, new } in changes {
            listeners
                .iter()
                .for_each(|listener| listener(old.as_ref(), new.as_ref()));
            if new.is_none() {
                self.0.removed.notify_waiters();
            }
        }
    }
}

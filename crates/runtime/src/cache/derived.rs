//! Values that are worked out once for each version of an object, such as a parsed annotation.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{Cache, Key, View};

/// The value for each version of one object that anything still refers to.
type Versions<V, T> = Vec<(Weak<V>, Arc<T>)>;

/// A value for each object of a [`Cache`]. Use it for what many reconciles read of one object.
pub struct Derived<V, T> {
    derive: fn(&V) -> T,
    versions: Arc<Mutex<HashMap<Key, Versions<V, T>>>>,
}

impl<V, T> Clone for Derived<V, T> {
    fn clone(&self) -> Self {
        Self {
            derive: self.derive,
            versions: self.versions.clone(),
        }
    }
}

impl<V: View, T> Derived<V, T> {
    /// The value for this version of an object. For a version that is not from the cache, each call works it out again.
    pub fn of(&self, object: &Arc<V>) -> Arc<T> {
        let all = self.versions.lock();
        let mut versions = all.get(&Key::of(&**object)).into_iter().flatten();
        match versions.find(|(version, _)| version.as_ptr() == Arc::as_ptr(object)) {
            Some((_, value)) => value.clone(),
            None => Arc::new((self.derive)(object)),
        }
    }
}

impl<V: View> Cache<V> {
    /// Calls `derive` for each version that enters the cache. Handlers run in the order in which they were added, so call
    /// this before adding one that reads the values.
    pub fn derive<T: Send + Sync + 'static>(&self, derive: fn(&V) -> T) -> Derived<V, T> {
        let derived = Derived {
            derive,
            versions: Arc::default(),
        };
        let all = derived.versions.clone();
        self.on_change(move |old, new| match (old, new) {
            (_, Some(new)) => {
                let mut all = all.lock();
                let versions = all.entry(Key::of(&**new)).or_default();
                versions.retain(|(version, _)| version.strong_count() > 0);
                versions.push((Arc::downgrade(new), Arc::new(derive(new))));
            }
            (Some(old), None) => drop(all.lock().remove(&Key::of(&**old))),
            (None, None) => {}
        });
        derived
    }
}

//! The signing keys that were read last from their Secret. The controller signs its calls to each
//! pod's task executor, the program that runs commands in the pod. A pod gets only a public key.

use std::{collections::HashMap, sync::Arc};

use drover_core::{meta::MetaExt, pod::PodView};
use drover_executor::signature::SigningKey;
use drover_runtime::{Cache, Queue, View};
use parking_lot::{Mutex, RwLock};

/// The annotation with the public key that a pod's containers were given. The pod cache does not
/// hold their environment.
pub(crate) const KEY_ANNOTATION: &str = "drover.dev/executor-key";

/// One version of the Secret. The default value has no key, so its public key is empty. An executor
/// that is given an empty key does not start.
#[derive(Default)]
pub(crate) struct Keyring {
    /// The Secret's namespace and name, for messages.
    pub(crate) secret: String,
    /// The public key for new pods.
    pub(crate) current: String,
    pub(super) by_public_key: HashMap<String, SigningKey>,
}

impl Keyring {
    /// The last of `keys` is the current one.
    pub(crate) fn new(secret: String, keys: impl IntoIterator<Item = SigningKey>) -> Self {
        let mut keyring = Self {
            secret,
            ..Self::default()
        };
        for key in keys {
            keyring.current = key.public_key();
            keyring.by_public_key.insert(key.public_key(), key);
        }
        keyring
    }

    pub(crate) fn get(&self, public_key: &str) -> Option<&SigningKey> {
        self.by_public_key.get(public_key)
    }

    /// Whether `pod` was given the key that a new pod would get.
    pub(crate) fn is_current_in(&self, pod: &PodView) -> bool {
        pod.annotation(KEY_ANNOTATION).unwrap_or_default() == self.current
    }

    /// Whether `pod` was given a key, and the controller can still sign for it.
    pub(crate) fn protects(&self, pod: &PodView) -> bool {
        let key = pod.annotation(KEY_ANNOTATION);
        self.is_current_in(pod) || key.is_some_and(|key| self.get(key).is_some())
    }
}

/// The latest [`Keyring`].
#[derive(Clone, Default)]
pub(crate) struct SigningKeys {
    keyring: Arc<RwLock<Arc<Keyring>>>,
    listeners: Arc<Mutex<Vec<Listener>>>,
}

type Listener = Box<dyn Fn() + Send>;

impl SigningKeys {
    pub(crate) fn get(&self) -> Arc<Keyring> {
        self.keyring.read().clone()
    }

    /// Enqueues all `objects` after a key was added or removed.
    pub(crate) fn enqueue_all_on_change<K: View>(&self, queue: Queue, objects: &Cache<K>) {
        let objects = objects.clone();
        self.listeners.lock().push(Box::new(move || {
            for key in objects.scan(|_| true) {
                queue.enqueue(key);
            }
        }));
    }

    /// Returns whether the keys have changed.
    pub(crate) fn replace(&self, new: Keyring) -> bool {
        let old = self.get();
        let is_same = old.current == new.current
            && old.by_public_key.len() == new.by_public_key.len()
            && old.by_public_key.keys().all(|key| new.get(key).is_some());
        if !is_same {
            *self.keyring.write() = Arc::new(new);
            self.listeners.lock().iter().for_each(|listener| listener());
        }
        !is_same
    }
}

//! The keys with which the controller signs its calls to task executors. Pods get only a public key.

mod secret;

use std::{collections::HashMap, sync::Arc};

use clap::Args;
use drover_core::{meta::MetaExt, pod::PodView};
use drover_executor::signature::SigningKey;
use drover_runtime::{Cache, Key, Manager, Queue, View, parse_namespace};
use parking_lot::{Mutex, RwLock};

/// The public key that a pod's containers were given. The pod cache does not hold their environment.
pub(crate) const KEY_ANNOTATION: &str = "drover.dev/executor-key";

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Task executors")]
pub(crate) struct KeyOptions {
    /// The Secret with the keys that sign calls to task executors. It is created if it is missing
    #[arg(long, value_name = "NAME", default_value = "drover-executor-keys")]
    executor_key_secret: String,

    /// That Secret's namespace, in which no tenant may create pods or sandboxes [default: that of the pod or the context]
    #[arg(long, value_name = "NAME", value_parser = parse_namespace)]
    executor_key_namespace: Option<String>,
}

/// One version of the Secret. The default has no key, and an executor does not start with its empty one.
#[derive(Default)]
pub(crate) struct Keyring {
    /// The Secret's namespace and name, for messages.
    pub(crate) secret: String,
    /// The public key for new pods.
    pub(crate) current: String,
    by_public_key: HashMap<String, SigningKey>,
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
        self.is_current_in(pod)
            || pod
                .annotation(KEY_ANNOTATION)
                .is_some_and(|key| self.get(key).is_some())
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
    /// Follows the Secret. No pass starts before it has been read, and the process ends if it cannot be.
    pub(crate) fn watch(manager: &mut Manager, options: &KeyOptions) -> Self {
        let (keys, client) = (Self::default(), manager.client());
        let namespace = options
            .executor_key_namespace
            .as_deref()
            .unwrap_or(client.default_namespace());
        let secret = Key::new(namespace, &options.executor_key_secret);
        let is_dry_run = manager.fence().is_dry_run();
        manager.before_reconciling(secret::follow(client, secret, is_dry_run, keys.clone()));
        keys
    }

    pub(crate) fn get(&self) -> Arc<Keyring> {
        self.keyring.read().clone()
    }

    /// Wakes every one of `objects` after a key was added or removed.
    pub(crate) fn wake_all_on_change<K: View>(&self, queue: &Queue<K>, objects: &Cache<K>) {
        let (queue, objects) = (queue.clone(), objects.clone());
        let wake_all = move || {
            objects
                .scan(|_| true)
                .into_iter()
                .for_each(|key| queue.wake(key))
        };
        self.listeners.lock().push(Box::new(wake_all));
    }

    /// Returns whether the keys are other than before.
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

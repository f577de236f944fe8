//! Watches the objects whose names have made a create fail with `AlreadyExists`. When such an
//! object is gone, the object that planned the create is enqueued.

use std::collections::{HashMap, HashSet};

use tokio::{sync::oneshot, task::JoinSet};

use crate::{
    Key, Queue,
    write::{Caches, WriteTarget},
};

/// An object that no cache holds needs a watch request of its own, so only this many are watched at once.
const UNCACHED_WATCHES: usize = 4;

/// The watches of one object on the names that its creates have found taken.
#[derive(Default)]
pub(super) struct NameWatches(HashMap<WriteTarget, NameWatch>);

struct NameWatch {
    freed: oneshot::Receiver<()>,
    is_cached: bool,
    /// Dropping the set ends the watch.
    _running: JoinSet<()>,
}

impl NameWatches {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Watches the names in `taken` on behalf of `waiter`, and stops watching all others.
    pub(super) fn sync<'a>(
        &mut self,
        taken: impl Iterator<Item = &'a WriteTarget>,
        waiter: &Key,
        caches: &Caches,
        queue: &Queue,
    ) {
        let taken: HashSet<_> = taken.collect();
        self.0.retain(|target, _| taken.contains(target));
        for target in taken {
            let Some(cache) = caches.of(target) else {
                continue;
            };
            let key = target.key(waiter);
            let is_cached = cache.contains(&key);
            let uncached = self.0.values().filter(|watch| !watch.is_cached).count();
            if self.0.contains_key(target) || (!is_cached && uncached >= UNCACHED_WATCHES) {
                continue;
            }
            let (signal, freed) = oneshot::channel();
            let (queue, waiter) = (queue.clone(), waiter.clone());
            let watch = async move {
                // If the watch fails, the create is still retried after its back-off.
                if cache.until_gone(&key).await && signal.send(()).is_ok() {
                    queue.enqueue(waiter);
                }
            };
            self.0.insert(
                target.clone(),
                NameWatch {
                    freed,
                    is_cached,
                    _running: JoinSet::from_iter([watch]),
                },
            );
        }
    }

    /// Returns the names that have become free.
    pub(super) fn take_freed(&mut self) -> Vec<WriteTarget> {
        let freed = self.0.extract_if(|_, watch| watch.freed.try_recv().is_ok());
        freed.map(|(target, _)| target).collect()
    }
}

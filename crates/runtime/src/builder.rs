//! Registers a controller, and says which changes enqueue its objects.

use std::{any::TypeId, num::NonZeroUsize, sync::Arc};

use drover_core::meta::MetaExt;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::{
    Cache, Index, Key, Queue, Task, Tasks, View,
    cache::Decoded,
    metrics::ControllerMetrics,
    tasks::{AnyTasks, TaskMocks},
};

type ObjectFn<K, T> = Box<dyn Fn(&K) -> T + Send + Sync>;

/// The configuration of a controller for the kind `K`, from [`Manager::controller`](crate::Manager::controller).
///
/// A change to an object of kind `K` always enqueues that object.
#[must_use = "a controller runs only after `build`"]
pub struct ControllerBuilder<K> {
    pub(crate) name: &'static str,
    pub(crate) objects: Cache<K>,
    pub(crate) queue: Queue,
    pub(crate) metrics: ControllerMetrics,
    pub(crate) shard: Selector,
    pub(crate) predicate: Option<ObjectFn<K, bool>>,
    pub(crate) lock_name: Option<ObjectFn<K, String>>,
    pub(crate) tasks: Vec<(TypeId, Arc<dyn AnyTasks>)>,
    pub(crate) task_mocks: TaskMocks,
}

impl<K: View> ControllerBuilder<K> {
    /// Reconciles only the objects that pass `predicate`. The other objects are treated as deleted.
    pub fn with_predicate(
        mut self,
        predicate: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.predicate = Some(Box::new(predicate));
        self
    }

    /// Reconciles objects whatever `--watch-label-selector` says, so that every shard acts on all of them.
    pub fn unsharded(mut self) -> Self {
        self.shard = Selector::default();
        self
    }

    /// Overrides `--max-concurrent-reconciles`, if `workers` is given.
    pub fn with_workers(self, workers: Option<NonZeroUsize>) -> Self {
        if let Some(workers) = workers {
            self.queue.set_workers(workers.get());
        }
        self
    }

    /// Never reconciles two objects at once if they have the same namespace and the same `lock_name`.
    pub fn with_lock(mut self, lock_name: impl Fn(&K) -> String + Send + Sync + 'static) -> Self {
        self.lock_name = Some(Box::new(lock_name));
        self
    }

    /// Enqueues an object when one of the `children` that it controls changes.
    pub fn owns<V: View>(self, children: &Cache<V>) -> Self {
        self.owns_if(children, |_, _| true)
    }

    /// Like [`owns`](Self::owns), but an update enqueues only if `predicate` accepts the old and the new
    /// version. A child that is created, deleted or given to another controller always enqueues.
    pub fn owns_if<V: View>(
        self,
        children: &Cache<V>,
        predicate: impl Fn(&V, &V) -> bool + Send + Sync + 'static,
    ) -> Self {
        let queue = self.queue.clone();
        children.listen(move |old, new| {
            if let (Some(Decoded(Ok(old))), Some(Decoded(Ok(new)))) = (old, new)
                && (old.uid_str(), old.controller()) == (new.uid_str(), new.controller())
                && !predicate(old, new)
            {
                return;
            }
            for child in old.into_iter().chain(new) {
                if let Some(owner) = child
                    .controller()
                    .filter(|owner| owner.kind == K::kind(&()))
                {
                    queue.enqueue(Key::in_namespace_of(child, &owner.name).in_scope_of::<K>());
                }
            }
        });
        self
    }

    /// When an object in `cache` changes, enqueues the keys that `mapper` returns for its old version and
    /// for its new version.
    pub fn watches<V: View, I: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<V>,
        mapper: impl Fn(&V) -> I + Send + Sync + 'static,
    ) -> Self {
        self.watches_changes(cache, move |old, new| {
            Vec::from_iter(old.into_iter().chain(new).flat_map(|object| mapper(object)))
        })
    }

    /// Like [`watches`](Self::watches), but `mapper` gets both versions at once, so it can ignore a change.
    pub fn watches_changes<V: View, I: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<V>,
        mapper: impl Fn(Option<&Arc<V>>, Option<&Arc<V>>) -> I + Send + Sync + 'static,
    ) -> Self {
        let queue = self.queue.clone();
        cache.on_change(move |old, new| {
            mapper(old, new)
                .into_iter()
                .for_each(|key| queue.enqueue(key))
        });
        self
    }

    /// When an object in `cache` changes, enqueues the objects that `referrers` lists under its name.
    pub fn watches_referenced<V: View>(self, cache: &Cache<V>, referrers: Index<K>) -> Self {
        let queue = self.queue.clone();
        cache.listen(move |old, new| {
            let Some(changed) = new.or(old) else { return };
            for referrer in referrers.get(changed, changed.name()) {
                queue.enqueue(Key::of(&*referrer));
            }
        });
        self
    }

    /// The work queue, for a source of changes that is not a cache.
    pub fn queue(&self) -> Queue {
        self.queue.clone()
    }

    /// Lets the controller's plans [declare](crate::Plan::run_tasks) tasks of type `T`, and returns the
    /// handle from which `observe` reads their outputs.
    pub fn tasks<T: Task>(&mut self, task: T) -> Arc<Tasks<T>> {
        let tasks = Arc::new(Tasks::new(task, &self.task_mocks, self.queue.clone()));
        self.tasks.push((TypeId::of::<T>(), tasks.clone()));
        tasks
    }

    /// Whether this replica reconciles `object`.
    pub(crate) fn selects(&self, object: &Decoded<K>) -> bool {
        let passes = match (&self.predicate, &object.0) {
            (Some(predicate), Ok(object)) => predicate(object),
            _ => true,
        };
        passes && self.shard.matches(object.labels())
    }
}

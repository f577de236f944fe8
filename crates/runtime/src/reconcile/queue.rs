use std::{collections::HashMap, marker::PhantomData, sync::Arc};

use drover_core::meta::MetaExt;
use futures::channel::mpsc;
use kube::runtime::scheduler::ScheduleRequest;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Cache, Index, Key, View, process::metrics::ControllerMetrics};

pub(super) type Requests = mpsc::UnboundedReceiver<ScheduleRequest<Key>>;

/// Says which changes wake the objects of kind `K`. A change of the object itself always does.
#[derive(Clone)]
pub struct Queue<K> {
    requests: mpsc::UnboundedSender<ScheduleRequest<Key>>,
    /// The objects that are due, and since when. It keeps the channel to one request for each.
    due: Arc<Mutex<HashMap<Key, Instant>>>,
    metrics: ControllerMetrics,
    kind: PhantomData<K>,
}

impl<K: View> Queue<K> {
    pub(super) fn new(objects: &Cache<K>, metrics: ControllerMetrics) -> (Self, Requests) {
        let (requests, receiver) = mpsc::unbounded();
        let queue = Self { requests, due: Arc::default(), metrics, kind: PhantomData };
        let waker = queue.clone();
        objects.listen(move |object| waker.wake(Key::of(object)));
        (queue, receiver)
    }

    /// Wakes an object when one of `children` that it controls changes.
    pub fn wake_controller_of<V: View>(&self, children: &Cache<V>) -> &Self {
        let queue = self.clone();
        children.listen(move |child| {
            if let Some(owner) = child.controller().filter(|owner| owner.kind == K::kind(&())) {
                queue.wake(Key::beside(child, &owner.name));
            }
        });
        self
    }

    /// Wakes the objects that `referrers` lists under the name of one of `referents` that changes.
    pub fn wake_referrers_of<V: View>(&self, referents: &Cache<V>, referrers: Index<K>) -> &Self {
        let queue = self.clone();
        referents.listen(move |referent| {
            referrers.get(referent, referent.name()).iter().for_each(|object| queue.wake(Key::of(&**object)));
        });
        self
    }

    /// Wakes the objects that `concerned` names, for the old and the new version of whatever changes.
    pub fn wake_on<V: View>(
        &self,
        cache: &Cache<V>,
        concerned: impl Fn(&V) -> Vec<Key> + Send + Sync + 'static,
    ) -> &Self {
        let queue = self.clone();
        cache.listen(move |changed| {
            changed.0.iter().flat_map(|view| concerned(view)).for_each(|key| queue.wake(key))
        });
        self
    }

    pub(super) fn wake(&self, key: Key) {
        let now = Instant::now();
        let mut due = self.due.lock();
        if !due.contains_key(&key) {
            due.insert(key.clone(), now);
            self.metrics.depth.inc();
            self.metrics.adds.inc();
            self.wake_at(key, now);
        }
    }

    pub(super) fn wake_at(&self, key: Key, run_at: Instant) {
        // Nobody receives once the controller has stopped, and nobody needs to.
        let _ = self.requests.unbounded_send(ScheduleRequest { message: key, run_at });
    }

    /// Call before a pass reads the cache: a change after this wakes the object again.
    pub(super) fn starting(&self, key: &Key) {
        if let Some(since) = self.due.lock().remove(key) {
            self.metrics.depth.dec();
            self.metrics.queue_duration.observe(since.elapsed().as_secs_f64());
        }
    }
}

use std::{collections::HashMap, marker::PhantomData, sync::Arc};

use drover_core::meta::MetaExt;
use futures::channel::mpsc;
use kube::runtime::scheduler::ScheduleRequest;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Cache, Index, Key, View, process::metrics::ControllerMetrics};

pub(super) type Requests = mpsc::UnboundedReceiver<ScheduleRequest<Key>>;

struct Due {
    since: Instant,
    /// Whether nothing has changed but the object itself.
    by_itself: bool,
}

/// Says which changes wake the objects of kind `K`. A change of the object itself always does.
#[derive(Clone)]
pub struct Queue<K> {
    requests: mpsc::UnboundedSender<ScheduleRequest<Key>>,
    /// The objects that are due. It keeps the channel to one request for each.
    due: Arc<Mutex<HashMap<Key, Due>>>,
    metrics: ControllerMetrics,
    kind: PhantomData<K>,
}

impl<K: View> Queue<K> {
    pub(super) fn new(objects: &Cache<K>, metrics: ControllerMetrics) -> (Self, Requests) {
        let (requests, receiver) = mpsc::unbounded();
        let queue = Self { requests, due: Arc::default(), metrics, kind: PhantomData };
        let waker = queue.clone();
        objects.listen(move |object| waker.enqueue(Key::of(object), true));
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

    /// Wakes the objects that `concerned` names, given the old and the new version of whatever changes.
    pub fn wake_on_difference<V: View>(
        &self,
        cache: &Cache<V>,
        concerned: impl Fn(Option<&Arc<V>>, Option<&Arc<V>>) -> Vec<Key> + Send + Sync + 'static,
    ) -> &Self {
        let queue = self.clone();
        cache.listen_to_both(move |old, new| {
            let [old, new] = [old, new].map(|version| version?.0.as_ref().ok());
            concerned(old, new).into_iter().for_each(|key| queue.wake(key));
        });
        self
    }

    /// Wakes an object, for news from outside the API server.
    pub fn wake(&self, key: Key) {
        self.enqueue(key, false);
    }

    fn enqueue(&self, key: Key, by_itself: bool) {
        let since = Instant::now();
        let mut due = self.due.lock();
        if let Some(already) = due.get_mut(&key) {
            already.by_itself &= by_itself;
            return;
        }
        due.insert(key.clone(), Due { since, by_itself });
        self.metrics.depth.inc();
        self.metrics.adds.inc();
        self.wake_at(key, since);
    }

    pub(super) fn wake_at(&self, key: Key, run_at: Instant) {
        // Nobody receives once the controller has stopped, and nobody needs to.
        let _ = self.requests.unbounded_send(ScheduleRequest { message: key, run_at });
    }

    /// Call before a pass reads the cache: a change after this wakes the object again.
    /// Returns whether it was woken by its own change and no other.
    pub(super) fn starting(&self, key: &Key) -> bool {
        let Some(due) = self.due.lock().remove(key) else { return false };
        self.metrics.depth.dec();
        self.metrics.queue_duration.observe(due.since.elapsed().as_secs_f64());
        due.by_itself
    }
}

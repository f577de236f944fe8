use std::{
    collections::{HashMap, HashSet},
    marker::PhantomData,
    sync::Arc,
};

use drover_core::meta::MetaExt;
use futures::channel::mpsc;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Cache, Index, Key, View, process::metrics::ControllerMetrics};

/// That an object is due.
pub(super) struct News {
    since: Instant,
    /// Whether nothing has changed but the object itself.
    pub(super) by_itself: bool,
}

/// Says which changes wake the objects of kind `K`. A change of the object itself always does.
#[derive(Clone)]
pub struct Queue<K> {
    /// The order of turns. One that comes while its object is running, or is not due, is passed over.
    line: mpsc::UnboundedSender<Key>,
    /// It keeps the line to one turn for each object.
    in_line: Arc<Mutex<HashSet<Key>>>,
    due: Arc<Mutex<HashMap<Key, News>>>,
    metrics: ControllerMetrics,
    kind: PhantomData<K>,
}

impl<K: View> Queue<K> {
    pub(super) fn new(
        objects: &Cache<K>,
        metrics: ControllerMetrics,
    ) -> (Self, mpsc::UnboundedReceiver<Key>) {
        let (line, receiver) = mpsc::unbounded();
        let queue = Self { line, in_line: Arc::default(), due: Arc::default(), metrics, kind: PhantomData };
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
        due.insert(key.clone(), News { since, by_itself });
        self.metrics.depth.inc();
        self.metrics.adds.inc();
        self.line_up(key);
    }

    fn line_up(&self, key: Key) {
        if self.in_line.lock().insert(key.clone()) {
            // Nobody receives once the controller has stopped, and nobody needs to.
            let _ = self.line.unbounded_send(key);
        }
    }

    /// Call for each key that the line gives. Returns whether its object is due.
    pub(super) fn leave_line(&self, key: &Key) -> bool {
        self.in_line.lock().remove(key);
        self.is_due(key)
    }

    /// For an object that may have been passed over.
    pub(super) fn line_up_again(&self, key: &Key) {
        if self.is_due(key) {
            self.line_up(key.clone());
        }
    }

    fn is_due(&self, key: &Key) -> bool {
        self.due.lock().contains_key(key)
    }

    pub(super) fn depth(&self) -> usize {
        self.due.lock().len()
    }

    /// Call before reading the cache: a change after this wakes the object again.
    pub(super) fn take(&self, key: &Key) -> Option<News> {
        let news = self.due.lock().remove(key)?;
        self.metrics.depth.dec();
        self.metrics.queue_duration.observe(news.since.elapsed().as_secs_f64());
        Some(news)
    }

    /// For news that has been seen, but not acted on.
    pub(super) fn put_back(&self, key: &Key, news: Option<News>) {
        news.into_iter().for_each(|news| self.enqueue(key.clone(), news.by_itself));
    }
}

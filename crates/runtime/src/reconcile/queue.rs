use std::{
    collections::{HashMap, HashSet},
    marker::PhantomData,
    sync::Arc,
};

use drover_core::meta::MetaExt;
use futures::{
    Stream,
    channel::mpsc,
    stream::{PollNext, select_with_strategy},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Cache, Index, Key, View, cache::Decoded, process::metrics::ControllerMetrics};

/// One turn in this many is the slow lane's, so that children that keep changing starve no other object.
const TURNS_PER_ROUND: u8 = 4;

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) enum Lane {
    Slow,
    Fast,
}

/// That an object is due.
pub(super) struct News {
    since: Instant,
    /// Whether nothing has changed but the object itself.
    pub(super) by_itself: bool,
    pub(super) lane: Lane,
}

/// Says which changes wake the objects of kind `K`. A change of the object itself always does.
#[derive(Clone)]
pub struct Queue<K> {
    /// The order of turns in each lane. One that comes while its object is running, or is not due, is passed over.
    lines: [mpsc::UnboundedSender<(Lane, Key)>; 2],
    /// It keeps each line to one turn for each object.
    in_line: Arc<Mutex<HashSet<(Lane, Key)>>>,
    due: Arc<Mutex<HashMap<Key, News>>>,
    metrics: ControllerMetrics,
    kind: PhantomData<K>,
}

impl<K: View> Queue<K> {
    pub(super) fn new(
        objects: &Cache<K>,
        metrics: ControllerMetrics,
    ) -> (Self, impl Stream<Item = (Lane, Key)> + use<K>) {
        let [(slow, slow_turns), (fast, fast_turns)] = [mpsc::unbounded(), mpsc::unbounded()];
        let turns = select_with_strategy(slow_turns, fast_turns, |turn: &mut u8| {
            *turn = (*turn + 1) % TURNS_PER_ROUND;
            if *turn == 0 {
                PollNext::Left
            } else {
                PollNext::Right
            }
        });
        let lines = [slow, fast];
        let queue = Self {
            lines,
            in_line: Arc::default(),
            due: Arc::default(),
            metrics,
            kind: PhantomData,
        };
        let waker = queue.clone();
        objects.listen(move |object| waker.enqueue(Key::of(object), true, Lane::Slow));
        (queue, turns)
    }

    /// Wakes an object when one of `children` that it controls changes.
    pub fn wake_controller_of<V: View>(&self, children: &Cache<V>) -> &Self {
        let queue = self.clone();
        children.listen(move |child| {
            Self::controller_of(child)
                .into_iter()
                .for_each(|key| queue.wake(key))
        });
        self
    }

    /// Wakes an object ahead of those that wait, when `state` changes for one of `children` that it controls.
    /// A child that comes or goes does not count: that takes [`Self::wake_controller_of`].
    pub fn hurry_controller_of<V: View, S: PartialEq>(
        &self,
        children: &Cache<V>,
        state: impl Fn(&V) -> S + Send + Sync + 'static,
    ) -> &Self {
        let queue = self.clone();
        children.listen_to_both(move |old, new| {
            let state = |child: &Decoded<V>| child.0.as_deref().ok().map(&state);
            if let Some((old, new)) = old.zip(new)
                && state(old) != state(new)
                && let Some(key) = Self::controller_of(new)
            {
                queue.enqueue(key, false, Lane::Fast);
            }
        });
        self
    }

    fn controller_of<V: View>(child: &Decoded<V>) -> Option<Key> {
        let owner = child
            .controller()
            .filter(|owner| owner.kind == K::kind(&()))?;
        Some(Key::beside(child, &owner.name))
    }

    /// Wakes the objects that `referrers` lists under the name of one of `referents` that changes.
    pub fn wake_referrers_of<V: View>(&self, referents: &Cache<V>, referrers: Index<K>) -> &Self {
        let queue = self.clone();
        referents.listen(move |referent| {
            referrers
                .get(referent, referent.name())
                .iter()
                .for_each(|object| queue.wake(Key::of(&**object)));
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
            changed
                .0
                .iter()
                .flat_map(|view| concerned(view))
                .for_each(|key| queue.wake(key))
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
            concerned(old, new)
                .into_iter()
                .for_each(|key| queue.wake(key));
        });
        self
    }

    /// Wakes an object, for news from outside the API server.
    pub fn wake(&self, key: Key) {
        self.enqueue(key, false, Lane::Slow);
    }

    fn enqueue(&self, key: Key, by_itself: bool, lane: Lane) {
        let since = Instant::now();
        let mut due = self.due.lock();
        if let Some(already) = due.get_mut(&key) {
            already.by_itself &= by_itself;
            if lane == Lane::Fast {
                already.lane = lane;
                self.line_up(lane, key);
            }
            return;
        }
        due.insert(
            key.clone(),
            News {
                since,
                by_itself,
                lane,
            },
        );
        self.metrics.depth.inc();
        self.metrics.adds.inc();
        self.line_up(lane, key);
    }

    fn line_up(&self, lane: Lane, key: Key) {
        if self.in_line.lock().insert((lane, key.clone())) {
            // Nobody receives once the controller has stopped, and nobody needs to.
            let _ = self.lines[lane as usize].unbounded_send((lane, key));
        }
    }

    /// Call for each turn that comes. Returns whether its object is due.
    pub(super) fn leave_line(&self, turn: &(Lane, Key)) -> bool {
        self.in_line.lock().remove(turn);
        self.due.lock().contains_key(&turn.1)
    }

    /// For an object that may have been passed over.
    pub(super) fn line_up_again(&self, key: &Key) {
        if let Some(news) = self.due.lock().get(key) {
            self.line_up(news.lane, key.clone());
        }
    }

    pub(super) fn depth(&self) -> usize {
        self.due.lock().len()
    }

    /// Call before reading the cache: a change after this wakes the object again.
    pub(super) fn take(&self, key: &Key) -> Option<News> {
        let news = self.due.lock().remove(key)?;
        self.metrics.depth.dec();
        self.metrics
            .queue_duration
            .observe(news.since.elapsed().as_secs_f64());
        Some(news)
    }

    /// For news that has been seen, but not acted on.
    pub(super) fn put_back(&self, key: &Key, news: Option<News>) {
        news.into_iter()
            .for_each(|news| self.enqueue(key.clone(), news.by_itself, news.lane));
    }
}

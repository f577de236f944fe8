//! Shares the workers fairly between namespaces, by fair queuing: each namespace has queues of its own, and
//! the queues take turns.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use super::{Priority, Request};
use crate::Key;

/// Of this many requests from one queue, one has low priority, so that low priority never starves.
const LOW_PRIORITY_SHARE: u8 = 4;

/// Each namespace has two queues: one for its failing objects, and one for the others.
#[derive(Clone, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct QueueId {
    pub(super) namespace: Arc<str>,
    pub(super) is_failing: bool,
}

#[derive(Default)]
struct NamespaceQueue {
    /// The waiting objects by the sequence number of their request, with one map for each [`Priority`].
    waiting: [BTreeMap<u64, Key>; 2],
    running: usize,
    pops: u8,
}

impl NamespaceQueue {
    fn is_empty(&self) -> bool {
        self.waiting.iter().all(BTreeMap::is_empty)
    }

    fn pop(&mut self) -> Option<Key> {
        self.pops = (self.pops + 1) % LOW_PRIORITY_SHARE;
        let [low, high] = &mut self.waiting;
        let [first, second] = if self.pops == 0 {
            [low, high]
        } else {
            [high, low]
        };
        Some(first.pop_first().or_else(|| second.pop_first())?.1)
    }
}

/// The requests that are ready to run. The queues are served in round-robin order.
pub(super) struct FairQueues {
    queues: BTreeMap<QueueId, NamespaceQueue>,
    last_served: QueueId,
    workers: usize,
    running: usize,
    running_failing: usize,
}

impl FairQueues {
    pub(super) fn new(workers: usize) -> Self {
        Self {
            queues: BTreeMap::new(),
            last_served: QueueId::default(),
            workers,
            running: 0,
            running_failing: 0,
        }
    }

    pub(super) fn set_workers(&mut self, workers: usize) {
        self.workers = workers;
    }

    pub(super) fn insert(&mut self, id: QueueId, key: Key, request: &Request) {
        let queue = self.queues.entry(id).or_default();
        queue.waiting[Priority::Low as usize].remove(&request.sequence);
        queue.waiting[request.priority as usize].insert(request.sequence, key);
    }

    /// Takes the next request that may run, and occupies a worker until [`release`](Self::release).
    pub(super) fn pop(&mut self) -> Option<(QueueId, Key)> {
        let free = self
            .workers
            .checked_sub(self.running)
            .filter(|free| *free > 0)?;
        let later = self.queues.range((Excluded(&self.last_served), Unbounded));
        let mut queues = later.chain(self.queues.range(..=&self.last_served));
        let (id, _) =
            queues.find(|(id, queue)| !queue.is_empty() && free > self.reserved(id, queue))?;
        let id = id.clone();
        let queue = self.queues.get_mut(&id)?;
        let key = queue.pop()?;
        queue.running += 1;
        self.running += 1;
        self.running_failing += usize::from(id.is_failing);
        self.last_served = id.clone();
        Some((id, key))
    }

    pub(super) fn release(&mut self, id: &QueueId) {
        let Some(queue) = self.queues.get_mut(id) else {
            return;
        };
        queue.running -= 1;
        self.running -= 1;
        self.running_failing -= usize::from(id.is_failing);
        if queue.running == 0 && queue.is_empty() {
            self.queues.remove(id);
        }
    }

    /// How many workers `queue` must leave free for other queues. A request can hang for as long as
    /// an admission webhook does, so the last workers go only to a queue that has no reconcile
    /// running, and whose objects are not failing.
    fn reserved(&self, id: &QueueId, queue: &NamespaceQueue) -> usize {
        let share = match (queue.running > 0, id.is_failing) {
            (false, false) => return 0,
            // Failing objects always get one worker, or a lasting load would starve them.
            (false, true) if self.running_failing == 0 => return 0,
            (false, true) => 8,
            (true, false) => 4,
            (true, true) => 2,
        };
        self.workers.div_ceil(share).min(self.workers - 1)
    }
}

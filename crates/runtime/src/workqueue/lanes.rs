//! Shares the workers fairly between namespaces.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use super::{Priority, Request};
use crate::Key;

/// Of this many requests from one lane, one has low priority, so that low priority never starves.
const LOW_PRIORITY_SHARE: u8 = 4;

/// Each namespace has two lanes: one for its failing objects, and one for the others.
#[derive(Clone, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct LaneId {
    pub(super) namespace: Arc<str>,
    pub(super) is_failing: bool,
}

#[derive(Default)]
struct Lane {
    /// The waiting objects by the sequence number of their request, with one map for each [`Priority`].
    waiting: [BTreeMap<u64, Key>; 2],
    running: usize,
    pops: u8,
}

impl Lane {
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

/// The requests that are ready to run. The lanes are served in round-robin order.
pub(super) struct Lanes {
    lanes: BTreeMap<LaneId, Lane>,
    last_served: LaneId,
    workers: usize,
    running: usize,
    running_failing: usize,
}

impl Lanes {
    pub(super) fn new(workers: usize) -> Self {
        Self {
            lanes: BTreeMap::new(),
            last_served: LaneId::default(),
            workers,
            running: 0,
            running_failing: 0,
        }
    }

    pub(super) fn set_workers(&mut self, workers: usize) {
        self.workers = workers;
    }

    pub(super) fn insert(&mut self, id: LaneId, key: Key, request: &Request) {
        let lane = self.lanes.entry(id).or_default();
        lane.waiting[Priority::Low as usize].remove(&request.sequence);
        lane.waiting[request.priority as usize].insert(request.sequence, key);
    }

    /// Takes the next request that may run, and occupies a worker until [`release`](Self::release).
    pub(super) fn pop(&mut self) -> Option<(LaneId, Key)> {
        let free = self
            .workers
            .checked_sub(self.running)
            .filter(|free| *free > 0)?;
        let later = self.lanes.range((Excluded(&self.last_served), Unbounded));
        let mut lanes = later.chain(self.lanes.range(..=&self.last_served));
        let (id, _) =
            lanes.find(|(id, lane)| !lane.is_empty() && free > self.reserved(id, lane))?;
        let id = id.clone();
        let lane = self.lanes.get_mut(&id)?;
        let key = lane.pop()?;
        lane.running += 1;
        self.running += 1;
        self.running_failing += usize::from(id.is_failing);
        self.last_served = id.clone();
        Some((id, key))
    }

    pub(super) fn release(&mut self, id: &LaneId) {
        let Some(lane) = self.lanes.get_mut(id) else {
            return;
        };
        lane.running -= 1;
        self.running -= 1;
        self.running_failing -= usize::from(id.is_failing);
        if lane.running == 0 && lane.is_empty() {
            self.lanes.remove(id);
        }
    }

    /// How many workers `lane` must leave free for other lanes. A request can hang for as long as an
    /// admission webhook does, so the last workers go only to a lane that has none, and whose objects are
    /// not failing.
    fn reserved(&self, id: &LaneId, lane: &Lane) -> usize {
        let share = match (lane.running > 0, id.is_failing) {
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

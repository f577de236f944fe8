//! The times at which objects are to be requeued.

use std::collections::{BTreeSet, HashMap};

use tokio::time::Instant;

use crate::Key;

/// Holds at most one time for each object.
#[derive(Default)]
pub(super) struct DelayQueue {
    by_key: HashMap<Key, Instant>,
    by_time: BTreeSet<(Instant, Key)>,
}

impl DelayQueue {
    pub(super) fn set(&mut self, key: &Key, time: Option<Instant>) {
        if let Some(old) = self.by_key.remove(key) {
            self.by_time.remove(&(old, key.clone()));
        }
        if let Some(time) = time {
            self.by_key.insert(key.clone(), time);
            self.by_time.insert((time, key.clone()));
        }
    }

    pub(super) fn earliest(&self) -> Option<Instant> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Key> {
        let (_, key) = self
            .by_time
            .first()
            .filter(|(time, _)| *time <= now)?
            .clone();
        self.set(&key, None);
        Some(key)
    }
}

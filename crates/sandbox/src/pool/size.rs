//! How many pods a pool is to have.

use drover_runtime::spec::IntOrPercent;

use crate::api::Capacity;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Census {
    pub(super) held: usize,
    /// Nobody's. Pods that are starting count, so that those made for a waiter are not made again.
    pub(super) idle: usize,
    /// Those of the idle that are not ready.
    pub(super) unready: usize,
    /// They take up room, and do not count as idle: pods on their way out, and replacements beside their old pod.
    pub(super) leaving: usize,
    /// What the waiting sandboxes lack.
    pub(super) shortfall: usize,
}

fn bound(count: i32) -> usize {
    count.try_into().unwrap_or(0)
}

impl Census {
    /// Within its bounds the buffer is left alone, so that not every grant costs a pod.
    pub(super) fn target(&self, capacity: &Capacity) -> usize {
        let (least, most) = (bound(capacity.buffer_min), bound(capacity.buffer_max));
        let buffer = self
            .idle
            .checked_sub(self.shortfall)
            .filter(|spare| (least..=most).contains(spare));
        let wanted = self.held + self.shortfall + buffer.unwrap_or(least.midpoint(most));
        wanted
            .max(bound(capacity.pool_min))
            .min(bound(capacity.pool_max))
    }

    pub(super) fn size(&self) -> usize {
        self.held + self.idle
    }

    /// How many more pods `poolMax` allows.
    pub(super) fn room(&self, capacity: &Capacity) -> usize {
        bound(capacity.pool_max).saturating_sub(self.size() + self.leaving)
    }

    /// How many pods to create now, on the way to `target`.
    pub(super) fn growth(&self, target: usize, capacity: &Capacity, pace: IntOrPercent) -> usize {
        let room = self.room(capacity);
        target
            .saturating_sub(self.size())
            .min(room)
            .min(pace.of(target).max(1).saturating_sub(self.unready))
    }

    /// How many idle pods are too many. While a sandbox waits, only those beyond `poolMax` are.
    pub(super) fn surplus(&self, capacity: &Capacity) -> usize {
        let limit = if self.shortfall > 0 {
            bound(capacity.pool_max)
        } else {
            self.target(capacity)
        };
        self.size().saturating_sub(limit).min(self.idle)
    }
}

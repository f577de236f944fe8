//! Computes how many pods a pool should have.

use drover_api::sandbox::Capacity;
use drover_runtime::spec::IntOrPercent;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PodCounts {
    pub(super) held: usize,
    /// The pods that have no holder. Starting pods count, so that a pod for a waiting sandbox is
    /// not created twice.
    pub(super) idle: usize,
    /// The idle pods that are not ready.
    pub(super) unready: usize,
    /// The pods that count against `poolMax` but not as idle: pods that are being deleted, and
    /// replacements whose old pod still exists.
    pub(super) leaving: usize,
    /// The number of pods that the waiting sandboxes lack.
    pub(super) shortfall: usize,
}

fn bound(count: i32) -> usize {
    count.try_into().unwrap_or(0)
}

impl PodCounts {
    /// The number of pods to aim for. A buffer within its bounds is left alone, so that not every
    /// grant creates a pod.
    pub(super) fn target(&self, capacity: &Capacity) -> usize {
        let (min, max) = (bound(capacity.buffer_min), bound(capacity.buffer_max));
        let buffer = self
            .idle
            .checked_sub(self.shortfall)
            .filter(|spare| (min..=max).contains(spare));
        let wanted = self.held + self.shortfall + buffer.unwrap_or(min.midpoint(max));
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
    pub(super) fn growth(&self, target: usize, capacity: &Capacity, limit: IntOrPercent) -> usize {
        let room = self.room(capacity);
        target
            .saturating_sub(self.size())
            .min(room)
            .min(limit.of(target).max(1).saturating_sub(self.unready))
    }

    /// How many idle pods are too many. While a sandbox waits, only the pods beyond `poolMax` are
    /// too many.
    pub(super) fn surplus(&self, capacity: &Capacity) -> usize {
        let limit = if self.shortfall > 0 {
            bound(capacity.pool_max)
        } else {
            self.target(capacity)
        };
        self.size().saturating_sub(limit).min(self.idle)
    }
}

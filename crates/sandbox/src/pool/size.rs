//! Computes how many pods a pool should have. The pool's buffer is its idle pods, less those that
//! waiting sandboxes are about to take.

use drover_api::sandbox::Capacity;
use drover_runtime::spec::IntOrPercent;

#[derive(Clone, Copy, Debug)]
pub(super) struct PodCounts {
    pub(super) capacity: Capacity,
    /// The pods that are assigned to sandboxes.
    pub(super) held: usize,
    /// The pods that no sandbox holds. Starting pods count, so that a pod for a waiting sandbox is
    /// not created twice.
    pub(super) idle: usize,
    /// The idle pods that are not ready.
    pub(super) unready: usize,
    /// The pods that count against `poolMax`, but neither as held nor as idle: pods that are being
    /// deleted, and replacements whose old pod still exists.
    pub(super) extra: usize,
    /// The terminating pods that no sandbox holds. They are part of `extra`.
    pub(super) terminating_idle: usize,
    /// The number of pods that the waiting sandboxes lack.
    pub(super) shortfall: usize,
}

/// A field of the capacity as a count. A negative value counts as 0.
pub(super) fn bound(field: i32) -> usize {
    field.try_into().unwrap_or(0)
}

impl PodCounts {
    /// The desired number of pods. A buffer within its bounds is left alone, so that a pod is not
    /// created each time a sandbox takes one.
    pub(super) fn target(&self) -> usize {
        let capacity = self.capacity;
        let (min, max) = (bound(capacity.buffer_min), bound(capacity.buffer_max));
        let buffer = match self.idle.checked_sub(self.shortfall) {
            Some(buffer) if (min..=max).contains(&buffer) => buffer,
            _ => min.midpoint(max),
        };
        let wanted = (self.held + self.shortfall + buffer).max(bound(capacity.pool_min));
        wanted.min(bound(capacity.pool_max))
    }

    pub(super) fn size(&self) -> usize {
        self.held + self.idle
    }

    /// How many more pods `poolMax` allows.
    pub(super) fn room(&self) -> usize {
        bound(self.capacity.pool_max).saturating_sub(self.size() + self.extra)
    }

    /// How many pods to create now, on the way to `target`.
    pub(super) fn growth(&self, target: usize, max_unready: IntOrPercent) -> usize {
        let missing = target.saturating_sub(self.size());
        let allowed = max_unready.of(target).max(1).saturating_sub(self.unready);
        missing.min(self.room()).min(allowed)
    }

    /// How many idle pods are too many. While a sandbox waits, only the pods beyond `poolMax` are
    /// too many.
    pub(super) fn surplus(&self) -> usize {
        let limit = match self.shortfall {
            0 => self.target(),
            _ => bound(self.capacity.pool_max),
        };
        self.size().saturating_sub(limit).min(self.idle)
    }
}

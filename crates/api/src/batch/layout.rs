//! Maps the items of an array to its jobs.

use std::ops::Range;

use super::{Array, ArrayStatus, MAX_ITEMS};
use crate::index_set::IndexSet;

/// How an array's items are grouped into jobs. A job is named after the index of its first item.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The number of items.
    pub items: u32,
    /// The number of items in each job but the last. It is at least 1.
    pub items_per_job: u32,
}

impl Layout {
    /// An array has no items until its status has their number.
    pub fn of(array: &Array, status: &ArrayStatus) -> Self {
        Self {
            items: status
                .items
                .unwrap_or(0)
                .max(0)
                .cast_unsigned()
                .min(MAX_ITEMS),
            items_per_job: array.items_per_job.unwrap_or(1).max(1).cast_unsigned(),
        }
    }

    /// The items of the job called `name`. The range is empty if the array has no such job.
    pub fn items_of(self, name: &str) -> Range<u32> {
        let first = name
            .parse::<u32>()
            .ok()
            .filter(|first| first % self.items_per_job == 0);
        first.map_or(0..0, |first| {
            self.whole_jobs(first..first.saturating_add(1))
        })
    }

    /// Widens `range` to whole jobs, and cuts it at the end of the array.
    pub fn whole_jobs(self, range: Range<u32>) -> Range<u32> {
        let [start, end] = [range.start, range.end].map(|index| index.min(self.items));
        if start == end {
            return 0..0;
        }
        let end = end.next_multiple_of(self.items_per_job).min(self.items);
        start - start % self.items_per_job..end
    }

    /// The first index of each job in `set`, which holds whole jobs.
    pub fn jobs_in(self, set: &IndexSet) -> impl Iterator<Item = u32> {
        let step = self.items_per_job as usize;
        set.ranges().flat_map(move |range| range.step_by(step))
    }
}

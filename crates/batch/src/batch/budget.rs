//! Keeps a batch, with its status, small enough for etcd.
//!
//! The status has an *entry* in `jobStatuses` for each item of `spec.jobs`, and each entry has an *attempt* in
//! `podStatuses` for each pod. An entry is the only lasting record that its job has run. Shrinking the status
//! therefore never removes the name, the phase or the `restart` value of a job that has started, nor anything
//! that a later decision reads.

use drover_api::{
    batch::{Array, JobPhase, JobStatus, MAX_ITEMS, RadixBatch},
    index_set::IndexSet,
};
use drover_core::{conditions::Cause, text::shorten};
use drover_runtime::spec::{self, OBJECT_SIZE_LIMIT};
use serde::Serialize;

use crate::{model::pod::is_unfinished, reasons::is_disruption};

/// The most bytes in a message of the status.
pub(super) const MESSAGE_LIMIT: usize = 400;
/// With this limit on its entries, a status stays under 512 KiB however small the spec is.
const ENTRIES_LIMIT: usize = 500 * 1024;
/// The room for the conditions, the counts and the other fields outside the entries.
const SUMMARY_BYTES: usize = 6 * 1024;
/// The room for the smallest entry, without its name and its `restart` value.
const SMALLEST_ENTRY_BYTES: usize = 64;
/// The additional room for a running job. Its entry has times, and may have an attempt.
const RUNNING_ENTRY_BYTES: usize = 768;

/// The steps by which entries shrink, in order.
const SHRINK_STEPS: [fn(&mut JobStatus); 8] = [
    |entry| {
        keep_latest_attempts(entry, 10);
        shorten_messages(entry, MESSAGE_LIMIT);
    },
    |entry| shorten_messages(entry, 100),
    |entry| keep_latest_attempts(entry, 3),
    |entry| keep_latest_attempts(entry, 1),
    remove_unneeded_attempts,
    |entry| shorten_messages(entry, 0),
    |entry| {
        if entry.phase.is_done() {
            (entry.creation_time, entry.start_time, entry.end_time) = (None, None, None);
        }
    },
    |entry| {
        if entry.phase.is_done() {
            (entry.reason, entry.failed) = (String::new(), 0);
        }
    },
];

/// How much room a batch has for its status.
pub(super) struct StatusBudget {
    /// The size of the batch without the entries of its status.
    base_bytes: usize,
    /// The size of the entries once they are shrunk as far as possible, while no job is running.
    smallest_entries_bytes: usize,
    is_array: bool,
}

impl StatusBudget {
    pub(super) fn of(batch: &RadixBatch) -> Self {
        let entries = batch.spec.jobs.iter();
        Self {
            base_bytes: stored_size(&(&batch.metadata, &batch.spec))
                + SUMMARY_BYTES
                + batch.spec.array.as_ref().map_or(0, array_status_bytes),
            smallest_entries_bytes: entries
                .map(|job| SMALLEST_ENTRY_BYTES + job.name.len() + job.restart.len())
                .sum(),
            is_array: batch.spec.array.is_some(),
        }
    }

    /// Fails if even the smallest status has no room for the results of all jobs.
    pub(super) fn check(&self) -> Result<(), Cause> {
        let what = "the size in bytes of the batch with its smallest status";
        let size = self.base_bytes + self.smallest_entries_bytes;
        spec::within(what, size, OBJECT_SIZE_LIMIT).map(drop)
    }

    /// How many running jobs the status has room for. The limit leaves a margin, so one job always fits.
    pub(super) fn max_running_jobs(&self) -> usize {
        1 + self.room().saturating_sub(self.smallest_entries_bytes) / RUNNING_ENTRY_BYTES
    }

    fn room(&self) -> usize {
        OBJECT_SIZE_LIMIT.saturating_sub(self.base_bytes)
    }

    /// Shrinks `entries` until they fit, or as far as is safe.
    pub(super) fn fit(&self, entries: &mut Vec<JobStatus>) {
        for step in SHRINK_STEPS {
            entries.iter_mut().for_each(step);
            if stored_size(entries) <= self.room().min(ENTRIES_LIMIT) {
                return;
            }
        }
        // A job that has never had a Job is treated the same with or without an entry, except in an array. There,
        // a missing entry means a success.
        if self.check().is_err() && !self.is_array {
            entries.retain(|entry| {
                entry.phase != JobPhase::Waiting
                    || entry.creation_time.is_some()
                    || !entry.restart.is_empty()
            });
        }
    }
}

/// The most that `status.array` can take: three sets of indexes, the sources and the causes of failures.
fn array_status_bytes(array: &Array) -> usize {
    let items = array.count.map_or(MAX_ITEMS, i32::cast_unsigned);
    3 * IndexSet::max_stored_size(items) + 64 * array.items_from.len() + 4096
}

fn keep_latest_attempts(entry: &mut JobStatus, count: usize) {
    let excess = entry.pod_statuses.len().saturating_sub(count);
    entry.pod_statuses.drain(..excess);
}

fn shorten_messages(entry: &mut JobStatus, limit: usize) {
    let of_attempts = entry
        .pod_statuses
        .iter_mut()
        .map(|attempt| &mut attempt.message);
    for message in of_attempts.chain([&mut entry.message]) {
        if message.len() > limit {
            *message = shorten(message, limit);
        }
    }
}

/// An unfinished job keeps its last attempt, which records how a pod has ended and that earlier
/// pods were seen. The exception is a first attempt that is unfinished and not disrupted, because
/// such an attempt can be rebuilt from its pod.
fn remove_unneeded_attempts(entry: &mut JobStatus) {
    let is_done = entry.phase.is_done();
    entry.pod_statuses.retain(|attempt| {
        !is_done
            && (attempt.pod_index > 0 || !is_unfinished(attempt) || is_disruption(&attempt.reason))
    });
}

/// The size of `value` in the JSON that the API server stores, which escapes `<`, `>` and `&` in six bytes.
fn stored_size(value: &impl Serialize) -> usize {
    let json = serde_json::to_string(value).unwrap_or_default();
    let escapes = ['<', '>', '&'].map(|escaped| json.matches(escaped).count());
    json.len() + 5 * escapes.iter().sum::<usize>()
}

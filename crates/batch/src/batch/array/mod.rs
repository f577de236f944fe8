//! Arrays: batches whose jobs are made from a numbered list of up to a million items.
//!
//! The rest of the reconciler sees an array as a short list of jobs, its *open* jobs: those that have an entry in
//! `status.jobStatuses` or a Job, and the next few that wait. A job is named after the index of its first item.
//! When it finishes, [`progress`] records its result in the sets of `status.array` and removes its entry, and its
//! Job is then deleted like that of any job which has left the list.
//!
//! An item only starts to wait again when a request is applied, which raises `status.array.lastRequest`. That
//! number is the `restart` value of the jobs that are opened afterwards, so it tells their Jobs from earlier ones.

pub(super) mod items;
pub(super) mod progress;
pub(super) mod sources;

use std::{
    collections::{BTreeMap, HashSet},
    sync::LazyLock,
};

use drover_api::batch::{
    Array, ArrayStatus, BATCH_UID_ANNOTATION, BatchJob, JOB_LABEL, Layout, RUN_ANNOTATION,
    RadixBatch, RadixBatchStatus,
};
use drover_core::meta::MetaExt;

use super::{holds, observe::RelatedObjects};

pub(super) fn status_of(status: &RadixBatchStatus) -> &ArrayStatus {
    static EMPTY: LazyLock<ArrayStatus> = LazyLock::new(ArrayStatus::default);
    status.array.as_ref().unwrap_or(&EMPTY)
}

/// The open jobs of `array`, in order. Up to `max_parallel` of them have no finished Job, beside those of a trial.
pub(super) fn open_jobs(
    batch: &RadixBatch,
    array: &Array,
    previous: &RadixBatchStatus,
    related: &RelatedObjects,
    max_parallel: usize,
) -> Vec<BatchJob> {
    let status = status_of(previous);
    let (layout, waiting) = (Layout::of(array, status), status.waiting());
    let run = match status.last_request {
        0 => String::new(),
        request => request.to_string(),
    };
    let index_of = |name: Option<&str>| layout.items_of(name?).next();

    // The run of each open job, by its first index.
    let mut open = BTreeMap::<u32, &str>::new();
    let mut finished = HashSet::new();
    for entry in &previous.job_statuses {
        if let Some(index) = index_of(Some(&entry.name)) {
            open.insert(index, &entry.restart);
            finished.extend(entry.phase.is_done().then_some(index));
        }
    }
    let with_result = finished.len();

    // A waiting job with a Job or a pod of this run has started since the status was stored.
    let mut has_earlier_job = HashSet::new();
    for job in &related.jobs {
        let Some(index) = index_of(job.label(JOB_LABEL)) else {
            continue;
        };
        if waiting.contains(index) && job.annotation(RUN_ANNOTATION) == Some(&run) {
            open.insert(index, &run);
        } else if waiting.contains(index) {
            has_earlier_job.insert(index);
        }
        if job.is_finished() && open.contains_key(&index) {
            finished.insert(index);
        }
    }
    for pod in &related.pods {
        let is_of_run = pod.annotation(BATCH_UID_ANNOTATION) == Some(batch.uid_str())
            && pod.annotation(RUN_ANNOTATION) == Some(&run);
        let index = index_of(pod.label(JOB_LABEL)).filter(|it| is_of_run && waiting.contains(*it));
        open.extend(index.map(|index| (index, &*run)));
    }

    // This function only chooses the jobs that may start next, and `Starts` decides whether they do. The second
    // limit keeps the status small while the results of finished Jobs cannot be stored.
    let free_slots = max_parallel.saturating_sub(open.len() - finished.len());
    let room = (2 * max_parallel).saturating_sub(open.len() - with_result);
    let is_next = |index: &u32| !open.contains_key(index) && !has_earlier_job.contains(index);
    let mut next: Vec<_> = layout
        .jobs_in(&waiting)
        .filter(is_next)
        .take(free_slots.min(room))
        .collect();
    // The jobs that wait for a trial may fill all slots, and must not keep its own jobs from running again.
    let trial_size = holds::trial_size(batch, previous).unwrap_or(0);
    let is_in_trial = |index: &u32| ((index / layout.items_per_job) as usize) < trial_size;
    next.extend(
        layout
            .jobs_in(&waiting)
            .take_while(is_in_trial)
            .filter(is_next),
    );
    open.extend(next.into_iter().map(|index| (index, &*run)));

    let job = |(index, run): (u32, &str)| BatchJob {
        name: index.to_string(),
        restart: run.to_owned(),
        stop: status.stopped.contains(index).then_some(true),
        ..BatchJob::default()
    };
    open.into_iter().map(job).collect()
}

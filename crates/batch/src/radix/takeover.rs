//! Reads the statuses that Drover has not written itself.
//!
//! Radix is the application platform that the RadixBatch API comes from. Drover can replace Radix's own
//! operator while batches run, and Radix's backups restore a status as an annotation.
//!
//! A *run* is a job's execution for one value of its `restart` field. An *entry* is the job's item in
//! `status.jobStatuses`, and an *attempt* is the entry's record of one pod.

use drover_api::batch::{
    JobPhase, JobStatus, PodStatus, RESTORED_STATUS_ANNOTATION, RUN_ANNOTATION, RadixBatch,
    RadixBatchStatus,
};
use drover_core::{conditions::Cause, job::JobView, meta::MetaExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::reasons;

/// Whether Radix's operator created `job` after `time`. Such a Job has no run annotation, so only its age
/// distinguishes it from the Job of the previous run.
fn was_created_by_radix_after(job: &JobView, time: Option<&Time>) -> bool {
    job.annotation(RUN_ANNOTATION).is_none()
        && time.is_some()
        && time < job.metadata.creation_timestamp.as_ref()
}

/// Whether `entry` holds the result of the run before `job`. At a restart, Radix's operator can copy the
/// result of the Job that it has just replaced, and that result must not end the new run.
pub(crate) fn is_result_of_previous_run(entry: &JobStatus, job: &JobView) -> bool {
    matches!(entry.phase, JobPhase::Succeeded | JobPhase::Failed)
        && !entry.restart.is_empty()
        && was_created_by_radix_after(job, entry.creation_time.as_ref())
}

/// Removes the attempts of the run before `job`, and renumbers the rest. After a restart, Radix's operator
/// lists the pods of the previous run for as long as they exist. `own_pods` are the names of the Job's pods.
pub(crate) fn remove_attempts_of_previous_run(
    attempts: &mut Vec<PodStatus>,
    job: &JobView,
    own_pods: &[&str],
) {
    let count = attempts.len();
    attempts.retain(|attempt| {
        !was_created_by_radix_after(job, attempt.creation_time.as_ref())
            || own_pods.contains(&&*attempt.name)
    });
    if attempts.len() < count {
        for (attempt, index) in attempts.iter_mut().zip(0..) {
            attempt.pod_index = index;
        }
    }
}

/// The status that a Velero backup has saved in an annotation, as long as the batch has none of its own.
pub(crate) fn restored_status(batch: &RadixBatch) -> Result<Option<RadixBatchStatus>, Cause> {
    let annotation = batch.annotation(RESTORED_STATUS_ANNOTATION);
    let json = annotation.unwrap_or_default();
    // The CRD's default status has an `observedGeneration`, and nothing else.
    let is_blank = |status: &RadixBatchStatus| {
        let blank = RadixBatchStatus {
            observed_generation: status.observed_generation,
            ..Default::default()
        };
        *status == blank
    };
    if json.is_empty() || !batch.status.as_ref().is_none_or(is_blank) {
        return Ok(None);
    }
    serde_json::from_str(json).map(Some).map_err(|error| {
        let message = format!(
            "the annotation {RESTORED_STATUS_ANNOTATION} is not a status ({error}); \
             no job starts until it is corrected or removed"
        );
        Cause::new(reasons::INVALID_RESTORED_STATUS, message)
    })
}

/// Whether two statuses are equal in the fields that Radix's CRD stores, apart from `reconciled`.
pub(crate) fn is_equal_under_radix_crd(a: &RadixBatchStatus, b: &RadixBatchStatus) -> bool {
    a.observed_generation == b.observed_generation
        && a.condition == b.condition
        && a.job_statuses == b.job_statuses
        && a.reconcile_status == b.reconcile_status
        && a.message == b.message
}

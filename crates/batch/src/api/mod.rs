//! RadixBatch of `radix.equinor.com/v1`. Doc comments here are the CRD's descriptions.

mod spec;
mod status;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use spec::*;
pub use status::*;

/// The label that gives the batch of a Job or a pod.
pub const BATCH_LABEL: &str = "radix-batch-name";
/// The label that gives the entry of `spec.jobs` that a Job or a pod runs.
pub const JOB_LABEL: &str = "radix-batch-job-name";
/// The label that gives a Radix application.
pub const APP_LABEL: &str = "radix-app";
/// The annotation that gives the value of `restart` that a Job answers.
pub const RUN_ANNOTATION: &str = "drover.dev/restart";
/// The annotation that holds the JSON of a status which a backup could not restore.
pub const RESTORED_STATUS_ANNOTATION: &str = "equinor.com/velero-restored-status";

/// The CRDs that the controller serves.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![drover_runtime::schema::crd::<RadixBatch>()]
}

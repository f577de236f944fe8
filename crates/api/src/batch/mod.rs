//! RadixBatch of `radix.equinor.com/v1`, an API from Equinor's Radix platform. Doc comments here are the
//! CRD's descriptions.

mod array;
mod item;
mod layout;
mod policy;
mod spec;
mod status;

pub use array::*;
pub use item::*;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, ValidationRule,
};
pub use layout::*;
pub use policy::*;
pub use spec::*;
pub use status::*;

/// The label that names the batch of a Job or a pod.
pub const BATCH_LABEL: &str = "radix-batch-name";
/// The label that names the item of `spec.jobs` that a Job or a pod runs.
pub const JOB_LABEL: &str = "radix-batch-job-name";
/// The label that names an application on Radix, the platform that this API comes from.
pub const APP_LABEL: &str = "radix-app";
/// The annotation that holds the value of `restart` for which a Job or a pod was created.
pub const RUN_ANNOTATION: &str = "drover.dev/restart";
/// The annotation that holds the UID of a pod's batch.
pub const BATCH_UID_ANNOTATION: &str = "drover.dev/batch-uid";
/// The annotation of a Job that replaces one whose pod was ended from outside, as by an eviction. It holds
/// the number of pods that had failed before.
pub const EARLIER_FAILURES_ANNOTATION: &str = "drover.dev/earlier-failures";
/// The finalizer that keeps a pod until the batch's status says how it ended.
pub const POD_FINALIZER: &str = "drover.dev/job-result";
/// The annotation that holds a batch's status as JSON after a restore from a Velero backup, which leaves the
/// status itself empty.
pub const RESTORED_STATUS_ANNOTATION: &str = "equinor.com/velero-restored-status";

/// The CRDs that the controller serves.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crd = crate::schema::crd::<RadixBatch>();
    for root in crate::cel::roots(&mut crd) {
        root.x_kubernetes_validations = Some(job_name_length_rules());
    }
    vec![crd]
}

/// Only a rule at the root can read the batch's name. The API server checks such a rule at every edit, so
/// the rule for updates exempts a stored batch that breaks it. One rule for both would be over the cost
/// budget, because the cost estimate ignores the size limits of an optional `oldSelf`.
fn job_name_length_rules() -> Vec<ValidationRule> {
    let fits = |batch: &str| {
        format!(
            "(!has({batch}.spec.jobs) || {batch}.spec.jobs.all(job, size(self.metadata.name) + size(job.name) < 63))"
        )
    };
    let rule = |rule, optional_old_self| ValidationRule {
        rule,
        optional_old_self,
        field_path: Some(".spec.jobs".into()),
        message: Some("a Job is named <batch>-<job>, which must be at most 63 characters".into()),
        ..ValidationRule::default()
    };
    let on_create = rule(
        format!("oldSelf.hasValue() || {}", fits("self")),
        Some(true),
    );
    let on_update = rule(format!("{} || !{}", fits("self"), fits("oldSelf")), None);
    let of_array = ValidationRule {
        field_path: Some(".spec.array".into()),
        message: Some("the Jobs of an array are named <batch>-<index>, so the batch's name must be at most 56 characters".into()),
        ..rule("!has(self.spec.array) || size(self.metadata.name) <= 56".into(), None)
    };
    vec![on_create, on_update, of_array]
}

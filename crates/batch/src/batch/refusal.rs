//! Decides which part of a batch's spec is at fault when the API server refuses a Job or a Service.
//!
//! A lower-case *job* is an item of `spec.jobs`. It can override fields of the batch's pod template.

use drover_api::batch::BatchJob;
use drover_runtime::{Failure, FailureReason, UNKNOWN_FIELD, Verb};

use super::{item::Item, spec::ValidatedSpec};

/// The part of the spec that makes a Job or a Service invalid.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum InvalidPart {
    /// The job can never start with its present spec, so it fails.
    Job,
    /// The job waits until the batch's template is corrected.
    Template,
}

/// Whether `failure` gives its job the reason `JobRefused`, which can move the job behind the other
/// jobs that wait for a slot. An unknown field in the template does not give that reason, because
/// it blocks all jobs alike.
pub(super) fn is_job_refused(failure: &Failure) -> bool {
    failure.verb == Verb::Create
        && !failure.reason.is_transient()
        && failure.cause.reason != UNKNOWN_FIELD
}

/// Returns `None` if the failure may end without an edit of the batch, as when an admission policy is lifted.
pub(super) fn invalid_part(item: &Item<'_>, failure: &Failure) -> Option<InvalidPart> {
    let is_invalid = [FailureReason::Invalid, FailureReason::TooLarge].contains(&failure.reason);
    if failure.verb != Verb::Create || !is_invalid {
        return None;
    }
    let is_inline = matches!(item.observed.spec, Ok(ValidatedSpec::Inline(_)));
    if failure.cause.reason == UNKNOWN_FIELD
        || (is_inline && !names_a_field_of(item.spec, &failure.cause.message))
    {
        Some(InvalidPart::Template)
    } else {
        Some(InvalidPart::Job)
    }
}

/// Whether the API server's `message` names a field that `job` sets.
fn names_a_field_of(job: &BatchJob, message: &str) -> bool {
    let says = |text| message.contains(text);
    let sets_image = !job.image.is_empty() || !job.image_tag_name.is_empty();
    let sets_node = job.runtime.is_some() || job.node.is_some();
    // The message for a malformed amount names no field, and says "quantity" or "quantities".
    let is_about_resources = says("containers[0].resources") || says("quantit");
    let mut variables = job.variables.keys();
    says("metadata.name: Invalid")
        || (job.resources.is_some() && is_about_resources)
        || (job.failure_policy.is_some() && says("podFailurePolicy"))
        || (sets_image && says("containers[0].image:"))
        || (sets_node && (says(".affinity") || says(".tolerations")))
        || (job.payload_secret_ref.is_some() && says(".secret."))
        || (job.run_as_user.is_some() && says("containers[0].securityContext.runAsUser"))
        || (job.time_limit_seconds.is_some() && says(".activeDeadlineSeconds"))
        || variables.any(|name| names_the_variable(name, message))
}

/// Whether `message` rejects the variable `name`. A job's variables have literal values, so only a name can be invalid.
fn names_the_variable(name: &str, message: &str) -> bool {
    let error = match name {
        "" => "].name: Required value".to_owned(),
        name => format!("].name: Invalid value: {name:?}"),
    };
    let mut from_index = message.split("containers[0].env[").skip(1);
    from_index.any(|rest| {
        rest.trim_start_matches(|c: char| c.is_ascii_digit())
            .starts_with(&error)
    })
}

//! Decides whether a job or the batch's template is the reason why the API server has refused a create.

use drover_api::batch::BatchJob;
use drover_runtime::{Failure, FailureReason, UNKNOWN_FIELD, Verb};

use super::{observe::Observed, spec::ValidatedSpec};

/// The part of the spec that makes a Job or a Service invalid.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Culprit {
    /// The job can never start with its present spec, so it fails.
    Job,
    /// The job waits until the batch's template is corrected.
    Template,
}

/// Whether `failure` gives its job the reason `JobRefused`, which moves the job to the end of the queue. An
/// unknown field does not, because it blocks all jobs alike.
pub(super) fn is_job_refused(failure: &Failure) -> bool {
    failure.verb == Verb::Create
        && !failure.reason.is_transient()
        && failure.cause.reason != UNKNOWN_FIELD
}

/// Returns `None` if the failure may end without an edit of the batch, as when an admission policy is lifted.
pub(super) fn culprit(observed: &Observed, job: &BatchJob, failure: &Failure) -> Option<Culprit> {
    if failure.verb != Verb::Create
        || !matches!(
            failure.reason,
            FailureReason::Invalid | FailureReason::TooLarge
        )
    {
        return None;
    }
    let is_inline = matches!(observed.spec, Ok(ValidatedSpec::Inline(_)));
    if failure.cause.reason == UNKNOWN_FIELD
        || (is_inline && !names_a_field_of(job, &failure.cause.message))
    {
        Some(Culprit::Template)
    } else {
        Some(Culprit::Job)
    }
}

/// Whether the API server's `message` names a field that `job` sets.
fn names_a_field_of(job: &BatchJob, message: &str) -> bool {
    let fields: [(bool, &[&str]); 8] = [
        (true, &["metadata.name: Invalid"]),
        (
            job.resources.is_some(),
            &["containers[0].resources", "quantit"],
        ),
        (job.failure_policy.is_some(), &["podFailurePolicy"]),
        (
            !job.image.is_empty() || !job.image_tag_name.is_empty(),
            &["containers[0].image:"],
        ),
        (
            job.runtime.is_some() || job.node.is_some(),
            &[".affinity", ".tolerations"],
        ),
        (job.payload_secret_ref.is_some(), &[".secret."]),
        (
            job.run_as_user.is_some(),
            &["containers[0].securityContext.runAsUser"],
        ),
        (
            job.time_limit_seconds.is_some(),
            &[".activeDeadlineSeconds"],
        ),
    ];
    fields.iter().any(|(is_set, patterns)| {
        *is_set && patterns.iter().any(|pattern| message.contains(pattern))
    }) || job
        .variables
        .keys()
        .any(|name| names_the_variable(name, message))
}

/// Whether `message` rejects the variable `name`. A job's variables have literal values, so only a name can be invalid.
fn names_the_variable(name: &str, message: &str) -> bool {
    let error = match name {
        "" => "].name: Required value".to_owned(),
        name => format!("].name: Invalid value: {name:?}"),
    };
    let after_index = |rest: &str| {
        rest.trim_start_matches(|c: char| c.is_ascii_digit())
            .starts_with(&error)
    };
    message.split("containers[0].env[").skip(1).any(after_index)
}

//! Whose fault it is that the API server has refused a job's Job or Service.

use drover_runtime::{Failure, Refusal, UNKNOWN_FIELD, Verb};

use crate::{api::BatchJob, observe::Observed, render::Source};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Fault {
    /// The job can never work as it is, and fails.
    Job,
    /// The job waits for the batch's template to be corrected.
    Template,
}

/// `None` for a failure that may pass with no change to the batch.
pub(super) fn fault(observed: &Observed, job: &BatchJob, failure: &Failure) -> Option<Fault> {
    let message = &failure.cause.message;
    // An admission policy denies with the codes of a malformed object, but may be lifted.
    let is_by_policy = ["denied the request", "ValidatingAdmissionPolicy"]
        .iter()
        .any(|sign| message.contains(sign));
    if (failure.verb, failure.refusal) != (Verb::Create, Refusal::Invalid) || is_by_policy {
        return None;
    }
    let has_template = matches!(observed.source, Ok(Source::Template { .. }));
    let is_templates =
        failure.cause.reason == UNKNOWN_FIELD || (has_template && !names_a_field_of(job, message));
    Some(if is_templates {
        Fault::Template
    } else {
        Fault::Job
    })
}

/// Whether the API server's `message` is about something that `job` sets.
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
    fields
        .iter()
        .any(|(is_set, signs)| *is_set && signs.iter().any(|sign| message.contains(sign)))
        || job
            .variables
            .keys()
            .any(|name| names_the_variable(name, message))
}

/// A job's variable has a plain value, so only its name can be wrong.
fn names_the_variable(name: &str, message: &str) -> bool {
    let complaint = match name {
        "" => "].name: Required value".to_owned(),
        name => format!("].name: Invalid value: {name:?}"),
    };
    let after_index = |rest: &str| {
        rest.trim_start_matches(|c: char| c.is_ascii_digit())
            .starts_with(&complaint)
    };
    message.split("containers[0].env[").skip(1).any(after_index)
}

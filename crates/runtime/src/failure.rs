//! Writes that did not succeed.

use drover_core::conditions::{Cause, Readiness};

use crate::{Verb, Write};

/// The reason given for a template with a field that the API server does not know.
pub const UNKNOWN_FIELD: &str = "UnknownField";

/// What kind of answer a failed write got.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Refusal {
    /// The request is wrong in itself, so repeating it cannot help.
    Invalid,
    /// A quota, a policy or a missing namespace is in the way.
    Forbidden,
    /// The API server does not accept the controller's credentials, or the controller lacks a permission.
    /// This says nothing about the request, and can pass by itself: an API server that has just started
    /// answers so until it has read the RBAC rules.
    Unauthorized,
    /// An object that is not ours has the name.
    NameTaken,
    /// Nothing is known to be wrong with the request.
    Transient,
}

/// A write that did not succeed, for the status to report.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Failure {
    /// What was tried.
    pub verb: Verb,
    /// The kind of the object that was written.
    pub kind: String,
    /// Its name.
    pub name: String,
    /// `FailedCreate`, `FailedUpdate`, `FailedDelete` or [`UNKNOWN_FIELD`], and the API server's answer.
    pub cause: Cause,
    /// What kind of answer that was.
    pub refusal: Refusal,
}

impl Failure {
    /// The failure of `write`, with the API server's `answer`.
    pub fn new(write: &Write, answer: &str, refusal: Refusal) -> Self {
        let cause = Cause::new(
            format!("Failed{:?}", write.verb()),
            format!("cannot {write}: {answer}"),
        );
        Self {
            verb: write.verb(),
            kind: write.target.kind.clone(),
            name: write.target.name.clone(),
            cause,
            refusal,
        }
    }

    /// The failure of a create under strict field validation. `fields` is the API server's list of them.
    pub fn of_unknown_fields(write: &Write, fields: &str) -> Self {
        let message = format!(
            "the API server refuses the {} template: {fields}",
            write.target.kind
        );
        Self {
            cause: Cause::new(UNKNOWN_FIELD, message),
            ..Self::new(write, fields, Refusal::Invalid)
        }
    }

    /// What `failures` mean for the object: stalled if one is invalid, else still working.
    pub fn readiness(failures: &[Self]) -> Option<Readiness> {
        match failures
            .iter()
            .find(|failure| failure.refusal == Refusal::Invalid)
        {
            Some(invalid) => Some(Readiness::Stalled(invalid.cause.clone())),
            None => failures
                .first()
                .map(|failure| Readiness::Working(failure.cause.clone())),
        }
    }
}

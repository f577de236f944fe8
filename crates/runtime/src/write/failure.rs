//! Writes that did not succeed, and why.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use drover_core::{
    conditions::{Cause, Readiness},
    status::is_object_missing,
    text::error_chain,
};
use kube::core::Status;
use serde_json::Value;

use super::{Verb, Write, WriteClass, WriteTarget};
use crate::error::retry_after;
use crate::spec::LIMIT_EXCEEDED;

pub use crate::reasons::UNKNOWN_FIELD;
use crate::reasons::{FAILED_CREATE, FAILED_DELETE, FAILED_UPDATE};

/// Why a write failed.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum FailureReason {
    /// The request fails the API server's validation, so repeating it cannot help.
    Invalid,
    /// The object would be too large to store.
    TooLarge,
    /// An admission webhook or policy calls the request invalid. The policy may change.
    Denied,
    /// Admission forbids the request, the namespace is missing, or the subresource does not exist.
    Forbidden,
    /// A ResourceQuota is full.
    QuotaExceeded,
    /// Another object has the name.
    NameTaken,
    /// The API server accepted the write, but the controller still wants the same write. A mutating
    /// webhook can cause that.
    NoEffect,
    /// A precondition failed, and still fails with an up-to-date cache.
    Conflict,
    /// The controller's credentials are refused, or it lacks a permission. This says nothing about the
    /// request: an API server that has just started answers so until it has read the RBAC rules.
    Unauthorized,
    /// The API server keeps answering 429. The write was not applied.
    Throttled,
    /// The API server or a webhook has failed or timed out. The write may have been applied.
    Unavailable,
}

impl FailureReason {
    /// Whether the API server has judged the request itself, and has rejected it.
    pub fn is_refusal(self) -> bool {
        self.is_invalid() || matches!(self, Self::Forbidden | Self::QuotaExceeded)
    }

    /// Whether the request is wrong, so that a person has to change something.
    pub fn is_invalid(self) -> bool {
        matches!(self, Self::Invalid | Self::TooLarge | Self::Denied)
    }

    /// Whether the failure is neither a refusal of the request nor a taken name.
    pub fn is_transient(self) -> bool {
        !self.is_refusal() && self != Self::NameTaken
    }

    pub(crate) fn of(error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::Unavailable;
        };
        // The API server tells these cases apart only in its messages.
        let says = |text| status.message.contains(text);
        match status.code {
            400 | 422 if says("admission webhook") || says("ValidatingAdmissionPolicy") => {
                Self::Denied
            }
            400 | 422 => Self::Invalid,
            401 => Self::Unauthorized,
            // Unlike admission, the authorizer names the user.
            403 if says("forbidden: User \"") => Self::Unauthorized,
            403 if says("exceeded quota") => Self::QuotaExceeded,
            403 | 405 => Self::Forbidden,
            404 if is_namespace_missing(status) => Self::Forbidden,
            409 if status.is_already_exists() => Self::NameTaken,
            404 | 409 => Self::Conflict,
            413 => Self::TooLarge,
            429 => Self::Throttled,
            500 if says("request is too large") || says("message larger than max") => {
                Self::TooLarge
            }
            _ => Self::Unavailable,
        }
    }
}

fn is_namespace_missing(status: &Status) -> bool {
    status
        .details
        .as_ref()
        .is_some_and(|details| details.kind == "namespaces")
}

/// The API server's list of unknown fields, if `error` is a refusal by strict field validation.
pub(super) fn unknown_fields(error: &kube::Error) -> Option<&str> {
    let kube::Error::Api(status) = error else {
        return None;
    };
    status
        .message
        .split_once("strict decoding error: ")
        .map(|(_, fields)| fields)
}

/// A write that did not succeed.
///
/// If the dry run of [`Write::if_accepted`] was refused, the public fields describe that dry run.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Failure {
    /// What was tried.
    pub verb: Verb,
    /// The kind of the object that was written.
    pub kind: String,
    /// The name of that object.
    pub name: String,
    /// Why the write failed.
    pub reason: FailureReason,
    /// The failure in words for users, with the API server's answer. Its reason is `FailedCreate`,
    /// `FailedUpdate`, `FailedDelete`, [`UNKNOWN_FIELD`] or [`LIMIT_EXCEEDED`].
    pub cause: Cause,
    pub(super) fingerprint: WriteFingerprint,
    /// The least time until a retry, which the API server has asked for.
    pub(super) retry_after: Duration,
}

impl Failure {
    /// The failure of `write`, with the API server's `answer`.
    pub fn new(write: &Write, answer: &str, reason: FailureReason) -> Self {
        let condition_reason = match (reason, write.verb()) {
            (FailureReason::TooLarge, _) => LIMIT_EXCEEDED,
            (_, Verb::Create) => FAILED_CREATE,
            (_, Verb::Update) => FAILED_UPDATE,
            (_, Verb::Delete) => FAILED_DELETE,
        };
        Self {
            verb: write.verb(),
            kind: write.target.kind.clone(),
            name: write.target.name.clone(),
            reason,
            cause: Cause::new(condition_reason, format!("cannot {write}: {answer}")),
            fingerprint: WriteFingerprint::of(write),
            retry_after: Duration::ZERO,
        }
    }

    /// The failure of a create under strict field validation. `fields` is the API server's list of
    /// the unknown fields.
    pub fn of_unknown_fields(write: &Write, fields: &str) -> Self {
        let message = format!(
            "the API server refuses the {} template: {fields}",
            write.target.kind
        );
        Self {
            cause: Cause::new(UNKNOWN_FIELD, message),
            ..Self::new(write, fields, FailureReason::Invalid)
        }
    }

    pub(super) fn of_error(write: &Write, error: &kube::Error) -> Self {
        if let Some(fields) = unknown_fields(error) {
            return Self::of_unknown_fields(write, fields);
        }
        let is_not_found = matches!(error, kube::Error::Api(status) if status.code == 404);
        let lacks_subresource =
            is_not_found && write.subresource.is_some() && !is_object_missing(error);
        let reason = if lacks_subresource {
            FailureReason::Forbidden
        } else {
            FailureReason::of(error)
        };
        Self {
            retry_after: retry_after(error).unwrap_or_default(),
            ..Self::new(write, &error_chain(error), reason)
        }
    }

    /// The failure of a read that `write` depends on. Such a failure is never a refusal of the write.
    pub(super) fn of_read(write: &Write, error: &kube::Error) -> Self {
        let mut failure = Self::of_error(write, error);
        if failure.reason != FailureReason::Throttled {
            failure.reason = FailureReason::Unavailable;
        }
        failure
    }

    /// What `failures` mean for the object: it is stalled if one is invalid, and otherwise still working.
    pub fn readiness(failures: &[Self]) -> Option<Readiness> {
        match failures.iter().find(|failure| failure.reason.is_invalid()) {
            Some(invalid) => Some(Readiness::Stalled(invalid.cause.clone())),
            None => failures
                .first()
                .map(|failure| Readiness::Working(failure.cause.clone())),
        }
    }

    /// Like [`readiness`](Self::readiness), for a controller that chooses another name if one is taken.
    pub fn readiness_ignoring_names(failures: &[Self]) -> Option<Readiness> {
        let mut failures = failures.to_vec();
        failures.retain(|failure| failure.reason != FailureReason::NameTaken);
        Self::readiness(&failures)
    }
}

/// Enough of a write to recognize another attempt at it, without keeping its body.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct WriteFingerprint {
    pub(super) class: WriteClass,
    pub(super) target: WriteTarget,
    resource_version: Option<String>,
    body_hash: u64,
}

impl WriteFingerprint {
    pub(super) fn of(write: &Write) -> Self {
        Self {
            class: write.class(),
            target: write.target.clone(),
            resource_version: write.resource_version().map(str::to_owned),
            body_hash: body_hash(write),
        }
    }

    pub(super) fn matches(&self, write: &Write) -> bool {
        self.class == write.class()
            && self.target == write.target
            && (self.resource_version.as_deref() == write.resource_version()
                || self.body_hash == body_hash(write))
    }
}

/// A hash of the body without its `resourceVersion`. All creates of one object count as the same.
fn body_hash(write: &Write) -> u64 {
    if write.verb() == Verb::Create {
        return 0;
    }
    let (mut body, mut hasher) = (write.body.clone(), DefaultHasher::new());
    body.pointer_mut(write.version_pointer()).map(Value::take);
    body.hash(&mut hasher);
    hasher.finish()
}

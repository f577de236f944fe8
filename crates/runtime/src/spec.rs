//! Validation of a spec, with messages that name the field at fault.

use std::io;

use drover_core::conditions::Cause;
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::core::{Expression, Selector};
use serde::Serialize;

pub use crate::reasons::{INVALID_SPEC, LIMIT_EXCEEDED, NOT_SUPPORTED};

/// The most bytes of JSON that a controller lets an object grow to. etcd's default limit is 1.5 MiB, and
/// the rest is left for what the caches do not hold, such as `managedFields`.
pub const OBJECT_SIZE_LIMIT: usize = 1536 * 1024 - 32 * 1024;

/// The cause for a `field` that is invalid. `fault` says how, such as "must not be negative".
pub fn invalid(field: &str, fault: &str) -> Cause {
    Cause::new(INVALID_SPEC, format!("{field}: {fault}"))
}

/// Refuses the first of `fields` that is in use. To ignore the field would not be what the user asked for.
pub fn refuse_unsupported<'a>(
    fields: impl IntoIterator<Item = (&'a str, bool)>,
) -> Result<(), Cause> {
    match fields.into_iter().find(|(_, used)| *used) {
        Some((field, _)) => Err(Cause::new(
            NOT_SUPPORTED,
            format!("{field} is not supported by this version of Drover"),
        )),
        None => Ok(()),
    }
}

/// Checks the count at `field`, which must be from 0 to `limit`.
pub fn count(field: &str, value: i32, limit: usize) -> Result<usize, Cause> {
    within(
        field,
        value
            .try_into()
            .map_err(|_| invalid(field, "must not be negative"))?,
        limit,
    )
}

/// Refuses an `amount` above `limit`. `what` names the amount in the message, such as
/// `spec.replicas` or "the size of spec.template in bytes".
pub fn within(what: &str, amount: usize, limit: usize) -> Result<usize, Cause> {
    if amount > limit {
        return Err(Cause::new(
            LIMIT_EXCEEDED,
            format!("{what} is {amount}, and the limit is {limit}"),
        ));
    }
    Ok(amount)
}

/// The length of `value` as JSON, in bytes.
pub fn json_size(value: &impl Serialize) -> usize {
    struct Counter(usize);
    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).map_or(0, |()| counter.0)
}

/// A number of pods, or a percentage of them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum IntOrPercent {
    /// An absolute number.
    Number(usize),
    /// A percentage.
    Percent(usize),
}

impl IntOrPercent {
    /// Parses the value of `field`.
    pub fn parse(field: &str, value: &IntOrString) -> Result<Self, Cause> {
        let parsed = match value {
            IntOrString::Int(number) => (*number).try_into().ok().map(Self::Number),
            IntOrString::String(text) => text
                .strip_suffix('%')
                .and_then(|percent| percent.parse().ok())
                .map(Self::Percent),
        };
        parsed.ok_or_else(|| {
            invalid(
                field,
                "must be a number or a percentage such as 25%, and not negative",
            )
        })
    }

    /// The absolute number, given that there are `whole` pods. A percentage is rounded up.
    pub fn of(self, whole: usize) -> usize {
        match self {
            Self::Number(number) => number,
            Self::Percent(percent) => whole.saturating_mul(percent).div_ceil(100),
        }
    }
}

/// Parses the selector at `field`.
pub fn selector(field: &str, selector: &LabelSelector) -> Result<Selector, Cause> {
    selector
        .clone()
        .try_into()
        .map_err(|error| invalid(field, &format!("{error}")))
}

/// The label that one part of a selector looks at.
pub fn key_of(expression: &Expression) -> &str {
    use Expression::*;
    let (In(key, _)
    | NotIn(key, _)
    | Equal(key, _)
    | NotEqual(key, _)
    | Exists(key)
    | DoesNotExist(key)) = expression;
    key
}

/// The number of `objects`, as the integer type of a status field.
pub fn count_i32(objects: impl IntoIterator) -> i32 {
    objects.into_iter().count().try_into().unwrap_or(i32::MAX)
}

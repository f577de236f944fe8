//! Reads and edits the list `status.conditions`. The list can be kept in two styles:
//!
//! - [`Editor::standard`] follows the Kubernetes API conventions: false conditions are stored, and
//!   `lastTransitionTime` changes only when the status changes.
//! - [`Editor::sparse`] stores only true conditions, and also updates `lastTransitionTime` when the
//!   reason or the message changes.
//!
//! ```
//! use drover_core::conditions::{self, Editor, Readiness};
//!
//! let mut stored = Vec::new();
//! let now = jiff::Timestamp::now();
//! Editor::standard(&mut stored, Some(1), now).readiness(&Readiness::working("Starting", "0 of 2 ready"));
//! assert!(conditions::is_true(&stored, conditions::RECONCILING));
//! assert!(!conditions::is_true(&stored, conditions::READY));
//! ```

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as metav1, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::shorten;

/// The condition type that says that the object matches its spec.
pub const READY: &str = "Ready";
/// The condition type that says that the controller is working or retrying.
pub const RECONCILING: &str = "Reconciling";
/// The condition type that says that the object cannot progress until a person acts.
pub const STALLED: &str = "Stalled";

/// The maximum length of a stored message. A limit is needed because messages quote pods and the
/// API server.
const MESSAGE_LIMIT: usize = 1024;

/// The status of a condition.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum Truth {
    /// The condition is true.
    True,
    /// The condition is false.
    False,
    /// The status is not known. Any unrecognised value is read as `Unknown`.
    #[default]
    #[serde(other)]
    Unknown,
}

/// One aspect of an object's state.
// Unlike `metav1::Condition`, no field is required: many APIs predate that type.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The type of the condition, in CamelCase.
    #[serde(rename = "type", default, skip_serializing_if = "String::is_empty")]
    pub type_: String,
    /// True, False or Unknown.
    #[serde(default)]
    #[schemars(with = "String", skip_serializing_if = "omit_from_schema")]
    pub status: Truth,
    /// A machine-readable reason for the status, in CamelCase.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// A human-readable message about the status.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When the condition last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Time>,
    /// The generation of the spec that the condition describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

/// Keeps serde's fallback for a missing status out of the schema, where it would become a default
/// value.
fn omit_from_schema<T>(_: &T) -> bool {
    true
}

impl Condition {
    /// Whether the status is `True`.
    pub fn is_true(&self) -> bool {
        self.status == Truth::True
    }
}

impl From<metav1::Condition> for Condition {
    fn from(condition: metav1::Condition) -> Self {
        Self {
            type_: condition.type_,
            status: match condition.status.as_str() {
                "True" => Truth::True,
                "False" => Truth::False,
                _ => Truth::Unknown,
            },
            reason: condition.reason,
            message: condition.message,
            last_transition_time: Some(condition.last_transition_time),
            observed_generation: condition.observed_generation,
        }
    }
}

impl From<Condition> for metav1::Condition {
    fn from(condition: Condition) -> Self {
        Self {
            type_: condition.type_,
            status: format!("{:?}", condition.status),
            reason: condition.reason,
            message: condition.message,
            last_transition_time: condition
                .last_transition_time
                .unwrap_or(Time(Timestamp::UNIX_EPOCH)),
            observed_generation: condition.observed_generation,
        }
    }
}

/// Returns the condition of this type.
pub fn find<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

/// Returns the condition of this type, if its status is `True`.
pub fn find_true<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    find(conditions, type_).filter(|condition| condition.is_true())
}

/// Whether the condition of this type exists and its status is `True`.
pub fn is_true(conditions: &[Condition], type_: &str) -> bool {
    find_true(conditions, type_).is_some()
}

/// Truncates `now` to whole seconds, as the API server does, so that the value equals its stored
/// copy.
pub fn stored_time(now: Timestamp) -> Time {
    Time(Timestamp::from_second(now.as_second()).unwrap_or(now))
}

/// The reason and message of a condition.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Cause {
    /// A machine-readable reason, in CamelCase.
    pub reason: String,
    /// A human-readable message.
    pub message: String,
}

impl Cause {
    /// Creates a cause with this reason and message.
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            message: message.into(),
        }
    }
}

/// The overall state of an object, which [`Editor::readiness`] stores as the conditions `Ready`,
/// `Reconciling` and `Stalled`. Flux and `helm --wait` read those conditions through kstatus, the
/// Kubernetes library that computes whether an object is ready.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Readiness {
    /// The object matches its spec.
    Done(Cause),
    /// The object does not match its spec yet, and the controller is still trying.
    Working(Cause),
    /// A person must act. Tools stop waiting in this state, so report a transient failure as
    /// `Working`.
    Stalled(Cause),
}

impl Readiness {
    /// Creates a [`Readiness::Done`].
    pub fn done(reason: &str, message: impl Into<String>) -> Self {
        Self::Done(Cause::new(reason, message))
    }

    /// Creates a [`Readiness::Working`].
    pub fn working(reason: &str, message: impl Into<String>) -> Self {
        Self::Working(Cause::new(reason, message))
    }

    /// Returns the reason and message of the state.
    pub fn cause(&self) -> &Cause {
        let (Self::Done(cause) | Self::Working(cause) | Self::Stalled(cause)) = self;
        cause
    }
}

/// Edits a list of conditions. New conditions are appended, and existing ones keep their position.
#[derive(Debug)]
pub struct Editor<'a> {
    conditions: &'a mut Vec<Condition>,
    generation: Option<i64>,
    now: Time,
    /// Whether only true conditions are stored.
    sparse: bool,
}

impl<'a> Editor<'a> {
    /// Creates an editor that follows the API conventions. It sets `observedGeneration` to
    /// `generation`.
    pub fn standard(
        conditions: &'a mut Vec<Condition>,
        generation: Option<i64>,
        now: Timestamp,
    ) -> Self {
        Self {
            conditions,
            generation,
            now: stored_time(now),
            sparse: false,
        }
    }

    /// Creates an editor that stores only true conditions, and that updates `lastTransitionTime`
    /// for a new reason or message too.
    pub fn sparse(
        conditions: &'a mut Vec<Condition>,
        generation: Option<i64>,
        now: Timestamp,
    ) -> Self {
        Self {
            sparse: true,
            ..Self::standard(conditions, generation, now)
        }
    }

    /// Sets the status, reason and message of a condition.
    pub fn set(&mut self, type_: &str, is_true: bool, cause: &Cause) {
        if self.sparse && !is_true {
            return self.remove(type_);
        }
        let mut new = Condition {
            type_: type_.to_owned(),
            status: if is_true { Truth::True } else { Truth::False },
            reason: cause.reason.clone(),
            message: shorten(&cause.message, MESSAGE_LIMIT),
            last_transition_time: Some(self.now.clone()),
            observed_generation: self.generation,
        };
        let Some(old) = self.conditions.iter_mut().find(|old| old.type_ == type_) else {
            return self.conditions.push(new);
        };
        let cause_changed = old.reason != new.reason || old.message != new.message;
        let transitioned = old.status != new.status || (self.sparse && cause_changed);
        if !transitioned && old.last_transition_time.is_some() {
            new.last_transition_time = old.last_transition_time.take();
        }
        *old = new;
    }

    /// Sets a condition to `True` if there is a cause, and removes the condition otherwise.
    pub fn set_while(&mut self, type_: &str, cause: Option<&Cause>) {
        match cause {
            Some(cause) => self.set(type_, true, cause),
            None => self.remove(type_),
        }
    }

    /// Returns the reason and message of a condition, if its status is `True`.
    pub fn get(&self, type_: &str) -> Option<Cause> {
        find_true(self.conditions, type_)
            .map(|condition| Cause::new(&condition.reason, &condition.message))
    }

    /// Removes a condition.
    pub fn remove(&mut self, type_: &str) {
        self.conditions.retain(|condition| condition.type_ != type_);
    }

    /// Sets `Ready`, `Reconciling` and `Stalled` together.
    pub fn readiness(&mut self, readiness: &Readiness) {
        self.readiness_as(READY, readiness);
    }

    /// Works like [`readiness`](Self::readiness), but sets `ready_type` instead of `Ready`. Use it
    /// for an API whose `Ready` already means something else.
    pub fn readiness_as(&mut self, ready_type: &str, readiness: &Readiness) {
        let cause = readiness.cause();
        self.set(ready_type, matches!(readiness, Readiness::Done(_)), cause);
        self.set_while(
            RECONCILING,
            matches!(readiness, Readiness::Working(_)).then_some(cause),
        );
        self.set_while(
            STALLED,
            matches!(readiness, Readiness::Stalled(_)).then_some(cause),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::new(second, 500).unwrap()
    }

    fn last_transition_second(conditions: &[Condition]) -> i64 {
        conditions[0]
            .last_transition_time
            .as_ref()
            .unwrap()
            .0
            .as_second()
    }

    fn types(conditions: &[Condition]) -> Vec<(&str, bool)> {
        conditions
            .iter()
            .map(|condition| (condition.type_.as_str(), condition.is_true()))
            .collect()
    }

    #[test]
    fn a_standard_condition_transitions_only_when_its_status_changes() {
        let mut list = Vec::new();
        Editor::standard(&mut list, Some(1), at(1)).set("A", false, &Cause::new("X", "x"));
        Editor::standard(&mut list, Some(2), at(2)).set("A", false, &Cause::new("Y", "y"));
        assert_eq!(
            (
                last_transition_second(&list),
                &*list[0].reason,
                list[0].observed_generation
            ),
            (1, "Y", Some(2))
        );
        Editor::standard(&mut list, Some(2), at(3)).set("A", true, &Cause::new("Y", "y"));
        assert_eq!(last_transition_second(&list), 3);
    }

    #[test]
    fn a_sparse_condition_transitions_when_its_cause_changes_and_is_removed_when_false() {
        let mut list = Vec::new();
        Editor::sparse(&mut list, Some(1), at(1)).set("A", true, &Cause::new("X", "x"));
        Editor::sparse(&mut list, Some(2), at(2)).set("A", true, &Cause::new("X", "x"));
        assert_eq!(last_transition_second(&list), 1);
        Editor::sparse(&mut list, Some(2), at(3)).set("A", true, &Cause::new("X", "y"));
        assert_eq!(last_transition_second(&list), 3);
        Editor::sparse(&mut list, Some(2), at(4)).set("A", false, &Cause::new("X", "y"));
        assert_eq!(list, []);
    }

    #[test]
    fn reconciling_and_stalled_exclude_each_other_and_are_removed_when_done() {
        let mut list = Vec::new();
        Editor::standard(&mut list, None, at(1)).readiness(&Readiness::working("W", ""));
        assert_eq!(types(&list), [(READY, false), (RECONCILING, true)]);
        Editor::standard(&mut list, None, at(1))
            .readiness(&Readiness::Stalled(Cause::new("S", "")));
        assert_eq!(types(&list), [(READY, false), (STALLED, true)]);
        Editor::standard(&mut list, None, at(1)).readiness(&Readiness::done("D", ""));
        assert_eq!(types(&list), [(READY, true)]);
    }

    #[test]
    fn a_condition_equals_its_stored_copy_and_has_a_bounded_message() {
        let mut list = Vec::new();
        Editor::standard(&mut list, Some(1), at(1)).set(
            "A",
            true,
            &Cause::new("X", "x".repeat(9999)),
        );
        let stored: Vec<Condition> = serde_json::from_value(serde_json::json!(list)).unwrap();
        assert_eq!(stored, list);
        assert_eq!(list[0].message.len(), MESSAGE_LIMIT);
        assert_eq!(
            Condition::from(metav1::Condition::from(list[0].clone())),
            list[0]
        );
    }
}

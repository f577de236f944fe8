//! Invariants, which must hold on every stored version and not only at the end of a run.

use std::collections::HashSet;

use anyhow::{Result, bail};
use serde_json::Value;

use super::{
    NamespaceState, PARENT, Subject,
    recorder::{Change, version},
};
use crate::{Json, kinds::Kind};

/// A named rule.
pub struct Invariant {
    /// The rule, as a sentence.
    pub name: &'static str,
    /// Whether a change keeps the rule. The result is `None` if the rule does not apply to the
    /// change.
    pub holds: fn(&Transition<'_>) -> Option<bool>,
}

/// The rules for every kind that has a status.
const COMMON_INVARIANTS: &[Invariant] = &[
    Invariant {
        name: "observedGeneration never goes back",
        holds: |transition| {
            let (old, new) = transition.updated(transition.change.kind)?;
            Some(
                old.at("/status/observedGeneration").as_i64()
                    <= new.at("/status/observedGeneration").as_i64(),
            )
        },
    },
    Invariant {
        name: "Reconciling and Stalled are never both true",
        holds: |transition| {
            Some(
                ["Reconciling", "Stalled"]
                    .iter()
                    .any(|type_| transition.change.object.condition(type_)["status"] != "True"),
            )
        },
    },
];

/// One stored change, and the state just after it.
pub struct Transition<'a> {
    /// The state just after the change.
    pub namespace: &'a NamespaceState,
    parent_kind: Kind,
    change: &'a Change,
    old: Option<&'a Value>,
    past: &'a [Change],
    deleted_by_scenario: &'a HashSet<String>,
}

impl Transition<'_> {
    /// Returns the new object, if the change creates one of `kind`.
    pub fn created(&self, kind: Kind) -> Option<&Value> {
        (self.change.kind == kind && self.old.is_none()).then_some(&self.change.object)
    }

    /// Returns the old and the new version, if the change updates an object of `kind`.
    pub fn updated(&self, kind: Kind) -> Option<(&Value, &Value)> {
        if self.change.kind != kind || self.change.removed {
            return None;
        }
        Some((self.old?, &*self.change.object))
    }

    /// Returns the old version if the change starts the deletion of an object of `kind`, unless the
    /// scenario or the deletion of [`PARENT`] caused that deletion.
    pub fn deleted(&self, kind: Kind) -> Option<&Value> {
        let is_deleted = self.change.kind == kind
            && (self.change.removed || self.change.object.is_terminating());
        let parent_is_live = self
            .namespace
            .get(self.parent_kind, PARENT)
            .is_some_and(|parent| !parent.is_terminating());
        self.old.filter(|old| {
            is_deleted
                && parent_is_live
                && !old.is_terminating()
                && !self.deleted_by_scenario.contains(old.uid())
        })
    }

    /// Returns every earlier version of the objects of `kind`.
    pub fn earlier(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.past
            .iter()
            .filter(move |change| change.kind == kind)
            .map(|change| &*change.object)
    }

    /// Returns the specs of [`PARENT`] that the controller may be acting on: the one that its
    /// status last observed, and all later ones. A controller learns of an edit only after a delay.
    pub fn specs(&self) -> impl Iterator<Item = &Value> {
        let observed_generation = self
            .earlier(self.parent_kind)
            .last()
            .and_then(|parent| parent.at("/status/observedGeneration").as_i64());
        self.earlier(self.parent_kind)
            .filter(move |parent| parent.at("/metadata/generation").as_i64() >= observed_generation)
            .map(|parent| &parent["spec"])
    }

    /// Returns the `replicas` of each of those [specs](Self::specs).
    pub fn replicas(&self) -> impl Iterator<Item = usize> {
        self.specs()
            .filter_map(|spec| spec["replicas"].as_u64()?.try_into().ok())
    }
}

/// Replays `changes`, and fails at the first one that breaks a rule. `deleted_by_scenario` holds
/// the UIDs of the objects that the scenario itself has deleted.
pub(super) fn check(
    subject: &Subject,
    changes: &[Change],
    deleted_by_scenario: &HashSet<String>,
) -> Result<()> {
    let mut namespace = NamespaceState::default();
    for (position, change) in changes.iter().enumerate() {
        let old = namespace.apply(change);
        let transition = Transition {
            namespace: &namespace,
            parent_kind: subject.watched[0],
            change,
            old: old.as_deref(),
            past: &changes[..position],
            deleted_by_scenario,
        };
        if let Some(broken) = subject
            .invariants
            .iter()
            .chain(COMMON_INVARIANTS)
            .find(|rule| (rule.holds)(&transition) == Some(false))
        {
            bail!(
                "\"{}\" is broken by {} {} at version {}",
                broken.name,
                change.kind.name,
                change.object.name(),
                version(&change.object)
            );
        }
    }
    Ok(())
}

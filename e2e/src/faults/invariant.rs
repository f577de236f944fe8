//! Invariants, which must hold on every stored version and not only at the end of a run.

use std::collections::HashSet;

use anyhow::{Result, bail};
use serde_json::Value;

use super::{
    MAIN, Subject, World,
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
const SHARED: &[Invariant] = &[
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
    pub world: &'a World,
    main: Kind,
    change: &'a Change,
    old: Option<&'a Value>,
    past: &'a [Change],
    deleted_by_scenario: &'a HashSet<String>,
}

impl Transition<'_> {
    /// The new object, if the change creates one of `kind`.
    pub fn created(&self, kind: Kind) -> Option<&Value> {
        (self.change.kind == kind && self.old.is_none()).then_some(&self.change.object)
    }

    /// The old and the new version, if the change updates an object of `kind`.
    pub fn updated(&self, kind: Kind) -> Option<(&Value, &Value)> {
        self.old
            .filter(|_| self.change.kind == kind && !self.change.removed)
            .zip(Some(&*self.change.object))
    }

    /// Returns the old version if the change starts the deletion of an object of `kind`, unless the
    /// scenario or the deletion of [`MAIN`] caused that deletion.
    pub fn deleted(&self, kind: Kind) -> Option<&Value> {
        let going = self.change.kind == kind
            && (self.change.removed || self.change.object.is_terminating());
        let main_lives = self
            .world
            .get(self.main, MAIN)
            .is_some_and(|main| !main.is_terminating());
        self.old.filter(|old| {
            going
                && main_lives
                && !old.is_terminating()
                && !self.deleted_by_scenario.contains(old.uid())
        })
    }

    /// Every earlier version of the objects of `kind`.
    pub fn earlier(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.past
            .iter()
            .filter(move |change| change.kind == kind)
            .map(|change| &*change.object)
    }

    /// Returns the specs of [`MAIN`] that the controller may be acting on: the one that its status
    /// last observed, and all later ones. A controller learns of an edit only after a delay.
    pub fn specs(&self) -> impl Iterator<Item = &Value> {
        let acknowledged = self
            .earlier(self.main)
            .last()
            .and_then(|main| main.at("/status/observedGeneration").as_i64());
        self.earlier(self.main)
            .filter(move |main| main.at("/metadata/generation").as_i64() >= acknowledged)
            .map(|main| &main["spec"])
    }

    /// The `replicas` of each of those [specs](Self::specs).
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
    let mut world = World::default();
    for (position, change) in changes.iter().enumerate() {
        let old = world.apply(change);
        let transition = Transition {
            world: &world,
            main: subject.watched[0],
            change,
            old: old.as_deref(),
            past: &changes[..position],
            deleted_by_scenario,
        };
        if let Some(broken) = subject
            .invariants
            .iter()
            .chain(SHARED)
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

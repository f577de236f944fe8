//! What must hold on every stored version, and not only at the end.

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
    /// Whether this change keeps it. `None` if the rule has nothing to say of it.
    pub holds: fn(&Moment<'_>) -> Option<bool>,
}

/// The rules for every kind that has a status.
const SHARED: &[Invariant] = &[
    Invariant {
        name: "observedGeneration never goes back",
        holds: |moment| {
            let (old, new) = moment.updated(moment.change.kind)?;
            Some(
                old.at("/status/observedGeneration").as_i64()
                    <= new.at("/status/observedGeneration").as_i64(),
            )
        },
    },
    Invariant {
        name: "Reconciling and Stalled are never both true",
        holds: |moment| {
            Some(
                ["Reconciling", "Stalled"]
                    .iter()
                    .any(|type_| moment.change.object.condition(type_)["status"] != "True"),
            )
        },
    },
];

/// One stored change, and the state just after it.
pub struct Moment<'a> {
    /// The state just after the change.
    pub world: &'a World,
    main: Kind,
    change: &'a Change,
    old: Option<&'a Value>,
    past: &'a [Change],
    harmed: &'a HashSet<String>,
}

impl Moment<'_> {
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

    /// The object as it was, if the change starts the deletion of one of `kind` that neither the
    /// scenario nor the deletion of [`MAIN`] is to blame for.
    pub fn deleted(&self, kind: Kind) -> Option<&Value> {
        let going = self.change.kind == kind
            && (self.change.removed || self.change.object.is_terminating());
        let main_lives = self
            .world
            .get(self.main, MAIN)
            .is_some_and(|main| !main.is_terminating());
        self.old.filter(|old| {
            going && main_lives && !old.is_terminating() && !self.harmed.contains(old.uid())
        })
    }

    /// Every earlier version of the objects of `kind`.
    pub fn earlier(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.past
            .iter()
            .filter(move |change| change.kind == kind)
            .map(|change| &*change.object)
    }

    /// The specs of [`MAIN`] that the controller may be acting on: the one that its status last
    /// acknowledged, and all since. No controller can know of an edit at once.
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

/// Replays `changes`, and fails at the first that breaks a rule. `harmed` holds the UIDs of the
/// objects that the scenario itself has deleted.
pub(super) fn check(subject: &Subject, changes: &[Change], harmed: &HashSet<String>) -> Result<()> {
    let mut world = World::default();
    for (position, change) in changes.iter().enumerate() {
        let old = world.apply(change);
        let moment = Moment {
            world: &world,
            main: subject.watched[0],
            change,
            old: old.as_deref(),
            past: &changes[..position],
            harmed,
        };
        if let Some(broken) = subject
            .invariants
            .iter()
            .chain(SHARED)
            .find(|rule| (rule.holds)(&moment) == Some(false))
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

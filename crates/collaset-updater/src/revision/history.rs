//! The revisions of one set or decoration.

use std::{collections::HashSet, sync::Arc};

use drover_core::meta::MetaExt;
use drover_runtime::{View, Write, json::as_go_prints, names, template::controlled_by};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{COLLISION_LABEL, Content, HASH_LABEL, Revision, UPDATE_CHECKS, content, hash};
use crate::caches::Namespace;

const DEFAULT_LIMIT: usize = 20;

/// Oldest first.
pub(crate) struct History(Vec<Arc<Revision>>);

impl History {
    pub(crate) fn of(owner: &impl View, namespace: &impl Namespace) -> Self {
        let mut revisions = namespace.revisions_of(owner.uid_str());
        revisions.sort_by_key(|revision| revision.number);
        Self(revisions)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Revision>> {
        self.0.iter()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<Revision>> {
        self.0.iter().find(|revision| revision.name() == name)
    }

    /// Goes by meaning, never by recomputing a name, which another controller may have hashed differently.
    pub(crate) fn find(&self, content: &Content, preferred: &str) -> Option<&Arc<Revision>> {
        self.0
            .iter()
            .filter(|revision| revision.holds(content))
            .max_by_key(|revision| revision.name() == preferred)
    }

    /// Whether another revision has a higher number, as just after a rollback to `revision`.
    pub(crate) fn is_overtaken(&self, revision: &Revision) -> bool {
        self.0
            .last()
            .is_some_and(|latest| latest.number > revision.number)
    }

    /// Whether `revision` is a name that the revisions of `owner` get.
    pub(crate) fn is_named_after(owner: &impl View, revision: &str) -> bool {
        revision
            == name(
                owner.name(),
                revision.rsplit('-').next().unwrap_or_default(),
            )
    }

    fn next_number(&self) -> i64 {
        self.0
            .last()
            .map_or(1, |latest| latest.number.saturating_add(1))
    }

    /// Creates the revision of `fields`, under the first of its possible names that is free.
    pub(crate) fn create(
        &self,
        owner: &impl View,
        selector: Option<&LabelSelector>,
        fields: Value,
        mut collisions: i32,
        namespace: &impl Namespace,
    ) -> Write {
        let data = content::data(fields);
        let printed = as_go_prints(&data);
        let hash = loop {
            let hash = hash(&format!("{printed}{collisions}"));
            if !namespace.has_revision(&name(owner.name(), &hash)) {
                break hash;
            }
            collisions = collisions.wrapping_add(1);
        };
        let mut labels = selector
            .and_then(|selector| selector.match_labels.clone())
            .unwrap_or_default();
        labels.extend([
            (HASH_LABEL.into(), hash.clone()),
            (COLLISION_LABEL.into(), collisions.to_string()),
        ]);
        let metadata = json!({"labels": labels, "ownerReferences": [controlled_by(owner)]});
        let revision = json!({"metadata": metadata, "revision": self.next_number(), "data": data});
        Write::create::<Revision>(&name(owner.name(), &hash), revision)
    }

    /// Takes in the revisions that a namesake of `owner` has left behind.
    pub(crate) fn adoptions(
        owner: &impl View,
        selector: Option<&LabelSelector>,
        namespace: &impl Namespace,
    ) -> Vec<Write> {
        let wanted = || {
            selector
                .into_iter()
                .flat_map(|selector| selector.match_labels.iter().flatten())
        };
        let is_adoptable = |revision: &&Arc<Revision>| {
            !revision.is_terminating()
                && revision.name()
                    == name(owner.name(), revision.label(HASH_LABEL).unwrap_or_default())
                && wanted().all(|(key, value)| revision.label(key) == Some(value))
        };
        let adopt = |revision: &Arc<Revision>| {
            let owners = [revision.owner_references(), &[controlled_by(owner)]].concat();
            Write::patch(
                &**revision,
                json!({"metadata": {"ownerReferences": owners}}),
            )
            .if_alive(owner)
        };
        namespace
            .revisions_of("")
            .iter()
            .filter(is_adoptable)
            .map(adopt)
            .collect()
    }

    /// Makes `updated` the newest, and deletes the oldest of those that are not `in_use`.
    pub(crate) fn tend<'a>(
        &self,
        updated: &Revision,
        limit: i32,
        in_use: impl Iterator<Item = &'a str>,
    ) -> Vec<Write> {
        let renumbering = json!({"revision": self.next_number(), "metadata": {"annotations": {UPDATE_CHECKS: null}}});
        let mut writes = Vec::from_iter(
            self.is_overtaken(updated)
                .then(|| Write::patch(updated, renumbering)),
        );
        let limit = usize::try_from(limit)
            .ok()
            .filter(|limit| *limit > 0)
            .unwrap_or(DEFAULT_LIMIT);
        if self.0.len() > limit + 1 {
            let in_use: HashSet<_> = in_use.collect();
            let is_unused = |revision: &&Arc<Revision>| {
                revision.name() != updated.name() && !in_use.contains(revision.name())
            };
            let expired = self.0.iter().rev().filter(is_unused).skip(limit);
            writes.extend(
                expired
                    .filter(|revision| !revision.is_terminating())
                    .map(|revision| Write::delete(&**revision)),
            );
        }
        writes
    }
}

fn name(owner: &str, hash: &str) -> String {
    let name = names::join(&owner.replace('.', "-"), hash);
    match name.find(|c: char| c.is_ascii_alphabetic()) {
        Some(first_letter) => name[first_letter..].to_owned(),
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::name;

    #[test]
    fn a_name_is_fit_for_a_label() {
        assert_eq!(name("7-up.example", "64785cc885"), "up-example-64785cc885");
        assert_eq!(name(&"a".repeat(253), "64785cc885").len(), 63);
    }
}

//! Finds, creates, adopts and deletes the ControllerRevisions of one owner, which is a CollaSet or
//! a PodDecoration.

use std::collections::HashSet;

use drover_core::meta::MetaExt;
use drover_runtime::{Failure, View, Write, json::as_go_prints, names, template::controlled_by};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    content::{self, RevisionContent, SetTemplates},
    view::{
        COLLISION_LABEL, HASH_LABEL, LazyRevision, Revision, Revisions, UPDATE_CHECKS_ANNOTATION,
    },
};
use crate::model::failures::is_name_taken;

/// The number of unused revisions to keep if the owner sets no `historyLimit`.
const DEFAULT_LIMIT: usize = 20;

pub(crate) struct History<'a> {
    /// The revisions that the owner controls, oldest first.
    owned: Vec<&'a LazyRevision>,
    /// All revisions that were read: the owner's, those without a controller, and some of other
    /// owners.
    known: &'a Revisions,
}

impl<'a> History<'a> {
    pub(crate) fn of(owner: &impl View, known: &'a Revisions) -> Self {
        let is_owned = |revision: &&LazyRevision| {
            revision.controller().map(|controller| &*controller.uid) == Some(owner.uid_str())
        };
        let mut owned: Vec<_> = known.iter().filter(is_owned).collect();
        owned.sort_by_key(|revision| revision.number);
        Self { owned, known }
    }

    /// Searches use this order, because they then rarely have to parse an old revision.
    pub(crate) fn newest_first(&self) -> impl Iterator<Item = &'a LazyRevision> {
        self.owned.iter().rev().copied()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'a LazyRevision> {
        self.newest_first().find(|revision| revision.name() == name)
    }

    pub(crate) fn set_templates(&self, name: &str) -> Option<&'a SetTemplates> {
        Some(self.get(name)?.set_templates()?)
    }

    /// Finds the revision of `content`, trying the one called `preferred` first. The search
    /// compares contents rather than names, because another controller may have hashed the name
    /// differently.
    pub(crate) fn find(
        &self,
        content: &RevisionContent,
        preferred: &str,
    ) -> Option<&'a LazyRevision> {
        let normalized = content.normalized();
        let mut candidates = self.get(preferred).into_iter().chain(self.newest_first());
        candidates.find(|revision| revision.is_equivalent_to(&normalized))
    }

    /// Whether another revision has a higher number, as just after a rollback to `revision`.
    pub(crate) fn has_newer_than(&self, revision: &Revision) -> bool {
        self.latest_number() > Some(revision.number)
    }

    /// Whether `owner` could have given a revision this name.
    pub(crate) fn is_named_after(owner: &impl View, revision: &str) -> bool {
        let hash = revision.rsplit('-').next().unwrap_or_default();
        revision == name(owner.name(), hash)
    }

    fn latest_number(&self) -> Option<i64> {
        self.owned.last().map(|latest| latest.number)
    }

    fn next_number(&self) -> i64 {
        self.latest_number().unwrap_or(0).saturating_add(1)
    }

    /// Creates the revision of `fields`. The collision count is raised until the name is free.
    pub(crate) fn create(
        &self,
        owner: &impl View,
        selector: Option<&LabelSelector>,
        fields: Value,
        mut collisions: i32,
        failures: &[Failure],
    ) -> Write {
        let data = content::data(fields);
        let printed = as_go_prints(&data);
        let match_labels = selector.and_then(|selector| selector.match_labels.clone());
        let mut labels = match_labels.unwrap_or_default();
        loop {
            let hash = content::hash(&format!("{printed}{collisions}"));
            let name = name(owner.name(), &hash);
            labels.insert(HASH_LABEL.into(), hash);
            labels.insert(COLLISION_LABEL.into(), collisions.to_string());
            let metadata = json!({"labels": labels, "ownerReferences": [controlled_by(owner)]});
            let revision =
                json!({"metadata": metadata, "revision": self.next_number(), "data": data});
            let create = Write::create::<Revision>(&name, revision);
            if self.known.get(&name).is_none() && !is_name_taken(&create, failures) {
                return create;
            }
            collisions = collisions.wrapping_add(1);
        }
    }

    /// Adopts the revisions that an earlier object with the name of `owner` has orphaned.
    pub(crate) fn adoptions(
        &self,
        owner: &impl View,
        selector: Option<&LabelSelector>,
    ) -> Vec<Write> {
        let match_labels = selector.and_then(|selector| selector.match_labels.as_ref());
        let is_adoptable = |revision: &&LazyRevision| {
            let hash = revision.label(HASH_LABEL).unwrap_or_default();
            let mut required = match_labels.into_iter().flatten();
            revision.controller().is_none()
                && !revision.is_terminating()
                && revision.name() == name(owner.name(), hash)
                && required.all(|(key, value)| revision.label(key) == Some(value))
        };
        let adopt = |revision: &LazyRevision| {
            let owners = [revision.owner_references(), &[controlled_by(owner)]].concat();
            let patch = json!({"metadata": {"ownerReferences": owners}});
            let write = Write::patch(&*revision.cached, patch);
            write.tagged("owner").if_alive(owner)
        };
        self.known.iter().filter(is_adoptable).map(adopt).collect()
    }

    /// Gives `updated` the highest number, and deletes the unused revisions beyond `limit`.
    pub(crate) fn renumber_and_truncate<'n>(
        &self,
        updated: &Revision,
        limit: i32,
        in_use: impl Iterator<Item = &'n str>,
    ) -> Vec<Write> {
        let mut writes = Vec::new();
        if self.has_newer_than(updated) {
            let metadata = json!({"annotations": {UPDATE_CHECKS_ANNOTATION: null}});
            let patch = json!({"revision": self.next_number(), "metadata": metadata});
            writes.push(Write::patch(updated, patch).tagged("number"));
        }
        let limit = match usize::try_from(limit) {
            Ok(0) | Err(_) => DEFAULT_LIMIT,
            Ok(limit) => limit,
        };
        if self.owned.len() > limit + 1 {
            let in_use: HashSet<_> = in_use.collect();
            let is_unused = |revision: &&LazyRevision| {
                revision.name() != updated.name() && !in_use.contains(revision.name())
            };
            let expired = self.newest_first().filter(is_unused).skip(limit);
            for revision in expired.filter(|revision| !revision.is_terminating()) {
                writes.push(Write::delete(&*revision.cached));
            }
        }
        writes
    }
}

/// The name of a revision. It is also a label value on pods, so it is cut to the length of a label
/// value.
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

//! A cached ControllerRevision, and the collection of revisions that one decision reads.

use std::{cell::OnceCell, collections::BTreeMap, ops::Deref, sync::Arc};

use drover_api::schema::RawObject;
use drover_core::meta::MetaExt;
use k8s_openapi::{
    api::apps::v1::ControllerRevision, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::Deserialize;
use serde_json::Value;

use super::content::{DecorationContent, RevisionContent, SetTemplates};

pub(crate) const HASH_LABEL: &str = "controller.kubernetes.io/hash";
/// An annotation with the API server's answers about updates to the revision: what admission
/// changes in a new pod, and the last refusal.
pub(crate) const UPDATE_CHECKS_ANNOTATION: &str = "drover.dev/update-checks";
/// A label with the collision count that went into the revision's hash.
pub(super) const COLLISION_LABEL: &str = "controller.kubernetes.io/collision";

/// A ControllerRevision, whose data stays JSON text.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ControllerRevision)]
#[serde(from = "Stored")]
pub(crate) struct Revision {
    metadata: ObjectMeta,
    pub(super) number: i64,
    /// The data is kept only if a CollaSet or a PodDecoration controls the revision.
    data: Option<RawObject>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    revision: i64,
    data: Option<RawObject>,
}

impl From<Stored> for Revision {
    fn from(stored: Stored) -> Self {
        let mut owners = stored.metadata.owner_references.iter().flatten();
        let controller = owners.find(|owner| owner.controller == Some(true));
        let data = match controller.map(|owner| owner.kind.as_str()) {
            Some("CollaSet" | "PodDecoration") => stored.data,
            _ => None,
        };
        Self {
            metadata: stored.metadata,
            number: stored.revision,
            data,
        }
    }
}

impl Revision {
    fn parse(&self) -> Option<RevisionContent> {
        let fields = &self.data.as_ref()?.to_value()["spec"];
        match &*self.controller()?.kind {
            "CollaSet" => RevisionContent::parse_set(fields).ok(),
            _ => RevisionContent::parse_decoration(fields).ok(),
        }
    }

    pub(crate) fn collision_count(&self) -> i32 {
        let label = self.label(COLLISION_LABEL).unwrap_or_default();
        label.parse().unwrap_or(0)
    }
}

/// A revision whose data is parsed on first use. It is dropped after one decision, because the
/// parsed data takes about ten times the memory of its JSON.
pub(crate) struct LazyRevision {
    pub(crate) cached: Arc<Revision>,
    content: OnceCell<Option<RevisionContent>>,
}

impl Deref for LazyRevision {
    type Target = Revision;

    fn deref(&self) -> &Revision {
        &self.cached
    }
}

impl LazyRevision {
    /// Returns `None` if the revision belongs to another kind, or if its data is invalid.
    fn content(&self) -> Option<&RevisionContent> {
        self.content.get_or_init(|| self.cached.parse()).as_ref()
    }

    pub(crate) fn set_templates(&self) -> Option<&Arc<SetTemplates>> {
        self.content()?.templates()
    }

    pub(crate) fn decoration(&self) -> Option<&DecorationContent> {
        self.content()?.decoration()
    }

    /// Whether the revision's content has the given [normalized](RevisionContent::normalized) form.
    pub(crate) fn is_equivalent_to(&self, normalized: &Value) -> bool {
        self.content()
            .is_some_and(|content| content.normalized() == *normalized)
    }
}

/// The revisions that one decision reads, by name.
#[derive(Default)]
pub(crate) struct Revisions(BTreeMap<String, LazyRevision>);

impl Revisions {
    pub(crate) fn get(&self, name: &str) -> Option<&LazyRevision> {
        self.0.get(name)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &LazyRevision> {
        self.0.values()
    }

    pub(crate) fn extend(&mut self, revisions: impl IntoIterator<Item = Arc<Revision>>) {
        for cached in revisions {
            let (name, content) = (cached.name().to_owned(), OnceCell::new());
            self.0.insert(name, LazyRevision { cached, content });
        }
    }
}

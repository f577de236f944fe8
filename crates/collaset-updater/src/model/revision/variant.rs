//! The revisions from which a pod is rendered: one revision of its CollaSet, and one of each
//! PodDecoration that adds to the pod.

use std::{fmt, sync::Arc};

use drover_core::{meta::MetaExt, pod::PodView};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::keys;

/// One revision of one decoration.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct DecorationRevision {
    pub(crate) name: String,
    pub(crate) revision: String,
}

impl DecorationRevision {
    pub(crate) fn new(name: &str, revision: &str) -> Self {
        let (name, revision) = (name.into(), revision.into());
        Self { name, revision }
    }
}

/// One revision of a set, together with one revision of each decoration that applies.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Variant {
    pub(crate) revision: Arc<str>,
    /// The list is sorted by name.
    decorations: Box<[DecorationRevision]>,
}

impl Variant {
    pub(crate) fn new(
        revision: Arc<str>,
        decorations: impl IntoIterator<Item = DecorationRevision>,
    ) -> Self {
        let mut decorations: Vec<_> = decorations.into_iter().collect();
        decorations.sort();
        decorations.dedup_by(|a, b| a.name == b.name);
        Self {
            revision,
            decorations: decorations.into(),
        }
    }

    /// Reads the variant of `pod`. The pod's labels list the same decorations as its annotation,
    /// and are used if the annotation is corrupt.
    pub(crate) fn of_pod(pod: &PodView) -> Self {
        let labelled = |(key, revision): (&String, &String)| {
            let name = key.strip_prefix(keys::DECORATION_PREFIX)?;
            Some(DecorationRevision::new(name, revision))
        };
        let decorations: Vec<_> = pod
            .json_annotation(keys::DECORATIONS_ANNOTATION)
            .unwrap_or_else(|| pod.labels().iter().filter_map(labelled).collect());
        let revision = pod.label(keys::REVISION_LABEL).unwrap_or_default();
        Self::new(revision.into(), decorations)
    }

    pub(crate) fn with_revision(&self, revision: &Arc<str>) -> Self {
        Self {
            revision: revision.clone(),
            decorations: self.decorations.clone(),
        }
    }

    pub(crate) fn decorations(&self) -> &[DecorationRevision] {
        &self.decorations
    }

    /// The revision of the decoration called `name`.
    pub(crate) fn decoration(&self, name: &str) -> Option<&str> {
        let mut decorations = self.decorations.iter();
        Some(&decorations.find(|applied| applied.name == name)?.revision)
    }

    /// The names of all ControllerRevisions in the variant.
    pub(crate) fn revision_names(&self) -> impl Iterator<Item = &str> {
        let of_decorations = self.decorations.iter().map(|applied| &*applied.revision);
        of_decorations.chain([&*self.revision])
    }

    pub(crate) fn decorations_as_json(&self) -> String {
        json!(self.decorations).to_string()
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.revision)?;
        self.decorations
            .iter()
            .try_for_each(|applied| write!(f, "+{}", applied.revision))
    }
}

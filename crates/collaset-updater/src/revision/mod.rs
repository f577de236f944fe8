//! Revisions: the templates that a set or a decoration has had, stored as ControllerRevisions.

pub(crate) mod content;
mod history;
pub(crate) mod meaning;
mod typed;
mod variant;

use std::sync::Arc;

pub(crate) use content::{Blueprint, ClaimTemplate, Content, Decor};
use drover_core::meta::MetaExt;
pub(crate) use history::History;
use k8s_openapi::{
    api::apps::v1::ControllerRevision, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::Deserialize;
use serde_json::Value;
pub(crate) use variant::{Applied, Variant};

pub(crate) const HASH_LABEL: &str = "controller.kubernetes.io/hash";
/// An annotation with what the API server has said about updates to the revision.
pub(crate) const UPDATE_CHECKS: &str = "drover.dev/update-checks";
const COLLISION_LABEL: &str = "controller.kubernetes.io/collision";

/// A ControllerRevision, decoded once when it enters the cache.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ControllerRevision)]
#[serde(from = "Stored")]
pub(crate) struct Revision {
    metadata: ObjectMeta,
    number: i64,
    /// `None` if it is another kind's, or cannot be read.
    content: Option<Content>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    revision: i64,
    #[serde(default)]
    data: Value,
}

impl From<Stored> for Revision {
    fn from(
        Stored {
            metadata,
            revision,
            data,
        }: Stored,
    ) -> Self {
        let revision = Self {
            metadata,
            number: revision,
            content: None,
        };
        let content = match revision.controller().map(|owner| &*owner.kind) {
            Some("CollaSet") => Content::parse_set(&data["spec"]).ok(),
            Some("PodDecoration") => Content::parse_decoration(&data["spec"]).ok(),
            _ => None,
        };
        Self {
            content,
            ..revision
        }
    }
}

impl Revision {
    pub(crate) fn blueprint(&self) -> Option<&Arc<Blueprint>> {
        self.content.as_ref()?.blueprint()
    }

    pub(crate) fn decor(&self) -> Option<&Decor> {
        self.content.as_ref()?.decor()
    }

    pub(crate) fn holds(&self, content: &Content) -> bool {
        self.content
            .as_ref()
            .is_some_and(|own| own.meaning == content.meaning)
    }

    pub(crate) fn collision_count(&self) -> i32 {
        self.label(COLLISION_LABEL)
            .and_then(|count| count.parse().ok())
            .unwrap_or(0)
    }
}

/// 32-bit FNV-1, in Kubernetes' alphabet without vowels.
fn hash(text: &str) -> String {
    let hash = text.bytes().fold(0x811c_9dc5_u32, |hash, byte| {
        hash.wrapping_mul(0x0100_0193) ^ u32::from(byte)
    });
    hash.to_string()
        .bytes()
        .map(|digit| char::from(b"456789bcdf"[usize::from(digit - b'0')]))
        .collect()
}

//! Reads object metadata.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};

/// Metadata accessors that borrow where [`ResourceExt`] clones.
pub trait MetaExt: Resource + Sized {
    /// Returns the name, or an empty string if the object has none yet.
    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    /// Returns the UID, or an empty string if the object was never stored.
    fn uid_str(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    /// Returns the value of a label.
    fn label(&self, key: &str) -> Option<&str> {
        value_of(self.labels(), key)
    }

    /// Returns the value of an annotation.
    fn annotation(&self, key: &str) -> Option<&str> {
        value_of(self.annotations(), key)
    }

    /// Parses an annotation as JSON. Returns `None` if it is missing or is not a valid `T`.
    fn json_annotation<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Option<T> {
        serde_json::from_str(self.annotation(key)?).ok()
    }

    /// Whether deletion has been requested.
    fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// Whether the object has this finalizer.
    fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers()
            .iter()
            .any(|existing| existing == finalizer)
    }

    /// Returns the owner reference that has `controller: true`.
    fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references()
            .iter()
            .find(|owner| owner.controller == Some(true))
    }
}

impl<K: Resource> MetaExt for K {}

/// Looks up a key by a linear scan. With so few keys that is faster than a tree search, because
/// most keys differ in length and their bytes are never compared.
fn value_of<'a>(map: &'a BTreeMap<String, String>, key: &str) -> Option<&'a str> {
    map.iter()
        .find(|(other, _)| *other == key)
        .map(|(_, value)| value.as_str())
}

/// Deserializes metadata without its two largest parts: `managedFields` and kubectl's
/// last-applied-configuration annotation. Use it with `#[serde(deserialize_with)]` on cached types.
pub fn slim<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct KeptFields {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        finalizers: Option<Box<[String]>>,
        owner_references: Option<Box<[OwnerReference]>>,
    }

    let mut meta = KeptFields::deserialize(deserializer)?;
    if let Some(annotations) = &mut meta.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    Ok(ObjectMeta {
        name: meta.name,
        namespace: meta.namespace,
        uid: meta.uid,
        resource_version: meta.resource_version,
        generation: meta.generation,
        creation_timestamp: meta.creation_timestamp,
        deletion_timestamp: meta.deletion_timestamp,
        deletion_grace_period_seconds: meta.deletion_grace_period_seconds,
        labels: meta.labels,
        annotations: meta.annotations,
        finalizers: meta.finalizers.map(Vec::from),
        owner_references: meta.owner_references.map(Vec::from),
        ..ObjectMeta::default()
    })
}

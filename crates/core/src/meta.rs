//! Reading object metadata.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};

/// Shorthands that borrow where [`ResourceExt`] clones.
pub trait MetaExt: Resource + Sized {
    /// The name; empty for an object that has none yet.
    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    /// The UID; empty for an object that was never stored.
    fn uid_str(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    /// The value of a label.
    fn label(&self, key: &str) -> Option<&str> {
        value_of(self.labels(), key)
    }

    /// The value of an annotation.
    fn annotation(&self, key: &str) -> Option<&str> {
        value_of(self.annotations(), key)
    }

    /// The value of an annotation that holds JSON; `None` if it is missing or does not fit `T`.
    fn json_annotation<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Option<T> {
        serde_json::from_str(self.annotation(key)?).ok()
    }

    /// Whether deletion has been requested.
    fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// Whether the object carries this finalizer.
    fn holds_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers().iter().any(|held| held == finalizer)
    }

    /// The owner that manages this object.
    fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references()
            .iter()
            .find(|owner| owner.controller == Some(true))
    }
}

impl<K: Resource> MetaExt for K {}

/// Faster than a search among so few keys: most differ in length, so their text is not read.
fn value_of<'a>(map: &'a BTreeMap<String, String>, key: &str) -> Option<&'a str> {
    map.iter()
        .find(|(other, _)| *other == key)
        .map(|(_, value)| value.as_str())
}

/// Deserializes metadata without its two largest parts, `managedFields` and kubectl's copy of the
/// last applied manifest. For `#[serde(deserialize_with)]` on the views that a cache holds.
pub fn slim<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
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

    let mut meta = Slim::deserialize(deserializer)?;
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

//! Server-side apply, for children that must stay in sync with their owner's spec.
//!
//! A child is applied again only if it has drifted, so a controller at rest sends nothing. An annotation
//! holds a hash of what was applied, which shows a change of the spec. When someone else changes or removes
//! an applied field, the API server takes the field out of our entry in `managedFields`, which shows drift.

use std::marker::PhantomData;

use drover_core::meta::MetaExt;
use kube::{Resource, core::ObjectMeta};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::{Method, Verb, Write};
use crate::{View, names};

pub(crate) const FIELD_MANAGER: &str = "drover";
const HASH_ANNOTATION: &str = "drover.dev/applied-hash";
/// No object of ours has this `resourceVersion`. With it as the precondition, an apply creates an object
/// that is missing, and conflicts with one that exists.
const NO_VERSION: &str = "1";

/// The view of a child of kind `K` that is written with [`Write::apply`].
#[derive(Clone, Debug)]
pub struct AppliedView<K> {
    metadata: ObjectMeta,
    /// The `fieldsV1` of our entry in `managedFields`, as JSON text, which is far smaller than its tree.
    owned_fields: String,
    kind: PhantomData<K>,
}

impl Write {
    /// Makes the child called `name` match `desired`. Returns `None` if it already does.
    ///
    /// `existing` is the child, if the reconciled object has it. An object of that name that is not passed
    /// as `existing` is never overwritten: the write fails as [`NameTaken`](super::FailureReason::NameTaken).
    pub fn apply<K: View>(
        name: &str,
        desired: impl Serialize,
        existing: Option<&AppliedView<K>>,
    ) -> Option<Self> {
        let mut fields = json!(desired);
        let hash = names::hash(&fields.to_string());
        if let Some(existing) = existing
            && existing.annotation(HASH_ANNOTATION) == Some(&hash)
            && existing.owns_all(&fields)
        {
            return None;
        }
        let (verb, version) = match existing {
            Some(existing) => (Verb::Update, existing.metadata.resource_version.as_deref()),
            None => (Verb::Create, Some(NO_VERSION)),
        };
        fields["metadata"]["annotations"][HASH_ANNOTATION] = hash.into();
        fields["metadata"]["resourceVersion"] = json!(version);
        Some(Self {
            method: Method::Apply(verb),
            ..Self::create::<AppliedView<K>>(name, fields)
        })
    }
}

impl<K> AppliedView<K> {
    fn owns_all(&self, desired: &Value) -> bool {
        // These fields identify the object, and no manager owns them.
        let mut desired = desired.clone();
        let identity = json!({"apiVersion": null, "kind": null, "metadata": {"name": null, "namespace": null}});
        json_patch::merge(&mut desired, &identity);
        serde_json::from_str(&self.owned_fields).is_ok_and(|owned| covers(&owned, &desired))
    }
}

/// Whether the field set `owned` includes every field of `desired`.
fn covers(owned: &Map<String, Value>, desired: &Value) -> bool {
    let child_covers = |child: &Value, desired| {
        child
            .as_object()
            .is_some_and(|owned| covers(owned, desired))
    };
    match desired {
        // A field without children in the set is owned as a whole.
        _ if owned.is_empty() => true,
        Value::Object(fields) => {
            fields
                .iter()
                .all(|(name, value)| match owned.get(&format!("f:{name}")) {
                    Some(child) => child_covers(child, value),
                    None => is_blank(value),
                })
        }
        Value::Array(items) => items.iter().all(|item| {
            owned
                .iter()
                .any(|(path, child)| selects(path, item) && child_covers(child, item))
        }),
        _ => true,
    }
}

/// Whether `path`, which is `k:<keys>` or `v:<value>`, selects the list item `item`.
fn selects(path: &str, item: &Value) -> bool {
    match path
        .split_once(':')
        .map(|(prefix, json)| (prefix, serde_json::from_str(json)))
    {
        // A key that the item lacks has been defaulted, as a port's protocol is.
        Some(("k", Ok(Value::Object(keys)))) => keys
            .iter()
            .all(|(key, value)| item.get(key).is_none_or(|own| own == value)),
        Some(("v", Ok(value))) => value == *item,
        _ => false,
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Array(items) => items.is_empty(),
        _ => value.is_null(),
    }
}

impl<'de, K> Deserialize<'de> for AppliedView<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Object {
            metadata: ObjectMeta,
        }
        let Object { mut metadata } = Object::deserialize(deserializer)?;
        let ours = metadata
            .managed_fields
            .take()
            .into_iter()
            .flatten()
            .find(|entry| {
                entry.manager.as_deref() == Some(FIELD_MANAGER)
                    && entry.operation.as_deref() == Some("Apply")
            });
        let owned_fields = ours
            .and_then(|entry| entry.fields_v1)
            .map(|fields| fields.0.to_string());
        Ok(Self {
            metadata,
            owned_fields: owned_fields.unwrap_or_default(),
            kind: PhantomData,
        })
    }
}

impl<K: View> Resource for AppliedView<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    crate::cache::same_resource_as!(K);

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

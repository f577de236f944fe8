//! Decoding that fails for one object at a time, where kube would fail the whole list.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::value::RawValue;

use super::View;

/// An object that the API server stores but that does not fit its Rust type.
#[derive(Clone, Debug, Deserialize)]
pub struct Undecodable {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    /// The field at fault, and what is wrong with it.
    #[serde(skip)]
    pub fault: String,
}

impl Undecodable {
    /// The object's UID.
    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }
}

/// An object, or the reason why it cannot be decoded. Unlike kube's `DeserializeGuard`, this names the field
/// at fault, and does not parse each object into a tree first.
#[derive(Clone, Debug)]
pub(crate) struct Decoded<V>(pub(crate) Result<Arc<V>, Arc<Undecodable>>);

impl<V: View> Decoded<V> {
    pub(super) fn new(mut view: V) -> Self {
        view.meta_mut().managed_fields = None;
        Self(Ok(Arc::new(view)))
    }

    /// Fails only if not even the metadata can be read.
    pub(super) fn from_json(json: &str) -> serde_json::Result<Self> {
        // Tracking the path costs time, so only the rare second attempt does it.
        let decoded = serde_json::from_str(json).or_else(|_| {
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
        });
        match decoded {
            Ok(view) => Ok(Self::new(view)),
            Err(error) => {
                let text = error.to_string();
                // A position in the API server's reply means nothing to the user.
                let fault = text
                    .rsplit_once(" at line ")
                    .map_or(&*text, |(fault, _)| fault)
                    .to_owned();
                Ok(Self(Err(Arc::new(Undecodable {
                    fault,
                    ..serde_json::from_str(json)?
                }))))
            }
        }
    }

    /// The `resourceVersion`, as a number.
    pub(super) fn version_number(&self) -> u64 {
        self.meta()
            .resource_version
            .as_deref()
            .and_then(|version| version.parse().ok())
            .unwrap_or(0)
    }
}

impl<'de, V: View> Deserialize<'de> for Decoded<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(<&RawValue>::deserialize(deserializer)?.get()).map_err(D::Error::custom)
    }
}

/// Implements the methods of `Resource` that name a kind, by delegating to another type.
macro_rules! same_resource_as {
    ($other:ty) => {
        fn kind((): &()) -> std::borrow::Cow<'_, str> {
            <$other>::kind(&())
        }

        fn group((): &()) -> std::borrow::Cow<'_, str> {
            <$other>::group(&())
        }

        fn version((): &()) -> std::borrow::Cow<'_, str> {
            <$other>::version(&())
        }

        fn plural((): &()) -> std::borrow::Cow<'_, str> {
            <$other>::plural(&())
        }
    };
}
pub(crate) use same_resource_as;

impl<V: View> Resource for Decoded<V> {
    type DynamicType = ();
    type Scope = V::Scope;

    same_resource_as!(V);

    fn meta(&self) -> &ObjectMeta {
        self.0
            .as_ref()
            .map_or_else(|undecodable| &undecodable.metadata, |view| view.meta())
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        match &mut self.0 {
            Ok(view) => Arc::make_mut(view).meta_mut(),
            Err(undecodable) => &mut Arc::make_mut(undecodable).metadata,
        }
    }
}

#[cfg(test)]
mod tests {
    use drover_core::{meta::MetaExt, pod::PodView};
    use kube::core::ObjectList;

    use super::*;

    #[test]
    fn one_bad_object_does_not_fail_its_list() {
        let list = r#"{"metadata": {}, "items": [
            {"metadata": {"name": "bad"}, "spec": {"containers": [{"name": 7}]}},
            {"metadata": {"name": "good"}}
        ]}"#;
        let items = serde_json::from_str::<ObjectList<Decoded<PodView>>>(list)
            .unwrap()
            .items;
        assert_eq!(items[0].name(), "bad");
        assert_eq!(
            items[0].0.as_ref().unwrap_err().fault,
            "spec.containers[0].name: invalid type: integer `7`, expected a string"
        );
        assert_eq!(items[1].0.as_ref().unwrap().name(), "good");
    }
}

//! A user's pod template, carried as JSON so that fields newer than our types survive.

use std::collections::BTreeMap;

use drover_core::conditions::Cause;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::spec::{json_size, within};

pub use crate::reasons::INVALID_TEMPLATE;

/// A plan holds a copy of the template for each pod that it creates, so this limit bounds the plan's memory.
const SIZE_LIMIT: usize = 256 * 1024;

/// A JSON object.
pub type Object = Map<String, Value>;

/// A pod template whose labels, annotations and container names have been checked. The API server validates the rest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodTemplate {
    /// The pod's labels.
    pub labels: BTreeMap<String, String>,
    /// The pod's annotations.
    pub annotations: BTreeMap<String, String>,
    /// The pod's finalizers.
    pub finalizers: Vec<String>,
    /// `spec.containers`. A parsed template has at least one, and each has a name.
    pub containers: Vec<Object>,
    /// The rest of the spec.
    pub spec: Object,
    /// The fields beside `spec` and in `metadata` that a pod does not have. They are sent with the rest,
    /// so that the API server's field validation names them.
    unknown: Object,
    unknown_metadata: Object,
}

/// The fields that mean nothing in a template, and are left out. The template in a ControllerRevision has `$patch`.
const IGNORED: [&str; 4] = ["$patch", "apiVersion", "kind", "status"];
const IGNORED_METADATA: [&str; 12] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generateName",
    "generation",
    "managedFields",
    "name",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

#[derive(Deserialize)]
#[serde(expecting = "a pod template")]
struct RawTemplate {
    metadata: Option<Metadata>,
    spec: Spec,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Metadata {
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    finalizers: Option<Vec<String>>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize)]
#[serde(expecting = "a pod spec")]
struct Spec {
    containers: Vec<Object>,
    #[serde(flatten)]
    rest: Object,
}

impl PodTemplate {
    /// The containers, and then the init containers.
    pub fn all_containers(&self) -> impl Iterator<Item = &Object> {
        let init = self
            .spec
            .get("initContainers")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        self.containers
            .iter()
            .chain(init.filter_map(Value::as_object))
    }

    /// Reads the template at `spec.template` of some object. The error names the field at fault.
    pub fn parse<'de>(template: impl serde::Deserializer<'de>) -> Result<Self, Cause> {
        Self::parse_at("spec.template", template)
    }

    /// Like [`parse`](Self::parse), for the template at `field`.
    pub fn parse_at<'de>(
        field: &str,
        template: impl serde::Deserializer<'de>,
    ) -> Result<Self, Cause> {
        let invalid = |path: &str, fault: &str| {
            Cause::new(
                INVALID_TEMPLATE,
                format!(
                    "{}: {fault}",
                    format!("{field}.{path}").trim_end_matches('.')
                ),
            )
        };
        let RawTemplate {
            metadata,
            spec,
            rest,
        } = serde_path_to_error::deserialize(template)
            .map_err(|error| invalid(&error.path().to_string(), &error.inner().to_string()))?;
        if spec.containers.is_empty() {
            return Err(invalid(
                "spec.containers",
                "at least one container is required",
            ));
        }
        if let Some(position) = spec
            .containers
            .iter()
            .position(|container| text(container, "name").is_empty())
        {
            return Err(invalid(
                &format!("spec.containers[{position}].name"),
                "a name is required",
            ));
        }
        let metadata = metadata.unwrap_or_default();
        let template = Self {
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            finalizers: metadata.finalizers.unwrap_or_default(),
            containers: spec.containers,
            spec: spec.rest,
            unknown: without(rest, &IGNORED),
            unknown_metadata: without(metadata.rest, &IGNORED_METADATA),
        };
        let Self {
            labels,
            annotations,
            finalizers,
            containers,
            spec,
            ..
        } = &template;
        let size = json_size(&(labels, annotations, finalizers, containers, spec));
        within(&format!("the size of {field} in bytes"), size, SIZE_LIMIT)?;
        Ok(template)
    }

    /// Adds labels, which override those of the template.
    #[must_use]
    pub fn with_labels<'a>(mut self, labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.labels.extend(
            labels
                .into_iter()
                .map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        self
    }

    /// The template's JSON, as a Job embeds it.
    pub fn into_json(mut self) -> Value {
        self.spec
            .insert("containers".into(), self.containers.into());
        let mut metadata = self.unknown_metadata;
        metadata.insert("labels".into(), json!(self.labels));
        metadata.insert("annotations".into(), json!(self.annotations));
        metadata.insert("finalizers".into(), json!(self.finalizers));
        self.unknown.extend([
            ("metadata".into(), metadata.into()),
            ("spec".into(), self.spec.into()),
        ]);
        self.unknown.into()
    }

    /// A pod made from the template, which `owner` controls.
    pub fn into_pod(self, owner: &impl Resource<DynamicType = ()>) -> Value {
        let mut pod = self.into_json();
        pod["metadata"]["ownerReferences"] = json!([controlled_by(owner)]);
        pod
    }
}

/// A template of any kind, without the fields that mean nothing in a template. The result always has `metadata`.
pub fn without_ignored_fields(mut template: Value) -> Value {
    let keep_all_but = |fields: &mut Value, ignored: &[&str]| {
        *fields = without(
            fields
                .as_object_mut()
                .map(std::mem::take)
                .unwrap_or_default(),
            ignored,
        )
        .into();
    };
    keep_all_but(&mut template, &IGNORED);
    keep_all_but(&mut template["metadata"], &IGNORED_METADATA);
    template
}

fn without(mut fields: Object, ignored: &[&str]) -> Object {
    fields.retain(|field, _| !ignored.contains(&&**field));
    fields
}

/// The reference by which `owner` controls a child, and waits for it in a foreground deletion.
pub fn controlled_by(owner: &impl Resource<DynamicType = ()>) -> OwnerReference {
    OwnerReference {
        block_owner_deletion: Some(true),
        ..owner.controller_owner_ref(&()).unwrap_or_default()
    }
}

/// The string at `key`; empty if there is none.
pub fn text<'a>(object: &'a Object, key: &str) -> &'a str {
    object.get(key).and_then(Value::as_str).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_unknown_to_us_reach_the_pod() {
        let spec = json!({"containers": [{"name": "c", "future": 1}], "alsoNew": {"x": [2]}});
        let template =
            PodTemplate::parse(json!({"metadata": {"labels": {"a": "1", "b": "1"}}, "spec": spec}));
        let pod = template.unwrap().with_labels([("b", "2")]).into_json();
        assert_eq!(pod["spec"], spec);
        assert_eq!(pod["metadata"]["labels"], json!({"a": "1", "b": "2"}));
    }

    #[test]
    fn misplaced_and_misspelt_metadata_is_sent_for_the_api_server_to_refuse() {
        let metadata = json!({"lables": {"a": "1"}, "name": "ignored", "creationTimestamp": null});
        let template =
            json!({"metadata": metadata, "spec": {"containers": [{"name": "c"}]}, "volumes": []});
        let pod = PodTemplate::parse(template).unwrap().into_json();
        assert_eq!(pod["volumes"], json!([]));
        assert_eq!(
            pod["metadata"],
            json!({"lables": {"a": "1"}, "labels": {}, "annotations": {}, "finalizers": []})
        );
    }

    #[test]
    fn a_fault_is_named_by_its_field() {
        let cases = [
            (
                json!("text"),
                "spec.template: invalid type: string \"text\", expected a pod template",
            ),
            (json!({}), "spec.template: missing field `spec`"),
            (
                json!({"spec": {"containers": "c"}}),
                "spec.template.spec.containers: invalid type",
            ),
            (
                json!({"spec": {"containers": []}}),
                "spec.template.spec.containers: at least one",
            ),
            (
                json!({"spec": {"containers": [{"image": "a"}]}}),
                "spec.template.spec.containers[0].name",
            ),
            (
                json!({"spec": {"containers": [{"name": "c".repeat(SIZE_LIMIT)}]}}),
                "the size of spec.template in bytes is",
            ),
            (
                json!({"metadata": {"labels": {"n": 1}}}),
                "spec.template.metadata.labels.n: invalid type",
            ),
        ];
        for (template, start) in cases {
            let message = PodTemplate::parse(&template).unwrap_err().message;
            assert!(message.starts_with(start), "{message}");
        }
    }
}

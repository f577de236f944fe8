//! Building blocks for API types and their CRDs.

use std::borrow::Cow;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube::CustomResourceExt;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json, value::RawValue};

/// A JSON object that is stored and passed on whole, so that fields newer than our types survive.
///
/// The object is kept as text and parsed on use, because its tree would take about ten times the memory.
/// In a field whose schema is [`preserve_unknown_fields`], it can hold any JSON value.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub struct RawObject(Box<RawValue>);

impl RawObject {
    /// The JSON text, as the API server sent it.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    /// Parses the text into `T`, which may read just a few fields.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.as_str())
    }

    /// The whole tree. It is null if the text is nested too deeply to parse.
    pub fn to_value(&self) -> Value {
        self.parse().unwrap_or_default()
    }

    /// The fields of the object. It is empty for any other JSON value.
    pub fn to_map(&self) -> Map<String, Value> {
        self.parse().unwrap_or_default()
    }
}

impl From<&Value> for RawObject {
    fn from(value: &Value) -> Self {
        Self(serde_json::value::to_raw_value(value).unwrap_or_default())
    }
}

impl Default for RawObject {
    fn default() -> Self {
        Self::from(&json!({}))
    }
}

/// The API server sorts the keys of a custom resource, so equal objects from it have equal text.
impl PartialEq for RawObject {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl JsonSchema for RawObject {
    fn schema_name() -> Cow<'static, str> {
        "RawObject".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

/// For `#[schemars(schema_with)]` on a field that the API server stores unchecked, whatever its type.
pub fn preserve_unknown_fields(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

/// For `#[schemars(transform)]` on a list of conditions, which then holds each type once.
pub fn keyed_by_type(list: &mut Schema) {
    list.insert("x-kubernetes-list-type".into(), json!("map"));
    list.insert("x-kubernetes-list-map-keys".into(), json!(["type"]));
    if let Some(Value::Object(item)) = list.get_mut("items") {
        item.insert("required".into(), json!(["status", "type"]));
    }
}

/// For `#[schemars(transform)]` on a number that must not be negative. A CEL rule gives a clearer
/// message than `minimum`. Both accept a value that is already stored.
pub fn not_negative(number: &mut Schema) {
    number.insert(
        "x-kubernetes-validations".into(),
        json!([{"rule": "self >= 0", "message": "must not be negative"}]),
    );
}

/// For `#[serde(skip_serializing_if)]`: Go's `omitempty`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The CRD of `K`, as controller-gen would write it: a null is dropped instead of stored, and
/// descriptions are unwrapped for `kubectl explain`. Its category lets `kubectl get drover` list all
/// kinds.
pub fn crd<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = K::crd();
    let names = &mut crd.spec.names;
    names.categories = Some(vec!["drover".into()]);
    names
        .short_names
        .take_if(|short_names| short_names.is_empty());
    for version in &mut crd.spec.versions {
        version
            .additional_printer_columns
            .take_if(|columns| columns.is_empty());
        if let Some(root) = version
            .schema
            .as_mut()
            .and_then(|schema| schema.open_api_v3_schema.as_mut())
        {
            root.title = None;
            tidy(root);
        }
    }
    crd
}

/// Like [`crd`], for a kind whose objects may have no spec.
pub fn crd_with_optional_spec<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = crd::<K>();
    crate::cel::roots(&mut crd).for_each(|root| root.required = None);
    crd
}

fn tidy(schema: &mut JSONSchemaProps) {
    schema.nullable = None;
    if let Some(text) = &mut schema.description {
        *text = text
            .split("\n\n")
            .map(|paragraph| paragraph.replace('\n', " "))
            .collect::<Vec<_>>()
            .join("\n\n");
    }
    schema
        .properties
        .iter_mut()
        .flat_map(|properties| properties.values_mut())
        .for_each(tidy);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        tidy(item);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(value)) = &mut schema.additional_properties {
        tidy(value);
    }
}

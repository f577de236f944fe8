//! An object as JSON. What is missing or of another type reads as empty.

use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::{kind::Kind, target::Target};

/// Reads the value at a JSON pointer.
pub(crate) trait Fields {
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn count(&self, pointer: &str) -> u64 {
        self.at(pointer).as_u64().unwrap_or(0)
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }
}

impl Fields for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub(crate) kind: Kind,
    pub(crate) json: Value,
}

impl Fields for Object {
    fn at(&self, pointer: &str) -> &Value {
        self.json.at(pointer)
    }
}

impl Object {
    pub(crate) fn new(kind: Kind, mut stored: DynamicObject) -> Self {
        stored.metadata.managed_fields = None;
        let (mut json, resource) = (json!(stored), kind.resource());
        // The items of a built-in kind's list do not say what they are.
        json["apiVersion"] = resource.api_version.into();
        json["kind"] = resource.kind.into();
        Self { kind, json }
    }

    pub(crate) fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub(crate) fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    pub(crate) fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    pub(crate) fn target(&self) -> Target {
        Target {
            kind: self.kind,
            name: self.name().to_owned(),
        }
    }

    pub(crate) fn label(&self, key: &str) -> &str {
        self.at("/metadata/labels")[key]
            .as_str()
            .unwrap_or_default()
    }

    pub(crate) fn json_annotation(&self, key: &str) -> Value {
        let text = self.at("/metadata/annotations")[key].as_str();
        text.and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    pub(crate) fn is_terminating(&self) -> bool {
        !self.at("/metadata/deletionTimestamp").is_null()
    }

    /// Whether the status speaks of an earlier spec.
    pub(crate) fn is_stale(&self) -> bool {
        let observed = self.at("/status/observedGeneration").as_i64();
        observed.is_some() && observed < self.at("/metadata/generation").as_i64()
    }

    pub(crate) fn condition(&self, type_: &str) -> Option<&Value> {
        self.list("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == type_)
    }

    pub(crate) fn holds(&self, type_: &str) -> bool {
        self.condition(type_)
            .is_some_and(|condition| condition["status"] == "True")
    }

    /// The jobs of a RadixBatch, in the order of its spec.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = BatchJob<'_>> {
        let entries = self.list("/status/jobStatuses");
        self.list("/spec/jobs")
            .iter()
            .enumerate()
            .map(move |(index, spec)| {
                let mut likeliest_first = entries.get(index).into_iter().chain(entries);
                let status = likeliest_first
                    .find(|entry| entry["name"] == spec["name"])
                    .unwrap_or(&Value::Null);
                BatchJob {
                    batch: self.name(),
                    index,
                    spec,
                    status,
                }
            })
    }
}

/// One job of a RadixBatch.
#[derive(Clone, Copy)]
pub(crate) struct BatchJob<'a> {
    batch: &'a str,
    pub(crate) index: usize,
    pub(crate) spec: &'a Value,
    pub(crate) status: &'a Value,
}

impl<'a> BatchJob<'a> {
    pub(crate) fn name(self) -> &'a str {
        self.spec.text("/name")
    }

    /// The name that its Job has, had or will have.
    pub(crate) fn full_name(self) -> String {
        format!("{}-{}", self.batch, self.name())
    }

    pub(crate) fn is_told_to_stop(self) -> bool {
        self.spec["stop"] == true
    }

    /// The phase of the run that the spec asks for. Until a restart is seen, the status shows the one before.
    pub(crate) fn phase(self) -> &'a str {
        let is_superseded =
            !["", self.status.text("/restart")].contains(&self.spec.text("/restart"));
        match self.status.text("/phase") {
            "" => "Waiting",
            _ if is_superseded && !self.is_told_to_stop() => "Waiting",
            phase => phase,
        }
    }

    pub(crate) fn is_done(self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed" | "Stopped")
    }
}

#[cfg(test)]
impl Object {
    /// An object whose UID is its name.
    pub(crate) fn fake(kind: Kind, name: &str, mut json: Value) -> Self {
        json["metadata"]["name"] = name.into();
        json["metadata"]["uid"] = name.into();
        json["metadata"]["generation"] = 2.into();
        Self::new(kind, serde_json::from_value(json).unwrap())
    }
}

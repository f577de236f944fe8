//! Reads the fields of an object's JSON.

use serde_json::Value;

pub(crate) trait Object {
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn object_name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn label_value(&self, key: &str) -> &str {
        self.at("/metadata/labels")[key]
            .as_str()
            .unwrap_or_default()
    }

    fn image(&self) -> &str {
        self.list("/spec/containers")
            .iter()
            .find(|container| container["name"] == "c")
            .unwrap()
            .text("/image")
    }

    fn condition(&self, type_: &str) -> &Value {
        self.list("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == type_)
            .unwrap_or(&Value::Null)
    }

    fn is(&self, type_: &str) -> bool {
        self.condition(type_)["status"] == "True"
    }

    /// The names of a pod's lifecycle labels, such as `operate`.
    fn steps(&self) -> Vec<&str> {
        let labels = self
            .at("/metadata/labels")
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| key.contains("podopslifecycle"));
        labels
            .map(|key| {
                key.strip_prefix("podopslifecycle.kusionstack.io/")
                    .unwrap_or(key.split('.').next().unwrap())
            })
            .collect()
    }

    /// Whether the pod is in service, with no trace of an operation.
    fn is_clean(&self) -> bool {
        let annotations = self.at("/metadata/annotations");
        self.steps() == ["service-available"]
            && crate::model::in_place::ANNOTATIONS
                .iter()
                .all(|key| annotations[key].is_null())
    }
}

impl Object for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

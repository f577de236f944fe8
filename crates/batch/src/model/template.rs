//! The template from which all Jobs of a batch are made, and helpers that edit its JSON.

use std::collections::BTreeMap;

use drover_api::batch::Resources;
use drover_runtime::template::{Object, PodTemplate};
use serde_json::{Value, json};

/// The parts of a Job that are the same for every item of `spec.jobs`.
#[derive(Clone, Debug, Default)]
pub(crate) struct JobTemplate {
    pub(crate) pod: PodTemplate,
    /// The labels of the Job, the Service and the pod.
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) job_annotations: BTreeMap<String, String>,
    /// The directory at which a job's input file, its payload, is mounted. If it is empty, none is mounted.
    pub(crate) payload_path: String,
}

/// The `resources` of a container. Empty quantities are left out.
pub(crate) fn container_resources(resources: &Resources) -> Value {
    let non_empty = |quantities: &BTreeMap<String, String>| -> Value {
        quantities
            .iter()
            .filter(|(_, quantity)| !quantity.is_empty())
            .map(|(name, quantity)| (name, json!(quantity)))
            .collect()
    };
    json!({"requests": non_empty(&resources.requests), "limits": non_empty(&resources.limits)})
}

/// The object at `key`, which is added if it is missing. Returns `None` if the field has another type.
pub(crate) fn object_at<'a>(parent: &'a mut Object, key: &str) -> Option<&'a mut Object> {
    get_or_insert(parent, key, json!({})).as_object_mut()
}

/// The list at `key`, which is added if it is missing. Returns `None` if the field has another type.
pub(crate) fn list_at<'a>(parent: &'a mut Object, key: &str) -> Option<&'a mut Vec<Value>> {
    get_or_insert(parent, key, json!([])).as_array_mut()
}

fn get_or_insert<'a>(parent: &'a mut Object, key: &str, empty: Value) -> &'a mut Value {
    let value = parent.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = empty;
    }
    value
}

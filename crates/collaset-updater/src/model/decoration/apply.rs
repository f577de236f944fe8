//! Applies a PodDecoration, which adds containers, volumes and other parts, to a pod template.

use drover_api::schema::RawObject;
use drover_runtime::{
    json::items,
    template::{Object, PodTemplate, text},
};
use serde_json::{Value, json};

use crate::{
    api::{AffinityPatch, DecorationTemplate, MetadataPatch, PrimaryContainerPatch},
    compat::decorations::{INJECT_AFTER, INJECT_POLICY},
};

/// The error names the part of `pod` to which the decoration cannot be applied.
pub(crate) fn apply(decoration: &DecorationTemplate, pod: &mut PodTemplate) -> Result<(), String> {
    for patch in &decoration.metadata {
        patch_metadata(patch, pod)?;
    }
    for container in decoration.init_containers.iter().map(RawObject::to_map) {
        let containers = list(&mut pod.spec, "initContainers");
        let name = text(&container, "name");
        if !containers.iter().any(|other| other["name"] == name) {
            containers.push(json!(container));
        }
    }
    for patch in &decoration.primary_containers {
        patch_containers(patch, &mut pod.containers);
    }
    add_containers(decoration, &mut pod.containers);
    let spec = &mut pod.spec;
    upsert_all(spec, "volumes", &decoration.volumes, &["name"]);
    let tolerations = &decoration.tolerations;
    upsert_all(spec, "tolerations", tolerations, &["key", "effect"]);
    if let Some(patch) = &decoration.affinity {
        patch_affinity(patch, spec);
    }
    if let Some(class) = &decoration.runtime_class_name {
        spec.insert("runtimeClassName".into(), json!(class));
    }
    Ok(())
}

fn patch_metadata(patch: &MetadataPatch, pod: &mut PodTemplate) -> Result<(), String> {
    if patch.patch_policy == "MergePatchJson" {
        for (key, json) in &patch.annotations {
            let value = pod.annotations.entry(key.clone()).or_default();
            if value.is_empty() {
                value.clone_from(json);
                continue;
            }
            let not_json = |_| format!("the annotation {key:?} is not JSON");
            let parse = |text| serde_json::from_str(text).map_err(not_json);
            let mut merged: Value = parse(value)?;
            json_patch::merge(&mut merged, &parse(json)?);
            *value = merged.to_string();
        }
        return Ok(());
    }
    for (added, existing) in [
        (&patch.labels, &mut pod.labels),
        (&patch.annotations, &mut pod.annotations),
    ] {
        for (key, value) in added {
            if patch.patch_policy == "Overwrite" || !existing.contains_key(key) {
                existing.insert(key.clone(), value.clone());
            }
        }
    }
    Ok(())
}

fn patch_containers(patch: &PrimaryContainerPatch, containers: &mut [Object]) {
    let count = containers.len();
    for (position, container) in containers.iter_mut().enumerate() {
        let is_target = match &*patch.target_policy {
            "First" => position == 0,
            "Last" => position + 1 == count,
            "ByName" => patch.name.as_deref() == Some(text(container, "name")),
            _ => true,
        };
        if is_target {
            if let Some(image) = &patch.image {
                container.insert("image".into(), json!(image));
            }
            upsert_all(container, "env", &patch.env, &["name"]);
            upsert_all(container, "volumeMounts", &patch.volume_mounts, &["name"]);
        }
    }
}

fn upsert_all(parent: &mut Object, key: &str, items: &[RawObject], merge_keys: &[&str]) {
    for item in items {
        upsert(parent, key, item.to_value(), merge_keys);
    }
}

fn add_containers(decoration: &DecorationTemplate, containers: &mut Vec<Object>) {
    let mut in_front = Vec::new();
    for container in &decoration.containers {
        let mut container = container.to_map();
        let policy = container.remove(INJECT_POLICY);
        let has_same_name = |other: &&mut Object| other.get("name") == container.get("name");
        match containers.iter_mut().find(has_same_name) {
            Some(existing) => *existing = container,
            None if policy.is_some_and(|policy| policy == INJECT_AFTER) => {
                containers.push(container)
            }
            None => in_front.push(container),
        }
    }
    containers.splice(..0, in_front);
}

fn patch_affinity(patch: &AffinityPatch, spec: &mut Object) {
    if let Some(affinity) = &patch.override_affinity {
        spec.insert("affinity".into(), affinity.to_value());
    }
    if !patch.node_selector_terms.is_empty() {
        const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
        let affinity = spec.entry("affinity").or_insert(Value::Null);
        let mut terms = items(&affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"])
            .as_slice()
            .to_vec();
        terms.extend(patch.node_selector_terms.iter().map(RawObject::to_value));
        let merge_patch = json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}});
        json_patch::merge(affinity, &merge_patch);
    }
}

/// Appends `item` to the list at `key`, or replaces the item that has the same `merge_keys`.
pub(crate) fn upsert(parent: &mut Object, key: &str, item: Value, merge_keys: &[&str]) {
    let items = list(parent, key);
    let is_same = |other: &Value| {
        merge_keys.iter().all(|key| {
            other[key].as_str().unwrap_or_default() == item[key].as_str().unwrap_or_default()
        })
    };
    match items.iter().position(is_same) {
        Some(position) => items[position] = item,
        None => items.push(item),
    }
}

/// The list at `key`. A value of another type is overwritten: such a value is either null, or
/// invalid and already refused in a dry run.
fn list<'a>(parent: &'a mut Object, key: &str) -> &'a mut Vec<Value> {
    fn as_list(value: &mut Value) -> &mut Vec<Value> {
        match value {
            Value::Array(items) => items,
            other => {
                *other = json!([]);
                as_list(other)
            }
        }
    }
    as_list(parent.entry(key).or_insert(Value::Null))
}

//! Applies a decoration to a pod template.

use drover_api::schema::RawObject;
use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::{Value, json};

use crate::{
    api::{AffinityPatch, DecorationTemplate, MetadataPatch, PrimaryContainerPatch},
    compat::decorations::{AFTER, INJECT_POLICY},
};

/// The error names the part of `pod` to which the decoration cannot be applied.
pub(crate) fn apply(decoration: &DecorationTemplate, pod: &mut PodTemplate) -> Result<(), String> {
    for patch in &decoration.metadata {
        patch_metadata(patch, pod)?;
    }
    for container in decoration.init_containers.iter().map(RawObject::to_map) {
        let containers = list(&mut pod.spec, "initContainers");
        if !containers
            .iter()
            .any(|other| other["name"] == text(&container, "name"))
        {
            containers.push(json!(container));
        }
    }
    for patch in &decoration.primary_containers {
        patch_containers(patch, &mut pod.containers);
    }
    add_containers(decoration, &mut pod.containers);
    upsert_all(&mut pod.spec, "volumes", &decoration.volumes, &["name"]);
    upsert_all(
        &mut pod.spec,
        "tolerations",
        &decoration.tolerations,
        &["key", "effect"],
    );
    if let Some(patch) = &decoration.affinity {
        patch_affinity(patch, &mut pod.spec);
    }
    if let Some(class) = &decoration.runtime_class_name {
        pod.spec.insert("runtimeClassName".into(), json!(class));
    }
    Ok(())
}

fn patch_metadata(patch: &MetadataPatch, pod: &mut PodTemplate) -> Result<(), String> {
    if patch.patch_policy == "MergePatchJson" {
        for (key, json) in &patch.annotations {
            let Some(value) = pod
                .annotations
                .get_mut(key)
                .filter(|value| !value.is_empty())
            else {
                pod.annotations.insert(key.clone(), json.clone());
                continue;
            };
            let parse = |text| {
                serde_json::from_str(text)
                    .map_err(|_| format!("the annotation {key:?} is not JSON"))
            };
            let mut merged: Value = parse(value)?;
            json_patch::merge(&mut merged, &parse(json)?);
            *value = merged.to_string();
        }
        return Ok(());
    }
    for (ours, theirs) in [
        (&patch.labels, &mut pod.labels),
        (&patch.annotations, &mut pod.annotations),
    ] {
        for (key, value) in ours {
            if patch.patch_policy == "Overwrite" || !theirs.contains_key(key) {
                theirs.insert(key.clone(), value.clone());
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
        match containers
            .iter_mut()
            .find(|other| other.get("name") == container.get("name"))
        {
            Some(existing) => *existing = container,
            None if policy.is_some_and(|policy| policy == AFTER) => containers.push(container),
            None => in_front.push(container),
        }
    }
    containers.splice(..0, in_front);
}

fn patch_affinity(patch: &AffinityPatch, spec: &mut Object) {
    spec.extend(
        patch
            .override_affinity
            .iter()
            .map(|affinity| ("affinity".into(), affinity.to_value())),
    );
    if !patch.node_selector_terms.is_empty() {
        let path = [
            "affinity",
            "nodeAffinity",
            "requiredDuringSchedulingIgnoredDuringExecution",
        ];
        let required = path.into_iter().fold(spec, |parent, key| {
            object(parent.entry(key).or_insert(Value::Null))
        });
        list(required, "nodeSelectorTerms")
            .extend(patch.node_selector_terms.iter().map(RawObject::to_value));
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

// A value of another type is overwritten. It is either null, or a dry run has refused it.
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

fn object(value: &mut Value) -> &mut Object {
    match value {
        Value::Object(fields) => fields,
        other => {
            *other = json!({});
            object(other)
        }
    }
}

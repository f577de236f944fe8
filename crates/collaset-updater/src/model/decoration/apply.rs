//! What a decoration does to a pod's template.

use drover_api::schema::RawObject;
use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::{Value, json};

use crate::{
    api::{AffinityPatch, DecorationTemplate, MetadataPatch, PrimaryContainerPatch},
    compat::decorations::{AFTER, INJECT_POLICY},
};

/// The error says what in `pod` does not suit the decoration.
pub(crate) fn apply(decoration: &DecorationTemplate, pod: &mut PodTemplate) -> Result<(), String> {
    decoration
        .metadata
        .iter()
        .try_for_each(|patch| patch_metadata(patch, pod))?;
    for container in decoration.init_containers.iter().map(RawObject::to_map) {
        let containers = list(&mut pod.spec, "initContainers");
        if !containers
            .iter()
            .any(|other| other["name"] == text(&container, "name"))
        {
            containers.push(json!(container));
        }
    }
    decoration
        .primary_containers
        .iter()
        .for_each(|patch| patch_containers(patch, &mut pod.containers));
    add_containers(decoration, &mut pod.containers);
    decoration
        .volumes
        .iter()
        .for_each(|volume| upsert(&mut pod.spec, "volumes", volume.to_value(), &["name"]));
    decoration.tolerations.iter().for_each(|toleration| {
        upsert(
            &mut pod.spec,
            "tolerations",
            toleration.to_value(),
            &["key", "effect"],
        )
    });
    decoration
        .affinity
        .iter()
        .for_each(|patch| patch_affinity(patch, &mut pod.spec));
    pod.spec.extend(
        decoration
            .runtime_class_name
            .iter()
            .map(|class| ("runtimeClassName".into(), json!(class))),
    );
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
            container.extend(
                patch
                    .image
                    .iter()
                    .map(|image| ("image".into(), json!(image))),
            );
            patch
                .env
                .iter()
                .for_each(|variable| upsert(container, "env", variable.to_value(), &["name"]));
            patch
                .volume_mounts
                .iter()
                .for_each(|mount| upsert(container, "volumeMounts", mount.to_value(), &["name"]));
        }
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

/// Appends `item` to the list at `key`, or puts it in the place of one that agrees with it in `identity`.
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

// Whatever else is in such a place is a null, or has been refused by the API server's dry run.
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

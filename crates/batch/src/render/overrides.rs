//! One job's changes to the pod that the batch's jobs share.
//!
//! A part of a user's template that has the wrong JSON type is left as it is, for the API server to
//! refuse by name.

use std::collections::BTreeMap;

use drover_core::quantity;
use drover_runtime::template::{Object, PodTemplate, text};
use serde_json::{Value, json};

use crate::api::{BatchJob, Resources};

pub(super) fn apply(pod: &mut PodTemplate, job: &BatchJob, job_name: &str) {
    if let Some(seconds) = job.time_limit_seconds {
        pod.spec
            .insert("activeDeadlineSeconds".into(), json!(seconds));
    }
    let Some(container) = pod.containers.first_mut() else {
        return;
    };
    let image = if job.image.is_empty() {
        text(container, "image")
    } else {
        &job.image
    };
    let replacements = [
        ("image", Some(json!(with_tag(image, &job.image_tag_name)))),
        (
            "command",
            job.command.as_ref().map(|command| json!(command)),
        ),
        ("args", job.args.as_ref().map(|args| json!(args))),
        ("resources", job.resources.as_ref().map(resources)),
    ];
    container.extend(
        replacements
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?))),
    );
    if let Some(user) = job.run_as_user
        && let Some(security) = object_at(container, "securityContext")
    {
        security.insert("runAsUser".into(), json!(user));
    }
    if let Some(env) = list_at(container, "env") {
        set_variable(env, "RADIX_JOB_NAME", job_name);
        job.variables
            .iter()
            .for_each(|(name, value)| set_variable(env, name, value));
    }
}

pub(super) fn resources(resources: &Resources) -> Value {
    let stated = |quantities: &BTreeMap<String, String>| -> Value {
        quantities
            .iter()
            .filter(|(_, quantity)| !quantity.is_empty())
            .map(|(name, quantity)| (name, json!(quantity)))
            .collect()
    };
    json!({"requests": stated(&resources.requests), "limits": stated(&resources.limits)})
}

/// Else the namespace's default limit would be below the request, and the pod refused.
pub(super) fn raise_memory_limit(pod: &mut PodTemplate, default: i128) {
    let Some(resources) = pod
        .containers
        .first_mut()
        .and_then(|container| container.get_mut("resources"))
    else {
        return;
    };
    let request = resources["requests"]["memory"].clone();
    if resources["limits"]["memory"].is_null()
        && request
            .as_str()
            .and_then(quantity::nanos)
            .is_some_and(|request| request > default)
    {
        resources["limits"]["memory"] = request;
    }
}

/// A digest goes with the old tag: it would win over the new one.
fn with_tag(image: &str, tag: &str) -> String {
    if tag.is_empty() {
        return image.to_owned();
    }
    let name = image.split_once('@').map_or(image, |(name, _)| name);
    let repository = name
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .map_or(name, |(repository, _)| repository);
    format!("{repository}:{tag}")
}

fn set_variable(env: &mut Vec<Value>, name: &str, value: &str) {
    let variable = json!({"name": name, "value": value});
    let mut existing = env
        .iter_mut()
        .filter(|existing| existing["name"] == name)
        .peekable();
    if existing.peek().is_some() {
        existing.for_each(|existing| existing.clone_from(&variable));
    } else {
        env.push(variable);
    }
}

pub(super) fn object_at<'a>(parent: &'a mut Object, key: &str) -> Option<&'a mut Object> {
    filled(parent, key, json!({})).as_object_mut()
}

pub(super) fn list_at<'a>(parent: &'a mut Object, key: &str) -> Option<&'a mut Vec<Value>> {
    filled(parent, key, json!([])).as_array_mut()
}

fn filled<'a>(parent: &'a mut Object, key: &str, empty: Value) -> &'a mut Value {
    let value = parent.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = empty;
    }
    value
}

#[cfg(test)]
mod tests {
    use super::with_tag;

    #[test]
    fn a_tag_replaces_the_old_tag_and_digest_but_not_a_port() {
        let cases = [
            ("app", "app:2"),
            ("app:1", "app:2"),
            ("host:5000/app", "host:5000/app:2"),
            ("app:1@sha256:ab", "app:2"),
        ];
        for (image, tagged) in cases {
            assert_eq!(with_tag(image, "2"), tagged);
        }
        assert_eq!(with_tag("app@sha256:ab", ""), "app@sha256:ab");
    }
}

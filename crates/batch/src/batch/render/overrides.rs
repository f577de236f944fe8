//! Applies the overrides in one item of `spec.jobs`, such as its image, to the pod template of its batch.
//!
//! A field of the user's template that has the wrong JSON type is left as it is, so that the API server
//! refuses it and names it.

use drover_api::batch::BatchJob;
use drover_runtime::template::{PodTemplate, text};
use serde_json::{Value, json};

use crate::model::template::{container_resources, list_at, object_at};

pub(super) fn apply(pod: &mut PodTemplate, job: &BatchJob, job_name: &str) {
    if let Some(seconds) = job.time_limit_seconds {
        pod.spec
            .insert("activeDeadlineSeconds".into(), json!(seconds));
    }
    let Some(container) = pod.containers.first_mut() else {
        return;
    };
    let image = match &*job.image {
        "" => text(container, "image"),
        image => image,
    };
    let image = with_tag(image, &job.image_tag_name);
    container.insert("image".into(), json!(image));
    for (field, list) in [("command", &job.command), ("args", &job.args)] {
        if let Some(list) = list {
            container.insert(field.into(), json!(list));
        }
    }
    if let Some(resources) = &job.resources {
        container.insert("resources".into(), container_resources(resources));
    }
    if let Some(user) = job.run_as_user
        && let Some(security) = object_at(container, "securityContext")
    {
        security.insert("runAsUser".into(), json!(user));
    }
    if let Some(env) = list_at(container, "env") {
        set_variable(env, "RADIX_JOB_NAME", job_name);
        for (name, value) in &job.variables {
            set_variable(env, name, value);
        }
    }
}

/// Replaces the tag of `image`. A digest is removed too, because it would take precedence over the new tag.
fn with_tag(image: &str, tag: &str) -> String {
    if tag.is_empty() {
        return image.to_owned();
    }
    let name = image.split_once('@').map_or(image, |(name, _)| name);
    match name.rsplit_once(':') {
        // A colon before a slash belongs to the registry's port.
        Some((repository, old_tag)) if !old_tag.contains('/') => format!("{repository}:{tag}"),
        _ => format!("{name}:{tag}"),
    }
}

/// Replaces every variable called `name`, or appends the variable if there is none.
fn set_variable(env: &mut Vec<Value>, name: &str, value: &str) {
    let variable = json!({"name": name, "value": value});
    for existing in env.iter_mut().filter(|existing| existing["name"] == name) {
        existing.clone_from(&variable);
    }
    if !env.contains(&variable) {
        env.push(variable);
    }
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

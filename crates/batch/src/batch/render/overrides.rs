//! Applies one job's overrides to the pod template of its batch.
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
        ("resources", job.resources.as_ref().map(container_resources)),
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

/// Replaces the tag of `image`. A digest is removed too, because it would take precedence over the new tag.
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

//! The value of `--commit-job-pod-patch`, which patches the pod of a snapshot's Jobs. That pod runs
//! the committer, a program that saves the files of a sandbox's containers as images.

use drover_core::quantity;
use drover_runtime::{
    json::items,
    strategic::{self, Schema},
};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

use crate::model::committer_pod::{self, CONTAINER};

/// A strategic merge patch that is known to apply, and to leave a pod that can do its work.
#[derive(Clone, Debug)]
pub(crate) struct PodPatch(Value);

impl PodPatch {
    /// Parses and checks a patch, as clap's `value_parser`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let patch =
            serde_json::from_str(text).map_err(|error| format!("expected JSON: {error}"))?;
        let sample = committer_pod::sample_template();
        let mut patched =
            strategic::apply(&sample, &patch, Schema::POD).map_err(|error| error.to_string())?;
        check_required_fields(&sample, &patched)?;
        quote_quantities(&mut patched)?;
        let typed: PodTemplateSpec =
            serde_path_to_error::deserialize(&patched).map_err(|error| error.to_string())?;
        if let Some(path) = unknown_field(&patched, &json!(typed)) {
            let path = path.trim_start_matches('.');
            return Err(format!("a pod has no field {path}"));
        }
        Ok(Self(patch))
    }

    /// Each Job's template has the shape of the sample, so the patch applies to it too.
    pub(crate) fn apply(&self, template: Value) -> Value {
        strategic::apply(&template, &self.0, Schema::POD).unwrap_or(template)
    }

    pub(crate) fn uses_host_network(&self) -> bool {
        self.0["spec"]["hostNetwork"] == true
    }
}

/// Checks that the patch keeps the fields that the controller and the committer depend on.
fn check_required_fields(sample: &Value, patched: &Value) -> Result<(), String> {
    const REQUIRED: [&str; 9] = [
        "/metadata/labels/drover.dev~1image-committer",
        "/metadata/annotations/drover.dev~1snapshot",
        "/spec/nodeName",
        "/spec/restartPolicy",
        "/spec/volumes",
        "/spec/containers/0/command",
        "/spec/containers/0/args",
        "/spec/containers/0/env",
        "/spec/containers/0/volumeMounts",
    ];
    if !matches!(items(patched["spec"].get("containers")).as_slice(), [only] if only["name"] == CONTAINER)
    {
        return Err(format!(
            "spec.containers must have just the container {CONTAINER:?}"
        ));
    }
    for pointer in REQUIRED {
        let may_grow = !pointer.ends_with("args") && !pointer.ends_with("command");
        let is_kept = match (sample.pointer(pointer), patched.pointer(pointer)) {
            (Some(Value::Array(required)), Some(Value::Array(all))) if may_grow => {
                required.iter().all(|item| all.contains(item))
            }
            (required, found) => required == found,
        };
        if !is_kept {
            let path = pointer[1..].replace('/', ".").replace("~1", "/");
            return Err(format!("the controller sets {path}"));
        }
    }
    Ok(())
}

/// The API server accepts a number as a quantity, but the Rust types accept only a string.
fn quote_quantities(template: &mut Value) -> Result<(), String> {
    for field in ["requests", "limits"] {
        let amounts = template.pointer_mut(&format!("/spec/containers/0/resources/{field}"));
        for (resource, amount) in amounts.and_then(Value::as_object_mut).into_iter().flatten() {
            quantity::of_json(amount)
                .ok_or_else(|| format!("resources.{field}.{resource} is not a quantity"))?;
            if amount.is_number() {
                *amount = amount.to_string().into();
            }
        }
    }
    Ok(())
}

/// The path of a field that `given` has and `known` lacks.
fn unknown_field(given: &Value, known: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields
            .iter()
            .find_map(|(name, value)| match known.get(name) {
                _ if value.is_null() => None,
                Some(known) => Some(format!(".{name}{}", unknown_field(value, known)?)),
                None => Some(format!(".{name}")),
            }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            Some(format!("[{index}]{}", unknown_field(item, &known[index])?))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_that_cannot_work_is_refused_with_its_field() {
        let container = |fields: &str| {
            format!(r#"{{"spec": {{"containers": [{{"name": "commit", {fields}}}]}}}}"#)
        };
        for (patch, fault) in [
            ("spec: {}".to_owned(), "expected JSON"),
            ("[]".into(), "an object is required"),
            (
                r#"{"spec": {"tolerations": "all"}}"#.into(),
                "spec.tolerations",
            ),
            (
                r#"{"spec": {"serviceAcount": "a"}}"#.into(),
                "no field spec.serviceAcount",
            ),
            (
                r#"{"spec": {"nodeName": "other"}}"#.into(),
                "sets spec.nodeName",
            ),
            (
                r#"{"metadata": {"labels": null}}"#.into(),
                "sets metadata.labels",
            ),
            (
                r#"{"spec": {"containers": [{"name": "committer"}]}}"#.into(),
                "just the container",
            ),
            (container(r#""args": ["x"]"#), "sets spec.containers.0.args"),
            (
                container(r#""resources": {"limits": {"memory": "1 GB"}}"#),
                "not a quantity",
            ),
        ] {
            let error = PodPatch::parse(&patch).unwrap_err();
            assert!(error.contains(fault), "{patch}: {error}");
        }
        let fine = r#""resources": {"limits": {"cpu": 0.5}}, "env": [{"name": "HTTPS_PROXY", "value": "p"}]"#;
        PodPatch::parse(&container(fine)).unwrap();
    }
}

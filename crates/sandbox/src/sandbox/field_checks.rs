//! Finds unknown fields in a sandbox's templates, and decides whether they are errors.

use drover_api::sandbox::ENDPOINTS_ANNOTATION;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{FieldValidation, UNKNOWN_FIELD};
use serde_json::Value;

use super::spec::{ParsedSandbox, Templates};
use crate::{
    model::{hash::template_hash, template_record::TemplateRecord},
    reasons,
};

/// The text that identifies a message about an unknown field in a task template.
pub(super) const UNKNOWN_TASK_FIELD: &str = "unknown field";

/// The fields of each object in a task template. `execMode` and `lifecycle` come from OpenSandbox,
/// and are ignored.
const TASK_FIELDS: [(&str, &[&str]); 3] = [
    ("", &["metadata", "spec"]),
    ("/spec", &["process", "timeoutSeconds", "execMode"]),
    (
        "/spec/process",
        &[
            "command",
            "args",
            "env",
            "workingDir",
            "timeoutSeconds",
            "execMode",
            "lifecycle",
        ],
    ),
];
const VARIABLE_FIELDS: &[&str] = &["name", "value", "valueFrom"];

pub(super) fn pod_hash(templates: &Templates) -> String {
    template_hash(templates.pod.as_ref(), templates.pod_patches.as_ref())
}

fn task_hash(templates: &Templates) -> String {
    template_hash(templates.task.as_ref(), templates.task_patches.as_ref())
}

/// The stored record, or else the one to store.
pub(super) fn record(sandbox: &ParsedSandbox) -> TemplateRecord {
    TemplateRecord::stored(&**sandbox).unwrap_or_else(|| first_record(sandbox))
}

/// How the API server should treat unknown fields in the sandbox's pods.
pub(super) fn validation(sandbox: &ParsedSandbox) -> FieldValidation {
    record(sandbox).validation(&pod_hash(&sandbox.templates))
}

fn first_record(sandbox: &ParsedSandbox) -> TemplateRecord {
    let (templates, status) = (&sandbox.templates, sandbox.status.as_ref());
    // A copy of another sandbox's manifest has the annotation, but no status.
    let was_in_use = sandbox.annotation(ENDPOINTS_ANNOTATION).is_some()
        && status.is_some_and(|status| status.observed_generation >= Some(1));
    // `kubectl replace` can drop the record and keep the status, which then tells what was refused.
    let reported = || {
        status
            .iter()
            .flat_map(|status| &status.conditions)
            .filter(|it| it.is_true())
    };
    let pod_was_refused = reported().any(|it| it.reason == UNKNOWN_FIELD);
    let task_was_refused = reported()
        .any(|it| it.reason == reasons::INVALID_TASK && it.message.contains(UNKNOWN_TASK_FIELD));
    let is_unedited = sandbox.metadata.generation <= Some(1);
    let has_made_pods =
        is_unedited && templates.pod_patches.is_none() && status.is_some_and(|it| it.replicas > 0);
    let pod_hash_if = |holds: bool| {
        if holds && !pod_was_refused && !sandbox.is_pooled() {
            pod_hash(templates)
        } else {
            String::new()
        }
    };
    TemplateRecord {
        exempt_pod_template_hash: pod_hash_if(was_in_use || has_made_pods),
        exempt_task_template_hash: if was_in_use
            && !task_was_refused
            && first_unknown_task_field(templates).is_some()
        {
            task_hash(templates)
        } else {
            String::new()
        },
        checked: pod_hash_if(was_in_use || is_unedited),
    }
}

/// The record to store when the controller itself changes the pod template to that of `edited`.
pub(super) fn record_after_edit(sandbox: &ParsedSandbox, edited: &Templates) -> TemplateRecord {
    let (mut record, before) = (record(sandbox), pod_hash(&sandbox.templates));
    for hash in [&mut record.exempt_pod_template_hash, &mut record.checked]
        .into_iter()
        .filter(|hash| **hash == before)
    {
        *hash = pod_hash(edited);
    }
    record
}

/// The path of the first field that a task template, or a patch of one, cannot have.
pub(super) fn unknown_task_field(task: &Value) -> Option<String> {
    let unknown_in = |object: &Value, path: &str, known: &[&str]| {
        let is_directive = |field: &str| field.starts_with('$');
        let field = object
            .as_object()?
            .keys()
            .find(|field| !known.contains(&field.as_str()) && !is_directive(field))?;
        Some(
            format!("{path}.{field}")
                .replace('/', ".")
                .trim_start_matches('.')
                .to_owned(),
        )
    };
    let in_variables = || {
        let mut variables = task
            .pointer("/spec/process/env")?
            .as_array()?
            .iter()
            .enumerate();
        variables.find_map(|(at, variable)| {
            unknown_in(
                variable,
                &format!("/spec/process/env[{at}]"),
                VARIABLE_FIELDS,
            )
        })
    };
    TASK_FIELDS
        .iter()
        .find_map(|(path, known)| unknown_in(task.pointer(path)?, path, known))
        .or_else(in_variables)
}

fn first_unknown_task_field(templates: &Templates) -> Option<String> {
    let patches = templates
        .task_patches
        .as_ref()
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    templates
        .task
        .iter()
        .chain(patches)
        .find_map(unknown_task_field)
}

/// A warning, if the sandbox's tasks run despite an unknown field.
pub(super) fn ignored_task_field(sandbox: &ParsedSandbox) -> Option<Cause> {
    let field = first_unknown_task_field(&sandbox.templates)?;
    (record(sandbox).exempt_task_template_hash == task_hash(&sandbox.templates)).then(|| {
        Cause::new(
            UNKNOWN_FIELD,
            format!("the task template has a field that is ignored: {field}"),
        )
    })
}

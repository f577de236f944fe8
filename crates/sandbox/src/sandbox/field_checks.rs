//! Finds unknown fields in a sandbox's templates, and decides whether they are errors.
//!
//! An unknown field is normally an error. But a template that was in use under a controller without
//! this check is exempt until it is edited, so that its sandbox keeps working. The sandbox's
//! [`TemplateRecord`] annotation has the hashes of the exempt templates.

use drover_api::sandbox::ENDPOINTS_ANNOTATION;
use drover_core::{conditions::Cause, meta::MetaExt};
use drover_runtime::{FieldValidation, UNKNOWN_FIELD, json::items};
use serde_json::Value;

use super::spec::{ParsedSandbox, Templates};
use crate::{
    model::{hash::template_hash, template_record::TemplateRecord},
    reasons,
};

/// The text that identifies a message about an unknown field in a task template.
pub(super) const UNKNOWN_TASK_FIELD: &str = "unknown field";

/// The fields of each object in a task template. `execMode` and `lifecycle` are ignored: only the
/// controller of OpenSandbox, the project that defines this API, uses them.
const TEMPLATE_FIELDS: &[&str] = &["metadata", "spec"];
const SPEC_FIELDS: &[&str] = &["process", "timeoutSeconds", "execMode"];
const PROCESS_FIELDS: &[&str] = &[
    "command",
    "args",
    "env",
    "workingDir",
    "timeoutSeconds",
    "execMode",
    "lifecycle",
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
    let (templates, status) = (&sandbox.templates, sandbox.stored_status());
    // A copy of another sandbox's manifest has the endpoints annotation, but no status.
    let was_in_use =
        sandbox.annotation(ENDPOINTS_ANNOTATION).is_some() && status.observed_generation >= Some(1);
    // `kubectl replace` can drop the record and keep the status, which then tells what was refused.
    let reported = || status.conditions.iter().filter(|it| it.is_true());
    let pod_was_refused = reported().any(|it| it.reason == UNKNOWN_FIELD);
    let task_was_refused = reported()
        .any(|it| it.reason == reasons::INVALID_TASK && it.message.contains(UNKNOWN_TASK_FIELD));
    let is_unedited = sandbox.metadata.generation <= Some(1);
    let has_made_pods = is_unedited && templates.pod_patches.is_none() && status.replicas > 0;
    let is_pod_template_used = !pod_was_refused && !sandbox.is_pooled();

    let mut record = TemplateRecord::default();
    if is_pod_template_used && (was_in_use || has_made_pods) {
        record.exempt_pod_template_hash = pod_hash(templates);
    }
    if is_pod_template_used && (was_in_use || is_unedited) {
        record.checked = pod_hash(templates);
    }
    if was_in_use && !task_was_refused && first_unknown_task_field(templates).is_some() {
        record.exempt_task_template_hash = task_hash(templates);
    }
    record
}

/// The record to store when the controller itself changes the pod template to that of `edited`.
pub(super) fn record_after_edit(sandbox: &ParsedSandbox, edited: &Templates) -> TemplateRecord {
    let (mut record, before) = (record(sandbox), pod_hash(&sandbox.templates));
    for hash in [&mut record.exempt_pod_template_hash, &mut record.checked] {
        if *hash == before {
            *hash = pod_hash(edited);
        }
    }
    record
}

/// The path of the first field that a task template, or a patch of one, cannot have.
pub(super) fn unknown_task_field(task: &Value) -> Option<String> {
    let process = &task["spec"]["process"];
    let in_variable = |(at, variable)| {
        let path = format!("spec.process.env[{at}]");
        unknown_field(variable, &path, VARIABLE_FIELDS)
    };
    unknown_field(task, "", TEMPLATE_FIELDS)
        .or_else(|| unknown_field(&task["spec"], "spec", SPEC_FIELDS))
        .or_else(|| unknown_field(process, "spec.process", PROCESS_FIELDS))
        .or_else(|| items(&process["env"]).enumerate().find_map(in_variable))
}

fn unknown_field(object: &Value, path: &str, known: &[&str]) -> Option<String> {
    // The directives of a strategic merge patch start with `$`.
    let is_unknown = |field: &&String| !known.contains(&field.as_str()) && !field.starts_with('$');
    let field = object.as_object()?.keys().find(is_unknown)?;
    let path = format!("{path}.{field}").replace('/', ".");
    Some(path.trim_start_matches('.').to_owned())
}

fn first_unknown_task_field(templates: &Templates) -> Option<String> {
    let patches = templates.task_patches.iter().flat_map(items);
    let mut all = templates.task.iter().chain(patches);
    all.find_map(unknown_task_field)
}

/// A warning, if the sandbox's tasks run despite an unknown field.
pub(super) fn ignored_task_field(sandbox: &ParsedSandbox) -> Option<Cause> {
    let field = first_unknown_task_field(&sandbox.templates)?;
    let is_exempt = record(sandbox).exempt_task_template_hash == task_hash(&sandbox.templates);
    let message = format!("the task template has a field that is ignored: {field}");
    is_exempt.then(|| Cause::new(UNKNOWN_FIELD, message))
}

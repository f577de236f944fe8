//! How unknown fields in a sandbox's templates are found and treated.

use drover_core::{conditions::Cause, meta::MetaExt, pod::PodView};
use drover_runtime::{UNKNOWN_FIELD, Write};
use serde_json::Value;

use super::{blueprint, observe::Observed, pause::Step};
use crate::{
    api::{BatchSandbox, BatchSandboxSpec, ENDPOINTS_ANNOTATION},
    template_record::{TemplateRecord, hash},
};

/// The most pods to dry-run after an edit. The shard patch of a later one is checked when that pod is made.
const DRY_RUN_LIMIT: usize = 16;

/// How a message about an unknown field in a task template says so.
pub(super) const UNKNOWN_TASK_FIELD: &str = "unknown field";

/// The fields of each object in a task template. `execMode` and `lifecycle` are OpenSandbox's, and ignored.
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

pub(super) fn pod_hash(spec: &BatchSandboxSpec) -> String {
    hash(spec.template.as_ref(), spec.shard_patches.as_ref())
}

fn task_hash(spec: &BatchSandboxSpec) -> String {
    hash(
        spec.task_template.as_ref(),
        spec.shard_task_patches.as_ref(),
    )
}

/// The stored record, or else the one to store.
pub(super) fn record(sandbox: &BatchSandbox) -> TemplateRecord {
    TemplateRecord::stored(sandbox).unwrap_or_else(|| first_record(sandbox))
}

fn first_record(sandbox: &BatchSandbox) -> TemplateRecord {
    let (spec, status) = (&sandbox.spec, sandbox.status.as_ref());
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
        .any(|it| it.reason == blueprint::INVALID_TASK && it.message.contains(UNKNOWN_TASK_FIELD));
    let is_unedited = sandbox.metadata.generation <= Some(1);
    let has_made_pods =
        is_unedited && spec.shard_patches.is_none() && status.is_some_and(|it| it.replicas > 0);
    let pod_hash_if = |holds: bool| {
        if holds && !pod_was_refused && !sandbox.is_pooled() {
            pod_hash(spec)
        } else {
            String::new()
        }
    };
    TemplateRecord {
        exempt_pod_template_hash: pod_hash_if(was_in_use || has_made_pods),
        exempt_task_template_hash: if was_in_use
            && !task_was_refused
            && first_unknown_task_field(spec).is_some()
        {
            task_hash(spec)
        } else {
            String::new()
        },
        checked: pod_hash_if(was_in_use || is_unedited),
    }
}

/// The record for after the controller's own change of the pod template to that of `edited`.
pub(super) fn record_after_edit(
    sandbox: &BatchSandbox,
    edited: &BatchSandboxSpec,
) -> TemplateRecord {
    let (mut record, before) = (record(sandbox), pod_hash(&sandbox.spec));
    for hash in [&mut record.exempt_pod_template_hash, &mut record.checked]
        .into_iter()
        .filter(|hash| **hash == before)
    {
        *hash = pod_hash(edited);
    }
    record
}

/// Dry-runs an edited template while no pod is due, so that a fault shows before a lost pod needs it.
pub(super) fn dry_run(observed: &Observed) -> Option<Write> {
    let sandbox = &*observed.sandbox;
    let is_at_rest = !sandbox.is_pooled()
        && !sandbox.is_terminating()
        && sandbox.metadata.generation > Some(1)
        && observed.fault.is_none()
        && matches!(observed.step, Step::Running(_))
        && observed.vacancies().next().is_none();
    // The record is stored with the first endpoints, which a sandbox with no replicas does not get.
    let record = || {
        TemplateRecord::stored(sandbox)
            .or_else(|| (sandbox.replicas() == 0).then(|| first_record(sandbox)))
    };
    let record = is_at_rest.then(record).flatten()?;
    let checked = pod_hash(&sandbox.spec);
    if [&record.checked, &record.exempt_pod_template_hash].contains(&&checked) {
        return None;
    }
    let patches = sandbox
        .spec
        .shard_patches
        .as_ref()
        .and_then(Value::as_array)
        .map_or(0, Vec::len);
    let distinct_pods = (patches + 1)
        .min(sandbox.replicas().max(1))
        .min(DRY_RUN_LIMIT);
    let pods = (0..distinct_pods)
        .filter_map(|index| blueprint::pod_object(sandbox, index, &observed.keys));
    let store = TemplateRecord { checked, ..record }.store(sandbox);
    Some(pods.fold(store, |store, (name, pod)| {
        store.if_valid::<PodView>(&name, pod)
    }))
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

fn first_unknown_task_field(spec: &BatchSandboxSpec) -> Option<String> {
    let patches = spec
        .shard_task_patches
        .as_ref()
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    spec.task_template
        .iter()
        .chain(patches)
        .find_map(unknown_task_field)
}

/// A warning, if the sandbox's tasks run despite an unknown field.
pub(super) fn ignored_task_field(sandbox: &BatchSandbox) -> Option<Cause> {
    let field = first_unknown_task_field(&sandbox.spec)?;
    (record(sandbox).exempt_task_template_hash == task_hash(&sandbox.spec)).then(|| {
        Cause::new(
            UNKNOWN_FIELD,
            format!("the task template has a field that is ignored: {field}"),
        )
    })
}

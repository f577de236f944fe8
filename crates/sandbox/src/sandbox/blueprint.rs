//! The pod and the task that a sandbox's spec gives to each index.

use std::{collections::BTreeMap, sync::Arc};

use drover_core::{conditions::Cause, meta::MetaExt};
use drover_executor::api::Process;
use drover_runtime::{
    spec,
    strategic::{self, Schema},
    template::PodTemplate,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{field_checks, pause::Restore};
use crate::{
    api::{BatchSandbox, BatchSandboxSpec, INDEX_LABEL, LABEL_OVERRIDES_ANNOTATION, NAME_LABEL},
    containers, pod_defaults,
    signing_keys::Keyring,
};

pub(super) const INVALID_TASK: &str = "InvalidTask";
/// Less than an executor accepts in one request.
const TASK_LIMIT: usize = 256 * 1024;

fn patches<'a>(field: &str, patches: Option<&'a Value>) -> Result<&'a [Value], Cause> {
    patches.map_or(Ok(&[]), |list| {
        list.as_array()
            .map(Vec::as_slice)
            .ok_or_else(|| spec::invalid(field, "must be a list"))
    })
}

/// `None` where the patch is missing or null.
fn shard(patches: &[Value], index: usize) -> Option<&Value> {
    patches.get(index).filter(|patch| !patch.is_null())
}

/// Whether pods can be made at all. A bad shard patch harms only its own pod.
pub(crate) fn check(sandbox: &BatchSandbox) -> Result<(), Cause> {
    patches("spec.shardPatches", sandbox.spec.shard_patches.as_ref())?;
    label_overrides(sandbox)?;
    PodTemplate::parse(template(&sandbox.spec)?).map(drop)
}

/// OpenSandbox's server changes the labels of running pods itself, and keeps the changes here for later pods.
fn label_overrides(sandbox: &BatchSandbox) -> Result<BTreeMap<String, Option<String>>, Cause> {
    let text = sandbox
        .annotation(LABEL_OVERRIDES_ANNOTATION)
        .filter(|text| !text.is_empty());
    serde_json::from_str(text.unwrap_or("{}")).map_err(|error| {
        let fault = format!("must be a JSON object of strings and nulls: {error}");
        spec::invalid(
            &format!("the annotation {LABEL_OVERRIDES_ANNOTATION}"),
            &fault,
        )
    })
}

fn template(sandbox: &BatchSandboxSpec) -> Result<&Value, Cause> {
    sandbox
        .template
        .as_ref()
        .ok_or_else(|| spec::invalid("spec", "either template or poolRef is required"))
}

/// The template of the pod of `index`.
pub(crate) fn pod(sandbox: &BatchSandboxSpec, index: usize) -> Result<PodTemplate, Cause> {
    let Some(patch) = shard(
        patches("spec.shardPatches", sandbox.shard_patches.as_ref())?,
        index,
    ) else {
        return PodTemplate::parse(template(sandbox)?);
    };
    let blame = |fault: &str| spec::invalid(&format!("spec.shardPatches[{index}]"), fault);
    let patched = strategic::apply(template(sandbox)?, patch, Schema::POD)
        .map_err(|error| blame(&error.to_string()))?;
    PodTemplate::parse(patched).map_err(|cause| blame(&format!("with it, {}", cause.message)))
}

pub(super) fn pod_name(sandbox: &BatchSandbox, index: usize) -> String {
    match &*sandbox.spec.pod_name_prefix {
        "" => format!("{}-{index}", sandbox.name()),
        prefix => format!("{prefix}-{}-{index}", sandbox.name()),
    }
}

/// The template of the pod of `index`, with what the sandbox's annotations add to it.
pub(super) fn full_template(sandbox: &BatchSandbox, index: usize) -> Result<PodTemplate, Cause> {
    let mut template = pod(&sandbox.spec, index)?;
    // Only a sandbox of one pod can be paused.
    if index == 0
        && let Some(restore) = Restore::of(sandbox)?
    {
        restore.apply(&mut template)?;
    }
    for (key, value) in label_overrides(sandbox)? {
        match value {
            Some(value) => template.labels.insert(key, value),
            None => template.labels.remove(&key),
        };
    }
    Ok(template)
}

/// The name and the manifest of the pod of `index`, if it can be made.
pub(super) fn pod_object(
    sandbox: &BatchSandbox,
    index: usize,
    keys: &Keyring,
) -> Option<(String, Value)> {
    let mut template = pod_defaults::apply(full_template(sandbox, index).ok()?, keys);
    containers::record(&mut template);
    let labelled = template.with_labels([
        (NAME_LABEL, sandbox.name()),
        (INDEX_LABEL, &index.to_string()),
    ]);
    Some((pod_name(sandbox, index), labelled.into_pod(sandbox)))
}

/// A warning, if entries of `shardTaskPatches` reach no task.
pub(super) fn ignored_task_patches(sandbox: &BatchSandbox) -> Option<Cause> {
    let list = sandbox.spec.shard_task_patches.as_ref()?.as_array()?;
    let (tasks, why) = match sandbox.spec.task_template {
        Some(_) => (
            sandbox.replicas(),
            format!("spec.replicas is {}", sandbox.spec.replicas),
        ),
        None => (0, "there is no spec.taskTemplate".into()),
    };
    let ignored = list
        .iter()
        .skip(tasks)
        .filter(|patch| !patch.is_null())
        .count();
    let message = format!(
        "{ignored} of the {} entries of spec.shardTaskPatches run no task, since {why}",
        list.len()
    );
    (ignored > 0).then(|| Cause::new("SurplusTaskPatches", message))
}

/// The process of each index, or why it has none.
pub(super) struct Processes<'a> {
    sandbox: &'a BatchSandboxSpec,
    ignores_unknown_fields: bool,
    unpatched: Result<Arc<Process>, Cause>,
}

impl<'a> Processes<'a> {
    pub(super) fn of(sandbox: &'a BatchSandbox) -> Option<Self> {
        let template = sandbox.spec.task_template.as_ref()?;
        let ignores_unknown_fields = field_checks::ignored_task_field(sandbox).is_some();
        let unpatched = process(template, "spec.taskTemplate", ignores_unknown_fields);
        Some(Self {
            sandbox: &sandbox.spec,
            ignores_unknown_fields,
            unpatched,
        })
    }

    pub(super) fn get(&self, index: usize) -> Result<Arc<Process>, Cause> {
        let list = patches(
            "spec.shardTaskPatches",
            self.sandbox.shard_task_patches.as_ref(),
        )?;
        let (Some(template), Some(patch)) = (&self.sandbox.task_template, shard(list, index))
        else {
            return self.unpatched.clone();
        };
        let source = format!("spec.taskTemplate with spec.shardTaskPatches[{index}]");
        let patched = strategic::apply(template, patch, Schema::TASK);
        let patched =
            patched.map_err(|error| Cause::new(INVALID_TASK, format!("{source}: {error}")))?;
        process(&patched, &source, self.ignores_unknown_fields)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a task template")]
struct TaskTemplate {
    spec: TaskSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object")]
struct TaskSpec {
    process: Process,
    timeout_seconds: Option<i64>,
}

fn process(
    template: &Value,
    source: &str,
    ignores_unknown_fields: bool,
) -> Result<Arc<Process>, Cause> {
    let invalid = |fault: String| Cause::new(INVALID_TASK, format!("{source}: {fault}"));
    if let Some(field) =
        field_checks::unknown_task_field(template).filter(|_| !ignores_unknown_fields)
    {
        return Err(invalid(format!(
            "{} {}",
            field_checks::UNKNOWN_TASK_FIELD,
            json!(field)
        )));
    }
    let TaskTemplate {
        spec: TaskSpec {
            process,
            timeout_seconds,
        },
    } = serde_path_to_error::deserialize(template).map_err(|error| invalid(error.to_string()))?;
    if process.command.is_empty() && process.args.is_empty() {
        return Err(invalid("spec.process.command is required".into()));
    }
    if let Some(variable) = process
        .env
        .iter()
        .find(|variable| variable.value_from.is_some())
    {
        return Err(invalid(format!(
            "the variable {} has valueFrom, which only a container's env may",
            json!(variable.name)
        )));
    }
    spec::within(
        &format!("the size of {source} in bytes"),
        spec::json_size(&process),
        TASK_LIMIT,
    )?;
    Ok(Arc::new(Process {
        timeout_seconds: timeout_seconds.or(process.timeout_seconds),
        ..process
    }))
}

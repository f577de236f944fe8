//! The process that a sandbox's spec gives to the task of each index.

use std::sync::Arc;

use drover_core::conditions::Cause;
use drover_executor::api::Process;
use drover_runtime::{
    spec::{json_size, within},
    strategic::{self, Schema},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    field_checks,
    spec::{ParsedSandbox, Templates, patch_list, shard},
};
use crate::reasons;

/// This is less than an executor accepts in one request.
const TASK_LIMIT: usize = 256 * 1024;

/// A warning, if entries of `shardTaskPatches` reach no task.
pub(super) fn ignored_task_patches(sandbox: &ParsedSandbox) -> Option<Cause> {
    let list = sandbox.templates.task_patches.as_ref()?.as_array()?;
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
    (ignored > 0).then(|| Cause::new(reasons::SURPLUS_TASK_PATCHES, message))
}

/// The process of each index, or why it has none.
pub(super) struct Processes<'a> {
    templates: &'a Templates,
    ignores_unknown_fields: bool,
    unpatched: Result<Arc<Process>, Cause>,
}

impl<'a> Processes<'a> {
    pub(super) fn of(sandbox: &'a ParsedSandbox) -> Option<Self> {
        let template = sandbox.templates.task.as_ref()?;
        let ignores_unknown_fields = field_checks::ignored_task_field(sandbox).is_some();
        let unpatched = process(template, "spec.taskTemplate", ignores_unknown_fields);
        Some(Self {
            templates: &sandbox.templates,
            ignores_unknown_fields,
            unpatched,
        })
    }

    pub(super) fn get(&self, index: usize) -> Result<Arc<Process>, Cause> {
        let list = patch_list(
            "spec.shardTaskPatches",
            self.templates.task_patches.as_ref(),
        )?;
        let (Some(template), Some(patch)) = (&self.templates.task, shard(list, index)) else {
            return self.unpatched.clone();
        };
        let source = format!("spec.taskTemplate with spec.shardTaskPatches[{index}]");
        let patched = strategic::apply(template, patch, Schema::TASK);
        let patched = patched
            .map_err(|error| Cause::new(reasons::INVALID_TASK, format!("{source}: {error}")))?;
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
    let invalid = |fault: String| Cause::new(reasons::INVALID_TASK, format!("{source}: {fault}"));
    if !ignores_unknown_fields && let Some(field) = field_checks::unknown_task_field(template) {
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
    within(
        &format!("the size of {source} in bytes"),
        json_size(&process),
        TASK_LIMIT,
    )?;
    Ok(Arc::new(Process {
        timeout_seconds: timeout_seconds.or(process.timeout_seconds),
        ..process
    }))
}

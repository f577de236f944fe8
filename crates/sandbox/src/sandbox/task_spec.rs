//! Builds the process that each of a sandbox's tasks runs. The process of task `i` comes from
//! `spec.taskTemplate`, patched with entry `i` of `spec.shardTaskPatches`.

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
    field_checks::{self, UNKNOWN_TASK_FIELD},
    spec::{ParsedSandbox, Templates, patch_at, patch_list},
};
use crate::reasons;

/// The most bytes of JSON for one process. The [executor](super::executors) in the pod accepts more
/// than this in one request.
const SIZE_LIMIT: usize = 256 * 1024;

/// A warning, if entries of `shardTaskPatches` apply to no task.
pub(super) fn ignored_task_patches(sandbox: &ParsedSandbox) -> Option<Cause> {
    let patches = sandbox.templates.task_patches.as_ref()?.as_array()?;
    let (replicas, total) = (sandbox.spec.replicas, patches.len());
    let (tasks, why) = match sandbox.spec.task_template {
        Some(_) => (sandbox.replicas(), format!("spec.replicas is {replicas}")),
        None => (0, "there is no spec.taskTemplate".into()),
    };
    let surplus = patches.iter().skip(tasks);
    let ignored = surplus.filter(|patch| !patch.is_null()).count();
    let message = format!(
        "{ignored} of the {total} entries of spec.shardTaskPatches run no task, since {why}"
    );
    (ignored > 0).then(|| Cause::new(reasons::SURPLUS_TASK_PATCHES, message))
}

/// The process of each task, or why the task has none.
pub(super) struct Processes<'a> {
    templates: &'a Templates,
    options: ParseOptions,
    unpatched: Result<Arc<Process>, Cause>,
}

#[derive(Clone, Copy)]
struct ParseOptions {
    ignores_unknown_fields: bool,
    /// How much of the task's output the executor should report.
    output_bytes: Option<u16>,
}

impl<'a> Processes<'a> {
    /// Returns `None` if the sandbox has no task template.
    pub(super) fn of(sandbox: &'a ParsedSandbox) -> Option<Self> {
        let template = sandbox.templates.task.as_ref()?;
        let options = ParseOptions {
            ignores_unknown_fields: field_checks::ignored_task_field(sandbox).is_some(),
            output_bytes: sandbox
                .result_limits()
                .and_then(|it| it.max_bytes().try_into().ok()),
        };
        Some(Self {
            templates: &sandbox.templates,
            options,
            unpatched: parse(template, "spec.taskTemplate", options),
        })
    }

    pub(super) fn get(&self, index: usize) -> Result<Arc<Process>, Cause> {
        let patches = patch_list("spec.shardTaskPatches", &self.templates.task_patches)?;
        let (Some(template), Some(patch)) = (&self.templates.task, patch_at(patches, index)) else {
            return self.unpatched.clone();
        };
        let source = format!("spec.taskTemplate with spec.shardTaskPatches[{index}]");
        let patched = strategic::apply(template, patch, Schema::TASK)
            .map_err(|error| Cause::new(reasons::INVALID_TASK, format!("{source}: {error}")))?;
        parse(&patched, &source, self.options)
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

/// `source` names the fields that `task` comes from, for the error message.
fn parse(task: &Value, source: &str, options: ParseOptions) -> Result<Arc<Process>, Cause> {
    let invalid = |fault: String| Cause::new(reasons::INVALID_TASK, format!("{source}: {fault}"));
    if !options.ignores_unknown_fields
        && let Some(field) = field_checks::unknown_task_field(task)
    {
        return Err(invalid(format!("{UNKNOWN_TASK_FIELD} {}", json!(field))));
    }
    let TaskTemplate { spec } =
        serde_path_to_error::deserialize(task).map_err(|error| invalid(error.to_string()))?;
    let mut process = spec.process;
    if process.command.is_empty() && process.args.is_empty() {
        return Err(invalid("spec.process.command is required".into()));
    }
    if let Some(variable) = process.env.iter().find(|it| it.value_from.is_some()) {
        let name = json!(variable.name);
        let fault = format!("the variable {name} has valueFrom, which only a container's env may");
        return Err(invalid(fault));
    }
    let measure = format!("the size of {source} in bytes");
    within(&measure, json_size(&process), SIZE_LIMIT)?;
    process.timeout_seconds = spec.timeout_seconds.or(process.timeout_seconds);
    process.output_bytes = options.output_bytes;
    Ok(Arc::new(process))
}

//! Computes the JSON patch with which a command changes an object's spec. This module does no I/O.
//!
//! | Command | Kind | Field |
//! |---|---|---|
//! | `pause`, `resume` | CollaSet (pods that are updated in place) | `spec.paused` |
//! | `pause`, `resume` | BatchSandbox (isolated pods, whose files a pause saves) | `spec.pause` |
//! | `pause`, `resume` | RadixBatch (a list of jobs) | `spec.suspend` |
//! | `stop`, `restart` | RadixBatch | `stop` and `restart` in `spec.jobs`, or `spec.array.requests` |
//! | `restart --failed` | BatchSandbox | `spec.rerunFailed` |
//! | `restart` | CollaSet | `spec.restartAt` |
//! | `undo`, `set image` | CollaSet | `spec.template` |

mod array;
mod collaset;

use drover_api::{
    batch::FinalPhase,
    sandbox::{BatchSandbox, STATE_ANNOTATION, SandboxPhase},
};
use jiff::Timestamp;
use json_patch::{
    AddOperation, Patch, PatchOperation, RemoveOperation, TestOperation, jsonptr::PointerBuf,
};
use serde_json::{Value, json};

use crate::{
    kind::Kind,
    object::{BatchJob, Fields, Object, unsigned},
    sandbox::{self, TaskPhase},
};

/// A command that changes an object.
pub(crate) enum Verb {
    Pause,
    Resume,
    /// An empty `jobs` selects all jobs.
    Stop {
        jobs: Vec<String>,
    },
    /// `run_id` is the new value of each job's `restart` field, and the controller runs a job again
    /// when that field changes. The value is the same in every attempt, so that a retry cannot
    /// restart a job twice.
    Restart {
        jobs: Vec<String>,
        /// Selects only the jobs with one of these results, unless it is empty.
        phases: Vec<FinalPhase>,
        run_id: String,
    },
    /// Gives a CollaSet the `template` of the revision with this `number`.
    Undo {
        template: Value,
        number: u64,
    },
    /// The new image of each container, by its name or `*`.
    SetImages(Vec<(String, String)>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum EditError {
    #[error("that works only on {}", Kind::any_of(.0))]
    WrongKind(&'static [Kind]),
    #[error("it is being deleted")]
    Terminating,
    #[error(
        "only a sandbox of one pod can be paused, and spec.replicas is {0}; spec.pauseMode: Volumes works for any number"
    )]
    Replicas(u64),
    #[error("only the failed tasks of a sandbox can run again, all together; give --failed alone")]
    OnlyFailedTasks,
    #[error(
        "all pods of a set are restarted, so --job, --failed and --stopped do not apply; an OperationJob restarts some"
    )]
    OnlyAllPods,
    #[error("its template has no container {0:?}")]
    NoSuchContainer(String),
    #[error("it has no earlier revision")]
    NoEarlierRevision,
    #[error("the controller has yet to see its latest spec")]
    NotObserved,
    #[error("{0}")]
    WrongState(&'static str),
    #[error("it has no job {0:?}")]
    NoSuchJob(String),
    #[error("its CRD lacks the field, and is older than this plugin or is another project's")]
    FieldPruned,
    #[error("it was deleted and recreated during the change")]
    Recreated,
    #[error("its spec keeps being changed by another client")]
    TooManyConflicts,
}

/// The next step of a [`Verb`].
#[derive(Debug)]
pub(crate) enum Edit {
    /// No patch is needed, for this reason.
    Unchanged(&'static str),
    /// This patch removes `spec.pause` when the pause or resume that it requested has failed or is over. The
    /// controller acts again only if the field changes, so the next edit sets the field again.
    ClearRequest(Patch),
    /// This patch makes the requested change. The string describes the change for the user.
    Request(Patch, String),
}

impl Verb {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Stop { .. } => "stop",
            Self::Restart { .. } => "restart",
            Self::Undo { .. } => "undo",
            Self::SetImages(_) => "set the images of",
        }
    }

    pub(crate) fn kinds(&self) -> &'static [Kind] {
        match self {
            Self::Pause | Self::Resume => Kind::WORKLOADS,
            Self::Stop { .. } => &[Kind::RadixBatch],
            Self::Restart { .. } => Kind::WORKLOADS,
            Self::Undo { .. } | Self::SetImages(_) => &[Kind::CollaSet],
        }
    }

    /// Computes the next edit of `object`, which must be of one of the verb's [kinds](Self::kinds).
    pub(crate) fn edit(&self, object: &Object) -> Result<Edit, EditError> {
        let pause = matches!(self, Self::Pause);
        match self {
            _ if object.is_terminating() => Err(EditError::Terminating),
            Self::Pause | Self::Resume if object.kind == Kind::CollaSet => {
                Ok(set_paused(object, "paused", pause))
            }
            Self::Pause | Self::Resume if object.kind == Kind::RadixBatch => {
                Ok(set_paused(object, "suspend", pause))
            }
            Self::Pause => pause_sandbox(object),
            Self::Resume => Ok(resume_sandbox(object)),
            Self::Restart { jobs, phases, .. } if object.kind == Kind::BatchSandbox => {
                match (&jobs[..], &phases[..]) {
                    ([], [FinalPhase::Failed]) => Ok(rerun_failed_tasks(object)),
                    _ => Err(EditError::OnlyFailedTasks),
                }
            }
            Self::Restart { jobs, phases, .. } if object.kind == Kind::CollaSet => {
                let is_for_all = jobs.is_empty() && phases.is_empty();
                is_for_all
                    .then(|| collaset::restart(object, Timestamp::now()))
                    .ok_or(EditError::OnlyAllPods)
            }
            Self::Undo { template, number } => Ok(collaset::undo(object, template, *number)),
            Self::SetImages(images) => collaset::set_images(object, images),
            Self::Stop { jobs } => match object.array() {
                Some(array) => array::stop(object, &array, jobs),
                None => Ok(stop(object, select_jobs(object, jobs)?)),
            },
            Self::Restart {
                jobs,
                phases,
                run_id,
            } => match object.array() {
                Some(array) => array::restart(object, &array, jobs, phases),
                None => Ok(restart(object, select_jobs(object, jobs)?, phases, run_id)),
            },
        }
    }
}

/// Sets a boolean `field` of the spec.
fn set_paused(object: &Object, field: &str, pause: bool) -> Edit {
    match (object.json["spec"][field] == true, pause) {
        (true, true) => Edit::Unchanged("it is already paused"),
        (false, false) => Edit::Unchanged("it is not paused"),
        _ => Edit::Request(
            with_preconditions(object, [add(["spec", field], pause)]),
            if pause { "paused" } else { "resumed" }.into(),
        ),
    }
}

fn pause_sandbox(sandbox: &Object) -> Result<Edit, EditError> {
    let replicas = sandbox
        .sandbox_spec()
        .map_or(0, |spec| unsigned(spec.replicas));
    let saves_files = sandbox.text("/spec/pauseMode") != "Volumes";
    if replicas != 1 && saves_files && !is_pausing_or_paused(sandbox) {
        return Err(EditError::Replicas(replicas));
    }
    let has_failed = sandbox.is_condition_true("PauseFailed");
    Ok(match spec_pause(sandbox) {
        Some(true) if has_failed && !sandbox.has_stale_status() => clear_spec_pause(sandbox),
        Some(true) => Edit::Unchanged("a pause has already been requested"),
        _ => Edit::Request(
            with_preconditions(sandbox, [add(["spec", "pause"], json!(true))]),
            "pause requested".into(),
        ),
    })
}

fn resume_sandbox(sandbox: &Object) -> Edit {
    let is_paused = is_pausing_or_paused(sandbox);
    let has_failed = sandbox.is_condition_true("ResumeFailed");
    // An idle sandbox can be paused while `spec.pause` is still false from an earlier resume.
    let is_idle = is_paused && sandbox.text("/status/pause/reason") == "Idle";
    match spec_pause(sandbox) {
        Some(false) if (has_failed || is_idle) && !sandbox.has_stale_status() => {
            clear_spec_pause(sandbox)
        }
        Some(false) if is_paused => Edit::Unchanged("a resume has already been requested"),
        Some(false) => Edit::Unchanged("it is not paused"),
        None if !is_paused && !has_failed => Edit::Unchanged("it is not paused"),
        _ => Edit::Request(
            with_preconditions(sandbox, [add(["spec", "pause"], json!(false))]),
            "resume requested".into(),
        ),
    }
}

fn rerun_failed_tasks(sandbox: &Object) -> Edit {
    let tasks = sandbox::tasks(sandbox, &[]);
    let message = match tasks
        .iter()
        .filter(|task| task.phase == TaskPhase::Failed)
        .count()
    {
        0 => return Edit::Unchanged("no task has failed"),
        1 => "restart requested for 1 task".into(),
        count => format!("restart requested for {count} tasks"),
    };
    let applied = sandbox
        .json_annotation(STATE_ANNOTATION)
        .count("/rerunFailed");
    let next = applied
        .max(sandbox.count("/spec/rerunFailed"))
        .saturating_add(1);
    Edit::Request(
        with_preconditions(sandbox, [add(["spec", "rerunFailed"], next)]),
        message,
    )
}

/// Returns `spec.pause`, which is `true` to request a pause and `false` to request a resume.
fn spec_pause(sandbox: &Object) -> Option<bool> {
    sandbox.sandbox_spec()?.pause
}

fn clear_spec_pause(sandbox: &Object) -> Edit {
    Edit::ClearRequest(with_preconditions(sandbox, [remove(["spec", "pause"])]))
}

fn is_pausing_or_paused(sandbox: &Object) -> bool {
    matches!(
        sandbox.status::<BatchSandbox>().phase,
        Some(SandboxPhase::Pausing | SandboxPhase::Paused)
    )
}

/// Selects the jobs with these names, or all jobs if there are no names. A name is either that of
/// an item of `spec.jobs`, or that of the Kubernetes Job that runs the item, which the `status`
/// command shows.
fn select_jobs<'a>(batch: &'a Object, names: &[String]) -> Result<Vec<BatchJob<'a>>, EditError> {
    let mut jobs: Vec<_> = batch.jobs().collect();
    let index = |name: &String| {
        let named = jobs.iter().find(|job| job.name() == name);
        let job = named.or_else(|| jobs.iter().find(|job| job.kubernetes_job_name() == *name));
        job.map(|job| job.index)
            .ok_or_else(|| EditError::NoSuchJob(name.clone()))
    };
    let indexes = names.iter().map(index).collect::<Result<Vec<_>, _>>()?;
    jobs.retain(|job| names.is_empty() || indexes.contains(&job.index));
    Ok(jobs)
}

fn stop(batch: &Object, mut jobs: Vec<BatchJob<'_>>) -> Edit {
    jobs.retain(|job| !job.is_done() && !job.is_stop_requested());
    if jobs.is_empty() {
        return Edit::Unchanged("no job is left to stop");
    }
    let changes = jobs.iter().map(|job| {
        add(
            ["spec", "jobs", &job.index.to_string(), "stop"],
            json!(true),
        )
    });
    Edit::Request(
        with_preconditions(batch, changes),
        format!("stop requested for {}", describe_jobs(&jobs)),
    )
}

fn nothing_to_restart(phases: &[FinalPhase]) -> &'static str {
    match phases {
        [FinalPhase::Stopped] => "no job was stopped",
        [_, _] => "no job has failed or was stopped",
        _ => "no job has failed",
    }
}

fn restart(
    batch: &Object,
    mut jobs: Vec<BatchJob<'_>>,
    phases: &[FinalPhase],
    run_id: &str,
) -> Edit {
    jobs.retain(|job| phases.is_empty() || phases.iter().any(|phase| json!(phase) == job.phase()));
    if jobs.is_empty() {
        return Edit::Unchanged(nothing_to_restart(phases));
    }
    let mut changes = Vec::new();
    for job in &jobs {
        let index = job.index.to_string();
        // Remove `stop`, because a job does not restart while it is true.
        if job.is_stop_requested() {
            changes.push(remove(["spec", "jobs", &index, "stop"]));
        }
        changes.push(add(["spec", "jobs", &index, "restart"], run_id));
    }
    Edit::Request(
        with_preconditions(batch, changes),
        format!("restart requested for {}", describe_jobs(&jobs)),
    )
}

fn describe_jobs(jobs: &[BatchJob<'_>]) -> String {
    match jobs {
        [job] => format!("job {}", job.name()),
        _ => format!("{} jobs", jobs.len()),
    }
}

/// Builds a patch that applies only if the UID and the generation are unchanged. A
/// `resourceVersion` precondition would also fail after every status update.
fn with_preconditions(object: &Object, changes: impl IntoIterator<Item = PatchOperation>) -> Patch {
    let unchanged = |field| {
        let path = PointerBuf::from_tokens(["metadata", field]);
        let value = object.json["metadata"][field].clone();
        PatchOperation::Test(TestOperation { path, value })
    };
    Patch(
        ["uid", "generation"]
            .map(unchanged)
            .into_iter()
            .chain(changes)
            .collect(),
    )
}

fn add<const N: usize>(path: [&str; N], value: impl Into<Value>) -> PatchOperation {
    PatchOperation::Add(AddOperation {
        path: PointerBuf::from_tokens(path),
        value: value.into(),
    })
}

fn remove<const N: usize>(path: [&str; N]) -> PatchOperation {
    PatchOperation::Remove(RemoveOperation {
        path: PointerBuf::from_tokens(path),
    })
}

#[cfg(test)]
mod tests;

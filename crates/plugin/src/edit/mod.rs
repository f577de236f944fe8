//! Computes the JSON patch for each verb.

use drover_api::{
    collaset::CollaSet,
    sandbox::{BatchSandbox, SandboxPhase},
};
use json_patch::{
    AddOperation, Patch, PatchOperation, RemoveOperation, TestOperation, jsonptr::PointerBuf,
};
use serde_json::Value;

use crate::{
    kind::Kind,
    object::{BatchJob, Object, unsigned},
};

pub(crate) enum Verb {
    Pause,
    Resume,
    /// An empty `jobs` selects all jobs.
    Stop {
        jobs: Vec<String>,
    },
    /// `run` is the new value of each job's `restart`. It is the same in every attempt, so that a
    /// retry cannot restart a job twice.
    Restart {
        jobs: Vec<String>,
        only_failed: bool,
        run: String,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum EditError {
    #[error("that works only on a {}", .0.iter().map(Kind::to_string).collect::<Vec<_>>().join(" or a "))]
    WrongKind(&'static [Kind]),
    #[error("it is being deleted")]
    Terminating,
    #[error("only a sandbox of one pod can be paused, and spec.replicas is {0}")]
    Replicas(u64),
    #[error("it has no job {0:?}")]
    NoSuchJob(String),
    #[error("it was deleted and recreated during the change")]
    Recreated,
    #[error("its spec keeps being changed by another client")]
    TooManyConflicts,
}

#[derive(Debug)]
pub(crate) enum Edit {
    /// No patch is needed, for this reason.
    Unchanged(&'static str),
    /// A patch that removes a failed request. The controller reacts only to a new value, which the
    /// next edit sets.
    ClearFailedRequest(Patch),
    /// A patch that makes the request, and a description of it for the user.
    Request(Patch, String),
}

impl Verb {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Stop { .. } => "stop",
            Self::Restart { .. } => "restart",
        }
    }

    pub(crate) fn kinds(&self) -> &'static [Kind] {
        match self {
            Self::Pause | Self::Resume => &[Kind::BatchSandbox, Kind::CollaSet],
            Self::Stop { .. } | Self::Restart { .. } => &[Kind::RadixBatch],
        }
    }

    /// Computes the next edit of `object`, which must be of one of the verb's [kinds](Self::kinds).
    pub(crate) fn edit(&self, object: &Object) -> Result<Edit, EditError> {
        let pause = matches!(self, Self::Pause);
        match self {
            _ if object.is_terminating() => Err(EditError::Terminating),
            Self::Pause | Self::Resume if object.kind == Kind::CollaSet => {
                Ok(pause_set(object, pause))
            }
            Self::Pause | Self::Resume => pause_sandbox(object, pause),
            Self::Stop { jobs } => Ok(stop(object, select_jobs(object, jobs)?)),
            Self::Restart {
                jobs,
                only_failed,
                run,
            } => {
                let mut jobs = select_jobs(object, jobs)?;
                jobs.retain(|job| !only_failed || job.phase() == "Failed");
                Ok(restart(object, &jobs, run))
            }
        }
    }
}

fn pause_set(set: &Object, pause: bool) -> Edit {
    match (set.spec::<CollaSet>().paused, pause) {
        (true, true) => Edit::Unchanged("it is already paused"),
        (false, false) => Edit::Unchanged("it is not paused"),
        _ => Edit::Request(
            with_preconditions(set, [add(["spec", "paused"], pause)]),
            if pause { "paused" } else { "resumed" }.into(),
        ),
    }
}

fn pause_sandbox(sandbox: &Object, pause: bool) -> Result<Edit, EditError> {
    let (requested, replicas) = sandbox
        .sandbox_spec()
        .map_or((None, 0), |spec| (spec.pause, unsigned(spec.replicas)));
    let is_paused = matches!(
        sandbox.status::<BatchSandbox>().phase,
        Some(SandboxPhase::Pausing | SandboxPhase::Paused)
    );
    let has_failed = sandbox.is_condition_true(if pause { "PauseFailed" } else { "ResumeFailed" });
    Ok(match requested {
        _ if pause && !is_paused && replicas != 1 => return Err(EditError::Replicas(replicas)),
        Some(requested) if requested == pause && has_failed && !sandbox.is_stale() => {
            Edit::ClearFailedRequest(with_preconditions(sandbox, [remove(["spec", "pause"])]))
        }
        Some(true) if pause => Edit::Unchanged("a pause has already been requested"),
        Some(false) if !pause && is_paused => {
            Edit::Unchanged("a resume has already been requested")
        }
        Some(false) if !pause => Edit::Unchanged("it is not paused"),
        None if !pause && !is_paused && !has_failed => Edit::Unchanged("it is not paused"),
        _ => {
            let message = if pause {
                "pause requested"
            } else {
                "resume requested"
            };
            Edit::Request(
                with_preconditions(sandbox, [add(["spec", "pause"], pause)]),
                message.into(),
            )
        }
    })
}

/// Selects the jobs with these names, or all jobs if there are no names. A name is either the job's
/// name in the spec, or the name of its Job, which `status` shows.
fn select_jobs<'a>(batch: &'a Object, names: &[String]) -> Result<Vec<BatchJob<'a>>, EditError> {
    let mut jobs: Vec<_> = batch.jobs().collect();
    let index = |name: &String| {
        let named = jobs.iter().find(|job| job.name() == name);
        let job = named.or_else(|| jobs.iter().find(|job| job.job_name() == *name));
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
    let changes = jobs
        .iter()
        .map(|job| add(["spec", "jobs", &job.index.to_string(), "stop"], true));
    Edit::Request(
        with_preconditions(batch, changes),
        format!("stop requested for {}", describe_jobs(&jobs)),
    )
}

fn restart(batch: &Object, jobs: &[BatchJob<'_>], run: &str) -> Edit {
    if jobs.is_empty() {
        return Edit::Unchanged("no job has failed");
    }
    let changes = jobs.iter().flat_map(|job| {
        let index = job.index.to_string();
        // Remove `stop`, because a job does not restart while it is true.
        let unstop = job
            .is_stop_requested()
            .then(|| remove(["spec", "jobs", &index, "stop"]));
        unstop
            .into_iter()
            .chain([add(["spec", "jobs", &index, "restart"], run)])
    });
    Edit::Request(
        with_preconditions(batch, changes),
        format!("restart requested for {}", describe_jobs(jobs)),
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
        let (path, value) = (
            PointerBuf::from_tokens(["metadata", field]),
            object.json["metadata"][field].clone(),
        );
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

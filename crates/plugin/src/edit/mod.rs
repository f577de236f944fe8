//! The patch that each verb stands for.

use json_patch::{
    AddOperation, Patch, PatchOperation, RemoveOperation, TestOperation, jsonptr::PointerBuf,
};
use serde_json::Value;

use crate::{
    kind::Kind,
    object::{BatchJob, Fields, Object},
};

pub(crate) enum Verb {
    Pause,
    Resume,
    /// No `jobs` means all.
    Stop {
        jobs: Vec<String>,
    },
    /// `run` is the new value of `restart`. It is the same in each attempt, so that none adds a run.
    Restart {
        jobs: Vec<String>,
        only_failed: bool,
        run: String,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("that works only on a {}", .0.iter().map(Kind::to_string).collect::<Vec<_>>().join(" or a "))]
    WrongKind(&'static [Kind]),
    #[error("it is being deleted")]
    Terminating,
    #[error("only a sandbox of one pod can be paused, and spec.replicas is {0}")]
    Replicas(u64),
    #[error("it has no job {0:?}")]
    NoSuchJob(String),
    #[error("it was deleted and made again meanwhile")]
    Replaced,
    #[error("others keep editing it")]
    Contended,
}

#[derive(Debug)]
pub(crate) enum Edit {
    /// Why there is nothing to do.
    Unneeded(&'static str),
    /// Takes back a request that has failed. The controller answers only a new value, which the next edit sets.
    Withdraw(Patch),
    /// With what it does, in words.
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

    /// What to do to `object`, which is of one of the verb's [kinds](Self::kinds).
    pub(crate) fn edit(&self, object: &Object) -> Result<Edit, Refusal> {
        let pause = matches!(self, Self::Pause);
        match self {
            _ if object.is_terminating() => Err(Refusal::Terminating),
            Self::Pause | Self::Resume if object.kind == Kind::CollaSet => {
                Ok(pause_set(object, pause))
            }
            Self::Pause | Self::Resume => pause_sandbox(object, pause),
            Self::Stop { jobs } => Ok(stop(object, chosen(object, jobs)?)),
            Self::Restart {
                jobs,
                only_failed,
                run,
            } => {
                let mut jobs = chosen(object, jobs)?;
                jobs.retain(|job| !only_failed || job.phase() == "Failed");
                Ok(restart(object, &jobs, run))
            }
        }
    }
}

fn pause_set(set: &Object, pause: bool) -> Edit {
    match (*set.at("/spec/paused") == true, pause) {
        (true, true) => Edit::Unneeded("it is already paused"),
        (false, false) => Edit::Unneeded("it is not paused"),
        _ => Edit::Request(
            guarded(set, [add(["spec", "paused"], pause)]),
            if pause { "paused" } else { "resumed" }.into(),
        ),
    }
}

fn pause_sandbox(sandbox: &Object, pause: bool) -> Result<Edit, Refusal> {
    let (asked, replicas) = (
        sandbox.at("/spec/pause").as_bool(),
        sandbox.count("/spec/replicas"),
    );
    let is_paused = matches!(sandbox.text("/status/phase"), "Pausing" | "Paused");
    let has_failed = sandbox.holds(if pause { "PauseFailed" } else { "ResumeFailed" });
    Ok(match asked {
        _ if pause && !is_paused && replicas != 1 => return Err(Refusal::Replicas(replicas)),
        Some(asked) if asked == pause && has_failed && !sandbox.is_stale() => {
            Edit::Withdraw(guarded(sandbox, [remove(["spec", "pause"])]))
        }
        Some(true) if pause => Edit::Unneeded("a pause has already been requested"),
        Some(false) if !pause && is_paused => Edit::Unneeded("a resume has already been requested"),
        Some(false) if !pause => Edit::Unneeded("it is not paused"),
        None if !pause && !is_paused && !has_failed => Edit::Unneeded("it is not paused"),
        _ => {
            let words = if pause {
                "pause requested"
            } else {
                "resume requested"
            };
            Edit::Request(
                guarded(sandbox, [add(["spec", "pause"], pause)]),
                words.into(),
            )
        }
    })
}

/// A job goes by its name in the spec, or by its Job's, which is the one that `status` shows.
fn chosen<'a>(batch: &'a Object, names: &[String]) -> Result<Vec<BatchJob<'a>>, Refusal> {
    let mut jobs: Vec<_> = batch.jobs().collect();
    let index = |name: &String| {
        let named = jobs.iter().find(|job| job.name() == name);
        let job = named.or_else(|| jobs.iter().find(|job| job.full_name() == *name));
        job.map(|job| job.index)
            .ok_or_else(|| Refusal::NoSuchJob(name.clone()))
    };
    let indexes = names.iter().map(index).collect::<Result<Vec<_>, _>>()?;
    jobs.retain(|job| names.is_empty() || indexes.contains(&job.index));
    Ok(jobs)
}

fn stop(batch: &Object, mut jobs: Vec<BatchJob<'_>>) -> Edit {
    jobs.retain(|job| !job.is_done() && !job.is_told_to_stop());
    if jobs.is_empty() {
        return Edit::Unneeded("no job is left to stop");
    }
    let changes = jobs
        .iter()
        .map(|job| add(["spec", "jobs", &job.index.to_string(), "stop"], true));
    Edit::Request(
        guarded(batch, changes),
        format!("stop requested for {}", counted(&jobs)),
    )
}

fn restart(batch: &Object, jobs: &[BatchJob<'_>], run: &str) -> Edit {
    if jobs.is_empty() {
        return Edit::Unneeded("no job has failed");
    }
    let changes = jobs.iter().flat_map(|job| {
        let index = job.index.to_string();
        // While `stop` is true, a restart would only wait.
        let unstop = job
            .is_told_to_stop()
            .then(|| remove(["spec", "jobs", &index, "stop"]));
        unstop
            .into_iter()
            .chain([add(["spec", "jobs", &index, "restart"], run)])
    });
    Edit::Request(
        guarded(batch, changes),
        format!("restart requested for {}", counted(jobs)),
    )
}

fn counted(jobs: &[BatchJob<'_>]) -> String {
    match jobs {
        [job] => format!("job {}", job.name()),
        _ => format!("{} jobs", jobs.len()),
    }
}

/// Applies only to the spec that was read. A `resourceVersion` would also fail on each write of the status.
fn guarded(object: &Object, changes: impl IntoIterator<Item = PatchOperation>) -> Patch {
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

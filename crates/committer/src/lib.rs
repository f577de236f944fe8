//! Saves the filesystems of a pod's containers, and its `emptyDir` volumes, as images in a
//! registry.
//!
//! containerd does the mounting, diffing, compressing and hashing, so the committer needs
//! containerd's socket but no privileges.

mod cancellation;
mod commit;
mod containerd;
mod error;
mod freeze;
mod image;
mod job;
mod publish;
mod push;
mod registry;
mod report;
mod restore;
mod retry;
mod unsaved;
mod volume;

pub use error::Error;
pub use job::{Job, USAGE};
pub use publish::publish;
pub use report::Report;
pub use restore::{RestoreError, restore};

use crate::{cancellation::Cancellation, containerd::Containerd, job::Action};

/// Runs the job. For a commit, it returns a report of the pushed images.
///
/// When `signal` completes, this function thaws the containers and returns within a few seconds.
/// Dropping the future instead may leave them frozen.
pub async fn run(
    job: &Job,
    signal: impl Future<Output = ()> + Send + 'static,
) -> Result<Option<Report>, Error> {
    let cancellation = Cancellation::on(signal);
    let containerd = Containerd::new(&job.socket, &job.containerd_namespace)?;
    match &job.action {
        Action::Commit(targets) => commit::commit(job, targets, &containerd, &cancellation)
            .await
            .map(Some),
        Action::Unpause(names) => freeze::unpause(&containerd, job, names, &cancellation)
            .await
            .map(|()| None),
    }
}

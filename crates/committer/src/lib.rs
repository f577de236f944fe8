//! Saves the filesystems of a pod's containers, and its `emptyDir` volumes, as images in a registry.
//!
//! containerd mounts, compares, compresses and hashes, so this needs its socket and no privileges.

mod commit;
mod containerd;
mod error;
mod freeze;
mod image;
mod job;
mod others;
mod publish;
mod push;
mod registry;
mod report;
mod restore;
mod retry;
mod stop;
mod volume;

pub use error::Error;
pub use job::{Job, USAGE};
pub use publish::publish;
pub use report::Report;
pub use restore::{RestoreError, restore};

use crate::{containerd::Containerd, job::Action, stop::Stop};

/// Does the job, and says what it pushed, if it was one that pushes.
///
/// When `stop` completes, this thaws the containers and returns within a few seconds. Dropping the
/// future instead may leave them frozen.
pub async fn run(
    job: &Job,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<Option<Report>, Error> {
    let stop = Stop::when(stop);
    let containerd = Containerd::new(&job.socket, &job.containerd_namespace)?;
    match &job.action {
        Action::Commit(targets) => commit::commit(job, targets, &containerd, &stop)
            .await
            .map(Some),
        Action::Unpause(names) => freeze::unpause(&containerd, job, names, &stop)
            .await
            .map(|()| None),
    }
}

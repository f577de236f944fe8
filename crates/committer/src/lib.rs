//! The image committer, which saves the filesystems of a pod's containers, and its `emptyDir`
//! volumes, as images in a registry. As in `docker commit`, saving a container is called a commit.
//!
//! Drover's sandbox controller runs the committer in a Job on the pod's node, to take a snapshot of
//! a sandbox (an isolated pod) or to pause it. A pause saves the pod and then deletes it, and a
//! resume starts a new pod from the images. While its files are read, a container is frozen: the
//! cgroup freezer suspends all of its processes until they are thawed.
//!
//! containerd does the mounting, diffing, compressing and hashing, so the committer needs
//! containerd's socket but no privileges.

mod cancellation;
mod commit;
mod containerd;
mod error;
mod freeze;
mod image;
mod in_memory;
mod options;
mod push;
mod registry;
mod report;
#[cfg(target_os = "linux")]
mod restore;
mod retry;
mod unsaved;
mod volume;

pub use error::Error;
pub use in_memory::push_image;
pub use options::{Options, USAGE};
pub use registry::Login;
pub use report::Report;
#[cfg(target_os = "linux")]
pub use restore::{RestoreError, restore};

use crate::{
    cancellation::Cancellation, containerd::Containerd, error::Cause, options::Action,
    registry::Reference,
};

/// Runs the action that `options` selects. For a commit, the function returns a report of the
/// pushed images.
///
/// When `signal` completes, this function thaws the containers and returns within a few seconds.
/// Dropping the future instead may leave them frozen.
pub async fn run(
    options: &Options,
    signal: impl Future<Output = ()> + Send + 'static,
) -> Result<Option<Report>, Error> {
    let cancellation = Cancellation::on(signal);
    let containerd = Containerd::new(&options.socket, &options.containerd_namespace)?;
    match &options.action {
        Action::Commit(targets) => commit::commit(options, targets, &containerd, &cancellation)
            .await
            .map(Some),
        Action::Unpause(names) => freeze::unpause(&containerd, options, names, &cancellation)
            .await
            .map(|()| None),
    }
}

/// Deletes `images` from their registries. `variable` looks up an environment variable.
pub async fn delete_images(
    images: &[String],
    variable: impl Fn(&str) -> Option<String>,
) -> Result<(), Error> {
    let access = options::registry_settings(variable)
        .load()
        .map_err(Cause::from)?;
    for image in images {
        let invalid = Cause::Usage("an image is not of the form host[:port]/repository[:tag]");
        registry::delete_image(&Reference::parse(image).ok_or(invalid)?, &access).await?;
        tracing::info!("Deleted {image}");
    }
    Ok(())
}

//! The containers that a pause freezes but does not save, such as sidecars.
//!
//! containerd reads a volume as root and by path. A process that changed the volume during the read
//! could redirect containerd to the node's files. An archive is therefore pushed only if every
//! container that can write to the volume stayed frozen.

use std::collections::HashSet;

use crate::{
    Error, Job,
    containerd::{Container, Containerd},
    error::{Cause, ContainerContext},
};

#[derive(Default)]
pub(crate) struct UnsavedContainers {
    /// The containers to freeze.
    pub(crate) live: Vec<Container>,
    /// The IDs of all container instances of the pod, including saved and exited ones.
    listed: HashSet<String>,
}

impl UnsavedContainers {
    /// Lists the containers just before the freeze. The list is empty unless the job is for a
    /// pause.
    pub(crate) async fn list(
        containerd: &Containerd,
        job: &Job,
        saved: &[&Container],
    ) -> Result<Self, Error> {
        if !job.is_for_pause {
            return Ok(Self::default());
        }
        let mut all = containerd.containers(&job.pod).await?;
        let listed = all.iter().map(|container| container.id.clone()).collect();
        all.retain(|container| saved.iter().all(|saved| saved.id != container.id));
        for container in &all {
            if let Some(volume) = written_volume(job, container)
                && containerd
                    .is_starting(container)
                    .await
                    .in_container(&container.name)?
            {
                return not_frozen(container, volume);
            }
        }
        Ok(Self {
            live: containerd.live(all).await?,
            listed,
        })
    }

    /// Fails if a container that can write to a saved volume is new or is no longer frozen.
    pub(crate) async fn check_writers(
        &self,
        containerd: &Containerd,
        job: &Job,
    ) -> Result<(), Error> {
        if job.volumes.is_empty() {
            return Ok(());
        }
        for container in containerd.containers(&job.pod).await? {
            if let Some(volume) = written_volume(job, &container)
                && !self.listed.contains(&container.id)
            {
                return not_frozen(&container, volume);
            }
        }
        for container in &self.live {
            if let Some(volume) = written_volume(job, container)
                && !containerd
                    .is_frozen(container)
                    .await
                    .in_container(&container.name)?
            {
                return not_frozen(container, volume);
            }
        }
        Ok(())
    }
}

/// Returns the first saved volume that `container` mounts writable.
fn written_volume<'a>(job: &'a Job, container: &Container) -> Option<&'a str> {
    let uid = job.pod.uid.as_deref()?;
    let mut names = job.volumes.iter().map(|volume| &*volume.name);
    names.find(|name| container.spec.writable_empty_dir(uid, name).is_some())
}

fn not_frozen<T>(container: &Container, volume: &str) -> Result<T, Error> {
    Err(Cause::WriterNotFrozen(volume.to_owned())).in_container(&container.name)
}

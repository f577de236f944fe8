//! The containers that are frozen but not saved as images, such as sidecars. They are frozen only
//! for a pause, and if `emptyDir` volumes are saved. Freezing a
//! container suspends all of its processes.
//!
//! containerd reads a volume as root and by path. A process that changed the volume during the read
//! could redirect containerd to the node's files. An archive is therefore pushed only if every
//! container that can write to the volume stayed frozen.

use std::collections::HashSet;

use crate::{
    Error, Options,
    containerd::{Container, Containerd},
    error::{Cause, ContainerContext},
};

#[derive(Default)]
pub(crate) struct UnsavedContainers {
    /// The containers to freeze.
    pub(crate) live: Vec<Container>,
    /// The IDs of all container instances of the pod, including saved and exited ones.
    known_ids: HashSet<String>,
}

impl UnsavedContainers {
    /// Lists the containers just before the freeze. The list is empty unless [all are frozen](Options::freezes_all).
    pub(crate) async fn list(
        containerd: &Containerd,
        options: &Options,
        saved: &[&Container],
    ) -> Result<Self, Error> {
        if !options.freezes_all() {
            return Ok(Self::default());
        }
        let mut all = containerd.containers(&options.pod).await?;
        let known_ids = all.iter().map(|container| container.id.clone()).collect();
        all.retain(|container| saved.iter().all(|saved| saved.id != container.id));
        for container in &all {
            if let Some(volume) = written_volume(options, container)
                && containerd
                    .is_starting(container)
                    .await
                    .in_container(&container.name)?
            {
                return writer_not_frozen_error(container, volume);
            }
        }
        Ok(Self {
            live: containerd.filter_live(all).await?,
            known_ids,
        })
    }

    /// Fails if a container that can write to a saved volume is new or is no longer frozen.
    pub(crate) async fn check_writers(
        &self,
        containerd: &Containerd,
        options: &Options,
    ) -> Result<(), Error> {
        if options.volumes.is_empty() {
            return Ok(());
        }
        for container in containerd.containers(&options.pod).await? {
            if let Some(volume) = written_volume(options, &container)
                && !self.known_ids.contains(&container.id)
            {
                return writer_not_frozen_error(&container, volume);
            }
        }
        for container in &self.live {
            if let Some(volume) = written_volume(options, container)
                && !containerd
                    .is_frozen(container)
                    .await
                    .in_container(&container.name)?
            {
                return writer_not_frozen_error(container, volume);
            }
        }
        Ok(())
    }
}

/// Returns the first saved volume that `container` mounts writable.
fn written_volume<'a>(options: &'a Options, container: &Container) -> Option<&'a str> {
    let uid = options.pod.uid.as_deref()?;
    let mut names = options.volumes.iter().map(|volume| &*volume.name);
    names.find(|name| container.spec.writable_empty_dir(uid, name).is_some())
}

fn writer_not_frozen_error<T>(container: &Container, volume: &str) -> Result<T, Error> {
    Err(Cause::WriterNotFrozen(volume.to_owned())).in_container(&container.name)
}

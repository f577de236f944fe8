//! Creates image layers from the difference between two containerd snapshots.
//!
//! In containerd, a snapshot is the state of a filesystem. Each layer of an image is unpacked to a
//! snapshot, and a container's writable snapshot has the image's top snapshot as its parent. A view
//! is a read-only snapshot.

use std::time::Duration;

use tonic::Status;

use super::{Container, Containerd, Error, Method, proto, unique_name};
use crate::{
    error::Cause,
    image::{Descriptor, Layer, OCI_GZIP_LAYER},
};

const STAT: Method = Method(
    "/containerd.services.snapshots.v1.Snapshots/Stat",
    "find its filesystem",
);
const MOUNTS: Method = Method(
    "/containerd.services.snapshots.v1.Snapshots/Mounts",
    "find its filesystem",
);
const VIEW: Method = Method(
    "/containerd.services.snapshots.v1.Snapshots/View",
    "open its image's layers",
);
const DIFF: Method = Method(
    "/containerd.services.diff.v1.Diff/Diff",
    "make a layer of its files",
);

/// A diff reports no progress, so its timeout must be long enough for any size.
const DIFF_TIMEOUT: Duration = Duration::from_hours(1);

/// The mounts of a container's root filesystem, and of the image that it started from.
pub(crate) struct Filesystem {
    /// The name of the image's snapshot, which is the chain ID of its layers.
    pub(crate) parent: String,
    image_mounts: Vec<proto::Mount>,
    container_mounts: Vec<proto::Mount>,
}

impl Containerd {
    /// Finds a container's filesystem. This method creates a view of the parent snapshot, so that
    /// containerd keeps all of the image's snapshots even if the pod is deleted.
    pub(crate) async fn filesystem(&self, container: &Container) -> Result<Filesystem, Cause> {
        let response: proto::MountsResponse = self.call(MOUNTS, snapshot_of(container)).await?;
        let mut options = response.mounts.iter().flat_map(|mount| &mount.options);
        if options.any(|option| option.starts_with("uidmap=") || option.starts_with("gidmap=")) {
            return Err(Cause::UserNamespace);
        }
        let parent = self.parent(container).await?;
        let image_mounts = self.view(&container.snapshotter, &parent).await?;
        Ok(Filesystem {
            parent,
            image_mounts,
            container_mounts: response.mounts.into_iter().map(read_only).collect(),
        })
    }

    /// Has containerd read the image's files, by comparing the image with itself.
    ///
    /// To find a container's [changes](Self::changes), containerd compares the contents of every file
    /// of the image. After this call they come from the page cache, and a snapshotter that fetches
    /// files on demand has fetched them.
    pub(crate) async fn preload(
        &self,
        container: &Container,
        filesystem: &Filesystem,
    ) -> Result<(), Error> {
        let image = filesystem.image_mounts.clone();
        let mut copy = image.clone();
        // An image of one layer is a bind mount. Through two of those a file has the same device and
        // inode, so containerd would not read it. An overlay has a device of its own.
        if let [layer] = &mut copy[..]
            && layer.kind == "bind"
            && let [empty] = &self.view(&container.snapshotter, "").await?[..]
        {
            layer.options = vec![format!("lowerdir={}:{}", layer.source, empty.source)];
            (layer.kind, layer.source) = ("overlay".into(), "overlay".into());
        }
        self.diff(image, copy).await.map(drop)
    }

    /// Creates a layer of the files that the container has written, changed and deleted.
    pub(crate) async fn changes(
        &self,
        container: &Container,
        filesystem: &Filesystem,
    ) -> Result<Layer, Error> {
        let layer = self
            .diff(
                filesystem.image_mounts.clone(),
                filesystem.container_mounts.clone(),
            )
            .await?;
        // Check that the container's snapshot still exists. If the snapshot was removed during the
        // diff, the layer may lack files.
        self.parent(container).await?;
        Ok(layer)
    }

    /// Creates the layer between two snapshots of an image. An empty name stands for an empty
    /// snapshot.
    pub(crate) async fn layer_between(
        &self,
        snapshotter: &str,
        from: &str,
        to: &str,
    ) -> Result<Layer, Error> {
        self.diff(
            self.view(snapshotter, from).await?,
            self.view(snapshotter, to).await?,
        )
        .await
    }

    /// Archives a directory of the node, without the filesystems that are mounted below it.
    pub(crate) async fn archive(
        &self,
        snapshotter: &str,
        directory: &str,
    ) -> Result<Descriptor, Error> {
        let options = vec!["bind".into(), "ro".into()];
        let mount = proto::Mount {
            kind: "bind".into(),
            source: directory.into(),
            options,
            ..Default::default()
        };
        Ok(self
            .diff(self.view(snapshotter, "").await?, vec![mount])
            .await?
            .blob)
    }

    async fn parent(&self, container: &Container) -> Result<String, Error> {
        let stat: proto::StatSnapshotResponse = self.call(STAT, snapshot_of(container)).await?;
        Ok(stat.info.unwrap_or_default().parent)
    }

    async fn view(&self, snapshotter: &str, parent: &str) -> Result<Vec<proto::Mount>, Error> {
        let request = proto::SnapshotRequest {
            snapshotter: snapshotter.into(),
            key: unique_name(),
            parent: parent.into(),
        };
        Ok(self
            .call::<_, proto::MountsResponse>(VIEW, request)
            .await?
            .mounts)
    }

    async fn diff(
        &self,
        left: Vec<proto::Mount>,
        right: Vec<proto::Mount>,
    ) -> Result<Layer, Error> {
        let request = proto::DiffRequest {
            left,
            right,
            media_type: OCI_GZIP_LAYER.into(),
        };
        let response: proto::DiffResponse =
            self.call_with_timeout(DIFF_TIMEOUT, DIFF, request).await?;
        let proto::Descriptor { digest, size } = response.diff.unwrap_or_default();
        let diff_id = self
            .blob_labels(&digest)
            .await?
            .unwrap_or_default()
            .remove("containerd.io/uncompressed");
        let diff_id =
            diff_id.ok_or_else(|| DIFF.error(&Status::internal("the layer has no diff id")))?;
        let blob = Descriptor {
            media_type: OCI_GZIP_LAYER.into(),
            digest,
            size,
            annotations: None,
        };
        Ok(Layer { blob, diff_id })
    }
}

fn snapshot_of(container: &Container) -> proto::SnapshotRequest {
    proto::SnapshotRequest {
        snapshotter: container.snapshotter.clone(),
        key: container.snapshot_key.clone(),
        parent: String::new(),
    }
}

/// Turns an overlay's upper directory into its topmost lower directory. Early releases of
/// containerd 1.6 do not do this themselves, and a second writable mount clears the work directory
/// that the running container's mount needs.
fn read_only(mut mount: proto::Mount) -> proto::Mount {
    let upper = mount
        .options
        .iter()
        .find_map(|option| option.strip_prefix("upperdir="))
        .map(str::to_owned);
    if mount.kind == "overlay"
        && let Some(upper) = upper
    {
        let is_for_writing = |option: &str| {
            matches!(
                option.split('=').next(),
                Some("upperdir" | "workdir" | "volatile")
            )
        };
        mount.options.retain(|option| !is_for_writing(option));
        for option in &mut mount.options {
            if let Some(lower) = option.strip_prefix("lowerdir=") {
                *option = format!("lowerdir={upper}:{lower}");
            }
        }
    }
    mount
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_mounts_an_overlay_for_writing() {
        let options = [
            "index=off",
            "workdir=/w",
            "upperdir=/u",
            "lowerdir=/b:/a",
            "volatile",
        ];
        let mount = proto::Mount {
            kind: "overlay".into(),
            options: options.map(String::from).into(),
            ..Default::default()
        };
        assert_eq!(read_only(mount).options, ["index=off", "lowerdir=/u:/b:/a"]);
    }
}

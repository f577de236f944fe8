//! Saves an `emptyDir` volume as an image. When that image runs as an init container, it
//! [restores](crate::restore()) the volume's files.
//!
//! The volume's image is the committer's own image plus one file, which is an archive of the
//! volume. If the layer held the volume's files directly, only root could read them all.

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use tracing::info;

use crate::{
    Error, Options,
    containerd::{self, Container, Containerd},
    error::Cause,
    image::{BaseImage, Descriptor, Layer, digest_of},
    options::Target,
    push::{push_base, push_manifest},
    registry::Repository,
    report::PushedVolume,
};

/// The path of the volume's archive in the volume's image.
pub(crate) const ARCHIVE_PATH: &str = "/volume.tar.gz";
/// The environment variable that lists the UIDs of the containers that wrote to the volume.
pub(crate) const WRITERS_VARIABLE: &str = "VOLUME_WRITERS";
/// The name of the committer's container in its Job's pod.
const OWN_CONTAINER: &str = "commit";
/// The layer is not compressed, because the archive in it already is.
const UNCOMPRESSED_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
const TAR_BLOCK: u64 = 512;

/// A volume on the node.
pub(crate) struct Volume<'a> {
    target: &'a Target,
    directory: String,
    /// The container whose UID and GID are used to restore the volume. It is one of the containers
    /// that write to the volume, and preferably one that runs as root.
    restorer: Container,
    /// The UIDs of all containers that write to the volume.
    writers: Vec<String>,
}

/// The image of a volume, complete except for the archive.
pub(crate) struct VolumeImage<'a> {
    volume: Volume<'a>,
    repository: Repository,
    base: BaseImage,
    base_layers: Vec<Layer>,
}

impl<'a> Volume<'a> {
    /// Finds the volume's directory on the node, from the mounts of the `saved` containers.
    pub(crate) fn find(
        target: &'a Target,
        options: &Options,
        saved: &[Container],
    ) -> Result<Self, Cause> {
        let uid = options
            .pod
            .uid
            .as_deref()
            .ok_or(Cause::Usage("a volume needs SOURCE_POD_UID"))?;
        let mounts: Vec<_> = saved
            .iter()
            .filter_map(|container| {
                Some((
                    container,
                    container.spec.writable_empty_dir(uid, &target.name)?,
                ))
            })
            .collect();
        let writers = mounts
            .iter()
            .map(|(container, _)| container.spec.user().uid.to_string())
            .collect();
        let chosen = mounts
            .into_iter()
            .min_by_key(|(container, _)| container.spec.user().uid != 0);
        let (restorer, directory) = chosen.ok_or(Cause::NotMounted)?;
        if restorer.runs_under_kata() {
            return Err(Cause::VolumeInGuest);
        }
        Ok(Self {
            target,
            directory,
            restorer: restorer.clone(),
            writers,
        })
    }

    /// Pushes the layers of the committer's own image.
    pub(crate) async fn prepare(
        self,
        containerd: &Containerd,
        options: &Options,
        repository: Repository,
    ) -> Result<VolumeImage<'a>, Cause> {
        let own_pod = options
            .own_pod_uid
            .as_deref()
            .ok_or(Cause::Usage("a volume needs COMMITTER_POD_UID"))?;
        let own_container = containerd
            .container(own_pod, OWN_CONTAINER)
            .await?
            .ok_or(Cause::NoOwnContainer)?;
        let base = BaseImage::find(
            containerd,
            &own_container,
            &containerd.filesystem(&own_container).await?.parent,
        )
        .await?;
        let base_layers =
            push_base(containerd, &own_container.snapshotter, &base, &repository).await?;
        // The volume's image records the UID and GID, because they may come from the saved
        // container's image, where the controller cannot see them.
        let user = self.restorer.spec.user();
        let writers = format!("{WRITERS_VARIABLE}={}", self.writers.join(" "));
        let base = base.with_user_and_env(&format!("{}:{}", user.uid, user.gid), &writers);
        Ok(VolumeImage {
            volume: self,
            repository,
            base,
            base_layers,
        })
    }
}

impl VolumeImage<'_> {
    /// Asks containerd to archive the volume's files.
    pub(crate) async fn archive(&self, containerd: &Containerd) -> Result<Descriptor, Error> {
        let Volume {
            target,
            directory,
            restorer,
            ..
        } = &self.volume;
        let archive = containerd.archive(&restorer.snapshotter, directory).await;
        Ok(archive.map_err(|error| Cause::from(error).in_volume(&target.name))?)
    }

    pub(crate) async fn push(
        &self,
        containerd: &Containerd,
        archive: &Descriptor,
    ) -> Result<PushedVolume, Error> {
        let Volume {
            target, restorer, ..
        } = &self.volume;
        info!(
            "Pushing {}, with {} bytes of files",
            target.image, archive.size
        );
        let digest = async {
            let layer = upload_as_file(containerd, archive, &self.repository).await?;
            push_manifest(&self.base, &self.base_layers, layer, &self.repository).await
        };
        let digest = digest
            .await
            .map_err(|cause| cause.in_volume(&target.name))?;
        Ok(PushedVolume {
            name: target.name.clone(),
            container: restorer.name.clone(),
            digest,
        })
    }
}

/// Uploads a layer whose only file is `archive`. The archive is read twice, because an upload must
/// state its digest in advance.
async fn upload_as_file(
    containerd: &Containerd,
    archive: &Descriptor,
    repository: &Repository,
) -> Result<Layer, Cause> {
    let header = header(archive.size).map_err(Cause::VolumeLayer)?;
    let contents = || layer_contents(header.clone(), containerd, archive);
    let hash = async |(hasher, size): (Sha256, u64), chunk: Bytes| {
        Ok((hasher.chain_update(&chunk), size + chunk.len() as u64))
    };
    let (hasher, size) = contents().try_fold((Sha256::new(), 0), hash).await?;
    let digest = digest_of(hasher);
    if !repository.has_blob(&digest).await? {
        repository
            .upload(&digest, size, || contents().map_err(Into::into).boxed())
            .await?;
    }
    let blob = Descriptor {
        media_type: UNCOMPRESSED_LAYER.into(),
        digest: digest.clone(),
        size,
        annotations: None,
    };
    Ok(Layer {
        blob,
        diff_id: digest,
    })
}

fn header(size: u64) -> std::io::Result<Bytes> {
    let mut header = tar::Header::new_gnu();
    header.set_path(ARCHIVE_PATH.trim_start_matches('/'))?;
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(0o444);
    header.set_size(size);
    header.set_cksum();
    Ok(Bytes::copy_from_slice(header.as_bytes()))
}

fn layer_contents(
    header: Bytes,
    containerd: &Containerd,
    archive: &Descriptor,
) -> impl Stream<Item = Result<Bytes, containerd::Error>> + Send + use<> {
    // A file is padded to whole blocks, and two empty blocks end a tar archive.
    let zeros = archive.size.next_multiple_of(TAR_BLOCK) - archive.size + 2 * TAR_BLOCK;
    let end = Bytes::from(vec![0; zeros as usize]);
    stream::iter([Ok(header)])
        .chain(containerd.read(&archive.digest))
        .chain(stream::iter([Ok(end)]))
}

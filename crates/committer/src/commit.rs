//! The steps of a commit, which saves a pod's containers and volumes as images:
//!
//! | Step | Work |
//! |---|---|
//! | Prepare | Checks the containers and the registry, uploads the layers of the base images, and reads their files into the page cache |
//! | Read | Freezes the containers, and has containerd create a layer of each one's changes |
//! | Push | Uploads the new layers and the manifests |
//!
//! A frozen container runs no process, so as much as possible is done before the freeze. The
//! containers are thawed after the read, unless the commit is for a [pause](Options::is_for_pause).

use futures::future::{try_join, try_join_all};
use reqwest::StatusCode;
use tracing::{info, warn};

use crate::{
    Error, Options, Report,
    cancellation::Cancellation,
    containerd::{Container, Containerd, Filesystem},
    error::{Cause, ContainerContext},
    freeze::{Freeze, fail_if_already_frozen},
    image::{BaseImage, Descriptor, Layer},
    options::Target,
    push::{push_base, push_manifest, upload_if_missing},
    registry::{self, RegistryAccess, Repository},
    report::PushedContainer,
    unsaved::UnsavedContainers,
    volume::{Volume, VolumeImage},
};

/// The image of one container, complete except for the layer with the container's changes.
struct ContainerImage<'a> {
    target: &'a Target,
    container: Container,
    filesystem: Filesystem,
    repository: Repository,
    base: BaseImage,
    /// The base image's layers, as they are stored in the repository.
    base_layers: Vec<Layer>,
}

/// The images, as prepared before the freeze.
struct Prepared<'a> {
    containers: Vec<ContainerImage<'a>>,
    volumes: Vec<VolumeImage<'a>>,
}

/// The data that is read during the freeze: a layer for each container, and an archive for each
/// volume.
type SavedFiles = (Vec<Layer>, Vec<Descriptor>);

pub(crate) async fn commit(
    options: &Options,
    targets: &[Target],
    containerd: &Containerd,
    cancellation: &Cancellation,
) -> Result<Report, Error> {
    let to_save = cancellation
        .run_or_cancel(find_containers(containerd, options, targets))
        .await?;
    fail_if_already_frozen(containerd, options, &to_save, cancellation).await?;
    // A containerd lease keeps what the commit creates on the node from being garbage-collected.
    let leased = containerd.with_new_lease();
    let result = async {
        let prepared = cancellation
            .run_or_cancel(prepare(&leased, options, targets, to_save))
            .await?;
        freeze_and_push(&leased, &prepared, options, cancellation).await
    }
    .await;
    if let Err(error) = cancellation
        .run_with_grace(async { Ok(leased.delete_lease().await?) })
        .await
    {
        warn!(
            "Cannot delete the containerd lease, so its resources stay until it expires: {error}"
        );
    }
    result
}

/// Returns the container of each target.
async fn find_containers(
    containerd: &Containerd,
    options: &Options,
    targets: &[Target],
) -> Result<Vec<Container>, Error> {
    let all = containerd.containers(&options.pod).await?;
    if all.is_empty() && !options.container_ids.is_empty() {
        return Err(Cause::UnknownPod(options.pod.to_string()).into());
    }
    let live = containerd.filter_live(all).await?;
    let find =
        |target: &Target| find_container(&live, options, &target.name).in_container(&target.name);
    targets.iter().map(find).collect()
}

/// Returns the running container called `name`, or the reason why it cannot be saved.
fn find_container(live: &[Container], options: &Options, name: &str) -> Result<Container, Cause> {
    let has_expected_ids = !options.container_ids.is_empty();
    let is_selected = |container: &&Container| {
        container.name == name
            && (!has_expected_ids || options.container_ids.get(name) == Some(&container.id))
    };
    match live.iter().filter(is_selected).collect::<Vec<_>>()[..] {
        [container] if container.runs_under_gvisor() => Err(Cause::Gvisor),
        [container] if container.spec.has_user_namespace() => Err(Cause::UserNamespace),
        [container] => match container.spec.image_volume(&container.id) {
            Some(path) if options.is_for_pause => Err(Cause::ImageVolume(path.to_owned())),
            _ => Ok(container.clone()),
        },
        [] if has_expected_ids => Err(Cause::Replaced),
        [] => Err(Cause::NotRunning(options.pod.to_string())),
        _ => Err(Cause::AmbiguousPod(options.pod.to_string())),
    }
}

async fn prepare<'a>(
    containerd: &Containerd,
    options: &'a Options,
    targets: &'a [Target],
    to_save: Vec<Container>,
) -> Result<Prepared<'a>, Error> {
    let find = |target: &'a Target| {
        Volume::find(target, options, &to_save).map_err(|cause| cause.in_volume(&target.name))
    };
    let found = options
        .volumes
        .iter()
        .map(find)
        .collect::<Result<Vec<_>, _>>()?;
    containerd.create_lease().await?;
    let mut filesystems = Vec::new();
    for container in &to_save {
        filesystems.push(
            containerd
                .filesystem(container)
                .await
                .in_container(&container.name)?,
        );
    }

    let access = options.registry.load()?;
    let mut containers = Vec::new();
    for ((target, container), filesystem) in targets.iter().zip(to_save).zip(filesystems) {
        let image = async {
            let repository = open_repository(target, options, &access).await?;
            let base = BaseImage::find(containerd, &container, &filesystem.parent).await?;
            let base_layers =
                push_base(containerd, &container.snapshotter, &base, &repository).await?;
            // This shortens the freeze and lengthens the commit. A paused pod stays frozen anyway,
            // so only a liveness probe makes that worthwhile for a pause.
            if (!options.is_for_pause || !options.liveness_seconds.is_empty())
                && let Err(error) = containerd.preload(&container, &filesystem).await
            {
                warn!("Cannot read the image before the freeze, which may take longer: {error}");
            }
            Ok::<_, Cause>(ContainerImage {
                target,
                container,
                filesystem,
                repository,
                base,
                base_layers,
            })
        };
        containers.push(image.await.in_container(&target.name)?);
    }
    let mut volumes = Vec::new();
    for (target, volume) in options.volumes.iter().zip(found) {
        let image = async {
            volume
                .prepare(
                    containerd,
                    options,
                    open_repository(target, options, &access).await?,
                )
                .await
        };
        volumes.push(image.await.map_err(|cause| cause.in_volume(&target.name))?);
    }
    info!("The base layers are in the registry");
    Ok(Prepared {
        containers,
        volumes,
    })
}

/// Opens the repository of a target, and checks that the image may be pushed to it.
async fn open_repository(
    target: &Target,
    options: &Options,
    access: &RegistryAccess,
) -> Result<Repository, Cause> {
    let repository =
        Repository::open(&target.reference, access)
            .await
            .map_err(|cause| match cause {
                // Amazon ECR returns 404 with the code NAME_UNKNOWN for a repository that has not
                // been created.
                Cause::Registry {
                    cause: registry::Error::Status(StatusCode::NOT_FOUND, ..),
                    ..
                } => Cause::NoRepository(target.repository().to_owned()),
                other => other,
            })?;
    if !options.allows_public_repository {
        repository.ensure_private().await?;
    }
    Ok(repository)
}

async fn freeze_and_push(
    containerd: &Containerd,
    prepared: &Prepared<'_>,
    options: &Options,
    cancellation: &Cancellation,
) -> Result<Report, Error> {
    let saved: Vec<_> = prepared
        .containers
        .iter()
        .map(|image| &image.container)
        .collect();
    let unsaved = cancellation
        .run_or_cancel(UnsavedContainers::list(containerd, options, &saved))
        .await?;
    let freeze = Freeze {
        containerd,
        options,
        saved,
        unsaved: unsaved.live.iter().collect(),
    };
    let read = async {
        let files = read_files(containerd, prepared).await;
        // The containers are checked even if the read failed, because a container that has ended
        // explains the failure better.
        match freeze.first_thawed().await? {
            Some(container) => Err(Cause::NoLongerFrozen).in_container(&container.name),
            None => unsaved.check_writers(containerd, options).await.and(files),
        }
    };
    if !options.is_for_pause {
        let files = freeze.run_frozen(cancellation, read).await?;
        return cancellation
            .run_or_cancel(push(containerd, prepared, files))
            .await;
    }
    // A container may end during the push. Its files have been read by then, so the pause still
    // succeeds.
    freeze
        .run_frozen(cancellation, async {
            push(containerd, prepared, read.await?).await
        })
        .await
}

async fn read_files(containerd: &Containerd, prepared: &Prepared<'_>) -> Result<SavedFiles, Error> {
    let layers = prepared.containers.iter().map(async |image| {
        containerd
            .changes(&image.container, &image.filesystem)
            .await
            .in_container(&image.container.name)
    });
    let archives = prepared
        .volumes
        .iter()
        .map(|volume| volume.archive(containerd));
    try_join(try_join_all(layers), try_join_all(archives)).await
}

async fn push(
    containerd: &Containerd,
    prepared: &Prepared<'_>,
    files: SavedFiles,
) -> Result<Report, Error> {
    let (layers, archives) = files;
    let mut report = Report {
        containers: Vec::new(),
        volumes: Vec::new(),
    };
    for (image, layer) in prepared.containers.iter().zip(layers) {
        let ContainerImage {
            target,
            repository,
            base,
            base_layers,
            ..
        } = image;
        info!(
            "Pushing {}, with {} bytes of changes",
            target.image, layer.blob.size
        );
        upload_if_missing(containerd, &layer.blob, repository)
            .await
            .in_container(&target.name)?;
        let digest = push_manifest(base, base_layers, layer, repository)
            .await
            .in_container(&target.name)?;
        report.containers.push(PushedContainer {
            name: target.name.clone(),
            image: target.image.clone(),
            digest,
        });
    }
    for (volume, archive) in prepared.volumes.iter().zip(archives) {
        report
            .volumes
            .push(volume.push(containerd, &archive).await?);
    }
    Ok(report)
}

//! The steps of a commit. Everything that can be checked or uploaded in advance is done before the
//! containers are frozen.

use futures::future::{try_join, try_join_all};
use reqwest::StatusCode;
use tracing::{info, warn};

use crate::{
    Error, Job, Report,
    cancellation::Cancellation,
    containerd::{Container, Containerd, Filesystem},
    error::{Cause, ContainerContext},
    freeze::{Freeze, fail_if_already_frozen},
    image::{Base, Descriptor, Layer},
    job::Target,
    push::{push_base, push_manifest, upload_if_missing},
    registry::{self, Access, Repository},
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
    base: Base,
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
type FrozenData = (Vec<Layer>, Vec<Descriptor>);

pub(crate) async fn commit(
    job: &Job,
    targets: &[Target],
    containerd: &Containerd,
    cancellation: &Cancellation,
) -> Result<Report, Error> {
    let saved = cancellation
        .run_or_cancel(find_containers(containerd, job, targets))
        .await?;
    fail_if_already_frozen(containerd, job, &saved, cancellation).await?;
    let leased = containerd.with_new_lease();
    let result = async {
        let prepared = cancellation
            .run_or_cancel(prepare(&leased, job, targets, saved))
            .await?;
        freeze_and_push(&leased, &prepared, job, cancellation).await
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
    job: &Job,
    targets: &[Target],
) -> Result<Vec<Container>, Error> {
    let all = containerd.containers(&job.pod).await?;
    if all.is_empty() && !job.container_ids.is_empty() {
        return Err(Cause::UnknownPod(job.pod.to_string()).into());
    }
    let live = containerd.live(all).await?;
    let find =
        |target: &Target| find_container(&live, job, &target.name).in_container(&target.name);
    targets.iter().map(find).collect()
}

fn find_container(live: &[Container], job: &Job, name: &str) -> Result<Container, Cause> {
    let is_pinned = !job.container_ids.is_empty();
    let is_selected = |container: &&Container| {
        container.name == name && (!is_pinned || job.container_ids.get(name) == Some(&container.id))
    };
    match live.iter().filter(is_selected).collect::<Vec<_>>()[..] {
        [container] if container.runs_under_gvisor() => Err(Cause::Gvisor),
        [container] if container.spec.has_user_namespace() => Err(Cause::UserNamespace),
        [container] => match container.spec.image_volume(&container.id) {
            Some(path) if job.is_for_pause => Err(Cause::ImageVolume(path.to_owned())),
            _ => Ok(container.clone()),
        },
        [] if is_pinned => Err(Cause::Replaced),
        [] => Err(Cause::NotRunning(job.pod.to_string())),
        _ => Err(Cause::Ambiguous(job.pod.to_string())),
    }
}

async fn prepare<'a>(
    containerd: &Containerd,
    job: &'a Job,
    targets: &'a [Target],
    saved: Vec<Container>,
) -> Result<Prepared<'a>, Error> {
    let find = |target: &'a Target| {
        Volume::find(target, job, &saved).map_err(|it| it.in_volume(&target.name))
    };
    let found = job
        .volumes
        .iter()
        .map(find)
        .collect::<Result<Vec<_>, _>>()?;
    containerd.create_lease().await?;
    let mut filesystems = Vec::new();
    for container in &saved {
        filesystems.push(
            containerd
                .filesystem(container)
                .await
                .in_container(&container.name)?,
        );
    }

    let access = job.registry.load()?;
    let mut containers = Vec::new();
    for ((target, container), filesystem) in targets.iter().zip(saved).zip(filesystems) {
        let image = async {
            let repository = open(target, job, &access).await?;
            let base = Base::find(containerd, &container, &filesystem.parent).await?;
            let base_layers =
                push_base(containerd, &container.snapshotter, &base, &repository).await?;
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
    for (target, volume) in job.volumes.iter().zip(found) {
        let image = async {
            volume
                .prepare(containerd, job, open(target, job, &access).await?)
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

async fn open(target: &Target, job: &Job, access: &Access) -> Result<Repository, Cause> {
    let repository =
        Repository::open(&target.reference, access)
            .await
            .map_err(|cause| match cause {
                // ECR returns 404 with the code NAME_UNKNOWN for a repository that has not been
                // created.
                Cause::Registry {
                    cause: registry::Error::Status(StatusCode::NOT_FOUND, ..),
                    ..
                } => Cause::NoRepository(target.repository().to_owned()),
                other => other,
            })?;
    if !job.allows_public {
        repository.ensure_private().await?;
    }
    Ok(repository)
}

async fn freeze_and_push(
    containerd: &Containerd,
    prepared: &Prepared<'_>,
    job: &Job,
    cancellation: &Cancellation,
) -> Result<Report, Error> {
    let saved: Vec<_> = prepared
        .containers
        .iter()
        .map(|image| &image.container)
        .collect();
    let unsaved = cancellation
        .run_or_cancel(UnsavedContainers::list(containerd, job, &saved))
        .await?;
    let freeze = Freeze {
        containerd,
        job,
        saved,
        unsaved: unsaved.live.iter().collect(),
    };
    let read = async {
        let files = read(containerd, prepared).await;
        // Check this even if the read failed, because a container that has ended explains the
        // failure better.
        match freeze.first_thawed().await? {
            Some(container) => Err(Cause::FreezeBroken).in_container(&container.name),
            None => unsaved.check_writers(containerd, job).await.and(files),
        }
    };
    if !job.is_for_pause {
        let files = freeze.during(cancellation, read).await?;
        return cancellation
            .run_or_cancel(push(containerd, prepared, files))
            .await;
    }
    // A container may end during the push. Its files have been read by then, so the pause still
    // succeeds.
    freeze
        .during(cancellation, async {
            push(containerd, prepared, read.await?).await
        })
        .await
}

async fn read(containerd: &Containerd, prepared: &Prepared<'_>) -> Result<FrozenData, Error> {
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
    files: FrozenData,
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

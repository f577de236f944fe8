//! The steps of a commit. All that can be checked or uploaded beforehand comes before the freeze.

use futures::future::{try_join, try_join_all};
use reqwest::StatusCode;
use tracing::{info, warn};

use crate::{
    Error, Job, Report,
    containerd::{Container, Containerd, Filesystem},
    error::{Cause, Concerning},
    freeze::{Freeze, refuse_if_frozen_before},
    image::{Base, Descriptor, Layer},
    job::Target,
    others::Others,
    push::{push_base, push_manifest, upload_if_missing},
    registry::{self, Access, Repository},
    report::Pushed,
    stop::Stop,
    volume::{Volume, VolumeImage},
};

/// One container's image, which lacks only the container's changes.
struct ContainerImage<'a> {
    target: &'a Target,
    container: Container,
    filesystem: Filesystem,
    repository: Repository,
    base: Base,
    /// As they are in the repository.
    base_layers: Vec<Layer>,
}

/// What is ready before the freeze.
struct Prepared<'a> {
    containers: Vec<ContainerImage<'a>>,
    volumes: Vec<VolumeImage<'a>>,
}

/// What is read during the freeze: a layer for each container, and an archive for each volume.
type Files = (Vec<Layer>, Vec<Descriptor>);

pub(crate) async fn commit(
    job: &Job,
    targets: &[Target],
    containerd: &Containerd,
    stop: &Stop,
) -> Result<Report, Error> {
    let saved = stop
        .abandons(find_containers(containerd, job, targets))
        .await?;
    refuse_if_frozen_before(containerd, job, &saved, stop).await?;
    let leased = containerd.with_new_lease();
    let result = async {
        let prepared = stop.abandons(prepare(&leased, job, targets, saved)).await?;
        carry_out(&leased, &prepared, job, stop).await
    }
    .await;
    if let Err(error) = stop
        .hurries(async { Ok(leased.release_lease().await?) })
        .await
    {
        warn!("What the lease holds stays until it expires: {error}");
    }
    result
}

/// The container of each target.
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
    let find = |target: &Target| savable(&live, job, &target.name).concerning(&target.name);
    targets.iter().map(find).collect()
}

fn savable(live: &[Container], job: &Job, name: &str) -> Result<Container, Cause> {
    let is_pinned = !job.container_ids.is_empty();
    let is_meant = |container: &&Container| {
        container.name == name && (!is_pinned || job.container_ids.get(name) == Some(&container.id))
    };
    match live.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [container] if container.runs_under_gvisor() => Err(Cause::Gvisor),
        [container] if container.spec.has_user_namespace() => Err(Cause::UserNamespace),
        [container] => match container
            .spec
            .image_volume(&container.id)
            .filter(|_| job.is_for_pause)
        {
            Some(path) => Err(Cause::ImageVolume(path.to_owned())),
            None => Ok(container.clone()),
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
        Volume::find(target, job, &saved).map_err(|it| it.of_volume(&target.name))
    };
    let found = job
        .volumes
        .iter()
        .map(find)
        .collect::<Result<Vec<_>, _>>()?;
    containerd.take_lease().await?;
    let mut filesystems = Vec::new();
    for container in &saved {
        filesystems.push(
            containerd
                .filesystem(container)
                .await
                .concerning(&container.name)?,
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
        containers.push(image.await.concerning(&target.name)?);
    }
    let mut volumes = Vec::new();
    for (target, volume) in job.volumes.iter().zip(found) {
        let image = async {
            volume
                .prepare(containerd, job, open(target, job, &access).await?)
                .await
        };
        volumes.push(image.await.map_err(|cause| cause.of_volume(&target.name))?);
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
                // ECR answers so, with the code NAME_UNKNOWN.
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

async fn carry_out(
    containerd: &Containerd,
    prepared: &Prepared<'_>,
    job: &Job,
    stop: &Stop,
) -> Result<Report, Error> {
    let saved: Vec<_> = prepared
        .containers
        .iter()
        .map(|image| &image.container)
        .collect();
    let others = stop.abandons(Others::list(containerd, job, &saved)).await?;
    let freeze = Freeze {
        containerd,
        job,
        saved,
        others: others.live.iter().collect(),
    };
    let read = async {
        let files = read(containerd, prepared).await;
        // The end of a container is also the better explanation of a failure to read it.
        match freeze.first_thawed().await? {
            Some(container) => Err(Cause::FreezeBroken).concerning(&container.name),
            None => others.check_writers(containerd, job).await.and(files),
        }
    };
    if !job.is_for_pause {
        let files = freeze.during(stop, read).await?;
        return stop.abandons(push(containerd, prepared, files)).await;
    }
    // A container may end during the push. Its files are read by then, so the pause goes on.
    freeze
        .during(stop, async {
            push(containerd, prepared, read.await?).await
        })
        .await
}

async fn read(containerd: &Containerd, prepared: &Prepared<'_>) -> Result<Files, Error> {
    let layers = prepared.containers.iter().map(async |image| {
        containerd
            .changes(&image.container, &image.filesystem)
            .await
            .concerning(&image.container.name)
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
    files: Files,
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
            .concerning(&target.name)?;
        let digest = push_manifest(base, base_layers, layer, repository)
            .await
            .concerning(&target.name)?;
        report.containers.push(Pushed {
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

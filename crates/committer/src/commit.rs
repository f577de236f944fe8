//! The steps of a commit, in an order that keeps the pod frozen only while its changes are read.

use futures::future::try_join_all;
use tracing::{info, warn};

use crate::{
    Error, Job, Report,
    containerd::{Container, Containerd, Filesystem},
    error::{Cause, Concerning},
    freeze::while_frozen,
    image::Base,
    job::{Pod, Target},
    push::push,
    registry::Repository,
    report::Pushed,
    stop::Stop,
};

/// All that can be known about one container's image before it is frozen.
struct Plan<'a> {
    target: &'a Target,
    repository: Repository,
    container: Container,
    filesystem: Filesystem,
    base: Base,
}

pub(crate) async fn commit(
    job: &Job,
    targets: &[Target],
    containerd: &Containerd,
    stop: &Stop,
) -> Result<Report, Error> {
    let repositories = stop.abandons(open_repositories(job, targets)).await?;
    let leased = containerd.with_new_lease();
    let result = async {
        let plans = stop.abandons(plan(&leased, &job.pod, targets, repositories)).await?;
        carry_out(&leased, &plans, stop).await
    }
    .await;
    if let Err(error) = stop.hurries(async { Ok(leased.release_lease().await?) }).await {
        warn!("What the lease holds stays until it expires: {error}");
    }
    result
}

async fn open_repositories(job: &Job, targets: &[Target]) -> Result<Vec<Repository>, Error> {
    let access = job.registry.load()?;
    let mut repositories = Vec::new();
    for target in targets {
        repositories.push(Repository::open(&target.reference, &access).await.concerning(&target.container)?);
    }
    Ok(repositories)
}

async fn plan<'a>(
    containerd: &Containerd,
    pod: &Pod,
    targets: &'a [Target],
    repositories: Vec<Repository>,
) -> Result<Vec<Plan<'a>>, Error> {
    containerd.take_lease().await?;
    let live = containerd.live_containers(pod).await?;
    let mut plans = Vec::new();
    for (target, repository) in targets.iter().zip(repositories) {
        let plan = async {
            let container = only(&live, pod, &target.container)?;
            let filesystem = containerd.filesystem(&container).await?;
            let base = Base::find(containerd, &container, &filesystem.parent).await?;
            Ok::<_, Cause>(Plan { target, repository, container, filesystem, base })
        };
        plans.push(plan.await.concerning(&target.container)?);
    }
    Ok(plans)
}

fn only(live: &[Container], pod: &Pod, name: &str) -> Result<Container, Cause> {
    match live.iter().filter(|container| container.name == name).collect::<Vec<_>>()[..] {
        [container] => Ok(container.clone()),
        [] => Err(Cause::NotRunning(pod.to_string())),
        _ => Err(Cause::Ambiguous(pod.to_string())),
    }
}

async fn carry_out(containerd: &Containerd, plans: &[Plan<'_>], stop: &Stop) -> Result<Report, Error> {
    let containers: Vec<_> = plans.iter().map(|plan| &plan.container).collect();
    let diffs = try_join_all(plans.iter().map(|plan| async {
        containerd.changes(&plan.container, &plan.filesystem).await.concerning(&plan.container.name)
    }));
    let layers = while_frozen(containerd, &containers, stop, diffs).await?;

    stop.abandons(async {
        let mut pushed = Vec::new();
        for (Plan { target, repository, container, base, .. }, layer) in plans.iter().zip(layers) {
            info!("Pushing {}, with {} bytes of changes", target.image, layer.blob.size);
            let digest = push(containerd, &container.snapshotter, base, layer, repository).await;
            let digest = digest.concerning(&container.name)?;
            pushed.push(Pushed { name: container.name.clone(), image: target.image.clone(), digest });
        }
        Ok(Report(pushed))
    })
    .await
}

//! Freezing and thawing containers.

use futures::future::join_all;
use tracing::{info, warn};

use crate::{
    Error,
    containerd::{Container, Containerd},
    error::{Cause, Concerning},
    job::Pod,
    retry::{Retry, retry},
    stop::Stop,
};

/// Runs `work` with all containers frozen, so that their images are of one moment, and thaws them
/// however it ends.
pub(crate) async fn while_frozen<T>(
    containerd: &Containerd,
    containers: &[&Container],
    stop: &Stop,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    // Not abandoned at a signal: a request that is under way could take effect after the thaw.
    let frozen = stop.hurries(async {
        join_all(containers.iter().map(|container| freeze(containerd, container))).await;
        Ok(())
    });
    let result = match frozen.await {
        Ok(()) => stop.abandons(work).await,
        Err(error) => Err(error),
    };
    let thawed = stop.hurries(thaw_all(containerd, containers)).await;
    result.and_then(|value| thawed.map(|()| value))
}

/// Thaws what a killed commit left frozen. A container that is gone needs nothing.
pub(crate) async fn unpause(
    containerd: &Containerd,
    pod: &Pod,
    names: &[String],
    stop: &Stop,
) -> Result<(), Error> {
    stop.hurries(async {
        let live = containerd.live_containers(pod).await?;
        for name in names.iter().filter(|name| live.iter().all(|container| container.name != **name)) {
            warn!("Container {name:?} is not running in pod {pod}");
        }
        let named: Vec<_> = live.iter().filter(|container| names.contains(&container.name)).collect();
        thaw_all(containerd, &named).await
    })
    .await
}

async fn freeze(containerd: &Containerd, container: &Container) {
    match containerd.pause(container).await {
        Err(error) if !containerd.is_paused(container).await.unwrap_or(false) => {
            warn!("Saving container {:?} while it runs: {error}", container.name);
        }
        _ => info!("Container {:?} is frozen", container.name),
    }
}

/// Tries all, even if one fails.
async fn thaw_all(containerd: &Containerd, containers: &[&Container]) -> Result<(), Error> {
    join_all(containers.iter().map(|container| thaw(containerd, container))).await.into_iter().collect()
}

async fn thaw(containerd: &Containerd, container: &Container) -> Result<(), Error> {
    let attempt = || async {
        match containerd.resume(container).await {
            // Runtimes refuse to resume what is not paused, each in its own words.
            Err(error) if containerd.is_paused(container).await? => Err(error),
            _ => Ok(()),
        }
    };
    retry(|_| Retry::Once, attempt)
        .await
        .map_err(Cause::StillFrozen)
        .concerning(&container.name)
        .inspect(|()| info!("Container {:?} is thawed", container.name))
        .inspect_err(|error| warn!("{error}"))
}

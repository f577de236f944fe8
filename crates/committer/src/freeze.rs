//! Freezes a pod's containers while they are saved as images (committed), and thaws them
//! afterwards.
//!
//! Freezing suspends all processes of a container with the cgroup freezer, so that its files do not
//! change while they are read. In a [pause](Options::is_for_pause) the pod is about to be deleted,
//! so it stays frozen.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use crate::{
    Error, Options,
    cancellation::Cancellation,
    containerd::{Container, Containerd},
    error::{Cause, ContainerContext},
    retry::{Retry, retry},
};

/// The time reserved for the thaw, and for the container to answer its liveness probe afterwards.
const THAW_TIME: Duration = Duration::from_secs(2);

/// The containers that a commit freezes together, so that their images show the same moment.
pub(crate) struct Freeze<'a> {
    pub(crate) containerd: &'a Containerd,
    pub(crate) options: &'a Options,
    /// The containers to save. Each must stay frozen until its files have been read.
    pub(crate) saved: Vec<&'a Container>,
    /// The pod's other containers, which are also frozen for a pause. They may exit at any time.
    pub(crate) unsaved: Vec<&'a Container>,
}

impl Freeze<'_> {
    /// Runs `work` with the containers frozen, and then thaws them whatever the result. The
    /// exception is a successful commit for a pause, which leaves them frozen. `work` is aborted
    /// before a failing liveness probe could make the kubelet kill a saved container.
    pub(crate) async fn run_frozen<T>(
        &self,
        cancellation: &Cancellation,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let limit = self.shortest_liveness_limit();
        let allowed = |seconds: u32| Duration::from_secs(seconds.into()).saturating_sub(THAW_TIME);
        if let Some((seconds, name)) = limit
            && allowed(seconds).is_zero()
        {
            return Err(Cause::LivenessProbe(seconds)).in_container(name);
        }
        let work = async {
            let Some((seconds, name)) = limit else {
                return work.await;
            };
            let result = timeout_at(start + allowed(seconds), work).await;
            result
                .map_err(|_| Cause::LivenessProbe(seconds))
                .in_container(name)?
        };
        // SIGTERM or SIGINT does not cancel the freeze at once, because a freeze request in flight
        // could take effect after the thaw.
        let result = match cancellation.run_with_grace(self.freeze_all()).await {
            Ok(()) => cancellation.run_or_cancel(work).await,
            Err(error) => Err(error),
        };
        if self.options.is_for_pause && result.is_ok() {
            info!("The pod stays frozen");
            return result;
        }
        let thawed = cancellation
            .run_with_grace(thaw_all(
                self.containerd,
                self.options,
                &[&*self.saved, &self.unsaved].concat(),
            ))
            .await;
        match (result, thawed.map_err(Error::in_thaw)) {
            (Err(commit), Err(thaw)) => Err(Cause::CommitAndThaw {
                thaw: Box::new(thaw),
                commit: Box::new(commit),
            }
            .into()),
            (result, thawed) => thawed.and(result),
        }
    }

    /// Returns the shortest time, in seconds, for which the liveness probe of a saved container
    /// allows a freeze, and the name of that container.
    fn shortest_liveness_limit(&self) -> Option<(u32, &str)> {
        let limits = self.saved.iter().filter_map(|container| {
            let seconds = self.options.liveness_seconds.get(&container.name)?;
            Some((*seconds, container.name.as_str()))
        });
        limits.min()
    }

    /// Returns a saved container that is no longer frozen, if there is one.
    pub(crate) async fn first_thawed(&self) -> Result<Option<&Container>, Error> {
        for container in &self.saved {
            if !self
                .containerd
                .is_frozen(container)
                .await
                .in_container(&container.name)?
            {
                return Ok(Some(container));
            }
        }
        Ok(None)
    }

    async fn freeze_all(&self) -> Result<(), Error> {
        let saved = self.saved.iter().map(|container| (container, true));
        let all = saved.chain(self.unsaved.iter().map(|container| (container, false)));
        let results = join_all(all.map(async |(container, is_saved)| {
            match freeze(self.containerd, self.options, container).await {
                // A container that is not saved may have exited.
                Err(Cause::Replaced) if !is_saved => Ok(()),
                result => result.in_container(&container.name),
            }
        }));
        results.await.into_iter().collect()
    }
}

/// Thaws the pod and fails if a container with a liveness probe is already frozen, as a killed
/// committer leaves it. The probe may already have failed any number of times, so no further freeze
/// is safe.
pub(crate) async fn fail_if_already_frozen(
    containerd: &Containerd,
    options: &Options,
    saved: &[Container],
    cancellation: &Cancellation,
) -> Result<(), Error> {
    for container in saved
        .iter()
        .filter(|container| options.liveness_seconds.contains_key(&container.name))
    {
        let is_frozen = async {
            containerd
                .is_frozen_or_freezing(container)
                .await
                .in_container(&container.name)
        };
        if cancellation.run_or_cancel(is_frozen).await? {
            let names: Vec<_> = saved
                .iter()
                .map(|container| container.name.clone())
                .collect();
            unpause(containerd, options, &names, cancellation).await?;
            return Err(Cause::AlreadyFrozen).in_container(&container.name);
        }
    }
    Ok(())
}

/// Thaws the containers that an earlier commit left frozen. Containers that no longer exist are
/// skipped.
pub(crate) async fn unpause(
    containerd: &Containerd,
    options: &Options,
    names: &[String],
    cancellation: &Cancellation,
) -> Result<(), Error> {
    cancellation
        .run_with_grace(async {
            let live = containerd
                .filter_live(containerd.containers(&options.pod).await?)
                .await?;
            for name in names
                .iter()
                .filter(|name| live.iter().all(|container| container.name != **name))
            {
                warn!("Container {name:?} is not running in pod {}", options.pod);
            }
            let is_selected =
                |container: &&Container| options.freezes_all() || names.contains(&container.name);
            thaw_all(
                containerd,
                options,
                &live.iter().filter(is_selected).collect::<Vec<_>>(),
            )
            .await
        })
        .await
}

async fn freeze(
    containerd: &Containerd,
    options: &Options,
    container: &Container,
) -> Result<(), Cause> {
    if options.needs_sigstop()
        && !containerd.is_frozen_or_freezing(container).await?
        && let Err(error) = containerd.signal_all(container, Signal::STOP).await
    {
        warn!(
            "Container {:?} may run for a moment when it is deleted: {error}",
            container.name
        );
    }
    // The runtime also refuses to freeze a container that an earlier attempt left frozen, which is
    // not a failure.
    if let Err(error) = containerd.freeze(container).await
        && !containerd.is_frozen(container).await?
    {
        return Err(if containerd.is_live(container).await? {
            Cause::CannotFreeze(error)
        } else {
            Cause::Replaced
        });
    }
    info!("Container {:?} is frozen", container.name);
    Ok(())
}

/// Tries to thaw every container, even if one fails.
async fn thaw_all(
    containerd: &Containerd,
    options: &Options,
    containers: &[&Container],
) -> Result<(), Error> {
    join_all(
        containers
            .iter()
            .map(|container| thaw(containerd, options, container)),
    )
    .await
    .into_iter()
    .collect()
}

async fn thaw(
    containerd: &Containerd,
    options: &Options,
    container: &Container,
) -> Result<(), Error> {
    let attempt = || async {
        match containerd.thaw(container).await {
            // Runtimes refuse to thaw a container that is not frozen, each with a different error,
            // so check the state instead.
            Err(error) if containerd.is_frozen_or_freezing(container).await? => return Err(error),
            _ if !options.needs_sigstop() => return Ok(()),
            _ => {}
        }
        match containerd.signal_all(container, Signal::CONT).await {
            Err(error) if containerd.is_live(container).await? => Err(error),
            _ => Ok(()),
        }
    };
    retry(|_| Retry::Once, attempt)
        .await
        .map_err(Cause::StillFrozen)
        .in_container(&container.name)
        .inspect(|()| info!("Container {:?} is thawed", container.name))
        .inspect_err(|error| warn!("{error}"))
}

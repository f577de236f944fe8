//! Freezing and thawing containers.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use crate::{
    Error, Job,
    containerd::{Container, Containerd},
    error::{Cause, Concerning},
    retry::{Retry, retry},
    stop::Stop,
};

/// For the thaw, and for a container to answer its probe after that.
const THAW_TIME: Duration = Duration::from_secs(2);

/// The containers that a commit freezes together, so that their images are of one moment.
pub(crate) struct Freeze<'a> {
    pub(crate) containerd: &'a Containerd,
    pub(crate) job: &'a Job,
    /// Those that are saved. Each must stay frozen until its files are read.
    pub(crate) saved: Vec<&'a Container>,
    /// The pod's others, which a pause stops too. One of them may end at any time.
    pub(crate) others: Vec<&'a Container>,
}

impl Freeze<'_> {
    /// Runs `work` with the containers frozen. It thaws them however that ends, except that they stay
    /// frozen after a success if the job is for a pause. It gives `work` up before a liveness probe could
    /// have a saved container killed.
    pub(crate) async fn during<T>(
        &self,
        stop: &Stop,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let limit = |container: &&Container| {
            Some((
                *self.job.liveness_seconds.get(&container.name)?,
                container.name.clone(),
            ))
        };
        let (limit, began) = (self.saved.iter().filter_map(limit).min(), Instant::now());
        let allowed = |seconds: u32| Duration::from_secs(seconds.into()).saturating_sub(THAW_TIME);
        if let Some((seconds, name)) = limit
            .as_ref()
            .filter(|(seconds, _)| allowed(*seconds).is_zero())
        {
            return Err(Cause::LivenessProbe(*seconds)).concerning(name);
        }
        let work = async {
            let Some((seconds, name)) = limit else {
                return work.await;
            };
            let result = timeout_at(began + allowed(seconds), work).await;
            result
                .map_err(|_| Cause::LivenessProbe(seconds))
                .concerning(&name)?
        };
        // Not abandoned at a signal: a request that is under way could take effect after the thaw.
        let result = match stop.hurries(self.freeze_all()).await {
            Ok(()) => stop.abandons(work).await,
            Err(error) => Err(error),
        };
        if self.job.is_for_pause && result.is_ok() {
            info!("The pod stays frozen");
            return result;
        }
        let thawed = stop
            .hurries(thaw_all(
                self.containerd,
                self.job,
                &[&*self.saved, &self.others].concat(),
            ))
            .await;
        match (result, thawed.map_err(Error::of_thaw)) {
            (Err(commit), Err(thaw)) => Err(Cause::CommitAndThaw {
                thaw: Box::new(thaw),
                commit: Box::new(commit),
            }
            .into()),
            (result, thawed) => thawed.and(result),
        }
    }

    /// A saved container that is no longer frozen, if there is one.
    pub(crate) async fn first_thawed(&self) -> Result<Option<&Container>, Error> {
        for container in &self.saved {
            if !self
                .containerd
                .is_frozen(container)
                .await
                .concerning(&container.name)?
            {
                return Ok(Some(container));
            }
        }
        Ok(None)
    }

    async fn freeze_all(&self) -> Result<(), Error> {
        let saved = self.saved.iter().map(|container| (container, true));
        let all = saved.chain(self.others.iter().map(|container| (container, false)));
        let results = join_all(all.map(async |(container, is_saved)| {
            match freeze(self.containerd, self.job, container).await {
                Err(Cause::Replaced) if !is_saved => Ok(()),
                result => result.concerning(&container.name),
            }
        }));
        results.await.into_iter().collect()
    }
}

/// Thaws the pod and fails if a killed committer has left a container frozen that has a liveness probe.
/// How often that has failed since is not known.
pub(crate) async fn refuse_if_frozen_before(
    containerd: &Containerd,
    job: &Job,
    saved: &[Container],
    stop: &Stop,
) -> Result<(), Error> {
    for container in saved
        .iter()
        .filter(|container| job.liveness_seconds.contains_key(&container.name))
    {
        if stop
            .abandons(async {
                containerd
                    .is_paused(container)
                    .await
                    .concerning(&container.name)
            })
            .await?
        {
            let names: Vec<_> = saved
                .iter()
                .map(|container| container.name.clone())
                .collect();
            unpause(containerd, job, &names, stop).await?;
            return Err(Cause::FrozenBefore).concerning(&container.name);
        }
    }
    Ok(())
}

/// Thaws what an earlier commit left frozen. A container that is gone needs nothing.
pub(crate) async fn unpause(
    containerd: &Containerd,
    job: &Job,
    names: &[String],
    stop: &Stop,
) -> Result<(), Error> {
    stop.hurries(async {
        let live = containerd
            .live(containerd.containers(&job.pod).await?)
            .await?;
        for name in names
            .iter()
            .filter(|name| live.iter().all(|container| container.name != **name))
        {
            warn!("Container {name:?} is not running in pod {}", job.pod);
        }
        let is_meant = |container: &&Container| job.is_for_pause || names.contains(&container.name);
        thaw_all(
            containerd,
            job,
            &live.iter().filter(is_meant).collect::<Vec<_>>(),
        )
        .await
    })
    .await
}

async fn freeze(containerd: &Containerd, job: &Job, container: &Container) -> Result<(), Cause> {
    if job.stops_processes()
        && !containerd.is_paused(container).await?
        && let Err(error) = containerd.signal_all(container, Signal::STOP).await
    {
        warn!(
            "Container {:?} may run for a moment when it is deleted: {error}",
            container.name
        );
    }
    // A runtime also refuses to pause what an earlier attempt has left frozen.
    if let Err(error) = containerd.pause(container).await
        && !containerd.is_frozen(container).await?
    {
        return Err(if containerd.is_live(container).await? {
            Cause::NotFrozen(error)
        } else {
            Cause::Replaced
        });
    }
    info!("Container {:?} is frozen", container.name);
    Ok(())
}

/// Tries all, even if one fails.
async fn thaw_all(
    containerd: &Containerd,
    job: &Job,
    containers: &[&Container],
) -> Result<(), Error> {
    join_all(
        containers
            .iter()
            .map(|container| thaw(containerd, job, container)),
    )
    .await
    .into_iter()
    .collect()
}

async fn thaw(containerd: &Containerd, job: &Job, container: &Container) -> Result<(), Error> {
    let attempt = || async {
        match containerd.resume(container).await {
            // Runtimes refuse to resume what is not paused, each in its own words.
            Err(error) if containerd.is_paused(container).await? => return Err(error),
            _ if !job.stops_processes() => return Ok(()),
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
        .concerning(&container.name)
        .inspect(|()| info!("Container {:?} is thawed", container.name))
        .inspect_err(|error| warn!("{error}"))
}

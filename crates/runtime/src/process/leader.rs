//! Leader election on a Lease, compatible with client-go's.
//!
//! No clock is compared with another machine's. A standby, which is a replica that is not the
//! leader, measures how long the Lease has gone unchanged. The leader measures the time since it
//! sent its last successful renewal.

use std::{pin::pin, time::Duration};

use drover_core::text::error_chain;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client,
    api::PostParams,
    runtime::watcher::{self, Event},
};
use prometheus::IntGauge;
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, info, warn};

use super::client::{Connection, Fence, with_timeout};
use crate::{
    Error, Flags, Program,
    error::{from_watcher, status_code},
    leader_info::{self, LeaderInfo},
    metrics::Metrics,
    names,
};

/// Runs the election on a thread and a client of its own, so that no renewal waits behind a long decision,
/// a busy connection or the client's rate limit. Dropping it releases the Lease.
pub(crate) struct Election {
    acquired: oneshot::Receiver<()>,
    task: JoinHandle<Result<(), Error>>,
    stop: DropGuard,
}

impl Election {
    pub(crate) fn start(
        connection: Connection,
        program: Program,
        flags: Flags,
        host: String,
        metrics: Metrics,
    ) -> Self {
        let ((signal, acquired), stop) = (oneshot::channel(), CancellationToken::new());
        let guard = stop.clone().drop_guard();
        let elect = async move {
            let client = connection.client(None)?;
            let mut elector =
                Elector::new(&client, &program, &flags, &host, connection.fence, &metrics);
            let Some(acquired) = stop.run_until_cancelled(elector.acquire()).await else {
                return Ok(());
            };
            acquired?;
            // Nobody listens if the process is already stopping.
            let _ = signal.send(());
            if let Some(lost) = stop.run_until_cancelled(elector.hold()).await {
                return Err(lost);
            }
            elector.release().await;
            Ok(())
        };
        let task = tokio::task::spawn_blocking(|| super::block_on(elect));
        Self {
            acquired,
            task,
            stop: guard,
        }
    }

    pub(crate) async fn until_leading(&mut self) -> Result<(), Error> {
        match (&mut self.acquired).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.until_lost().await),
        }
    }

    pub(crate) async fn until_lost(&mut self) -> Error {
        match (&mut self.task).await {
            Ok(Err(error)) => error,
            ended => Error::Internal(format!("the leader election has ended: {ended:?}")),
        }
    }

    /// Ends the election, and releases the Lease if this replica holds it.
    pub(crate) async fn release(self) {
        drop(self.stop);
        // The process has stopped working, so it no longer matters whether the Lease was lost.
        let _ = self.task.await;
    }
}

struct Elector {
    api: Api<Lease>,
    name: String,
    /// The Lease's namespace and name, for messages.
    full_name: String,
    identity: String,
    controller: &'static str,
    info: LeaderInfo,
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
    fence: Fence,
    leading: IntGauge,
    /// The latest version of the Lease that was seen. It is empty while no Lease exists.
    lease: Lease,
    /// When this replica must have stopped, unless it has renewed.
    deadline: Instant,
}

impl Elector {
    fn new(
        client: &Client,
        program: &Program,
        flags: &Flags,
        host: &str,
        fence: Fence,
        metrics: &Metrics,
    ) -> Self {
        let namespace = flags
            .leader_election_namespace
            .as_deref()
            .or(flags.namespace.as_deref());
        let namespace = namespace.unwrap_or(client.default_namespace());
        let name = flags
            .leader_election_id
            .clone()
            .unwrap_or_else(|| default_name(program, flags, namespace));
        Self {
            api: Api::namespaced(client.clone(), namespace),
            full_name: format!("{namespace}/{name}"),
            identity: leader_info::new_identity(host),
            controller: program.name,
            info: LeaderInfo {
                version: env!("CARGO_PKG_VERSION").into(),
                namespace: flags.namespace.clone().unwrap_or_default(),
                selector: flags
                    .watch_label_selector
                    .clone()
                    .unwrap_or_default()
                    .to_string(),
            },
            lease_duration: flags.leader_election_lease_duration,
            renew_deadline: flags.leader_election_renew_deadline,
            retry_period: flags.leader_election_retry_period,
            fence,
            leading: metrics.leader.with_label_values(&[&name]),
            lease: Lease::default(),
            deadline: Instant::now(),
            name,
        }
    }

    /// Returns once this replica leads. The Lease is watched, so this replica tries to acquire it
    /// as soon as the leader releases it.
    async fn acquire(&mut self) -> Result<(), Error> {
        let config = watcher::Config::default().fields(&format!("metadata.name={}", self.name));
        let mut events = pin!(watcher::watcher(self.api.clone(), config));
        let mut listed = Lease::default();
        let mut free_at: Option<Instant> = None;
        let (began, mut failing) = (Instant::now(), false);
        loop {
            let attempt_due = async {
                sleep_until(free_at?).await;
                Some(())
            };
            let error = tokio::select! {
                biased;
                Some(event) = events.next() => {
                    let seen = match event.map_err(from_watcher) {
                        Ok(Event::Init) => { listed = Lease::default(); continue }
                        Ok(Event::InitApply(lease)) => { listed = lease; continue }
                        Ok(Event::InitDone) => Ok(std::mem::take(&mut listed)),
                        Ok(Event::Apply(lease)) => Ok(lease),
                        Ok(Event::Delete(_)) => Ok(Lease::default()),
                        Err(error) => Err(error),
                    };
                    match seen {
                        Ok(lease) => {
                            free_at = Some(self.observe(lease, free_at));
                            failing = false;
                            continue;
                        }
                        Err(error) => error,
                    }
                }
                Some(()) = attempt_due => match self.acquire_or_renew().await {
                    Ok(()) => break,
                    // Another replica was faster, and our watch may have been dropped silently.
                    Err(error) if status_code(&error) == Some(409) => match with_timeout(self.renew_deadline, self.api.get_opt(&self.name)).await {
                        Ok(lease) => {
                            free_at = Some(self.observe(lease.unwrap_or_default(), free_at));
                            error
                        }
                        Err(error) => error,
                    },
                    Err(error) => error,
                },
            };
            match status_code(&error) {
                // Only an early refusal is fatal. A later one may come from an API server that is starting.
                Some(401 | 403 | 422) if began.elapsed() < self.renew_deadline => {
                    return Err(Error::refused(
                        format!("use the Lease {}", self.full_name),
                        error,
                    ));
                }
                Some(404) if self.lease.spec.is_none() && began.elapsed() < self.renew_deadline => {
                    return Err(Error::refused(
                        format!("create the Lease {}", self.full_name),
                        error,
                    ));
                }
                // These answers are routine, and not worth a warning.
                Some(409 | 410) => {}
                _ if std::mem::replace(&mut failing, true) => {
                    debug!(error = error_chain(&error), "cannot reach the Lease")
                }
                _ => {
                    warn!(
                        lease = self.full_name,
                        error = error_chain(&error),
                        "cannot reach the Lease; retrying"
                    )
                }
            }
            sleep(self.retry_period).await;
        }
        self.leading.set(1);
        info!(lease = self.full_name, identity = self.identity, "leading");
        Ok(())
    }

    /// Records a version of the Lease, and returns when it may be acquired.
    fn observe(&mut self, lease: Lease, free_at: Option<Instant>) -> Instant {
        let old = std::mem::replace(&mut self.lease, lease);
        let deleted = self.lease.spec.is_none();
        // A leader whose Lease was deleted keeps working until it notices the deletion, so a
        // standby still has to wait for the lease duration.
        if let Some(free_at) = free_at
            && (deleted || old.spec == self.lease.spec)
        {
            return free_at;
        }
        let Some(other) = holder(&self.lease).filter(|holder| *holder != self.identity) else {
            return Instant::now();
        };
        if holder(&old) != Some(other) {
            info!(lease = self.full_name, leader = other, "standing by");
        }
        let seconds = self
            .lease
            .spec
            .as_ref()
            .and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        Instant::now() + seconds.map_or(self.lease_duration, Duration::from_secs)
    }

    /// Renews the Lease, and returns only when it is lost.
    async fn hold(&mut self) -> Error {
        let mut cause = "the process was held up".to_owned();
        loop {
            let deadline = self.deadline;
            let renewal = async {
                sleep(self.retry_period).await;
                self.renew().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(true)) => continue,
                Ok(Ok(false)) => {
                    cause = format!("it is held by {}", holder(&self.lease).unwrap_or("nobody"))
                }
                Ok(Err(error)) => {
                    cause = error_chain(&error);
                    warn!(
                        lease = self.full_name,
                        error = cause,
                        "cannot renew the Lease; retrying"
                    );
                    continue;
                }
                Err(_) => {
                    cause = format!(
                        "it was not renewed within {:?}: {cause}",
                        self.renew_deadline
                    )
                }
            }
            self.fence.move_to(Instant::now());
            self.leading.set(0);
            return Error::LeadershipLost {
                lease: self.full_name.clone(),
                cause,
            };
        }
    }

    /// Lets a standby take over at once. If the release fails, the standby takes over when the
    /// Lease expires.
    async fn release(&mut self) {
        let release = async {
            // A renewal may have been cut short, so our copy of the Lease may be out of date.
            let mut lease = self.api.get(&self.name).await?;
            if holder(&lease) == Some(&self.identity) {
                lease.spec.get_or_insert_default().holder_identity = Some(String::new());
                self.api
                    .replace(&self.name, &PostParams::default(), &lease)
                    .await?;
            }
            kube::Result::Ok(())
        };
        if let Err(error) = with_timeout(self.retry_period, release).await {
            warn!(
                lease = self.full_name,
                error = error_chain(&error),
                "cannot release the Lease"
            );
        }
    }

    /// Whether this replica still holds the Lease.
    async fn renew(&mut self) -> kube::Result<bool> {
        match self.acquire_or_renew().await {
            // A renewal whose reply was lost makes our copy stale, as does a write by another replica.
            Err(error) if matches!(status_code(&error), Some(404 | 409)) => {
                self.lease = self.api.get_opt(&self.name).await?.unwrap_or_default();
                if holder(&self.lease).is_some_and(|holder| holder != self.identity) {
                    return Ok(false);
                }
                self.acquire_or_renew().await.map(|()| true)
            }
            renewed => renewed.map(|()| true),
        }
    }

    /// Stores this replica as the holder, if the Lease is still as last seen.
    async fn acquire_or_renew(&mut self) -> kube::Result<()> {
        let now = Some(MicroTime(Timestamp::now()));
        let mut lease = self.lease.clone();
        lease.metadata.name = Some(self.name.clone());
        self.info.write(self.controller, &mut lease.metadata);
        let spec = lease.spec.get_or_insert_with(LeaseSpec::default);
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(
                spec.lease_transitions
                    .map_or(0, |count| count.saturating_add(1)),
            );
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.lease_duration.as_secs_f64().ceil() as i32);

        let sent = Instant::now();
        let write = async {
            match lease.metadata.resource_version {
                Some(_) => {
                    self.api
                        .replace(&self.name, &PostParams::default(), &lease)
                        .await
                }
                None => self.api.create(&PostParams::default(), &lease).await,
            }
        };
        // The timeout is half the deadline, so that a request that hangs leaves time for another.
        self.lease = with_timeout(self.renew_deadline / 2, write).await?;
        self.deadline = sent + self.renew_deadline;
        self.fence.move_to(self.deadline);
        Ok(())
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}

/// The default name of the Lease. Replicas that act on different objects must not wait for each other.
fn default_name(program: &Program, flags: &Flags, lease_namespace: &str) -> String {
    let watched_namespace = flags
        .namespace
        .as_deref()
        .filter(|watched| *watched != lease_namespace)
        .unwrap_or_default();
    let selector = flags
        .watch_label_selector
        .as_ref()
        .map(ToString::to_string)
        .unwrap_or_default();
    if watched_namespace.is_empty() && selector.is_empty() {
        return program.lease.to_owned();
    }
    names::join(
        program.lease,
        &names::suffix([watched_namespace, &selector]),
    )
}

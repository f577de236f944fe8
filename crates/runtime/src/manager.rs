//! Puts the parts of a controller process together, and starts and stops them in order.

use std::{
    any::TypeId, collections::HashMap, future::pending, num::NonZeroUsize, pin::pin, sync::Arc,
};

use futures::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use kube::{Client, core::Selector};
use tokio::{sync::oneshot, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::{
    Cache, Controller, Error, Flags, Queue, View, Watch,
    process::{
        admin::Admin,
        client::{self, Fence},
        leader::Elector,
        metrics::Metrics,
    },
    reconcile::{Caches, Reconciler, events::Events},
};

/// What tells one controller binary from another.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The binary's name, which the API server sees as its user agent and field manager.
    pub name: &'static str,
    /// The default name of its Lease.
    pub lease: &'static str,
    /// Where the repository keeps its CRDs, for the message that they are missing.
    pub crds: &'static str,
}

/// The caches and controllers of one process.
pub struct Manager {
    program: Program,
    flags: Flags,
    client: Client,
    fence: Fence,
    workers: HashMap<String, NonZeroUsize>,
    metrics: Metrics,
    elector: Option<Elector>,
    caches: Caches,
    events: Events,
    work: Work,
}

/// What runs while this replica leads.
struct Work {
    watches: Vec<BoxFuture<'static, Error>>,
    synced: Vec<oneshot::Receiver<()>>,
    preparations: Vec<BoxFuture<'static, Result<(), Error>>>,
    /// The reconcile loops and the sender of events, all of which end after `stop`.
    loops: Vec<BoxFuture<'static, ()>>,
    stop: CancellationToken,
}

impl Manager {
    /// Connects to the cluster that `flags` name, and checks that it answers.
    pub async fn connect(program: Program, flags: Flags) -> Result<Self, Error> {
        flags.check()?;
        let metrics = Metrics::new().map_err(|error| Error::Internal(error.to_string()))?;
        let fence = Fence::new(&flags);
        let client = client::connect(&program, &flags, &metrics, fence.clone()).await?;
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let elector = (flags.leader_elect && !flags.dry_run)
            .then(|| Elector::new(&client, &program, &flags, &host, fence.clone(), &metrics));
        let (events, send_events) =
            Events::new(client.clone(), &host, metrics.pending_events.clone());
        let work = Work {
            watches: Vec::new(),
            synced: Vec::new(),
            preparations: Vec::new(),
            loops: vec![send_events.boxed()],
            stop: Default::default(),
        };
        Ok(Self {
            program,
            flags,
            client,
            fence,
            workers: HashMap::new(),
            metrics,
            elector,
            caches: Caches::default(),
            events,
            work,
        })
    }

    /// Caches a kind. Call it once for each view that is read or written.
    pub fn watch<V: View>(&mut self, watch: Watch) -> Cache<V> {
        let cache = Cache::new(self.client.clone(), watch);
        let (signal, synced) = oneshot::channel();
        self.caches
            .write()
            .insert(TypeId::of::<V>(), Arc::new(cache.clone()));
        self.work.watches.push(
            cache
                .clone()
                .run(self.flags.namespace.clone(), self.program.crds, signal)
                .boxed(),
        );
        self.work.synced.push(synced);
        cache
    }

    /// Runs `step` once this replica leads and its caches are full. No pass starts before it is done, and
    /// its error ends the process.
    pub fn before_reconciling(
        &mut self,
        step: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) {
        self.work.preparations.push(step.boxed());
    }

    /// The process's client, for what is neither a watch nor a [`Write`](crate::Write).
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// What to ask before acting on anything but the API server. The client asks by itself.
    pub fn fence(&self) -> Fence {
        self.fence.clone()
    }

    /// Selects the objects that this replica acts on. The caches hold the others too.
    pub fn shard(&self) -> Selector {
        self.flags.watch_label_selector.clone().unwrap_or_default()
    }

    /// Where to add metrics.
    pub fn registry(&self) -> &prometheus::Registry {
        &self.metrics.registry
    }

    /// Overrides `--max-concurrent-reconciles` for the controller called `name`, which is yet to be added.
    pub fn set_workers(&mut self, name: &str, workers: NonZeroUsize) {
        self.workers.insert(name.to_owned(), workers);
    }

    /// Reconciles `objects` with `controller`.
    pub fn control<C: Controller>(
        &mut self,
        objects: &Cache<C::Object>,
        controller: C,
    ) -> Queue<C::Object> {
        let workers = self
            .workers
            .get(C::NAME)
            .unwrap_or(&self.flags.max_concurrent_reconciles);
        let reconciler = Reconciler {
            controller,
            workers: workers.get().min(C::MAX_WORKERS),
            objects: objects.clone(),
            caches: self.caches.clone(),
            shard: if C::IS_SHARDED {
                self.shard()
            } else {
                Selector::default()
            },
            writer: Default::default(),
            windows: Default::default(),
            events: self.events.clone(),
            metrics: self.metrics.controller(C::NAME),
        };
        let (queue, run) = reconciler.into_loop(self.work.stop.clone());
        self.work.loops.push(run.boxed());
        queue
    }

    /// Runs until `shutdown` resolves, then lets running passes end and gives up the Lease.
    ///
    /// The watches start only once this replica leads, so that its first view of the cluster
    /// includes every write of the leader before it.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let Self {
            program,
            flags,
            metrics,
            elector,
            events,
            work,
            ..
        } = self;
        drop(events);
        let mut shutdown = pin!(shutdown);
        let admin = Admin::serve(&flags, metrics).await?;
        let Some(mut elector) = elector else {
            return work.run(&program, &flags, &admin, shutdown).await;
        };

        // A standby is ready: if it were not, a rolling update could never replace the leader.
        admin.set_ready(true);
        tokio::select! {
            acquired = elector.acquire() => acquired?,
            () = &mut shutdown => return Ok(()),
        }
        admin.set_ready(false);
        let result = tokio::select! {
            lost = elector.hold() => return Err(lost),
            result = work.run(&program, &flags, &admin, shutdown) => result,
        };
        elector.release().await;
        result
    }
}

impl Work {
    async fn run(
        self,
        program: &Program,
        flags: &Flags,
        admin: &Admin,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut watches = JoinSet::from_iter(self.watches);
        let mut loops = JoinSet::new();
        let reconcile = async {
            // A watch that fails to sync says why in the other branch.
            if try_join_all(self.synced).await.is_ok() {
                if let Err(error) = try_join_all(self.preparations).await {
                    return error;
                }
                loops.extend(self.loops);
                admin.set_ready(true);
                info!(
                    program = program.name,
                    version = env!("CARGO_PKG_VERSION"),
                    "started"
                );
                if flags.dry_run {
                    info!("this is a dry run: nothing is written");
                }
                let ended = loops.join_next().await;
                return Error::Internal(format!("a reconcile loop has ended: {ended:?}"));
            }
            pending().await
        };
        tokio::select! {
            Some(failed) = watches.join_next() => return Err(failed.unwrap_or_else(|panic| Error::Internal(panic.to_string()))),
            error = reconcile => return Err(error),
            () = shutdown => {}
        }

        info!("stopping");
        self.stop.cancel();
        let drained = async { while loops.join_next().await.is_some() {} };
        if tokio::time::timeout(flags.graceful_shutdown_timeout, drained)
            .await
            .is_err()
        {
            warn!("passes were still running at the end of the grace period");
        }
        loops.shutdown().await;
        Ok(())
    }
}

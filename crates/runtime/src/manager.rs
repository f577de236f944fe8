//! Puts the parts of a controller process together, and starts and stops them in order.

use std::{any::TypeId, future::pending, pin::pin, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use kube::{Client, core::Selector};
use tokio::{sync::oneshot, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::{
    Cache, Controller, ControllerBuilder, Error, Flags, Key, Program, Queue, Registry, Task,
    TaskContext, View, Watch,
    clock::Clock,
    metrics::Metrics,
    process::{
        client::{Connection, Fence},
        leader::Election,
        servers::Servers,
    },
    reconcile::{AnyReconciler, Environment, Reconciler, events::Events},
    tasks::{RunFn, TaskMocks},
    workqueue::Priority,
    write::Caches,
};

/// The caches and controllers of one process.
pub struct Manager {
    program: Program,
    flags: Flags,
    client: Client,
    fence: Fence,
    metrics: Metrics,
    /// The connection for leader election, if that is turned on.
    lease_connection: Option<Connection>,
    env: Environment,
    work: Work,
    task_mocks: TaskMocks,
}

/// The watches and controllers, which run only while this replica is the leader.
struct Work {
    watches: Vec<BoxFuture<'static, Error>>,
    synced: Vec<oneshot::Receiver<()>>,
    preparations: Vec<BoxFuture<'static, Result<(), Error>>>,
    reconcilers: Vec<Arc<dyn AnyReconciler>>,
    /// The task that sends Kubernetes events. It ends after the last reconciler is dropped.
    send_events: BoxFuture<'static, ()>,
}

impl Manager {
    /// Connects to the cluster that `flags` name, and checks that it answers.
    pub async fn connect(program: Program, flags: Flags) -> Result<Self, Error> {
        flags.check()?;
        let (metrics, fence) = (Metrics::new()?, Fence::new(&flags));
        let connection = Connection::configure(&program, &flags, &metrics, fence.clone())?;
        let client = connection.work_client(&flags).await?;
        let lease_connection = (flags.leader_elect && !flags.dry_run).then_some(connection);
        let manager = Self::new(program, flags, client, metrics, Clock::System);
        Ok(Self {
            fence,
            lease_connection,
            ..manager
        })
    }

    /// A manager for [`testing`](crate::testing).
    pub(crate) fn in_memory(
        program: Program,
        flags: Flags,
        client: Client,
        clock: Clock,
        is_rate_limited: bool,
    ) -> Result<Self, Error> {
        let mut manager = Self::new(program, flags, client, Metrics::new()?, clock);
        manager.env.is_rate_limited = is_rate_limited;
        Ok(manager)
    }

    fn new(program: Program, flags: Flags, client: Client, metrics: Metrics, clock: Clock) -> Self {
        let (events, send_events) = Events::new(
            client.clone(),
            clock.clone(),
            &host_name(),
            metrics.pending_events.clone(),
        );
        let work = Work {
            watches: Vec::new(),
            synced: Vec::new(),
            preparations: Vec::new(),
            reconcilers: Vec::new(),
            send_events: send_events.boxed(),
        };
        let env = Environment {
            caches: Caches::default(),
            events,
            clock,
            is_rate_limited: true,
        };
        Self {
            program,
            flags,
            client,
            fence: Fence::default(),
            metrics,
            lease_connection: None,
            env,
            work,
            task_mocks: TaskMocks::new(),
        }
    }

    /// Caches a kind. Call it exactly once for each view that is read or written.
    pub fn watch<V: View>(&mut self, watch: Watch) -> Cache<V> {
        let cache = Cache::new(self.client.clone(), watch);
        let earlier = self
            .env
            .caches
            .0
            .write()
            .insert(TypeId::of::<V>(), Arc::new(cache.clone()));
        assert!(
            earlier.is_none(),
            "{} is watched twice",
            std::any::type_name::<V>()
        );
        let (signal, synced) = oneshot::channel();
        let run = cache
            .clone()
            .run(self.flags.namespace.clone(), self.program.crds, signal);
        self.work.watches.push(run.boxed());
        self.work.synced.push(synced);
        cache
    }

    /// Starts to configure a controller that reconciles `objects`. `name` appears in logs, metrics and events.
    pub fn controller<K: View>(
        &self,
        name: &'static str,
        objects: &Cache<K>,
    ) -> ControllerBuilder<K> {
        let metrics = self.metrics.controller(name);
        let workers = self.flags.max_concurrent_reconciles.get();
        ControllerBuilder {
            name,
            objects: objects.clone(),
            queue: Queue::new(workers, self.env.clock.clone(), metrics.clone()),
            metrics,
            shard: self.shard(),
            predicate: None,
            lock_name: None,
            tasks: Vec::new(),
            task_mocks: self.task_mocks.clone(),
        }
    }

    /// Makes the controllers that are added later call `run` in place of [`Task::run`]. It is for
    /// [tests](crate::testing), in which a task must do no I/O.
    pub fn mock_task<T: Task, F: Future<Output = ()> + Send + 'static>(
        &mut self,
        run: impl Fn(Arc<TaskContext<T>>) -> F + Send + Sync + 'static,
    ) {
        let run: RunFn<T> = Arc::new(move |context| run(context).boxed());
        self.task_mocks.insert(TypeId::of::<T>(), Arc::new(run));
    }

    /// Runs `step` once this replica leads and its caches have synced. No reconcile starts before the step
    /// is done, and an error in it ends the process.
    pub fn before_reconciling(
        &mut self,
        step: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) {
        self.work.preparations.push(step.boxed());
    }

    /// The process's client, for requests that are neither a watch nor a [`Write`](crate::Write).
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A function that returns the time that `decide` sees, for tasks and cache handlers.
    pub fn clock(&self) -> impl Fn() -> jiff::Timestamp + Clone + Send + Sync + use<> {
        let clock = self.env.clock.clone();
        move || clock.now()
    }

    /// The [`Fence`] that says whether this replica still leads. Check it before acting on anything but the
    /// API server; the client checks it for each request.
    pub fn fence(&self) -> Fence {
        self.fence.clone()
    }

    /// The selector for the objects that this replica reconciles. The caches hold the other objects too.
    pub fn shard(&self) -> Selector {
        self.flags.watch_label_selector.clone().unwrap_or_default()
    }

    /// The only namespace that the caches hold, if `--namespace` is given.
    pub fn namespace(&self) -> Option<&str> {
        self.flags.namespace.as_deref()
    }

    /// The registry to which a controller adds its metrics.
    pub fn registry(&self) -> &Registry {
        &self.metrics.registry
    }

    /// Runs until `shutdown` resolves, then lets the running reconciles end, and releases the Lease.
    ///
    /// The watches start only once this replica leads, so that its caches include every write of the
    /// previous leader.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let Self {
            program,
            flags,
            metrics,
            lease_connection,
            env,
            work,
            ..
        } = self;
        drop(env);
        let mut shutdown = pin!(shutdown);
        let servers = Servers::serve(&flags, metrics.clone()).await?;
        let Some(connection) = lease_connection else {
            return work.run(&program, &flags, &servers, shutdown).await;
        };

        // A replica that waits for the Lease passes its readiness probe. Otherwise a rolling update
        // could never replace the leader.
        servers.set_ready(true);
        let mut election =
            Election::start(connection, program, flags.clone(), host_name(), metrics);
        tokio::select! {
            acquired = election.until_leading() => acquired?,
            () = &mut shutdown => {
                election.release().await;
                return Ok(());
            }
        }
        servers.set_ready(false);
        let result = tokio::select! {
            lost = election.until_lost() => return Err(lost),
            result = work.run(&program, &flags, &servers, shutdown) => result,
        };
        election.release().await;
        result
    }

    /// Starts everything but the workers, and returns the reconcilers for a test to drive.
    pub(crate) async fn start_without_workers(
        self,
    ) -> Result<(Vec<Arc<dyn AnyReconciler>>, Metrics), Error> {
        let Work {
            watches,
            synced,
            preparations,
            reconcilers,
            send_events,
        } = self.work;
        let mut watches = JoinSet::from_iter(watches);
        tokio::select! {
            error = first_error(&mut watches) => return Err(error),
            prepared = prepare(synced, preparations) => prepared?,
        }
        watches.detach_all();
        tokio::spawn(send_events);
        Ok((reconcilers, self.metrics))
    }
}

impl<K: View> ControllerBuilder<K> {
    /// Adds `controller` to `manager`.
    pub fn build<C: Controller<Object = K>>(self, manager: &mut Manager, controller: C) {
        let config = Arc::new(self);
        let weak = Arc::downgrade(&config);
        config.objects.listen(move |old, new| {
            let Some(config) = weak.upgrade() else { return };
            if let Some(object) = old
                .into_iter()
                .chain(new)
                .find(|object| config.selects(object))
            {
                config.queue.add(Key::of(object), Priority::Low);
            }
        });
        let reconciler = Reconciler::new(controller, config, manager.env.clone());
        manager.work.reconcilers.push(Arc::new(reconciler));
    }
}

impl Work {
    async fn run(
        self,
        program: &Program,
        flags: &Flags,
        servers: &Servers,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut watches = JoinSet::from_iter(self.watches);
        let (mut loops, stop) = (JoinSet::new(), CancellationToken::new());
        let reconcile = async {
            if let Err(error) = prepare(self.synced, self.preparations).await {
                return error;
            }
            loops.extend(
                self.reconcilers
                    .into_iter()
                    .map(|reconciler| reconciler.run(stop.clone())),
            );
            loops.spawn(self.send_events);
            servers.set_ready(true);
            info!(
                program = program.name,
                version = env!("CARGO_PKG_VERSION"),
                "started"
            );
            if flags.dry_run {
                info!("this is a dry run: nothing is written");
            }
            let ended = loops.join_next().await;
            Error::Internal(format!("a reconcile loop has ended: {ended:?}"))
        };
        tokio::select! {
            error = first_error(&mut watches) => return Err(error),
            error = reconcile => return Err(error),
            () = shutdown => {}
        }

        info!("stopping");
        stop.cancel();
        let drained = async { while loops.join_next().await.is_some() {} };
        if tokio::time::timeout(flags.graceful_shutdown_timeout, drained)
            .await
            .is_err()
        {
            warn!("reconciles were still running at the end of the grace period");
        }
        loops.shutdown().await;
        Ok(())
    }
}

/// Waits for the caches to sync, and then runs the preparations.
async fn prepare(
    synced: Vec<oneshot::Receiver<()>>,
    preparations: Vec<BoxFuture<'static, Result<(), Error>>>,
) -> Result<(), Error> {
    if try_join_all(synced).await.is_err() {
        // The watch that has failed to sync reports the cause.
        return pending().await;
    }
    try_join_all(preparations).await.map(drop)
}

async fn first_error(watches: &mut JoinSet<Error>) -> Error {
    match watches.join_next().await {
        Some(ended) => ended.unwrap_or_else(|panic| Error::Internal(panic.to_string())),
        None => pending().await,
    }
}

fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

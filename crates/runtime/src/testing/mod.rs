//! Runs controllers against an in-memory API server, for unit tests.
//!
//! The caches, the work queue, the write executor and the background tasks are the real ones, so a test
//! sees preconditions, failures and missing watches. Nothing runs between the calls of a test, and the clock
//! moves only when the test moves it.
//!
//! ```
//! use drover_runtime::testing::Cluster;
//! use serde_json::json;
//!
//! let mut cluster = Cluster::new(|_manager| { /* register(manager, options) */ });
//! cluster.create("ConfigMap", "a", json!({"data": {"key": "value"}})).settle();
//! assert_eq!(cluster.get("ConfigMap", "a")["metadata"]["generation"], 1);
//! assert!(cluster.take_writes().is_empty());
//! ```
#![expect(
    clippy::expect_used,
    clippy::panic,
    reason = "a panic is how a test fails"
)]

mod server;

use std::{sync::Arc, time::Duration};

use clap::{Args, Command, FromArgMatches};
use jiff::Timestamp;
use kube::core::Status;
use parking_lot::Mutex;
use prometheus::IntGauge;
use serde_json::{Value, json};
pub use server::Admission;
use server::{Path, Server};
use tokio::runtime::Runtime;

use crate::{
    Manager, Program, Registry, Verb, clock::Clock, emulation, reasons::RECONCILE_PANICKED,
    reconcile::AnyReconciler,
};

/// The namespace of the objects that a [`Cluster`] creates and finds by name.
pub const NAMESPACE: &str = "ns";
/// The time at which a [`Cluster`] starts.
pub const START: Timestamp = Timestamp::constant(1_000_000, 0);

const PROGRAM: Program = Program {
    name: "test",
    lease: "test",
    crds: "crds/",
};
/// A test fails if its controllers are still busy after this many reconciles.
const MOST_RECONCILES: usize = 10_000;
/// How often to yield to tokio before checking for activity. The number exceeds that of the tokio
/// tasks through which a request or a watch event passes.
const IDLE_YIELDS: usize = 8;

/// Parses command-line `arguments` into flags or a controller's options.
pub fn parse_args<A: Args + FromArgMatches>(arguments: &[&str]) -> A {
    let command = A::augment_args(Command::new("test").no_binary_name(true));
    A::from_arg_matches(&command.get_matches_from(arguments)).expect("the arguments are valid")
}

/// The answer of an API server that refuses a request with this HTTP status and message.
pub fn refusal(code: u16, message: &str) -> Box<Status> {
    Status::failure(message, "").with_code(code).boxed()
}

/// An in-memory API server, and controllers that use it.
///
/// The methods that change an object act as a user or a kubelet would: they bypass the admission
/// hooks, and may set any field. An object is addressed as `name` if it is in [`NAMESPACE`], as
/// `namespace/name` if it is in another namespace, and as `/name` if it is cluster-scoped.
pub struct Cluster {
    server: Arc<Mutex<Server>>,
    reconcilers: Vec<Arc<dyn AnyReconciler>>,
    pending_events: IntGauge,
    registry: Registry,
    clock: Clock,
    runtime: Runtime,
}

impl Cluster {
    /// Starts the controllers that `register` adds. Their statuses are not debounced.
    pub fn new(register: impl FnOnce(&mut Manager)) -> Self {
        Self::start(Clock::manual(START), false, register)
    }

    /// Like [`new`](Self::new), but statuses are debounced, as in production.
    pub fn rate_limited(register: impl FnOnce(&mut Manager)) -> Self {
        Self::start(Clock::manual(START), true, register)
    }

    pub(crate) fn start(
        clock: Clock,
        is_rate_limited: bool,
        register: impl FnOnce(&mut Manager),
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let runtime = runtime.expect("tokio starts");
        let (server, connect) = Server::start(clock.clone());
        let (reconcilers, metrics) = runtime.block_on(async {
            let manager = Manager::in_memory(
                PROGRAM,
                parse_args(&[]),
                connect(),
                clock.clone(),
                is_rate_limited,
            );
            let mut manager = manager.expect("the manager starts");
            register(&mut manager);
            manager
                .start_without_workers()
                .await
                .expect("the controllers start")
        });
        Self {
            server,
            reconcilers,
            pending_events: metrics.pending_events,
            registry: metrics.registry,
            clock,
            runtime,
        }
    }

    /// Creates `object`.
    #[track_caller]
    pub fn create(&mut self, kind: &str, name: &str, mut object: Value) -> &mut Self {
        assert!(
            self.find(kind, name).is_none(),
            "{kind} {name} already exists"
        );
        let path = path(kind, name);
        json_patch::merge(
            &mut object,
            &json!({"kind": kind, "metadata": {"name": path.2}}),
        );
        // A UID, generation or creation time that the test has set overrides the generated one.
        let mut created = self.server.lock().created(object.clone(), &path.1);
        json_patch::merge(&mut created["metadata"], &object["metadata"]);
        self.server.lock().store(path, created);
        self
    }

    /// Changes an object in place.
    #[track_caller]
    pub fn edit(&mut self, kind: &str, name: &str, edit: impl FnOnce(&mut Value)) -> &mut Self {
        let old = self.get(kind, name);
        let mut new = old.clone();
        edit(&mut new);
        self.server
            .lock()
            .store(path(kind, name), emulation::updated(&old, new));
        self
    }

    /// Applies a merge patch to an object.
    #[track_caller]
    pub fn patch(&mut self, kind: &str, name: &str, patch: Value) -> &mut Self {
        self.edit(kind, name, |object| json_patch::merge(object, &patch))
    }

    /// Deletes an object. It stays as long as it has finalizers, and its dependents stay too.
    #[track_caller]
    pub fn delete(&mut self, kind: &str, name: &str) -> &mut Self {
        let now = self.now();
        self.edit(kind, name, |object| {
            *object = emulation::terminating(object, now)
        })
    }

    /// The object, if it exists.
    pub fn find(&self, kind: &str, name: &str) -> Option<Value> {
        self.server.lock().objects.get(&path(kind, name)).cloned()
    }

    /// The object, which must exist.
    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        self.find(kind, name)
            .unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    /// All objects of a kind, in order of namespace and name.
    pub fn all(&self, kind: &str) -> Vec<Value> {
        let (resource, server) = (plural(kind), self.server.lock());
        let objects = server.objects.iter().filter(|(path, _)| path.0 == resource);
        objects.map(|(_, object)| object.clone()).collect()
    }

    /// Passes each later write of the controllers to `hook`, which may change the object or fail the write.
    pub fn admit(
        &mut self,
        hook: impl FnMut(&mut Admission) -> Result<(), Box<Status>> + Send + 'static,
    ) -> &mut Self {
        self.server.lock().hooks.push(Box::new(hook));
        self
    }

    /// Fails each later write with this verb and kind, except to a status.
    pub fn refuse(
        &mut self,
        verb: Verb,
        kind: &'static str,
        code: u16,
        message: &'static str,
    ) -> &mut Self {
        self.admit(move |write| {
            if (write.verb, &*write.kind) == (verb, kind)
                && write.subresource.as_deref() != Some("status")
            {
                return Err(refusal(code, message));
            }
            Ok(())
        })
    }

    /// Removes all admission hooks.
    pub fn admit_all(&mut self) -> &mut Self {
        self.server.lock().hooks.clear();
        self
    }

    /// While `is_held`, the watches deliver no later change, so that the controllers act on stale caches.
    pub fn hold_watches(&mut self, is_held: bool) -> &mut Self {
        self.server.lock().hold_watches(is_held);
        self
    }

    /// The controllers' stored writes since the last call, without their events.
    pub fn take_writes(&mut self) -> Vec<Admission> {
        std::mem::take(&mut self.server.lock().writes)
    }

    /// The controllers' requests for single objects since the last call, whether they succeeded or not.
    /// They read like `POST pods web-0`, `PATCH pods web-0/status` or `POST pods web-0 (dry run)`.
    pub fn take_requests(&mut self) -> Vec<String> {
        std::mem::take(&mut self.server.lock().requests)
    }

    /// The published events, oldest first. They read like `Warning FailedCreate: cannot create …`.
    pub fn events(&self) -> Vec<String> {
        let text = |event: &Value, pointer| {
            event
                .pointer(pointer)
                .and_then(Value::as_str)
                .unwrap_or_default()
                .to_owned()
        };
        let mut events = self.all("Event");
        events.retain(|event| event["reportingController"].is_string());
        events.sort_by_key(|event| text(event, "/metadata/resourceVersion").parse::<u64>().ok());
        let describe = |event| {
            format!(
                "{} {}: {}",
                text(event, "/type"),
                text(event, "/reason"),
                text(event, "/note")
            )
        };
        events.iter().map(describe).collect()
    }

    /// The metrics of the controllers.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The time that the controllers see.
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Moves the clock forward. Deadlines and retries that become due are reconciled by the next call.
    pub fn advance(&mut self, duration: Duration) -> &mut Self {
        self.runtime.block_on(self.clock.sleep(duration));
        self
    }

    /// Reconciles until no object is due.
    #[track_caller]
    pub fn settle(&mut self) -> &mut Self {
        for _ in 0..MOST_RECONCILES {
            if !self.reconcile_next(usize::MAX) {
                return self;
            }
        }
        let requests = self.take_requests();
        panic!(
            "the controllers do not settle: {:?}",
            &requests[requests.len().saturating_sub(10)..]
        );
    }

    /// Runs one reconcile, which stops after its first write and then stores its status. The next write is
    /// therefore decided afresh, as it would be after a crash. Returns `false` if no object is due.
    #[track_caller]
    pub fn step(&mut self) -> bool {
        self.reconcile_next(1)
    }

    #[track_caller]
    fn reconcile_next(&mut self, write_limit: usize) -> bool {
        let has_run = self.runtime.block_on(async {
            self.until_idle().await;
            let Some(reconcile) = self
                .reconcilers
                .iter()
                .find_map(|it| it.clone().next(write_limit))
            else {
                return false;
            };
            reconcile.await;
            self.until_idle().await;
            true
        });
        // The controllers take turns, so that a busy one cannot hide what the others would do meanwhile.
        if !self.reconcilers.is_empty() {
            self.reconcilers.rotate_left(1);
        }
        let has_panicked = self
            .server
            .lock()
            .objects
            .values()
            .any(|it| it["reason"] == RECONCILE_PANICKED);
        assert!(!has_panicked, "a reconcile has panicked");
        has_run
    }

    /// Lets the watches, the background tasks and the sender of events run until they have nothing to do.
    async fn until_idle(&self) {
        loop {
            let before = self.server.lock().activity;
            for _ in 0..IDLE_YIELDS {
                tokio::task::yield_now().await;
            }
            if self.server.lock().activity == before && self.pending_events.get() == 0 {
                return;
            }
        }
    }
}

fn path(kind: &str, name: &str) -> Path {
    let (namespace, name) = name.split_once('/').unwrap_or((NAMESPACE, name));
    (plural(kind), namespace.to_owned(), name.to_owned())
}

fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind.ends_with(['s', 'x', 'h']) => format!("{kind}es"),
        None => format!("{kind}s"),
    }
}

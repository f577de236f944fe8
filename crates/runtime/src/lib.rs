//! The process, caches and reconcile loop that Drover's controllers share.
//!
//! ```text
//! watch → cache → work queue → observe → decide → plan → writes
//!                                 ▲         │               │
//!                                 │         └─▶ status      │
//!                                 └── replies and failures ─┘
//! ```
//!
//! A controller registers its watches with a [`Manager`] and implements [`Controller`]. A controller does
//! no I/O. It returns a [`Plan`]; the runtime sends the plan's writes, runs its background [`Task`]s, and
//! asks again until nothing is left to send. [`testing`] runs controllers against an in-memory API server.

mod backoff;
mod builder;
mod cache;
mod clock;
mod controller;
pub mod deadline;
pub mod drain;
mod emulation;
mod entry_point;
mod error;
pub mod json;
pub mod leader_info;
mod manager;
mod metrics;
pub mod names;
mod plan;
mod process;
pub mod pvc;
mod rate_limit;
mod reasons;
mod reconcile;
pub mod results;
pub mod service;
pub mod spec;
mod status_update;
pub mod strategic;
mod tasks;
pub mod template;
pub mod testing;
mod workqueue;
mod write;

pub use builder::ControllerBuilder;
pub use cache::{Cache, Derived, Index, Key, Scope, Undecodable, View, Watch};
pub use controller::Controller;
pub use entry_point::main;
pub use error::{Error, from_watcher};
pub use manager::Manager;
pub use metrics::{MetricDescription, Registry};
pub use plan::Plan;
pub use process::{
    Program,
    client::{Fence, with_timeout},
    flags::{Flags, parse_duration, parse_namespace},
    selector::parse as parse_selector,
};
pub use status_update::StatusUpdate;
pub use tasks::{Task, TaskContext, TaskStatus, Tasks};
pub use workqueue::Queue;
pub use write::{
    AppliedView, Failure, FailureReason, FieldValidation, UNKNOWN_FIELD, Verb,
    WRITES_PER_RECONCILE, Write,
};
